"""torch on any device: one `torch._foreach_*` call for each operation on many tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from xpoptim._backends.torch import TORCH
from xpoptim._compat import torch as private
from xpoptim._ir.graph import REDUCTIONS
from xpoptim._ir.passes import Pass
from xpoptim._targets.foreach import lower
from xpoptim._targets.foreach.lower import Instruction, Operand, Program, Uniform
from xpoptim._targets.foreach.runner import Columns, DeviceRunner, Uniforms
from xpoptim._targets.job import Job, Leaf, Refusal, Route, kernel_of, passes_of
from xpoptim._targets.refusals import broadcast_refusal, kernel_refusal
from xpoptim._util.typing import Array, Shape

BATCH_ELEMENTS = 1 << 25
"""The size of a temporary, unless one parameter alone is larger."""


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    if job.fuse != "foreach" and "cpu" in TORCH.targets(leaf.take(job)):
        return Refusal("on a CPU it is taken only if it is asked for", is_routine=True)
    if refused := kernel_refusal(leaf, job) or broadcast_refusal(leaf, job):
        return refused
    if leaf.traced.has_integers:
        return Refusal("8-bit storage and stochastic rounding have no foreach form")
    return Route(Foreach, "foreach", summary(leaf), kernel_of(leaf, job))


def summary(leaf: Leaf) -> str:
    return f"torch._foreach_* calls on batches of tensors, in {passes_of(leaf)}"


class _Geometry(NamedTuple):
    """A shape, and the strides of a dense tensor in a parameter's memory order."""

    shape: Shape
    strides: tuple[int, ...]


class _Batch(NamedTuple):
    """Parameters of one cohort that go through a program together.

    Attributes:
        members: Their positions among the runner's, with equal geometries side by side.
        geometries: Each geometry, and the part of `members` that has it.
    """

    cohort: int
    members: list[int]
    geometries: list[tuple[_Geometry, slice]]

    def of(self, items: Sequence[Any]) -> list[Any]:
        return list(map(items.__getitem__, self.members))


class Foreach(DeviceRunner):
    """Takes tensors with any strides. torch batches its launches where those agree."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        super().__init__(leaves, job)
        self._geometries = [_geometry_of(job.arrays[leaf.index]) for leaf in leaves]
        self._conditions = lower.conditions(self.graph)
        self._in_step = list(_batches(self._geometries, [0] * len(leaves)))

    def _computing(self, like: Array) -> AbstractContextManager[Any]:
        return torch.inference_mode()  # it may write to tensors made in either mode

    def _new_like(self, arrays: list[Array]) -> list[Array]:
        return list(private.foreach_mul(arrays, 1.0))  # copies, since a program works in place

    def _programs(
        self, work: Pass, sources: Columns, uniforms: Uniforms
    ) -> Iterator[tuple[Program, "_Machine"]]:
        batches = self._in_step
        if uniforms.cohort_count > 1:
            batches = list(_batches(self._geometries, uniforms.cohorts.tolist()))
        items: dict[Uniform, Sequence[Array]] = {}
        for batch in batches:
            outcomes = tuple(
                node in work.uniform and bool(uniforms.number(node, "bool", batch.cohort))
                for node in self._conditions
            )
            program = lower.program_for(self.graph, work, outcomes)
            machine = _Machine(batch, uniforms, items, sources[0][0].device)
            machine.values.update((name, batch.of(sources[at])) for name, at in program.inputs)
            yield program, machine
            machine.values.clear()

    def _reduce(self, work: Pass, sources: Columns, uniforms: Uniforms) -> list[Array]:
        found: list[dict[int, Array]] = [{} for _ in work.reductions]
        for program, machine in self._programs(work, sources, uniforms):
            machine.run(program)
            for totals, name in zip(found, program.totals, strict=True):
                totals.update(zip(machine.batch.members, machine.values[name], strict=True))
        return [torch.stack([totals[i] for i in range(len(totals))]) for totals in found]

    def _write(self, work: Pass, sources: Columns, targets: Columns, uniforms: Uniforms) -> None:
        for program, machine in self._programs(work, sources | targets, uniforms):
            machine.run(program)
            for array, name in program.copies:
                private.foreach_copy(machine.batch.of(targets[array]), machine.values[name])
        for array, index in self.graph.outputs:
            if not (node := self.graph.nodes[index]).axes:
                private.foreach_copy(targets[array], uniforms.vector(index, node.dtype).unbind())


def _geometry_of(x: Array) -> _Geometry:
    strides, step = [0] * x.ndim, 1
    for axis in sorted(range(x.ndim), key=lambda axis: (x.stride(axis), -axis)):
        strides[axis], step = step, step * max(x.shape[axis], 1)
    return _Geometry(tuple(x.shape), tuple(strides))


def _batches(geometries: Sequence[_Geometry], cohorts: Sequence[int]) -> Iterator[_Batch]:
    filling: dict[_Geometry, list[int]] = defaultdict(list)
    cohort = filled = 0
    for member in sorted(range(len(geometries)), key=lambda i: (cohorts[i], geometries[i])):
        size = math.prod(geometries[member].shape)
        if filling and (cohorts[member] != cohort or filled + size > BATCH_ELEMENTS):
            yield _batch(cohort, filling)
            filling, filled = defaultdict(list), 0
        filling[geometries[member]].append(member)
        cohort, filled = cohorts[member], filled + size
    yield _batch(cohort, filling)


def _batch(cohort: int, by_geometry: dict[_Geometry, list[int]]) -> _Batch:
    batch = _Batch(cohort, [], [])
    for geometry, members in by_geometry.items():
        batch.geometries.append(
            (geometry, slice(len(batch.members), len(batch.members) + len(members)))
        )
        batch.members.extend(members)
    return batch


class _Machine:
    """Runs a program on one batch.

    What has no foreach form is done once for each shape, on the stack of the tensors that have it.
    """

    def __init__(
        self, batch: _Batch, uniforms: Uniforms, items: dict[Uniform, Sequence[Array]], device: Any
    ) -> None:
        self.batch = batch
        self.values: dict[int, list[Array]] = {}
        self._uniforms = uniforms
        self._items = items
        self._device = device

    def run(self, program: Program) -> None:
        for instruction in program.instructions:
            perform = getattr(self, f"_{instruction.kind}")
            result = perform(instruction, *map(self._operand, instruction.operands))
            self.values[instruction.result] = result
            for name in instruction.last_uses:
                del self.values[name]

    def _operand(self, operand: Operand) -> Any:
        """Return a Python number, or a list with a tensor for each member."""
        if not isinstance(operand, Uniform):
            return self.values[operand] if isinstance(operand, int) else operand
        node, dtype, negated = operand
        if self._uniforms.is_on_cpu(node):
            number = self._uniforms.number(node, dtype, self.batch.cohort).item()
            return -number if negated else number
        if operand not in self._items:
            self._items[operand] = self._uniforms.vector(node, dtype).unbind()
        return self.batch.of(self._items[operand])

    def _foreach(self, instruction: Instruction, *operands: Any) -> list[Array]:
        options = {}
        if instruction.factor is not None:
            keyword = "alpha" if instruction.op == "add" else "value"
            options[keyword] = self._operand(instruction.factor)
        function = private.find_foreach(instruction.op, instruction.overwrites)
        result = function(*operands, **options)
        return list(operands[0] if instruction.overwrites else result)

    def _convert(self, instruction: Instruction, source: Any) -> list[Array]:
        results: list[Array] = []
        for (shape, strides), part in self.batch.geometries:
            stack = torch.empty_strided(
                (part.stop - part.start, *shape),
                (math.prod(shape), *strides),
                dtype=TORCH.dtype(instruction.dtype),
                device=self._device,
            )
            results += (stack if isinstance(source, list) else stack.fill_(source)).unbind()
        if isinstance(source, list):
            private.foreach_copy(results, source)
        return results

    def _stacked(self, instruction: Instruction, *operands: Any) -> list[Array]:
        function, results = TORCH.function(instruction.op), []
        given = [
            x if isinstance(x, list) else self._constant(x, spec)
            for x, spec in zip(operands, instruction.operands, strict=True)
        ]
        for geometry, part in self.batch.geometries:
            stacks = (_stack(x[part], geometry) if isinstance(x, list) else x for x in given)
            results += function(*stacks).unbind()
        return results

    def _constant(self, number: float, spec: Operand) -> Array:
        assert isinstance(spec, Uniform)
        return torch.full((), number, dtype=TORCH.dtype(spec.dtype), device=self._device)

    def _reduce(self, instruction: Instruction, tensors: list[Array]) -> list[Array]:
        op, dtype = instruction.op, TORCH.dtype(self._uniforms.dtype)
        if op == "sum_of_squares":
            norms = private.foreach_norm(tensors, 2, dtype=dtype)
            return list(private.foreach_mul(norms, norms))
        results: list[Array] = []
        for geometry, part in self.batch.geometries:
            rows = _stack(tensors[part], geometry).reshape(
                part.stop - part.start, math.prod(geometry.shape)
            )
            if 0 in geometry.shape:
                totals = rows.new_full(rows.shape[:1], REDUCTIONS[op][1])
            else:
                totals = rows.sum(1, dtype=dtype) if op == "sum" else getattr(rows, f"a{op}")(1)
            results += totals.to(dtype).unbind()
        return results


def _stack(tensors: list[Array], geometry: _Geometry) -> Array:
    """Stack tensors of one geometry, or 0-d tensors so that they broadcast against such a stack."""
    stack = torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
    return stack if tensors[0].ndim else stack.reshape(len(tensors), *(1 for _ in geometry.shape))
