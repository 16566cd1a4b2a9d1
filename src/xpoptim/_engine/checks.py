"""Validation of all that stays the same while a plan fits: types, shapes, dtypes and devices."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from xpoptim._backends import NUMPY, Backend, backend_of, describe, require_array
from xpoptim._ir import rewrite
from xpoptim._ir.formula import trace_formula
from xpoptim._ir.graph import Graph
from xpoptim._ir.sums import UnknownSumsError
from xpoptim._state.layout import Record
from xpoptim._state.schema import GROW, Schema, check_parameter, fit, schema
from xpoptim._targets.job import Job, Leaf
from xpoptim._util.cache import Cache
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Spec

_KINDS = Cache(1 << 16)


def checked_leaf(
    name: str, index: int, located: Record | None, job: Job, schemas: dict[Hashable, Schema]
) -> Leaf:
    """Validate a parameter with its gradient and its state.

    Args:
        located: Its record, with positions in the job in place of the count and the arrays.
        schemas: Those found so far for this job, since finding one may allocate its slots.
    """
    param, formula = job.arrays[index], job.formulas[job.choices[index]]
    backend = check_parameter(name, param)
    if (key := (formula.key, backend.spec(param))) not in schemas:
        schemas[key] = schema(formula, name, param)
    wanted = schemas[key]
    fit(wanted, name, located and located.map(job.arrays.__getitem__), advice=GROW)
    assert located is not None
    wanted = wanted.as_in(located.slots)
    positions = [index, len(job.choices) + index, *map(located.slots.__getitem__, wanted.slots)]
    positions += [] if located.residual is None else [located.residual]
    arrays = [job.arrays[position] for position in positions]
    backend = _library(backend, [*arrays, *formula.scalars])
    size, slot_names = math.prod(wanted.param[1]), tuple(wanted.slots)
    leaf = Leaf(name, index, located.updates, size, backend, slot_names, tuple(positions))
    specs = _checked_specs(leaf, job)
    _check_scalars(leaf, job)
    device = backend.has_float64(param), backend.prefers_float16(param)
    graph = trace_formula(formula, slot_names, specs, job.mode == "delta", backend, *device)
    if isinstance(graph, Graph) and graph.unknown:
        raise UnknownSumsError(graph.unknown)
    if isinstance(graph, Graph) and job.inplace and index not in job.sparse:
        graph = rewrite.in_place(graph)
    kind = _KINDS.get((slot_names, describe(arrays)), object)
    return replace(
        leaf, kind=kind, graph=graph, outputs=formula.outputs(len(slot_names), len(arrays))
    )


def _library(backend: Backend, operands: Sequence[Any]) -> Backend:
    """Choose the backend to compute with: autograd's boxes may turn up among NumPy's arrays."""
    others = filter(None, map(backend_of, operands))
    return next((b for b in others if b.wraps_numpy), backend) if backend is NUMPY else backend


def _checked_specs(leaf: Leaf, job: Job) -> tuple[Spec, ...]:
    """Check a leaf's arrays, and return their specs with a sparse gradient taken as dense."""
    param, specs = job.arrays[leaf.index], []
    for position in leaf.arrays:
        x, label, is_grad = job.arrays[position], leaf.label(position), position == leaf.arrays[1]
        backend = require_array(x, label)
        restored = leaf.backend.wraps_numpy or (leaf.backend.takes_numpy and not is_grad)
        if backend is not leaf.backend and not (backend is NUMPY and restored):
            raise TypeError(f"{label} is a {backend.name} array, expected {leaf.backend.name}")
        if backend is leaf.backend and not backend.same_place(x, param):
            raise ValueError(f"{label} is on {x.device}, expected {param.device}")
        specs.append(backend.spec(x))
        if is_grad and not backend.is_real(x):
            raise TypeError(f"{label} is {specs[1][0]}, expected {specs[0][0]}")
        if is_grad and leaf.index in job.sparse:
            specs[1] = (leaf.backend.working_dtype(param), specs[0][1])
        elif is_grad and specs[1][1] != specs[0][1]:
            raise ValueError(f"{label} has shape {specs[1][1]}, expected {specs[0][1]}")
    return tuple(specs)


def _check_scalars(leaf: Leaf, job: Job) -> None:
    for backend in map(backend_of, job.formula(leaf).scalars):
        if backend is not None and backend is not leaf.backend:
            raise TypeError(
                f"a hyperparameter is a {backend.name} array that is traced or on a device, "
                f"but {parameter(leaf.name)} is a {leaf.backend.name} array"
            )


def write_refusal(x: Array, label: str) -> str | None:
    """Say why an in-place step cannot overwrite `x`, an array of a mutable kind, if it cannot."""
    backend = require_array(x, label)
    if (layout := backend.layout(x)) is not None and layout.repeats():
        return f"cannot update in place: elements of {label} share memory"
    problem = backend.write_refusal(x)
    return problem and f"cannot update in place: {label} {problem}"
