"""What torch's wrappers of a module add to the names of its parameters."""

import re
from collections.abc import Sequence

_WRAPPERS = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_(forward|original)_module"
_ADDED = re.compile(rf"(?<![^.])({_WRAPPERS})\.")
_DDP = "module."


def unwrap_names(names: Sequence[str]) -> list[str]:
    """Return the names as they were before compiling, DDP, FSDP or activation checkpointing."""
    bare = [_ADDED.sub("", name) for name in names]
    while bare and all(name.startswith(_DDP) for name in bare):
        bare = [name.removeprefix(_DDP) for name in bare]
    return bare
