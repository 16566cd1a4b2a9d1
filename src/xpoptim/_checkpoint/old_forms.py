"""Classes that released pickles name, and that load as what has replaced them."""

from typing import Any

from xpoptim import stored
from xpoptim._state.storage import Storage
from xpoptim._util.pairs import PAIRS
from xpoptim._util.stored import stored as stored_as


class Unused:
    """Stands for an object that is now worked out again."""


@stored_as("Slowed")
class Slowed:
    """A schedule in `Accumulate` that slowed itself, which `Accumulate` now does for it."""

    schedule: Any

    def __call__(self, step: Any) -> Any:
        return self.schedule(step)


class LongStorage:
    def __new__(cls, *fields: Any) -> Any:
        return Storage(*fields[:3])  # torch's had a fourth, which its optimizer's class now tells


class Member:
    def __new__(cls, variable: Any, access: Any) -> Any:
        return variable


class WholeStore:
    def __setstate__(self: Any, saved: dict[str, Any]) -> None:
        self.__class__ = stored.VariableStore
        held = [(key, key.rpartition("#")[0], x) for key, x in saved["_model"].items()]
        storage, state = Storage(**saved["_options"]), saved["_state"] or None
        self.__setstate__({"precision": storage, "state": state, "variables": held, "whole": True})


class TorchWhole:
    def __setstate__(self: Any, saved: dict[str, Any]) -> None:
        self.__class__ = stored.TorchWholeModel
        self.__setstate__({"_storage": Storage(**saved.pop("_options"))} | saved)


def torch_fields(opt: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the constructor calls in a class of `as_class` that cloudpickle has stored by value."""
    known = {key for member in opt._walk() for key in member._fields}
    fields: dict[str, Any] = {}
    for key, value in arguments.items():
        if key in PAIRS and key not in known and type(value) in (tuple, list):
            fields.update(zip((*PAIRS[key], "beta3"), value, strict=False))
        else:
            fields[key] = value
    return fields
