"""An optimizer bound to a model's names: what `Optimizer.step` and every host step through."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpoptim import _engine
from xpoptim._backends import move_array, require_array
from xpoptim._core import clock, windows
from xpoptim._core.clips import Clip
from xpoptim._core.template import Template
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state import records as _records
from xpoptim._state import sparse
from xpoptim._state.layout import Record, StateLayout, check_keys, pack, unpack
from xpoptim._state.model import MISSING
from xpoptim._state.schema import fit, schema
from xpoptim._state.sparse import RowSparse
from xpoptim._state.storage import Storage
from xpoptim._targets.job import IDLE, Commit, Job, Mode
from xpoptim._util import signals
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.typing import Array, Spec, State

T = TypeVar("T")
Arrays: TypeAlias = Sequence[Array]
Then: TypeAlias = Callable[[Arrays, Arrays], object] | None
StateKey: TypeAlias = tuple[str, ...]
"""The path to an array of a state, as in ("slots", "fc.weight", "exp_avg")."""


class PartOfModelError(ValueError):
    """A host steps parameters one by one, and their rule ties them together."""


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
    parameter's rule. Only a wrapper that keeps the run's time then looks at its arrays.

    Attributes:
        grad_norm: The norm by which the last step clipped all gradients, if it did: a float or 0-d.
        is_timed: Whether a step may change a parameter, or its state, that has no gradient.
    """

    grad_norm: Any = None
    is_timed = False

    def __init__(self, names: Sequence[str], storage: Storage) -> None:
        self.names, self.storage = tuple(names), storage
        self.storages: dict[str, Storage] = {}  # by name, where that is not `storage`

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

    def hand_out(self, arrays: Arrays) -> State:
        """Do as `export` does, and note what another optimizer needs to go on from that state."""
        return self.export(arrays)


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
        super().__init__(names, storage)
        self._aliases = aliases or self.names
        self._cpu_counts = cpu_counts

    # Who gets which rule. Parameter i has `_templates[_choices[i]]`, or `IDLE` if it is frozen.

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        self._clips: list[Clip] = []
        self.is_timed, self._watcher = False, None
        self._dithered: Sequence[int] = ()  # the templates that round at random with no seed
        if rules is None and opt._is_rule:
            self._templates, self._choices = [opt._template], (0,) * len(params)
            self._dithered = [0] if self._find_dithered(params) else []
            return
        if rules is None:
            rules = self._choose_rules(opt, params)
        self._templates, choices = _list_templates(rules)
        if dithered := self._find_dithered(params):
            self._set_apart(dithered, choices)
        present, aliases, arrays = self._present(params)
        for clip in opt._clips(aliases, arrays):
            if self.is_part:
                raise TypeError(
                    "Clipped needs all gradients at once, but this host steps one array at a "
                    "time. In its place, call xo.clip_by_global_norm before the updates."
                )
            positions = pick(present, clip.positions)
            own = self._set_apart(positions, choices) if clip.last else ()
            self._clips.append(clip._replace(positions=positions, formulas=own))
        self._choices = tuple(choices)
        self._dithered = list({choices[i] for i in dithered} - {IDLE})
        watcher = opt._watcher() if IDLE in choices else None
        self._watcher = watcher and watcher._template
        self._timings = [x.timing for x in (*self._templates, self._watcher) if x is not None]
        self.is_timed = any(timing != clock.UNTIMED for timing in self._timings)

    def _find_dithered(self, params: Arrays) -> Sequence[int]:
        """Return the positions of the parameters whose state does not say to round at random."""
        if self.storages:
            return [i for i, x in enumerate(self.names) if self.storages[x].rounds_without_seed]
        return range(len(params)) if self.storage.rounds_without_seed else ()

    def _set_apart(self, positions: Sequence[int], choices: list[int]) -> Sequence[int]:
        """Give some parameters templates that no other has, and return where those are."""
        if len(positions) == len(choices):
            return range(len(self._templates))
        copies: dict[int, int] = {}
        for i in positions:
            shared = choices[i]
            if shared == IDLE:
                continue
            if shared not in copies:
                copies[shared] = len(self._templates)
                self._templates.append(self._templates[shared])
            choices[i] = copies[shared]
        return list(copies.values())

    def _present(self, params: Arrays) -> tuple[list[int], Sequence[str], Arrays]:
        """Return the positions, aliases and arrays of the parameters that are not None."""
        present = [i for i, param in enumerate(params) if param is not None]
        if len(present) == len(params):
            return present, self._aliases, params
        return present, pick(self._aliases, present), pick(params, present)

    def _choose_rules(self, opt: Any, params: Arrays) -> Sequence[Any]:
        present, aliases, arrays = self._present(params)
        rules: Sequence[Any] = opt._assign(aliases, arrays)
        if len(present) == len(params):
            return rules
        by_position = dict(zip(present, rules, strict=True))
        return [by_position.get(i) for i in range(len(params))]

    # State

    @property
    def keys(self) -> list[StateKey]:
        layout = self._layout
        held = zip(layout.names, layout.slots, strict=True)
        slots = [("slots", name, slot) for name, own in held for slot in own]
        residuals = [("residuals", name) for name in layout.residuals]
        return [("step",), *slots, ("counts",), *residuals]

    def _with_formulas(
        self, step: Any, params: Arrays
    ) -> Iterator[tuple[str, Array, Formula | None]]:
        """List each parameter with its name and its formula, which is None if it is frozen."""
        if type(step) is int and not self._cpu_counts:  # a schedule may be written for one backend
            step = pack(step, {}, params)["step"]
        formulas = [template.at(step) for template in self._templates]
        chosen = (None if choice == IDLE else formulas[choice] for choice in self._choices)
        return zip(self.names, params, chosen, strict=True)

    def _borrow_records(self, step: Any, records: dict[str, Record], params: Arrays) -> list[Array]:
        return self.borrow(pack(step, records, () if self._cpu_counts else params))

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        if state is not None and recycle and max(self.calls_per_step, default=1) > 1:
            unpack(state)  # which checks it
            state = windows.note_plain_run(state)
        step, old = (0, {}) if state is None else unpack(self.convert_counters(state))
        records = {}
        for name, param, formula in self._with_formulas(step, params):
            record, storage = old.get(name), self.storages.get(name, self.storage)
            if record is not None and recycle:
                record = _records.recycle_record(formula, name, param, record, storage)
            if formula is not None and param is not None:
                record = _records.complete_record(formula, name, param, storage, record)
            if record is not None:  # one that is frozen for now may thaw and go on
                records[name] = record
        return self._borrow_records(step, records, params)

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        step, saved = unpack(self.convert_counters(state), wait=True)
        strangers = saved.keys() - set(self.names)
        if convert and strangers:
            name = min(strangers)
            what, hint = parameter(name), suggest(name, self.names)
            raise ValueError(f"the state has {what}, which is not among the variables.{hint}")
        records = {
            name: self._copy_record(formula, name, param, saved.get(name), convert)
            for name, param, formula in self._with_formulas(step, params)
            if formula is not None
        }
        return self._borrow_records(step, records, params)

    def _copy_record(
        self, formula: Formula, name: str, param: Array, saved: Record | None, convert: bool
    ) -> Record:
        def place(x: Array, dtype: str | None = None) -> Array:
            return move_array(x, param, f"the state of {parameter(name)}", dtype)

        wanted, advice = schema(formula, name, param), "Is this the state of another rule?"
        record = fit(wanted, name, saved, may_keep=lambda slot: False, advice=advice)
        storage = self.storages.get(name, self.storage)
        choose_dtype = storage.loaded_dtype if convert else _dtype_as_saved
        slots = _records.recode_slots(wanted, param, record.slots, choose_dtype, place)
        residual = None if record.residual is None else place(record.residual)
        copy = Record(record.updates, slots, residual)
        return _records.complete_record(formula, name, param, storage, copy) if convert else copy

    def borrow(self, state: State) -> list[Array]:
        self._layout, arrays = StateLayout.of(state)
        self._plan = _engine.plan_for(self.names, self._layout)
        self._last: list[_engine.Selection] = []  # that of the last step, if there was one
        return arrays

    def export(self, arrays: Arrays) -> State:
        return self._layout.filled(arrays)

    def hand_out(self, arrays: Arrays) -> State:
        return windows.record_windows(self.export(arrays), self.calls_per_step)

    @property
    def calls_per_step(self) -> list[int]:
        """For each rule, the calls that make one of its steps."""
        return [template.calls for template in self._templates]

    def convert_counters(self, state: State) -> State:
        check_keys(state)
        return windows.convert_counters(state, self.calls_per_step)

    # Stepping

    def step_state(
        self, params: Arrays, grads: Arrays, state: State, mode: Mode
    ) -> tuple[Arrays, State]:
        if not isinstance(state, dict) or windows.WINDOWS not in state:
            return super().step_state(params, grads, state, mode)
        before = self.convert_counters(state)
        params, after = super().step_state(params, grads, before, mode)
        if after is state:
            return params, state
        is_overwritten, after = after is before, before | after
        if mode == "inplace" and before is not state:
            after = windows.write_back(state, after)
        if is_overwritten:
            state.update(after)
        return params, state if is_overwritten else after

    def step(
        self,
        params: Arrays,
        grads: Arrays,
        arrays: Arrays,
        mode: Mode,
        then: Then = None,
        scaler: LossScale | None = None,
    ) -> tuple[Arrays, Arrays]:
        job, selection = self._make_job(params, grads, arrays, mode, scaler)
        commits = self._once_coupled(job, self._prepare, selection)
        if self.is_timed and (lengths := self._closing_windows(job)):
            commits.append(partial(clock.close_windows, job, lengths, job.counters[1]))
        # All has been checked, and nothing written. From here on, no signal may cut in.
        held = signals.hold() if mode == "inplace" else None
        try:
            for commit in commits:
                commit()
            has_new_arrays = job.results or mode == "delta" or job.counters[0] is not arrays[0]
            if has_new_arrays:
                params, arrays = self._collect_results(job)
            if then is not None:
                then(params, arrays)
            return params, arrays
        finally:
            if held is not None:
                signals.release(*held)

    def routes(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode
    ) -> dict[str, tuple[str, str]]:
        """Return the path that each parameter would take, and why. No step is taken."""
        job, selection = self._make_job(params, grads, arrays, mode)
        taken = self._once_coupled(job, lambda _, selection: selection.routes, selection)
        return {leaf.name: (route.path, route.reason) for route, leaves in taken for leaf in leaves}

    def _make_job(
        self,
        params: Arrays,
        grads: Arrays,
        arrays: Arrays,
        mode: Mode,
        scaler: LossScale | None = None,
    ) -> tuple[Job, _engine.Selection | None]:
        """Return the job, and its selection if that is as at the last step."""
        plan, step = self._plan, arrays[0]
        counters = [step, arrays[plan.counts]]
        formulas = [template.constant or template.at(step) for template in self._templates]
        for choice in self._dithered:
            formulas[choice] = formulas[choice].with_dither()
        fuse = os.environ.get("XPOPTIM_FUSE", "1")
        job = Job([*params, *grads, *arrays], counters, formulas, self._choices, {}, mode, fuse)
        if scaler is not None:
            _obey_scaler(job, scaler)
        # Usually the gradients are all there and as before, which one guard can tell.
        if not (self._clips or self._watcher) and (selection := plan.recall(job, self._last)):
            return job, selection

        is_dense = sparse.all_dense(grads)
        if not is_dense:
            grads = self._check_gradients(params, grads)
            pairs = zip(job.choices, grads, strict=True)
            job.choices = tuple([IDLE if grad is None else choice for choice, grad in pairs])
            job.complete = job.choices == self._choices and all(x is not None for x in params)
        for clip in self._clips:
            grads, norm = clip.run(self.names, grads, step, formulas, scaler and scaler.scale)
            is_outermost = clip is self._clips[0]
            if is_outermost and len(clip.positions) == sum(x is not None for x in params):
                self.grad_norm = norm
        job.arrays[len(params) : 2 * len(params)] = grads
        if not is_dense and RowSparse in map(type, grads):
            _set_rows_aside(job, grads)
        is_alone = self.is_part and len(params) > 1  # the others are not idle, but take their turns
        if self.is_timed and (self._watcher or not is_dense) and not is_alone:
            if self._watcher:
                job.formulas.append(self._watcher.at(step))
            records = list(map(plan.positions.get, self.names))
            clock.include_idle(job, self._timed_choices(), self._timings, records)
        return job, None

    def _timed_choices(self) -> Sequence[int]:
        """Return the choices, with the watcher for each parameter that was frozen mid-run."""
        if self._watcher is None:
            return self._choices
        choices, records = list(self._choices), self._plan.positions
        for i, name in enumerate(self.names):
            if (
                choices[i] == IDLE
                and name in records
                and self._watcher.has_wide_slots(records[name])
            ):
                choices[i] = len(self._templates)
        return choices

    def _closing_windows(self, job: Job) -> list[Any]:
        """Return the windows of the counts for `close_windows`, unless none can close now."""
        step = clock.read_count(job.counters[0])
        every = [calls for timing in self._timings for calls in timing.windows]
        if not every or (type(step) is int and all((step + 1) % calls for calls in every)):
            return []
        windows: list[tuple[int, ...]] = [()] * len(self._layout.names)
        # A host that steps the model in parts closes each window with its own part.
        choices = job.choices if self.is_part and len(self.names) > 1 else self._timed_choices()
        for name, choice in zip(self.names, choices, strict=True):
            if choice != IDLE and name in self._plan.positions:
                windows[self._plan.positions[name].updates] = self._timings[choice].windows
        return clock.window_lengths(windows)

    def _check_gradients(self, params: Arrays, grads: Arrays) -> Arrays:
        """Return each gradient as an array, a checked `RowSparse` or None."""
        if sparse.all_dense([grad for grad in grads if grad is not None]):
            return grads
        for name, choice, grad in zip(self.names, self._choices, grads, strict=True):
            if grad is MISSING and choice != IDLE:
                raise ValueError(f"grads has no entry for {parameter(name)}: use None to skip it")
        return [
            None if grad is MISSING else sparse.gradient_of(name, param, grad)
            for name, param, grad in zip(self.names, params, grads, strict=True)
        ]

    def _once_coupled(
        self,
        job: Job,
        use: Callable[[Job, _engine.Selection], T],
        selection: _engine.Selection | None,
    ) -> T:
        """Call `use` once the job's formulas have all that they need of each other.

        That a rule sums over the model shows only when it is traced. The sums that it then lacks
        are taken, and the call is made again, until it lacks none.
        """
        plan, coupling = self._plan, None
        lacking: tuple[Key, ...] = ()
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
                plan.is_coupled = True
                selection, lacking = None, error.keys

    def _prepare(self, job: Job, selection: _engine.Selection) -> list[Commit]:
        if selection.is_captured(job):
            self._refuse_to_freeze(job)
        return selection.prepare(job) or self._plan.prepare(job)

    def _refuse_to_freeze(self, job: Job) -> None:
        """Raise if the replays of a CUDA graph would not be further steps."""
        counts = job.counters[1]
        if require_array(counts, "the counts").numpy_view(counts) is not None:
            raise ValueError(
                "a CUDA graph would freeze the count of steps, which is on the CPU: pass "
                "capturable=True, or move state['step'] and state['counts'] to the device"
            )
        if any(map(Template.reads_on_cpu, self._templates, job.formulas)):
            raise ValueError(
                "a CUDA graph would freeze a hyperparameter that is read on the CPU: give a "
                "number, an array on the device, or a schedule that computes there"
            )

    def _collect_results(self, job: Job) -> tuple[Arrays, Arrays]:
        """Return the parameters and the state's arrays, each replaced if the job has a new one."""
        size = len(self.names)
        new = list(map(job.results.get, range(len(job.arrays)), job.arrays))
        params, arrays = new[:size], new[2 * size :]
        arrays[0], arrays[self._plan.counts] = job.counters
        if job.mode == "delta":
            for i, choice in enumerate(job.choices):
                if choice == IDLE:
                    params[i] = require_array(params[i], "a parameter").xp.zeros_like(params[i])
        return params, arrays


def _dtype_as_saved(param: Array, slot: Spec, wide: bool) -> str:
    return slot[0]


def _list_templates(rules: Sequence[Any]) -> tuple[list[Template], list[int]]:
    """Return the template of each different rule, and where each of `rules` is in that list."""
    if rules and rules[0] is not None and all(map(is_, rules, repeat(rules[0]))):
        return [rules[0]._template], [0] * len(rules)
    templates: list[Template] = []
    by_value: dict[Hashable, int] = {}
    by_id = {id(None): IDLE}
    for rule in rules:
        if id(rule) in by_id:
            continue
        # A selector makes a new rule for every parameter; equal ones share a kernel call.
        value = rule._template.twins or id(rule)
        if value not in by_value:
            by_value[value] = len(templates)
            templates.append(rule._template)
        by_id[id(rule)] = by_value[value]
    return templates, [by_id[id(rule)] for rule in rules]


def _obey_scaler(job: Job, scaler: LossScale) -> None:
    """Have every formula unscale its gradient, and change nothing after an overflow."""
    job.skip = scaler.found_inf != 0
    if scaler.scale is not None:
        factor = 1 / scaler.scale
        job.formulas[:] = [formula.scaled(factor) for formula in job.formulas]
    job.formulas[:] = [formula.unless(scaler.found_inf) for formula in job.formulas]


def _set_rows_aside(job: Job, grads: Arrays) -> None:
    """Move sparse gradients to `job.sparse`. In the list of arrays, each leaves one of no rows."""
    for i, grad in enumerate(grads):
        if isinstance(grad, RowSparse) and job.choices[i] != IDLE:
            is_lazy = grad.lazy or job.formulas[job.choices[i]].lazy
            job.sparse[i] = replace(grad, lazy=is_lazy)
            job.arrays[len(grads) + i] = grad.values[:0, ...]
