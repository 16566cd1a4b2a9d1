"""Replacing a file so that a crash at any moment leaves either the old one or the new one."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".xpoptim-{}.partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` once all of it is on the disk."""
    path = Path(os.path.realpath(path))  # a symbolic link stays one
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    _remove_abandoned(path.parent)
    partial = path.with_name(_PARTIAL.format(secrets.token_hex(8)))
    with ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with partial.open("xb") as file:
            _claim(file, cleanup)
            with suppress(OSError):  # there is no old file, or the file system has no modes
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    _sync_directory(path.parent)


def _claim(file: BinaryIO, cleanup: ExitStack) -> None:
    """Mark `file` as in use until `cleanup` ends, or this process does."""
    if sys.platform != "win32":
        descriptor = os.dup(file.fileno())
        cleanup.callback(os.close, descriptor)
        with suppress(OSError):  # without locks, nothing is ever taken for abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove_abandoned(folder: Path) -> None:
    """Delete what killed saves left behind, before it fills the disk."""
    if sys.platform == "win32":
        return
    for partial in folder.glob(_PARTIAL.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if partial.stat().st_size:  # an empty one may be too new to have been claimed
                with partial.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    partial.unlink()


def _sync_directory(folder: Path) -> None:
    """Make the rename durable, where the system lets a directory be opened and synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
