"""Looking inside any Python object."""

import gc
import sys
import weakref
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any


def attributes(value: Any) -> dict[str, Any]:
    """Return what an object holds. Code holds nothing."""
    if isinstance(value, type | ModuleType | FunctionType):
        return {}
    if isinstance(value, partial | MethodType):
        names = ["func", "args", "keywords", "__func__", "__self__"]
    else:
        slots = (vars(base).get("__slots__", ()) for base in type(value).__mro__)
        names = [name for x in slots for name in ([x] if isinstance(x, str) else x)]
    held = {n: getattr(value, n, None) for n in names if n not in ("__dict__", "__weakref__")}
    return held | dict(getattr(value, "__dict__", {}))


def is_a(value: Any, *classes: str) -> bool:
    """Tell whether `value` is of a class with one of these dotted names, and import nothing."""
    for name in classes:
        path, _, kind = name.rpartition(".")
        module = sys.modules.get(path)
        if module is not None and issubclass(type(value), getattr(module, kind, ())):
            return True
    return False


def list_subclasses(kind: type) -> list[type]:
    """Return `kind` and all that derives from it. A class with several bases may come twice."""
    children: list[type] = kind.__subclasses__()
    return [kind, *(x for child in children for x in list_subclasses(child))]


def find_instances(kinds: Iterable[type], *, garbage_too: bool = False) -> list[Any]:
    """Return all objects of these very classes. It looks at every object, so it is for once a run.

    Args:
        garbage_too: Do not find out which of them only a cycle holds, which takes far longer.
    """
    if not (wanted := set(kinds)):
        return []
    # Frozen objects are not listed. To freeze them again would keep all newer ones for good too.
    gc.unfreeze()
    found = [weakref.ref(x) for x in gc.get_objects() if type(x) in wanted]
    if found and not garbage_too:
        gc.collect()
    return [x for reference in found if (x := reference()) is not None]
