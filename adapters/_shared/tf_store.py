"""A store whose state is in TensorFlow's variables, so that a step is TensorFlow's operations."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from xpoptim import Optimizer, RowSparse, Rule, host
from xpoptim._compat.tensorflow import new_variable
from xpoptim._util.dtypes import make_blank
from xpoptim._util.messages import parameter
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, State
from xpoptim.adapters._shared import tf_function
from xpoptim.adapters._shared.registry import Entry
from xpoptim.adapters._shared.store import Store
from xpoptim.adapters._shared.tf_function import are_variables, is_mirrored, resource_of
from xpoptim.adapters._shared.tf_scalars import Parts
from xpoptim.adapters._shared.variables import ARRAY, Variable, check_gradient
from xpoptim.host import Binding, Group, Member, Record, arrays, pack

_SLOT = "slots."

Settings = Callable[[tuple[str, ...], Callable[[Optimizer], Parts]], tuple[Parts, list[Array]]]
"""Takes the keys of a step's variables, and what splits an optimizer for them."""


def store_for(store: Store, opt: Optimizer, variables: Sequence[Variable]) -> Store:
    """Return `store`, or its contents in the kind of store that can step `variables`."""
    kind: type[Store] = GraphStore if are_variables(variables) else Store
    if type(store) is kind or store.is_evaluating:
        return store
    if kind is GraphStore and not (are_variables(store.variables) and _is_traceable(opt)):
        return store
    made = kind.__new__(kind)
    made.__setstate__(store.__getstate__())
    return made


def _is_traceable(opt: Optimizer) -> bool:
    """Tell whether `opt` keeps to the standard. If not, it may need NumPy or the host."""
    rules, matrix = host.walk(opt, Rule), np.ones((2, 2), "float32")
    if host.needs_whole_model(opt):
        return False
    try:
        with tf.init_scope():
            return not any(Member("", matrix, rule).why_untraceable() for rule in rules)
    except ValueError:
        return False


@stored("TensorFlowStore")
class GraphStore(Store):
    """Each variable has variables of its own, a count included, which no later step replaces.

    So a graph that has captured them goes on working, whatever is stepped or loaded after it.

    Attributes:
        step: The count of steps.
    """

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._by_id: dict[int, dict[str, Any]] = {}
        self._restored: list[weakref.ref[Variable]] = []
        self._norms: list[Any] = []  # the variable that has the last norm, once a step has clipped
        with tf.init_scope():
            self.step = new_variable(0, dtype=tf.int64, name="iterations")
        super().__setstate__(saved)
        if saved["state"] is not None:
            self._replace(saved["state"])

    def __getstate__(self) -> dict[str, Any]:
        self._look_up([v for ref in self._restored if (v := ref()) is not None])
        return super().__getstate__()

    def own(self, variable: Variable) -> dict[str, Any]:
        """Return the variables that hold a variable's state, by their names in a checkpoint."""
        return self._by_id.get(id(resource_of(variable)), {})

    def all(self) -> list[Any]:
        return [x for held in self._by_id.values() for x in held.values()] + self._norms

    def names(self) -> list[str]:
        return sorted({name for held in self._by_id.values() for name in held})

    def restore(self, variable: Variable, name: str, value: Array) -> Any:
        """Set one of `own(variable)` from a checkpoint, perhaps before any step, and return it."""
        if not self.own(variable):
            self._restored.append(weakref.ref(variable))
        self._set(variable, name, value)
        self.is_swapped = False
        return self.own(variable)[name]

    def _set(self, variable: Variable, name: str, value: Array) -> None:
        if id(resource := resource_of(variable)) not in self._by_id:
            weakref.finalize(resource, _drop, weakref.ref(self), id(resource))
        held = self._by_id.setdefault(id(resource), {})
        if (old := held.get(name)) is value:
            return
        if isinstance(value, tf.Variable):
            held[name] = value
        elif old is not None and (old.shape, old.dtype) == (value.shape, tf.as_dtype(value.dtype)):
            old.assign(value)
        else:
            held[name] = arrays.as_state(value, resource)

    def _record(self, variable: Variable) -> Record | None:
        held = self.own(variable)
        slots = {name.removeprefix(_SLOT): x for name, x in held.items() if name.startswith(_SLOT)}
        return Record(held["updates"], slots, held.get("residual")) if "updates" in held else None

    def _keep(self, variable: Variable, record: Record) -> None:
        updates = np.int64(record.updates) if type(record.updates) is int else record.updates
        named = {"updates": updates, "residual": record.residual}
        for name, x in (named | {_SLOT + slot: x for slot, x in record.slots.items()}).items():
            if x is not None:
                self._set(variable, name, x)

    @property
    def steps(self) -> Array:
        return _copied(self.step) if tf.executing_eagerly() else tf.convert_to_tensor(self.step)

    @property
    def grad_norm(self) -> Any:
        return next(map(tf.convert_to_tensor, self._norms), None)

    def _keep_norm(self, norm: Array, like: Array) -> None:
        if not self._norms:
            with tf.init_scope():
                self._norms.append(arrays.as_state(tf.zeros(()), like))
        self._norms[0].assign(tf.cast(norm, tf.float32), read_value=False)

    @property
    def _state(self) -> Any:
        """A copy in NumPy's arrays, which is what the base class works on."""
        held = ((entry.key, self._record(entry.reference())) for entry in self._entries.values())
        with tf.init_scope():
            copies = {
                key: record.map(_copied)._replace(updates=int(_copied(record.updates)))
                for key, record in held
                if record is not None
            }
            return pack(int(self.steps), copies)

    def _replace(self, state: State) -> None:
        step, records = host.unpack(state)
        with tf.init_scope():
            self.step.assign(step)
            for entry in self._entries.values():
                if entry.key in records:
                    self._keep(entry.reference(), records[entry.key])

    def _look_up(
        self, variables: Sequence[Variable], grads: Sequence[Any] = ()
    ) -> tuple[list[Entry], dict[int, Entry]]:
        entries = super()._look_up(variables, grads)[0]
        for entry, variable in zip(entries, variables, strict=True):
            self._entries.record(entry, variable)
        return entries, {}

    def update(
        self,
        opt: Optimizer,
        variables: Sequence[Variable],
        grads: Sequence[Any],
        settings: Settings,
    ) -> None:
        """Take one step, eagerly or in the graph that is being built."""
        self._refuse_while_evaluating()
        is_first, entries = not self._by_id, self._look_up(variables, grads)[0]
        grads = tf_function.gradients(grads, variables)
        for entry, variable, grad in zip(entries, variables, grads, strict=True):
            check_gradient(grad, variable, ARRAY, parameter(entry.key))
        if Group(opt).keeps_time:
            entries, variables, grads = self._with_absent(entries, variables, grads)
        keys, names = tuple(entry.key for entry in entries), [entry.name for entry in entries]
        params = list(map(resource_of, variables))
        # A selector gets NumPy's attributes, and a graph's settings keep no variable alive.
        blanks = [make_blank(tuple(x.shape), x.dtype.name) for x in params]

        def split(opt: Any) -> Parts:
            return [opt, *(x.rule for x in Binding(opt, blanks, aliases=names).members(blanks))]

        host.check_patterns(opt, names if is_first else [])
        records = self._complete(keys, variables, split(opt)[1:])
        (whole, *rules), gate = (
            (split(opt), []) if tf.executing_eagerly() else settings(keys, split)
        )
        idle = {  # one of them may have the newest copy of a shared slot
            entry.key: record
            for entry in self._entries.values()
            if entry.key not in records and _SLOT + host.SHARED_COUNT in self.own(entry.reference())
            if (record := self._record(entry.reference())) is not None
        }
        absent: list[Any] = [None] * len(idle)
        groups = {key: Group(x) for key, x in {id(x): x for x in rules if x}.items()}
        binding = Binding(
            whole,  # type: ignore[arg-type]
            dict(zip([*keys, *idle], [*blanks, *absent], strict=True)),
            groups=[*(groups.get(id(rule)) for rule in rules), *absent],
            storage=self._storage,
            aliases=[*names, *idle],
        )
        binding.refresh([*blanks, *absent])
        with tf.control_dependencies(gate):  # a graph that is out of date must write nothing
            grads, one = list(map(_anew, grads)), tf.identity(tf.constant(1, tf.int64))
            state = self._with_counters(records | idle)
        counts = binding.step([*params, *absent], [*grads, *absent], state)[1]["counts"]
        self.step.assign_add(one, read_value=False)
        if binding.grad_norm is not None:
            self._keep_norm(binding.grad_norm, params[0])
        if binding.is_timed:  # a count may then stand still, or jump to the end of a window
            records |= idle
            for key, count in zip(sorted(records), tf.unstack(counts), strict=True):
                records[key].updates.assign(count * one, read_value=False)
        else:
            for key, grad in zip(keys, grads, strict=True):
                if grad is not None and key in records:
                    records[key].updates.assign_add(one, read_value=False)

    def _complete(
        self, keys: Sequence[str], variables: Sequence[Variable], rules: Sequence[Any]
    ) -> dict[str, Record]:
        """Make whatever state the rules lack, outside any graph, and return their records."""
        records = {}
        with tf.init_scope():
            for key, variable, rule in zip(keys, variables, rules, strict=True):
                if is_mirrored(resource := resource_of(variable)) and not is_mirrored(self.step):
                    self.step = arrays.as_state(self.step, resource)
                if rule is not None:
                    record = Member(key, resource, rule).complete(
                        self._storage, self._record(variable)
                    )
                    self._keep(variable, record)
                    records[key] = record._replace(updates=self.own(variable)["updates"])
        return records

    def _with_counters(self, records: dict[str, Record]) -> State:
        """Return a state whose slots a step overwrites, and whose counters it cannot."""
        counts = [records[key].updates for key in sorted(records)]
        counters = {
            "step": tf.convert_to_tensor(self.step),
            "counts": tf.stack(counts) if counts else tf.zeros(0, tf.int64),
        }
        if tf.executing_eagerly():  # a schedule may be any Python function
            with tf.device("CPU:0"):
                counters = tf.nest.map_structure(tf.identity, counters)
        return pack(0, {key: x._replace(updates=0) for key, x in records.items()}) | counters


def _copied(variable: Any) -> Array:
    return arrays.to_numpy(variable).copy()


def _anew(grad: Any) -> Any:
    if grad is None:
        return None
    is_sparse = isinstance(grad, RowSparse)
    return replace(grad, values=tf.identity(grad.values)) if is_sparse else tf.identity(grad)


def _drop(store: "weakref.ref[GraphStore]", key: int) -> None:
    if (alive := store()) is not None:
        del alive._by_id[key]
