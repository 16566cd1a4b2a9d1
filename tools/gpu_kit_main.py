"""The `__main__.py` of gpu.pyz. An old Python must be able to parse it, to be told that it is."""

import sys
import tempfile
import time
import zipfile

if __name__ == "__main__":
    began = time.monotonic()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.stderr.write("gpu.pyz needs Python 3.11 or newer, found " + sys.version + "\n")
        sys.exit(2)
    # It is unpacked since the recordings are read as files.
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(__spec__.loader.archive) as archive:
            archive.extractall(folder)
        sys.path.insert(0, folder)
        from benchmarks.gpu.command import main

        sys.exit(main(began=began))
