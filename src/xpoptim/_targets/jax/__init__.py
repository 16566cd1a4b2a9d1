"""The eager path under `jax.jit`, with scalars as inputs so that new values never recompile."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._backends.jax import JAX, is_traced
from xpoptim._ir.formula import explain_unsteady
from xpoptim._targets.jax.dealing import find_mesh
from xpoptim._targets.jax.flat import is_better_flat
from xpoptim._targets.jax.program import Member, Program
from xpoptim._targets.jax.shortcut import make_shortcut
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route, Runner, Shortcut, in_turn
from xpoptim._targets.refusals import fusion_refusal
from xpoptim._util.cache import Cache
from xpoptim._util.lists import picker
from xpoptim._util.typing import Array, Tree

_BUNDLE = 8  # parameters in one call, for a choice of them that will not come again

# From so many parameters on, compiling each of them takes seconds. Like ones then share a program.
_MANY_IN_8_BITS = 16  # of any kinds
_MANY_ALIKE, _MANY_ALIKE_WITH_PRODUCTS = 512, 64  # a bundle is an eighth of that

_SHARED = Cache(1 << 12)


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    if job.formula(leaf).unsteady:
        return Refusal(explain_unsteady(job.formula(leaf)))
    place = JAX.place(leaf.take(job))
    return fusion_refusal(job) or Route(_build, "jit", "compiled by jax.jit", place, True)


def _build(leaves: Sequence[Leaf], job: Job) -> Runner:
    alike: dict[Hashable, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        alike[job.choices[leaf.index], leaf.kind].append(leaf)
    kinds = list(alike.values())
    if not job.recurs:
        return Bundled(kinds, job, [_cut_for_any_choice(len(kind)) for kind in kinds])
    if any(map(is_traced, job.arrays)):
        return Jitted(leaves, job)
    cuts = _cut_to_compile_sooner(kinds, job)
    return Bundled(kinds, job, cuts) if any(cuts) else Jitted(leaves, job)


def _cut_for_any_choice(count: int) -> list[int]:
    return [_BUNDLE] * (count // _BUNDLE) + [1] * (count % _BUNDLE)


def _cut_to_compile_sooner(kinds: Sequence[Sequence[Leaf]], job: Job) -> list[list[int]]:
    narrow = sum(len(kind) for kind in kinds if _has_blocks(kind[0]) and not _multiplies(kind[0]))

    def cut(leaf: Leaf, count: int) -> list[int]:
        if _multiplies(leaf):
            if find_mesh(job.arrays[leaf.index], count) is not None:  # which deals them all out
                return []
            return _cut_if_many(count, _MANY_ALIKE_WITH_PRODUCTS)
        if _has_blocks(leaf) and narrow >= _MANY_IN_8_BITS:
            size = next(size for size in (4, 3, 2, 1) if not count % size)
            return [size] * (count // size)
        return _cut_if_many(count, _MANY_ALIKE)

    return [cut(kind[0], len(kind)) for kind in kinds]


def _cut_if_many(count: int, many: int) -> list[int]:
    size = many // 8
    return [size] * (count // size) if count >= many else []


def _has_blocks(leaf: Leaf) -> bool:
    return not isinstance(leaf.graph, str) and leaf.graph.has_blocks


def _multiplies(leaf: Leaf) -> bool:
    return not isinstance(leaf.graph, str) and leaf.graph.multiplies


def _make_member(leaf: Leaf, job: Job, formula: int, row: int) -> Member:
    size = len(leaf.arrays) - 1
    return Member(formula, leaf.slot_names, size, row, _multiplies(leaf), is_better_flat(leaf, job))


class Jitted(Runner):
    """One call for leaves that share their devices. It nests in a user's own transformation.

    It advances the counters too, which saves a compilation and a dispatch, unless that would tie
    them to some parameters' devices.
    """

    def __init__(self, leaves: Sequence[Leaf], job: Job, program: Program | None = None) -> None:
        self._written = [position for leaf in leaves for position in leaf.written]
        self._pick_held = picker([p for leaf in leaves for p in (leaf.index, *leaf.arrays[2:])])
        self._grads = [leaf.arrays[1] for leaf in leaves]
        self._pick_grads = picker(self._grads)
        choices = [job.choices[leaf.index] for leaf in leaves]
        self._pick_formulas = picker(distinct := list(dict.fromkeys(choices)))
        rows = [leaf.count for leaf in leaves]
        self.advances_counters = (
            job.recurs
            and job.skip is None
            and len(leaves) == len(job.counters[1])
            and all(job.formulas[choice].is_counted for choice in distinct)
            and all(backend_of(x) is JAX for x in job.counters)
            and not JAX.place([*(x for leaf in leaves for x in leaf.take(job)), *job.counters])
        )
        self._rows = None if self.advances_counters else np.array(rows, np.int32)
        if program is None:
            local = dict(zip(distinct, range(len(distinct)), strict=True))
            order = rows if self.advances_counters else range(len(rows))
            members = [
                _make_member(leaf, job, local[choice], row)
                for leaf, choice, row in zip(leaves, choices, order, strict=True)
            ]
            blank = np.zeros(len(job.counters[1]), np.int32)
            program = Program(members, job.mode, *self._arguments(job, blank))
        self.program = program

    def _arguments(self, job: Job, counts: object) -> tuple[Any, ...]:
        return (
            self._pick_formulas(job.formulas),
            self._pick_held(job.arrays),
            self._pick_grads(job.arrays),
            job.counters if self.advances_counters else [counts, self._rows],
        )

    def prepare(self, job: Job) -> Commit:
        run = self.program.prepare(*self._arguments(job, job.counts))

        def commit() -> None:
            new, counters = run()
            job.results.update(zip(self._written, new, strict=True))
            job.counters = counters or job.counters

        return commit

    def make_shortcut(self, arrays: Sequence[Array], nest: Tree) -> Shortcut | None:
        return make_shortcut(self.program, self._written, self._grads, arrays, nest)


class Bundled(Runner):
    """Calls on a few like parameters each, which share their programs.

    Args:
        cuts: The sizes of the bundles of each kind. What they leave over goes in one more call.
    """

    def __init__(self, kinds: Sequence[list[Leaf]], job: Job, cuts: Sequence[list[int]]) -> None:
        self._calls = []
        for members, sizes in zip(kinds, cuts, strict=True):
            kind = (job.formula(members[0]).key, members[0].kind, job.mode, JAX.modes())
            for size in sizes:
                bundle = [members.pop() for _ in range(size)]
                program = _SHARED.get((kind, size), lambda: Jitted(bundle, job).program)  # noqa: B023
                self._calls.append(Jitted(bundle, job, program))
        if others := [leaf for members in kinds for leaf in members]:
            self._calls.append(Jitted(others, job))

    def prepare(self, job: Job) -> Commit:
        return in_turn([call.prepare(job) for call in self._calls])
