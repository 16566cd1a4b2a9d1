"""What frameworks and their wrappers of a module make of the names of its parameters."""

import re
from collections.abc import Sequence
from typing import Any

_WRAPPERS = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_(forward|original)_module"
_ADDED = re.compile(rf"(?<![^.])({_WRAPPERS})\.")
_DDP = "module."
_TRANSPARENT = f"{_WRAPPERS}|module|base_layer|original_module|modules_to_save|default"
_COMPUTED = re.compile(r"(?:parametrizations\.)?(weight)(?:\.original1?|_orig|_v)$")


def unwrap_names(names: Sequence[str]) -> list[str]:
    """Return the names as they were before compiling, DDP, FSDP or activation checkpointing."""
    bare = [_ADDED.sub("", name) for name in names]
    while bare and all(name.startswith(_DDP) for name in bare):
        bare = [name.removeprefix(_DDP) for name in bare]
    return bare


def unwrap_path(name: str) -> list[tuple[str, str]]:
    """Return each label on the way to a parameter, with the dotted path of the module that has it.

    Left out is what wraps a module, puts an adapter beside it, or computes its weight from another.

    >>> unwrap_path("_orig_mod.fc.base_layer.weight")
    [('fc', '_orig_mod'), ('weight', '_orig_mod.fc.base_layer')]
    """
    labels = _COMPUTED.sub(r"\1", name).split(".")
    steps = [(label, ".".join(labels[:i])) for i, label in enumerate(labels)]
    return [x for x in steps[:-1] if not re.fullmatch(_TRANSPARENT, x[0])] + steps[-1:]


def name_variables(variables: Sequence[Any]) -> list[str]:
    """Return each Keras variable's path with dots. A path met before gets its position in front."""
    names: dict[str, None] = {}
    for position, variable in enumerate(variables):
        name = variable.path.replace("/", ".")
        names[f"{position}.{name}" if name in names else name] = None
    return list(names)


def list_stored_buffers(module: Any) -> dict[str, Any]:
    """Return those in a torch module's `state_dict`, which under FSDP every rank has to call."""
    return {
        f"{path}.{key}" if path else key: buffer
        for path, owner in module.named_modules(remove_duplicate=False)
        for key, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        if key not in owner._non_persistent_buffers_set
    }
