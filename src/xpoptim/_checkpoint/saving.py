"""From a run to a file."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from xpoptim._backends import Backend, backend_of_template
from xpoptim._checkpoint import atomic, container, values
from xpoptim._checkpoint.manifest import Entry, Manifest
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, is_made_of_rules, rules_of, slots_of
from xpoptim._models.contents import guess_forms, read_contents
from xpoptim._models.forms import Form
from xpoptim._models.walk import find_framework
from xpoptim._state.layout import Record, check_keys, unpack
from xpoptim._state.schema import fit
from xpoptim._state.tree import Flat, may_hold_weights
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, State, Tree

_USUAL = ("step", "slots", "counts", "residuals")


def save(path: str | os.PathLike[str], opt: Optimizer, params: Tree, state: State) -> None:
    """Write a run to one safetensors file, which `load` can resume on any backend.

    The file appears all at once: a crash or a full disk leaves the previous one whole. Arrays are
    written one at a time, so saving needs little memory. Leaves of `params` that are not arrays
    are left out, and so is code: `load` then needs `opt=` for a custom rule or schedule.

    Args:
        params: A tree of arrays, or a torch, Keras, Flax NNX or MLX model. With a model, or with
            what `adopt` returns, its buffers and its layouts are written too.

    Raises:
        TypeError, ValueError: If the three do not make a run, before anything is written.
    """
    path = Path(path)
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"save needs an optimizer after the path, found {type_name(opt)}. For a framework's "
            "optimizer, use its adapter's adopt, as in xo.save(path, *adopt(model, optimizer))"
        )
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that init returned, found {type_name(state)}")
    if find_framework(params) == "keras" and opt._has_eval_weights():
        raise TypeError(
            "after fit, this Keras model holds the weights to evaluate, and the run needs the "
            "others: save what xpoptim.adapters.keras.adopt returns"
        )
    tree, forms = read_contents(params)
    # A tied weight is written once, and its form has its other names.
    arrays = {
        n: x for n, x in arrays_of(tree, "params").items() if not (forms and forms[n].tied_to)
    }
    if is_made_of_rules(opt):
        check_keys(state)
    buffers, shelf = list_untrained(forms, state.get("slots", ())), _Shelf()
    rules = rules_of(opt, {name: x for name, x in arrays.items() if name not in buffers})
    is_usual = all(key in state for key in _USUAL[:3])
    usual = {key: state[key] for key in state if is_usual and key in _USUAL}
    other = {key: state[key] for key in state if key not in usual}
    for key in ("step", "counts") if usual else ():
        if type(x := usual[key]) is not int:
            usual[key] = _source(x, f"state[{key!r}]").fetch(x)
    step, records = unpack(usual) if usual else (None, {})
    # MLX has torch's names, so once its arrays are in a file, nothing tells how a kernel lies.
    is_mlx_tree = not forms and any(is_a(x, "mlx.core.array") for x in arrays.values())
    manifest = Manifest(
        values.encode(opt, partial(shelf.add, "optimizer", "a hyperparameter")),
        step,
        _entries(arrays, records, usual.get("residuals", {}), shelf),
        values.encode(other, partial(shelf.add, "state", "an array in the state")),
        forms,
        guess_forms(arrays) if is_mlx_tree else None,
    )
    for call in values.contents(manifest.other)[1]:
        raise TypeError(f"cannot save the state: it holds a {call.name}, which is not data")
    advice = "Is this the state of another model or rule?"
    if rules is not None and rules.keys() - records.keys():
        advice += " To save buffers, pass the model, or freeze them: Groups({name: None}, ...)."
    if problem := misfit(rules or {}, arrays, usual, advice):
        raise ValueError(f"cannot save: {problem}")
    metadata = {"writer": f"xpoptim {sys.modules['xpoptim'].__version__}"} | manifest.write()
    with atomic.replacing(path) as file:
        container.write(file, metadata, shelf.tensors)


def list_untrained(forms: Mapping[str, Form] | None, stateful: Iterable[str]) -> set[str]:
    """Name the arrays that a model does not train, and that its optimizer so knows nothing of."""
    return {name for name, form in (forms or {}).items() if form.use != "trained"} - set(stateful)


def misfit(
    rules: Mapping[str, Rule], params: Mapping[str, Array], state: State, advice: str
) -> str:
    """Say why a step would refuse this state, if it would."""
    step, records = unpack(state, wait=True) if rules and "slots" in state else (0, {})
    for name, rule in rules.items():
        wanted = slots_of(rule, name, params[name], step)
        try:
            fit(wanted, name, records.get(name), advice=advice)
        except ValueError as error:
            return str(error)
    return ""


def arrays_of(tree: Flat, argument: str) -> dict[str, Array]:
    """Return the arrays of a tree by name, and refuse what holds weights without being one."""
    arrays = {}
    for name, leaf in zip(tree.names, tree.leaves, strict=True):
        if backend_of_template(leaf) is not None:
            arrays[name] = leaf
        elif may_hold_weights(leaf) or not (name or leaf is None):
            raise TypeError(
                f"{argument} must be an array or a nest of dicts, lists and tuples of arrays, "
                f"found {type_name(leaf)}" + (f" at {name!r}" if name else "")
            )
    return arrays


class _Shelf:
    """Collects the arrays of a file, under keys that say what they are."""

    def __init__(self) -> None:
        self.tensors: dict[str, container.Tensor] = {}

    def add(self, key: str, label: str, x: Any) -> str:
        backend = _source(x, label)
        dtype, shape = backend.fetched_spec(x)
        if dtype not in container.DTYPES:
            raise TypeError(f"cannot save {label}: a file cannot hold {dtype}")
        key = key.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates
        while key in self.tensors:
            key += f"#{len(self.tensors)}"
        self.tensors[key] = container.Tensor(dtype, shape, partial(backend.fetch, x))
        return key


def _source(x: Any, label: str) -> Backend:
    backend = backend_of_template(x)
    if backend is None:
        raise TypeError(f"{label} must be an array, found {type_name(x)}")
    if (found := backend.fetch_refusal(x)) is not None:
        raise TypeError(f"cannot save {label}, which is {found}")
    return backend


def _entries(
    arrays: dict[str, Array],
    records: dict[str, Record],
    residuals: Mapping[str, Array],
    shelf: _Shelf,
) -> dict[str, Entry]:
    slots = {name: record.slots for name, record in records.items()}
    entries = {}
    for name in dict.fromkeys([*arrays, *slots, *residuals]):
        if not all(isinstance(key, str) for key in (name, *slots.get(name, ()))):
            raise TypeError(f"the state must name parameters and slots by strings: see {name!r}")
        what = parameter(name)
        value = updates = held = residual = None
        if name in arrays:
            value = shelf.add(f"params/{name}", what, arrays[name])
        if name in slots:
            updates = records[name].updates
            held = {
                slot: shelf.add(f"slots/{name}/{slot}", f"slot {slot!r} of {what}", x)
                for slot, x in slots[name].items()
            }
        if name in residuals:
            label = f"the rounding residual of {what}"
            residual = shelf.add(f"residuals/{name}", label, residuals[name])
        entries[name] = Entry(value, updates, held, residual)
    return entries
