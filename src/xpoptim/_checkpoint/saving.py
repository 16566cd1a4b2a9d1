"""From a run to a file."""

import dataclasses
import os
import sys
from collections import UserList, deque
from collections.abc import Iterator, Mapping, MappingView, Set
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from xpoptim._backends.transfer import Transfer, transfer_of
from xpoptim._checkpoint import atomic, container, fit, values
from xpoptim._checkpoint.manifest import Entry, Manifest
from xpoptim._engine.counters import LARGEST
from xpoptim._engine.state import check_layout, counts_by_name
from xpoptim._messages import parameter, type_name
from xpoptim._optimizer import Optimizer
from xpoptim._tree import Flat, flatten
from xpoptim._typing import Array, State, Tree

_USUAL = ("step", "slots", "counts", "residuals")


def save(path: str | os.PathLike[str], opt: Optimizer, params: Tree, state: State) -> None:
    """Write a run to one safetensors file, which `load` can resume on any backend.

    The file appears all at once: a crash or a full disk leaves the previous one whole. Arrays are
    written one at a time, so saving needs little memory. Leaves of `params` that are not arrays
    are left out, and so is code: `load` then needs `opt=` for a custom rule or schedule.

    Raises:
        TypeError, ValueError: If the three do not make a run, before anything is written.
    """
    path = Path(path)
    if not isinstance(opt, Optimizer):
        raise TypeError(f"save needs an optimizer after the path, found {type_name(opt)}")
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that init returned, found {type_name(state)}")
    arrays, shelf = arrays_of(flatten(params), "params"), _Shelf()
    rules = fit.rules_of(opt, arrays)
    if rules is not None:
        check_layout(state)
    is_usual = all(key in state for key in _USUAL[:3])
    usual = {key: state[key] for key in state if is_usual and key in _USUAL}
    other = {key: state[key] for key in state if key not in usual}
    manifest = Manifest(
        values.encode(opt, partial(shelf.add, "optimizer", "a hyperparameter")),
        _count(state["step"], "state['step']") if usual else None,
        _entries(arrays, usual, shelf),
        values.encode(other, partial(shelf.add, "state", "an array in the state")),
    )
    for call in values.contents(manifest.other)[1]:
        raise TypeError(f"cannot save the state: it holds a {call.name}, which is not data")
    if rules is not None and (problem := fit.misfit(rules, arrays, state)):
        hint = "Is this the state of another model or rule?"
        if rules.keys() - state["slots"].keys():
            hint += " To save a buffer that is not trained, freeze it: Groups({name: None}, ...)."
        raise ValueError(f"cannot save: {problem}. {hint}")
    metadata = {"writer": f"xpoptim {sys.modules['xpoptim'].__version__}", "run": manifest.text()}
    with atomic.replacing(path) as file:
        container.write(file, metadata, shelf.tensors)


def arrays_of(tree: Flat, argument: str) -> dict[str, Array]:
    """Return the arrays of a tree by name, and refuse what holds weights without being one."""
    arrays = {}
    for name, leaf in zip(tree.names, tree.leaves, strict=True):
        if transfer_of(leaf) is not None:
            arrays[name] = leaf
        elif may_hold_weights(leaf) or not (name or leaf is None):
            raise TypeError(
                f"{argument} must be an array or a nest of dicts, lists and tuples of arrays, "
                f"found {type_name(leaf)}" + (f" at {name!r}" if name else "")
            )
    return arrays


def may_hold_weights(leaf: Any) -> bool:
    """Tell whether passing over a leaf that is no array would lose the arrays inside it."""
    is_variable = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    is_model = hasattr(leaf, "state_dict") or hasattr(leaf, "get_weights")
    if is_variable or is_model or isinstance(leaf, MappingView | Mapping | Iterator):
        return True
    return _holds_arrays(leaf, depth=4)


def _holds_arrays(value: Any, depth: int) -> bool:
    """Look into containers and records, to a depth that also ends any cycle."""
    if transfer_of(value) is not None:
        return True
    if isinstance(value, Mapping):
        inside = list(value.values())
    elif isinstance(value, list | tuple | deque | UserList | Set):
        inside = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        inside = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        inside = list(vars(value).values()) if isinstance(value, SimpleNamespace) else []
    return depth > 0 and any(_holds_arrays(item, depth - 1) for item in inside)


class _Shelf:
    """Collects the arrays of a file, under keys that say what they are."""

    def __init__(self) -> None:
        self.tensors: dict[str, container.Tensor] = {}

    def add(self, key: str, label: str, x: Any) -> str:
        transfer = _source(x, label)
        dtype, shape = transfer.spec(x)
        if dtype not in container.DTYPES:
            raise TypeError(f"cannot save {label}: a file cannot hold {dtype}")
        key = key.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates
        while key in self.tensors:
            key += f"#{len(self.tensors)}"
        self.tensors[key] = container.Tensor(dtype, shape, partial(transfer.fetch, x))
        return key


def _source(x: Any, label: str) -> Transfer:
    transfer = transfer_of(x)
    if transfer is None:
        raise TypeError(f"{label} must be an array, found {type_name(x)}")
    if (found := transfer.refusal(x)) is not None:
        raise TypeError(f"cannot save {label}, which is {found}")
    return transfer


def _count(x: Any, label: str) -> int:
    count = x if isinstance(x, int) else _source(x, label).fetch(x).tolist()
    if type(count) is not int or not 0 <= count <= LARGEST:
        raise ValueError(f"{label} must be one integer from 0 to {LARGEST}, found {count!r}")
    return count


def _entries(arrays: dict[str, Array], state: State, shelf: _Shelf) -> dict[str, Entry]:
    slots, residuals, counts = state.get("slots", {}), state.get("residuals", {}), {}
    if not isinstance(slots, Mapping) or not all(isinstance(x, Mapping) for x in slots.values()):
        raise TypeError("state['slots'] must be a dict of dicts of arrays")
    if state:
        vector = _source(state["counts"], "state['counts']").fetch(state["counts"])
        counts = counts_by_name({**state, "counts": vector})
    entries = {}
    for name in dict.fromkeys([*arrays, *slots, *residuals]):
        if not all(isinstance(key, str) for key in (name, *slots.get(name, ()))):
            raise TypeError(f"the state must name parameters and slots by strings: see {name!r}")
        what = parameter(name)
        value = updates = held = residual = None
        if name in arrays:
            value = shelf.add(f"params/{name}", what, arrays[name])
        if name in slots:
            updates = _count(counts[name], f"the count of {what}")
            held = {
                slot: shelf.add(f"slots/{name}/{slot}", f"slot {slot!r} of {what}", x)
                for slot, x in slots[name].items()
            }
        if name in residuals:
            label = f"the rounding residual of {what}"
            residual = shelf.add(f"residuals/{name}", label, residuals[name])
        entries[name] = Entry(value, updates, held, residual)
    return entries
