"""The one private name of Python's own that is used."""

import os
from typing import Any

_ENVIRON: Any = os.environ
_FUSE = _ENVIRON.encodekey("XPOPTIM_FUSE")


def read_fuse() -> str:
    """Return XPOPTIM_FUSE. `os.environ.get` raises twice when it is unset: 3% of a small step."""
    return os.environ["XPOPTIM_FUSE"] if _FUSE in _ENVIRON._data else "1"
