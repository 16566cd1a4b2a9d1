"""Classes that released pickles name, and that load as what has replaced them."""

from typing import Any

from xpoptim import stored
from xpoptim._state.storage import Storage


class Unused:
    """Stands for an object that is now worked out again."""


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
