"""Stepping one process's share of a model as if that process had it all."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from xpoptim._backends import require_array
from xpoptim._compose.clipping import measure_norm
from xpoptim._core.clips import Clip
from xpoptim._core.complex import ComplexStepper, viewed
from xpoptim._core.fingerprint import is_ours
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.stepper import Arrays, PartOfModelError, RuleStepper
from xpoptim._engine import Selection
from xpoptim._engine.peers import Peers, once_coupled
from xpoptim._ir.formula import Formula, trace_formula, traced_slots
from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._state.storage import USUAL
from xpoptim._targets.job import Job
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array
from xpoptim.host._member import Member

T = TypeVar("T")


def may_tie_parameters(opt: Optimizer) -> bool:
    """Tell whether one parameter's step may depend on another's, so that `Peers` are needed."""
    return any(
        x._clips_together
        or x._takes_any_change()
        or getattr(x, "shared_slots", ())
        or not is_ours(type(x))  # only a step shows whether it calls `model_sum`
        for x in opt._walk()
    )


def sums_over_model(rule: Any, rank: int) -> bool:
    """Tell whether a rule has shared slots or calls `model_sum`, which only a step shows."""
    if not may_tie_parameters(rule):
        return False
    stepper, probe = RuleStepper(("",), USUAL), [np.ones((2,) * rank)]
    stepper.is_part = True
    try:
        stepper.assign(rule, probe, [rule])
        stepper.step(probe, probe, stepper.init(probe), "pure")
    except PartOfModelError:
        return True
    except (TypeError, ValueError):  # it is written for other arrays, and its own step will tell
        return False
    return False


def steps_pieces_alike(member: Member) -> bool:
    """Tell whether a rule does to each flat piece of a parameter what it does to the whole."""
    rule, param = viewed(member.rule, member.name, member.param)
    formula, backend = rule._template.at(0), require_array(param, parameter(member.name))

    def trace(shape: tuple[int, ...]) -> Graph | str:
        spec = backend.dtype_name(param), shape
        if isinstance(slots := traced_slots(formula, spec, backend), str):
            return slots
        specs = (spec, spec, *slots.specs.values())
        return trace_formula(formula, tuple(slots.specs), specs, dtypes=backend)

    # A complex piece keeps its axis of pairs. Two lengths show a rule that reads the shape.
    pair = tuple(param.shape[member.param.ndim :])
    whole, *pieces = map(trace, [tuple(param.shape) or (1,), (3, *pair), (5, *pair)])
    return isinstance(whole, Graph) and _is_pointwise(whole) and pieces == [whole, whole]


def _is_pointwise(graph: Graph) -> bool:
    """Tell whether elements meet only in sums over the model, to which any piece can add."""
    terms = {node.args[0] for node in graph.nodes if node.op == "model"}
    for index, node in enumerate(graph.nodes):
        reduces = node.op in REDUCTIONS and index not in terms
        if reduces or node.op == "call" or node.axes > 0 or graph.inputs["size"] in node.args:
            return False
    return True


class DividedStepper(ComplexStepper):
    """Shares every norm and every sum over the model with `peers`."""

    def __init__(self, peers: Peers, *args: Any) -> None:
        super().__init__(*args)
        self._peers = peers

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        super().assign(opt, [x if x is None else self._peers.outline(x) for x in params], rules)
        # Even with no clip of its own, this process has to answer the others.
        outermost = self._clips[0].positions if self._clips else ()
        self._clips = [cast(Clip, _JointClips(self._peers, self._clips, outermost))]

    def _judge(self, grads: Arrays, held: Arrays) -> tuple[Any, Any, Arrays]:
        # A process that has yet to step a parameter has no history, so it must hear the verdict.
        norm = _join_norms(self._peers.gather(float(measure_norm(self.names, grads))))
        skip, new = self._guard.decide(norm, held) if self._guard and held else (False, [])
        return norm, any(self._peers.gather(skip)), new

    def _once_coupled(
        self, job: Job, use: Callable[[Job, Selection], T], selection: Selection | None
    ) -> T:
        def attempt() -> T:
            return use(job, self._plan.select(job))

        return once_coupled(self._peers, self._plan, job, self._choices, attempt)


def _join_norms(parts: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, parts)) else math.hypot(*parts)  # which hides a NaN


class _JointClips(NamedTuple):
    """Runs as one `Clip` does. All norms at one depth of the nest take one exchange."""

    peers: Peers
    clips: Sequence[Clip]
    positions: Sequence[int]

    def run(
        self,
        names: Sequence[str],
        grads: Arrays,
        step: Array,
        formulas: list[Formula],
        scale: Array,
        whole: Any = None,
    ) -> tuple[Arrays, Any]:
        outermost = None
        for depth in count():
            level = [clip for clip in self.clips if len(clip.scope) == depth]
            own = {
                clip.scope: float(measure_norm(*(pick(x, clip.positions) for x in (names, grads))))
                for clip in level
            }
            has_more = any(len(clip.scope) > depth for clip in self.clips)
            replies, go_on = zip(*self.peers.gather((own, has_more)), strict=True)
            for clip in level:
                joint = _join_norms([reply.get(clip.scope, 0.0) for reply in replies])
                grads, norm = clip.run(names, grads, step, formulas, scale, joint)
                outermost = norm if depth == 0 else outermost
            if not any(go_on):
                break
        return grads, outermost
