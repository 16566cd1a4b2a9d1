"""Telling whether this process is a fork, in which its parent's threads do not exist."""

import os
from functools import cache
from pathlib import Path

_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def is_fork() -> bool:
    return os.getpid() != _IMPORTED_BY or _forked_before_import()


@cache
def _forked_before_import() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False
