"""Making, loading and lending the state of a model whose parameters each have a rule."""

from collections.abc import Iterator
from typing import Any

from xpoptim import _engine
from xpoptim._backends import move_array, require_array
from xpoptim._core import guard, windows
from xpoptim._core.stepper.base import Arrays, StateKey
from xpoptim._core.stepper.choice import ChoiceMethods
from xpoptim._ir.formula import Formula
from xpoptim._state import records as _records
from xpoptim._state.layout import Record, StateLayout, check_keys, pack, unpack
from xpoptim._state.schema import fit, schema, trace_rule
from xpoptim._targets import cuda
from xpoptim._targets.job import IDLE
from xpoptim._util.messages import parameter, suggest
from xpoptim._util.typing import Array, Spec, State


class StateMethods(ChoiceMethods):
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
        self.place_history(records, params)
        state = pack(step, records, () if self._cpu_counts else params)
        if not self._cpu_counts and (like := self.find_device_for_counts(params)) is not None:
            backend = require_array(like, "a parameter")
            state |= {key: backend.beside(state[key], like) for key in ("step", "counts")}
        return self.borrow(state)

    def place_history(self, records: dict[str, Record], params: Arrays) -> None:
        """Add to `records` what a guard keeps, or take it out if there is none."""
        guard.place_history(self._guard, records, dict(zip(self.names, params, strict=True)))

    def find_device_for_counts(self, params: Arrays) -> Array:
        """Return a parameter beside which the counts must be for a guard not to wait, if any.

        Waiting is quicker where counts on the device would cost a rule its kernels.
        """
        chosen = zip(self.names, params, self._choices, strict=True)
        trained = [x for x in chosen if x[1] is not None and x[2] != IDLE] if self._guard else []
        places = set()
        for name, param, choice in trained:
            backend, formula = require_array(param, "a parameter"), self._templates[choice].at(0)
            if "cuda" not in backend.targets([param]) or cuda.missing(backend, param):
                return None
            graph = trace_rule(formula, name, param)
            if isinstance(graph, str) or {"cond", "call"} <= graph.ops:
                return None
            places.add(backend.gpu(param))
        return trained[0][1] if len(places) == 1 else None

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


def _dtype_as_saved(param: Array, slot: Spec, wide: bool) -> str:
    return slot[0]
