"""An optimizer bound to a model's names: what `Optimizer.step` and every host step through."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpoptim import _engine
from xpoptim._backends import move_array, require_array
from xpoptim._core.template import Template
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state import records as _records
from xpoptim._state import sparse
from xpoptim._state.layout import Record, StateLayout, pack, unpack
from xpoptim._state.model import MISSING
from xpoptim._state.schema import fit, schema
from xpoptim._state.sparse import RowSparse
from xpoptim._state.storage import Storage
from xpoptim._targets.job import IDLE, Commit, Job, Mode
from xpoptim._util import signals
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.typing import Array, State

T = TypeVar("T")
Arrays: TypeAlias = Sequence[Array]
Then: TypeAlias = Callable[[Arrays, Arrays], object] | None
StateKey: TypeAlias = tuple[str, ...]
"""The path to an array of a state, as in ("slots", "fc.weight", "exp_avg")."""


class PartOfModelError(ValueError):
    """A host steps parameters one by one, and their rule ties them together."""


class Clip(NamedTuple):
    """A norm that some parameters' gradients share.

    Attributes:
        apply: Takes their names and gradients, the step, `last`, and any loss scale. It returns the
            gradients, a factor for them if it may leave that to the rules, and their norm.
        last: Whether no other clip follows for any of them.
    """

    apply: Callable[[Sequence[str], list[Any], Array, bool, Array], tuple[list[Any], Any, Any]]
    positions: Sequence[int]
    last: bool


class LossScale(NamedTuple):
    """What a loss scaler has found, as 0-d arrays on the device of the counts.

    Attributes:
        scale: What the gradients are too large by, or None.
        found_inf: Where it is not 0, the step changes nothing and is not counted.
    """

    scale: Array
    found_inf: Array


class Stepper:
    """It holds no array. A host owns the state as a flat list, and passes it to every step.

    Parameters and gradients are lists in the order of `names`. A gradient of None skips its
    parameter, whose arrays are then not looked at.

    Attributes:
        grad_norm: The norm by which the last step clipped all gradients, if it did: a float or 0-d.
    """

    grad_norm: Any = None

    def __init__(self, names: Sequence[str], storage: Storage) -> None:
        self.names, self.storage = tuple(names), storage

    @property
    def keys(self) -> list[StateKey]:
        """What each array of the flat list is."""
        raise NotImplementedError

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        """Step with `opt` from now on. `rules`, one for each parameter, overrule its own."""
        raise NotImplementedError

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        """Return the arrays of `state` with whatever it lacks added, and take on their layout.

        Args:
            recycle: Do as `Optimizer.init` does: drop what does not fit, and convert the rest.
        """
        raise NotImplementedError

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        """Return a copy of a state from any backend, or raise if it fits only in part.

        Args:
            convert: The state is for these parameters alone, and is to be stored as a new one is.
        """
        raise NotImplementedError

    def borrow(self, state: State) -> list[Array]:
        """Return the very arrays of `state`, and take on their layout."""
        raise NotImplementedError

    def export(self, arrays: Arrays) -> State:
        """Return the state that holds these very arrays."""
        raise NotImplementedError

    def step(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode, then: Then = None
    ) -> tuple[Arrays, Arrays]:
        """Return the parameters and the state's arrays: the given lists, if nothing is new.

        Args:
            then: Gets the same first, so that a host's own writes are part of the step: no signal
                handler sees the one without the other.
        """
        raise NotImplementedError

    def step_state(
        self, params: Arrays, grads: Arrays, state: State, mode: Mode
    ) -> tuple[Arrays, State]:
        """Take a step for a caller that keeps the state as a dict."""
        old = self.borrow(state)
        params, new = self.step(params, grads, old, mode)
        return params, state if new is old else self.export(new)


class RuleStepper(Stepper):
    """Runs one rule per parameter in the engine.

    Args:
        aliases: The names by which the optimizer chooses, if those need not be unique.
        cpu_counts: Keep the counters in NumPy arrays, wherever the parameters are.

    Attributes:
        is_part: Whether the host steps the rest of the model apart from these parameters.
    """

    is_part = False

    def __init__(
        self, names: Sequence[str], storage: Storage, aliases: Any = None, cpu_counts: bool = False
    ) -> None:
        self.names, self.storage = tuple(names), storage
        self._aliases, self._cpu_counts = aliases or self.names, cpu_counts

    @property
    def keys(self) -> list[StateKey]:
        layout, pairs = self._layout, zip(self._layout.names, self._layout.slots, strict=True)
        slots = [("slots", name, slot) for name, held in pairs for slot in held]
        return [("step",), *slots, ("counts",), *(("residuals", name) for name in layout.residuals)]

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        self._clips: list[tuple[Clip, set[int]]] = []
        if rules is None and (template := getattr(opt, "_template", None)) is not None:
            self._templates, self._choices = [template], (0,) * len(params)
            return
        known, *model = self._known(params)
        clips, is_part = opt._clips(*model), len(known) < len(params)
        self._templates, choices = _distinct(self._rules(opt, params) if rules is None else rules)
        for clip in clips:
            positions = pick(known, clip.positions) if is_part else clip.positions
            own: dict[int, int] = {}
            if clip.last and len(positions) == len(choices):
                own = {choice: choice for choice in range(len(self._templates))}
            elif clip.last:  # its factor goes into formulas that no other parameter has
                for i in positions:
                    if choices[i] != IDLE and choices[i] not in own:
                        own[choices[i]] = len(self._templates)
                        self._templates.append(self._templates[choices[i]])
                    choices[i] = own.get(choices[i], IDLE)
            self._clips.append((clip._replace(positions=positions), set(own.values())))
        self._choices = tuple(choices)

    def _known(self, params: Arrays) -> tuple[list[int], Sequence[str], Arrays]:
        """Return the positions, aliases and arrays of the parameters that are not None."""
        known = [i for i, param in enumerate(params) if param is not None]
        if len(known) == len(params):
            return known, self._aliases, params
        return known, pick(self._aliases, known), pick(params, known)

    def _rules(self, opt: Any, params: Arrays) -> Sequence[Any]:
        known, *model = self._known(params)
        rules: Sequence[Any] = opt._assign(*model)
        if len(known) == len(params):
            return rules
        return list(map(dict(zip(known, rules, strict=True)).get, range(len(params))))

    def _each(self, step: Any, params: Arrays) -> Iterator[tuple[str, Array, Formula | None]]:
        """List each parameter with its name and its formula, which is None if it is frozen."""
        if type(step) is int and not self._cpu_counts:  # a schedule may be written for one backend
            step = pack(step, {}, params)["step"]
        formulas = [*(template.at(step) for template in self._templates), None]
        return zip(self.names, params, pick(formulas, self._choices), strict=True)

    def _packed(self, step: Any, records: dict[str, Record], params: Arrays) -> list[Array]:
        return self.borrow(pack(step, records, () if self._cpu_counts else params))

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        step, old = (0, {}) if state is None else unpack(state)
        records = {}
        for name, param, formula in self._each(step, params):
            record = old.get(name)
            if record is not None and recycle:
                record = _records.recycle_record(formula, name, param, record, self.storage)
            if formula is not None and param is not None:
                record = _records.complete_record(formula, name, param, self.storage, record)
            if record is not None:  # one that is frozen for now may thaw and go on
                records[name] = record
        return self._packed(step, records, params)

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        step, saved = unpack(state, wait=True)
        for name in saved.keys() - set(self.names) if convert else ():
            what, hint = parameter(name), suggest(name, self.names)
            raise ValueError(f"the state has {what}, which is not among the variables.{hint}")
        records, advice = {}, "Is this the state of another rule?"
        for name, param, formula in self._each(step, params):
            if formula is None:
                continue
            wanted, label = schema(formula, name, param), f"the state of {parameter(name)}"
            record = fit(wanted, name, saved.get(name), may_keep=lambda _: False, advice=advice)
            choose = self.storage.loaded_dtype if convert else lambda _, spec, wide: spec[0]
            slots = _records.recode_slots(
                wanted, param, record.slots, choose, partial(_placed, param, label)
            )
            residual = (
                None if record.residual is None else move_array(record.residual, param, label)
            )
            records[name] = Record(record.updates, slots, residual)
            if convert:
                records[name] = _records.complete_record(
                    formula, name, param, self.storage, records[name]
                )
        return self._packed(step, records, params)

    def borrow(self, state: State) -> list[Array]:
        self._layout, arrays = StateLayout.of(state)
        self._plan = _engine.plan_for(self.names, self._layout)
        self._last: list[_engine.Selection] = []
        return arrays

    def export(self, arrays: Arrays) -> State:
        return self._layout.filled(arrays)

    def step(
        self,
        params: Arrays,
        grads: Arrays,
        arrays: Arrays,
        mode: Mode,
        then: Then = None,
        scaler: LossScale | None = None,
    ) -> tuple[Arrays, Arrays]:
        job, selection = self._job(params, grads, arrays, mode, scaler)
        commits = self._settled(job, self._prepared, selection)
        held = signals.hold() if mode == "inplace" else None
        try:
            for commit in commits:
                commit()
            if job.results or mode == "delta" or job.counters[0] is not arrays[0]:
                params, arrays = self._results(job)
            if then is not None:
                then(params, arrays)
            return params, arrays
        finally:
            if held is not None:
                signals.release(*held)

    def _prepared(self, job: Job, selection: _engine.Selection) -> list[Commit]:
        if selection.is_captured(job):
            self._refuse_to_freeze(job)
        return selection.prepare(job) or self._plan.prepare(job)

    def _settled(
        self,
        job: Job,
        use: Callable[[Job, _engine.Selection], T],
        selection: _engine.Selection | None,
    ) -> T:
        """Call `use` once the job's formulas have all that they need of each other."""
        plan, coupling, lacking = self._plan, None, tuple[Key, ...]()
        while True:
            if selection is None and plan.is_coupled:
                coupling = coupling or _engine.Coupling(plan, job, self._choices)
                if coupling.settle(lacking) and self.is_part:
                    raise PartOfModelError(
                        "a rule with model_sum or shared slots, such as Prodigy, needs the "
                        "whole model at once, but this host steps one array at a time"
                    )
            try:
                self._last = [selection or plan.select(job)]
                return use(job, self._last[0])
            except UnknownSumsError as error:
                plan.is_coupled, selection, lacking = True, None, error.keys

    def _refuse_to_freeze(self, job: Job) -> None:
        """Raise if the replays of a CUDA graph would not be further steps."""
        if require_array(job.counters[1], "the counts").numpy_view(job.counters[1]) is not None:
            raise ValueError(
                "a CUDA graph would freeze the count of steps, which is on the host: pass "
                "capturable=True, or move state['step'] and state['counts'] to the device"
            )
        if any(map(Template.reads_on_cpu, self._templates, job.formulas)):
            raise ValueError(
                "a CUDA graph would freeze a hyperparameter that is read on the host: give a "
                "number, an array on the device, or a schedule that computes there"
            )

    def _results(self, job: Job) -> tuple[Arrays, Arrays]:
        new, size = list(map(job.results.get, range(len(job.arrays)), job.arrays)), len(self.names)
        new[2 * size], new[2 * size + self._plan.counts] = job.counters
        for i, choice in enumerate(job.choices if job.mode == "delta" else ()):
            if choice == IDLE:
                new[i] = require_array(new[i], "a parameter").xp.zeros_like(new[i])
        return new[:size], new[2 * size :]

    def routes(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode
    ) -> dict[str, tuple[str, str]]:
        """Return the path that each parameter would take, and why. No step is taken."""
        job, selection = self._job(params, grads, arrays, mode)
        taken = self._settled(job, lambda _, selection: selection.routes, selection)
        return {leaf.name: (route.path, route.reason) for route, leaves in taken for leaf in leaves}

    def _job(
        self,
        params: Arrays,
        grads: Arrays,
        arrays: Arrays,
        mode: Mode,
        scaler: LossScale | None = None,
    ) -> tuple[Job, _engine.Selection | None]:
        """Return the job, and its selection if that is as at the last step."""
        plan, fuse = self._plan, os.environ.get("XPOPTIM_FUSE", "1")
        counters, size = [arrays[0], arrays[plan.counts]], len(params)
        formulas = [template.constant or template.at(arrays[0]) for template in self._templates]
        job = Job([*params, *grads, *arrays], counters, formulas, self._choices, {}, mode, fuse)
        if scaler is not None:
            job.skip, factor = (
                scaler.found_inf != 0,
                None if scaler.scale is None else 1 / scaler.scale,
            )
            formulas[:] = [x if factor is None else x.scaled(factor) for x in formulas]
            formulas[:] = [x.unless(scaler.found_inf) for x in formulas]
        # Usually the gradients are all there and as before, which one guard can tell.
        if not self._clips and (selection := plan.recall(job, self._last)):
            return job, selection
        if not (is_dense := sparse.all_dense(grads)):
            grads = self._checked(params, grads)
            pairs = zip(job.choices, grads, strict=True)
            job.choices = tuple([IDLE if grad is None else choice for choice, grad in pairs])
            job.complete = job.choices == self._choices and all(x is not None for x in params)
        for clip, scaled in self._clips:
            grads, norm = _clipped(clip, scaled, self.names, grads, arrays[0], formulas, scaler)
            if clip is self._clips[0][0] and len(clip.positions) == sum(
                x is not None for x in params
            ):
                self.grad_norm = norm
        job.arrays[size : 2 * size] = grads
        for i, grad in enumerate(() if is_dense or RowSparse not in map(type, grads) else grads):
            if isinstance(grad, RowSparse) and job.choices[i] != IDLE:
                job.sparse[i] = replace(grad, lazy=grad.lazy or formulas[job.choices[i]].lazy)
                job.arrays[size + i] = grad.values[:0, ...]
        return job, None

    def _checked(self, params: Arrays, grads: Arrays) -> Arrays:
        """Return each gradient as an array, a checked `RowSparse` or None."""
        if sparse.all_dense([grad for grad in grads if grad is not None]):
            return grads
        for name, choice, grad in zip(self.names, self._choices, grads, strict=True):
            if grad is MISSING and choice != IDLE:
                raise ValueError(f"grads has no entry for {parameter(name)}: use None to skip it")
        triples = zip(self.names, params, grads, strict=True)
        return [None if g is MISSING else sparse.gradient_of(n, p, g) for n, p, g in triples]


def _placed(param: Array, label: str, x: Array, dtype: str) -> Array:
    return move_array(x, param, label, dtype)


def _distinct(rules: Sequence[Any]) -> tuple[list[Template], list[int]]:
    """Return the template of each different rule, and where each of `rules` is in that list."""
    if rules and rules[0] is not None and all(map(is_, rules, repeat(rules[0]))):
        return [rules[0]._template], [0] * len(rules)
    templates: list[Template] = []
    seen: dict[Any, int] = {}
    by_id = {id(None): IDLE}
    for identity, rule in dict(zip(map(id, rules), rules, strict=True)).items():
        if rule is not None:
            # A selector makes a new rule for every parameter; equal ones share a kernel call.
            same = rule._template.twins or identity
            by_id[identity] = seen.setdefault(same, len(seen))
            if by_id[identity] == len(templates):
                templates.append(rule._template)
    return templates, list(map(by_id.__getitem__, map(id, rules)))


def _clipped(
    clip: Clip,
    scaled: set[int],
    names: Sequence[str],
    grads: Arrays,
    step: Array,
    formulas: list[Formula],
    scaler: LossScale | None,
) -> tuple[Arrays, Any]:
    """Return the gradients and their norm after one clip, which the `scaled` formulas may make."""
    is_part = len(clip.positions) < len(grads)
    some_names, some = (pick(x, clip.positions) if is_part else x for x in (names, grads))
    scale = scaler and scaler.scale
    new, factor, norm = clip.apply(some_names, list(some), step, clip.last, scale)
    if factor is not None:
        for choice in scaled:
            formulas[choice] = formulas[choice].scaled(factor)
        return grads, norm
    replaced = dict(zip(clip.positions, new, strict=True))
    return list(map(replaced.get, range(len(grads)), grads)), norm
