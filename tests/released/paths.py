"""The paths within xpoptim that stored files name, each as `module:name`, and whether they load."""

import importlib
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile


def named_in(files):
    """Return the paths that pickles, torch's files and Keras's name, without loading any."""
    found = set()
    for file in files:
        if file.suffix in (".pickle", ".cloudpickle"):
            found.update(_in_pickle(file.read_bytes()))
        elif file.suffix in (".pt", ".keras"):
            found.update(_in_archive(file.read_bytes()))
    return {path for path in found if path.startswith(("xpoptim.", "xpoptim:"))}


def _in_pickle(data):
    memo, pushed = {}, []
    for code, argument, _ in pickletools.genops(data):
        match code.name:
            case "FRAME":
                pass
            case "MEMOIZE":
                memo[len(memo)] = pushed[-1]
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = pushed[-1]
            case "BINGET" | "LONG_BINGET":
                pushed.append(memo[argument])
            case "GLOBAL":
                yield argument.replace(" ", ":")
                pushed.append(None)
            case "STACK_GLOBAL":
                yield f"{pushed[-2]}:{pushed[-1]}"
                pushed.append(None)
            case _:
                pushed.append(argument)
        if isinstance(argument, bytes) and argument.startswith(b"PK\3\4"):
            yield from _in_archive(argument)  # Keras pickles an object as its .keras file


def _in_archive(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if name.endswith(".pkl"):
                yield from _in_pickle(archive.read(name))
            elif name == "config.json":
                objects = []
                json.loads(archive.read(name), object_hook=objects.append)
                for item in objects:
                    if item.get("module") and "class_name" in item:
                        yield f"{item['module']}:{item['class_name']}"


def private(paths):
    """Return those with a part that starts with an underscore, other than `__new__`."""
    return {
        path
        for path in paths
        if any(x.startswith("_") and x != "__new__" for x in path.replace(":", ".").split("."))
    }


def table_rows():
    from xpoptim._checkpoint.old_names import OLD_NAMES

    return {f"xpoptim.{module}:{name}" for module, names in OLD_NAMES.items() for name in names}


def stored_names():
    """Return the names in `xpoptim.stored`: those that it lists, and those that are defined."""
    from xpoptim import stored

    listed = " ".join(stored._HOMES.values()).split()
    return {f"xpoptim.stored:{name}" for name in (*listed, *stored.CLASSES)}


def failures(paths, frameworks):
    """Return the error of each path that pickle cannot find when it is the first that a file names.

    Each is tried in a process of its own, which has imported no more of xpoptim than `import
    xpoptim` does. These are forks of one that has imported `frameworks`, which takes seconds.
    """
    command = [sys.executable, "-P", __file__, *frameworks]
    done = subprocess.run(command, input="\n".join(paths), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = dict(map(json.loads, done.stdout.splitlines()))
    assert results.keys() == set(paths), done.stderr
    return {path: error for path, error in results.items() if error}


def _error_of(path):
    lines = path.replace(":", "\n") + "\n"
    try:
        pickle.loads(pickle.PROTO + b"\4" + pickle.GLOBAL + lines.encode() + pickle.STOP)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    for module in (*sys.argv[1:], "xpoptim"):
        importlib.import_module(module)
    for line in sys.stdin.read().split():
        if os.fork() == 0:
            print(json.dumps([line, _error_of(line)]), flush=True)
            os._exit(0)
        os.wait()
