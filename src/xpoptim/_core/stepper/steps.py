"""From gradients to a job, and from that to a finished step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from xpoptim import _engine
from xpoptim._backends import require_array
from xpoptim._compat.environment import read_fuse
from xpoptim._core import clock, windows
from xpoptim._core.clips import read_norm
from xpoptim._core.stepper.base import Arrays, LossScale, PartOfModelError, Then
from xpoptim._core.stepper.state import StateMethods
from xpoptim._core.template import Template
from xpoptim._ir.sums import Key, UnknownSumsError
from xpoptim._state import sparse
from xpoptim._state.model import MISSING
from xpoptim._state.schema import GROW
from xpoptim._state.sparse import RowSparse
from xpoptim._targets.job import IDLE, Commit, Job, Mode, Runner
from xpoptim._util import signals
from xpoptim._util.messages import parameter
from xpoptim._util.typing import State

T = TypeVar("T")


class RuleStepper(StateMethods):
    """Runs one rule per parameter in the engine."""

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
        if self._guard is None:
            job, selection = self._make_job(params, grads, arrays, mode, scaler)
            commits = self._once_coupled(job, self._prepare, selection)
        else:
            job, commits = self._prepare_guarded(params, grads, arrays, mode)
        if self._norm_scope is not None:
            self.grad_norm = read_norm(job.sums or {}, self._norm_scope, job.skip)
        if self.is_timed and (lengths := self._closing_windows(job)):
            commits.append(partial(clock.close_windows, job, lengths, job.counters[1]))
        # All has been checked, and nothing written. From here on, no signal may cut in.
        # A runner that counts for itself makes the whole step one call, which overwrites nothing.
        is_one_call = job.counts is None and self._guard is None and then is None
        held = signals.hold() if mode == "inplace" and not is_one_call else None
        try:
            for commit in commits:
                commit()
            has_new_arrays = job.results or mode == "delta" or job.counters[0] is not arrays[0]
            if has_new_arrays:
                params, arrays = self._collect_results(job)
            if then is not None:
                then(params, arrays)
            if job.backlog is not None:
                job.backlog.raise_failure()
            return params, arrays
        finally:
            if held is not None:
                signals.release(*held)

    def _prepare_guarded(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode
    ) -> tuple[Job, list[Commit]]:
        """Return the job and its commits. Those of a step that is known to be skipped do little."""
        if not sparse.all_dense(grads):
            grads = self._check_gradients(params, grads)
        held = [arrays[position - 2 * len(params)] for position in self._plan.history]
        norm, skip, new = self._judge(grads, held)
        if type(skip) is not bool and type(clock.read_count(arrays[0])) is int:
            norm, skip = float(norm), bool(skip)  # only a count on the device could go either way
        if skip is True:
            counters, idle = [arrays[0], arrays[self._plan.counts]], (IDLE,) * len(params)
            job, commits = Job([*params, *grads, *arrays], counters, [], idle, {}, mode, ""), []
            self.grad_norm = norm if self._clips else None
        else:
            scaler = None if skip is False else LossScale(None, skip)
            job, selection = self._make_job(params, grads, arrays, mode, scaler, norm)
            commits = self._once_coupled(job, self._prepare, selection)

        def keep_history() -> None:
            for position, old, x in zip(self._plan.history, held, new, strict=True):
                backend = require_array(old, "a slot")
                if job.inplace and backend.is_mutable(old):
                    backend.write(old, x)
                else:
                    job.results[position] = x

        return job, [*commits, keep_history]

    def _judge(self, grads: Arrays, held: Arrays) -> tuple[Any, Any, Arrays]:
        """Return the gradients' norm, whether to skip as a bool or a 0-d float, and the history."""
        assert self._guard is not None
        if not held:
            if self._layout.names:
                raise ValueError(f"the state has no history, which Guarded needs. {GROW}")
            return None, False, []
        norm = self._guard.measure(self.names, grads)
        skip, new = self._guard.decide(norm, held)
        return norm, skip, new

    def find_sole_call(self) -> tuple[Runner, Hashable] | None:
        """Return the runner that was all of the last step, counting too, and its formula's key."""
        return None if self._plan.is_coupled else self._last[0].sole_call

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
        norm: Any = None,
    ) -> tuple[Job, _engine.Selection | None]:
        """Return the job, and its selection if that is as at the last step.

        Args:
            norm: That of all gradients, if it has been taken.
        """
        plan, step = self._plan, arrays[0]
        counters = [step, arrays[plan.counts]]
        formulas = [template.constant or template.at(step) for template in self._templates]
        for choice in self._dithered:
            formulas[choice] = formulas[choice].with_dither()
        listed = [*params, *grads, *arrays]
        job = Job(listed, counters, formulas, self._choices, {}, mode, read_fuse())
        job.replicas = self.replicas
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
            is_whole = clip is self._clips[0]
            is_whole = is_whole and len(clip.positions) == sum(x is not None for x in params)
            known, scale = norm if is_whole else None, scaler and scaler.scale
            grads, found = clip.run(self.names, grads, step, formulas, scale, known)
            if is_whole:
                self.grad_norm = found
        job.arrays[len(params) : 2 * len(params)] = grads
        if not is_dense and RowSparse in map(type, grads):
            _set_rows_aside(job, grads)
        is_alone = self.is_part and len(params) > 1  # the others are not idle, but take their turns
        if self.is_timed and (self._watcher or not is_dense) and not is_alone:
            if self._watcher:
                watcher = self._watcher.at(step)
                job.formulas.append(watcher if scaler is None else watcher.unless(scaler.found_inf))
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
