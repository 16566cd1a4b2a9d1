"""From a file to a run."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xpoptim._backends import NUMPY, Backend, Host, backend_of_template
from xpoptim._checkpoint import meanings, moving, values
from xpoptim._checkpoint.container import Reader
from xpoptim._checkpoint.manifest import Entry, Manifest
from xpoptim._checkpoint.saving import arrays_of, misfit
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import rules_of
from xpoptim._rules.matrices import Axes
from xpoptim._state.layout import Record, pack
from xpoptim._state.storage import USUAL
from xpoptim._state.tree import flatten
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter, some, suggest, type_name
from xpoptim._util.typing import Array, State, Tree

_ON_HOST = np.zeros(())


def load(
    path: str | os.PathLike[str],
    *,
    like: Tree = None,
    opt: Optimizer | None = None,
    rename: Mapping[str, str] | None = None,
    permute: Mapping[str, Sequence[int]] | None = None,
) -> tuple[Optimizer, Tree, State]:
    """Read what `save` wrote and return `(opt, params, state)`. No code from the file is run.

    Args:
        like: Parameters that give the tree, the backend, the devices and the sharding. They are
            not changed. Without them, `params` is a dict of NumPy arrays by name.
        opt: The optimizer to go on with, in place of the saved one. It is needed if that one held
            code: a custom rule, or a function as a schedule or a selector.
        rename: New names by saved name.
        permute: Orders of axes, as for `permute_dims`, by new name. Slots follow their parameter.

    Raises:
        ValueError: If the file is damaged, foreign or too new, if it does not fit `like` or `opt`,
            or if a dtype would have to be narrowed.

    >>> import tempfile, numpy as np, xpoptim as xo
    >>> opt, params = xo.Adam(0.1), {"weight": np.ones((3, 2))}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/run.safetensors"
    ...     xo.save(path, opt, params, opt.init(params))
    ...     opt, params, state = xo.load(path, rename={"weight": "w"}, permute={"w": (1, 0)})
    >>> opt, state["slots"]["w"]["exp_avg"].shape
    (Adam(lr=0.1), (2, 3))
    """
    if not isinstance(opt, Optimizer | None):
        raise TypeError(f"opt must be an optimizer, found {type_name(opt)}")
    tree = flatten(like)
    templates = None if like is None else arrays_of(tree, "like")
    with Path(path).open("rb") as file:
        reader = Reader(file)
        manifest = Manifest.read(reader)
        names = moving.new_names(list(manifest.parameters), {} if rename is None else rename)
        entries = {names[old]: entry for old, entry in manifest.parameters.items()}
        axes = moving.checked_axes({} if permute is None else permute, entries, reader.tensors)
        if (rename or permute) and values.contents(manifest.other)[0]:
            raise reader.error("has arrays in its state that rename and permute cannot follow")
        rebuild = _Rebuilder(reader, manifest.optimizer, names) if opt is None else None
        if templates is not None:
            _check_template(reader, entries, axes, templates)
        params, state = _restore(reader, manifest._replace(parameters=entries), axes, templates)
        if rebuild is not None:
            opt = rebuild(lambda member: member)
            if axes and moving.muon_flips(rules_of(opt, params) or {}, params, axes):
                opt = rebuild(moving.flipped)
        reader.verify_rest()
    assert opt is not None
    rules = rules_of(opt, params) or {}
    for name, order in axes.items():
        if order != tuple(sorted(order)) and entries[name].slots:
            moving.check_slots(rules.get(name), name, params[name], state["slots"][name])
    problem = misfit(rules, params, state, "")
    if not problem and rebuild is None:
        saved = meanings.find_saved_rules(manifest.optimizer, names, params)
        problem = meanings.explain_misreading(saved, rules, params)
    if problem:
        raise reader.error(f"does not fit {type(opt).__name__}: {problem.strip()}")
    if like is not None:
        params = tree.updated(params)
    return opt, params, state


class _Rebuilder:
    """Makes the saved optimizer, for parameters with new names. It refuses early if it cannot."""

    def __init__(self, reader: Reader, data: Any, names: Mapping[str, str]) -> None:
        self._reader, self._data, self._names = reader, data, names
        keys, calls = values.contents(data)
        self._arrays = {key: reader.take(key) for key in keys}
        for call in calls:
            if call.kind == "code":
                raise reader.error(
                    f"was saved with {call.name}, which is code, and a file holds none: "
                    "pass the optimizer as load(..., opt=...)"
                )
            if (unknown := _unknown_part(call)) is not None:
                raise reader.error(
                    f"uses {unknown}, which this xpoptim lacks: upgrade to a newer one, "
                    "or pass another optimizer as load(..., opt=...)"
                )

    def __call__(self, adjust: Callable[[Any], Any]) -> Optimizer:
        def build(call: values.Recipe) -> Any:
            return adjust(moving.regrouped(call.built_in()(**call.fields), self._names))

        try:
            with self._reader.parsing():
                opt = values.decode(self._data, self._arrays.__getitem__, build)
                if not isinstance(opt, Optimizer):
                    raise TypeError("the run has no optimizer")
        except moving.UnfollowableError as error:
            raise self._reader.error(str(error)) from None
        return opt


def _unknown_part(call: values.Recipe) -> str | None:
    if call.built_in() is None:
        return f"the {call.kind} {call.name!r}"
    known = {field.name for field in dataclasses.fields(call.built_in())}
    return next((f"{call.name}'s field {key!r}" for key in call.fields if key not in known), None)


def _backend(like: Array) -> Backend:
    backend = backend_of_template(like)
    assert backend is not None
    return backend


def _check_template(
    reader: Reader,
    entries: Mapping[str, Entry],
    axes: Mapping[str, Axes],
    templates: Mapping[str, Array],
) -> None:
    saved = {name: reader.tensors[e.value] for name, e in entries.items() if e.value is not None}
    absent = [name for name in templates if name not in saved]
    unwanted = [name for name in saved if name not in templates]
    if absent or unwanted:
        parts = [f"only like has {some(absent)}"] if absent else []
        parts += [f"only the file has {some(unwanted)}"] if unwanted else []
        hint = suggest(absent[0], unwanted) if absent else ""
        cure = " rename={saved: new} maps one name to another." if absent and unwanted else ""
        raise reader.error(f"does not fit like: {', and '.join(parts)}.{hint}{cure}")
    for name, like in templates.items():
        (dtype, shape), stored = _backend(like).fetched_spec(like), saved[name]
        found = tuple(stored.shape[axis] for axis in axes.get(name, range(len(stored.shape))))
        if found != shape:
            cure = ". permute={name: axes} reorders axes" if sorted(found) == sorted(shape) else ""
            raise reader.error(
                f"does not fit like: {parameter(name)} has shape {found}, expected {shape}{cure}"
            )
        if dtype != stored.dtype and not FLOATS.get(stored.dtype, 8) < FLOATS.get(dtype, 0):
            raise reader.error(
                f"does not fit like: {parameter(name)} was saved as {stored.dtype} and like has "
                f"{dtype}. A float can be widened, but load will not narrow or convert a dtype"
            )


def _restore(
    reader: Reader,
    manifest: Manifest,
    axes: Mapping[str, Axes],
    templates: Mapping[str, Array] | None,
) -> tuple[dict[str, Array], State]:
    """Read the arrays, moving each to its device before the next is read."""
    templates = templates or {}
    anywhere = next(iter(templates.values()), _ON_HOST)

    def read(key: str, name: str) -> Host:
        x = reader.take(key)
        return x.transpose(axes[name]) if name in axes and x.shape else x

    def holder(key: str, x: Host, like: Array) -> Backend:
        backend = _backend(like)
        if not backend.holds(x.dtype.name, like):
            raise reader.error(
                f"does not fit like: {key!r} is {x.dtype.name}, which {backend.name} "
                "cannot hold there, and load will not narrow a dtype"
            )
        return backend

    def place(key: str, x: Host, like: Array) -> Array:
        return holder(key, x, like).put(x, like)

    params, records, residuals = {}, {}, {}
    for name, entry in manifest.parameters.items():
        like = templates.get(name, anywhere)
        residual = None if entry.residual is None else read(entry.residual, name)
        doubled = False
        if entry.value is not None:
            value = read(entry.value, name)
            dtype = _backend(like).fetched_spec(like)[0] if name in templates else value.dtype.name
            if dtype != value.dtype.name:
                # A wider parameter has room for its residual, and is computed in its own dtype.
                if residual is not None and residual.shape == value.shape:
                    if residual.dtype.name == "int8":
                        residual = USUAL.residual(value, residual)
                    value, residual = value.astype(NUMPY.dtype(dtype)) + residual, None
                value, doubled = np.asarray(value, NUMPY.dtype(dtype)), dtype == "float64"
            params[name] = holder(entry.value, value, like).put_parameter(value, like)
        if entry.slots is not None and entry.updates is not None:
            records[name] = Record(entry.updates, {})
            for slot, x in moving.slots(entry.slots, reader.take, axes.get(name)):
                x = x.astype("float64") if doubled and x.dtype.name == "float32" else x
                records[name].slots[slot] = place(entry.slots[slot], x, like)
        if entry.residual is not None and residual is not None:
            residuals[name] = place(entry.residual, residual, like)

    state = values.decode(manifest.other, lambda key: place(key, reader.take(key), anywhere), str)
    if manifest.step is not None:
        state = pack(manifest.step, records, list(params.values())) | state
        state |= {"residuals": residuals} if residuals else {}
    return params, state
