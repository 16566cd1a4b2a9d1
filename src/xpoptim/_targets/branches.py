"""A rule with `cond`: each step goes to another target with only the branches that it takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xpoptim._backends import NUMPY
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._ir import rewrite
from xpoptim._ir.graph import Graph
from xpoptim._targets import choose
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route, Runner, in_turn
from xpoptim._targets.refusals import graph_refusal
from xpoptim._util.cache import Cache

Outcomes = tuple[tuple[int, bool], ...]


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    graph = leaf.graph
    if isinstance(graph, str) or "cond" not in graph.ops:
        return Refusal("it has no branch that was traced", is_routine=True)
    if refused := graph_refusal(leaf, job, on_device=True):
        return refused._replace(is_routine=True)  # the targets that follow give their own reasons
    known = _predicates(graph, leaf, job)
    others = [node for node in graph.nodes if node.op == "cond" and node.args[0] not in known]
    # Computing both branches costs a kernel little, but would cost the library a decomposition.
    if others and (
        "call" in graph.ops or any(x.dtype not in ("float32", "float64") for x in others)
    ):
        return Refusal("a branch must be decided on the arrays", is_routine=True)
    sample = _route(leaf, job, tuple((predicate, True) for predicate in known))[1]
    if sample.path in ("eager", "gathered"):  # it runs the rule's own code
        return sample
    reason = sample.reason + ", for the branch that a step takes" * bool(known)
    return Route(Branches, sample.path, reason, (graph, sample))


def _predicates(graph: Graph, leaf: Leaf, job: Job) -> list[int]:
    """List those that Python can decide before a kernel runs."""
    scalars, is_known = job.formula(leaf).scalars, rewrite.without_arrays(graph)
    for index, node in enumerate(graph.nodes):
        if node.op == "scalar":
            is_known[index] = type(scalars[node.value]) is float
        elif node.op in ("count", "size"):
            is_known[index] = node.op == "count" and job.counts_on_cpu
        elif is_known[index]:
            is_known[index] = all(is_known[arg] for arg in node.args)
    return sorted({x.args[0] for x in graph.nodes if x.op == "cond" and is_known[x.args[0]]})


def _route(leaf: Leaf, job: Job, outcomes: Outcomes) -> tuple[Leaf, Route]:
    graph = rewrite.decide_branches(leaf.traced, outcomes)
    leaf = replace(leaf, graph=rewrite.in_place(graph) if job.inplace else graph)
    found = choose(leaf, job)
    assert found is not None
    return leaf, found


class Branches(Runner):
    """The leaves share a formula and a graph, but their counts may send them different ways."""

    def __init__(self, leaves: Sequence[Leaf], job: Job) -> None:
        self._leaves, self._graph = leaves, leaves[0].traced
        self._address_indices = job.address_indices
        self._predicates = _predicates(self._graph, leaves[0], job)
        self._counts = np.array([leaf.count for leaf in leaves])
        self._runners = Cache(0)

    def _outcomes(self, job: Job) -> tuple[Outcomes, ...]:
        if not self._predicates:
            return ((),) * len(self._leaves)
        xp, counts = EagerNamespace(NUMPY, None, "float64"), job.counts[self._counts].tolist()
        scalars = [
            xp.number(x) if type(x) is float else x for x in job.formula(self._leaves[0]).scalars
        ]
        found = {}
        for count in set(counts):
            given = self._graph.given(scalars, t=xp.number(count))
            with np.errstate(all="ignore"):
                taken = map(bool, self._graph.evaluate(xp, given, self._predicates))
            found[count] = tuple(zip(self._predicates, taken, strict=True))
        return tuple(map(found.__getitem__, counts))

    def _build(self, outcomes: Sequence[Outcomes], job: Job) -> list[Runner]:
        job, batches = replace(job, address_indices=self._address_indices), defaultdict(list)
        for leaf, own in zip(self._leaves, outcomes, strict=True):
            leaf, found = _route(leaf, job, own)
            batches[found].append(leaf)
        return [found.build(leaves, job) for found, leaves in batches.items()]

    def prepare(self, job: Job) -> Commit:
        outcomes = self._outcomes(job)
        runners = self._runners.get(outcomes, lambda: self._build(outcomes, job))
        return in_turn([runner.prepare(job) for runner in runners])
