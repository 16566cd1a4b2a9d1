"""What the TensorLayer adapter's optimizers do once TensorFlow has been imported."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from xpoptim import SGD, Optimizer
from xpoptim._compat.tensorflow import Tracked
from xpoptim._util.typing import Array
from xpoptim.adapters._shared import tf_function, tf_scalars
from xpoptim.adapters._shared.settings import rate_of
from xpoptim.adapters._shared.store import Rules, Store
from xpoptim.adapters._shared.tf_checkpoint import POSITION, PythonState, Settings, Veto
from xpoptim.adapters._shared.tf_scalars import GraphScalars, Parts
from xpoptim.adapters._shared.tf_store import GraphStore, store_for
from xpoptim.adapters._shared.variables import Variable, refuse_traces
from xpoptim.host import Group


class InTensorFlow(Tracked):
    """A base of `tensorlayer.Optimizer`. As in TensorFlow, its attributes start with `_self_`."""

    _store: Store
    _current: Callable[[], Group]
    _rules: Callable[..., Rules]

    def _graph_store(self, variables: Sequence[Variable] = ()) -> GraphStore | None:
        """Put the state where a step of `variables` needs it. Return the store if that is here."""
        self._store = store = store_for(self._store, self._current().opt, variables)
        if isinstance(store, GraphStore):
            return store
        while self._scalars:  # their graphs would go on with a state that has been left behind
            self._scalars.popitem()[1].expire()
        return None

    def _step(self, variables: list[Variable], grads: list[Any], options: dict[str, Any]) -> None:
        """Take a step with the `options` of a call, which its graph keeps."""
        self._self_saves_settings = True
        rules = partial(self._rules, **options)
        is_ours = tf_function.are_variables(variables)
        if not (is_ours and tf.inside_function()):
            refuse_traces(*variables, *grads)
        if (store := self._graph_store(variables)) is not None:

            def settings(keys: Hashable, split: Callable[[Optimizer], Parts]) -> Any:
                return self._traced((repr(options), keys), lambda: split(rules().group.opt))

            store.update(rules().group.opt, variables, grads, settings)
        elif tf.distribute.has_strategy():
            raise TypeError(
                "tf.distribute needs TensorFlow's variables and a rule that can be traced: "
                "these gradients would not be summed over the replicas"
            )
        elif tf.inside_function():

            def step(grads: Sequence[Any], values: list[Array]) -> list[Array]:
                return self._store.apply(rules(), variables, grads, values=values)

            tf_function.call_back(step, variables, grads)
        else:
            self._store.apply(rules(), variables, grads)
        tf_function.constrain([x for x in variables if tf_function.are_variables([x])])

    @property
    def _scalars(self) -> dict[Hashable, GraphScalars]:
        return self.__dict__.setdefault("_self_scalars", {})  # type: ignore[no-any-return]

    def _traced(self, key: Hashable, parts: Callable[[], Parts]) -> tuple[Parts, list[Array]]:
        if key not in self._scalars or self._scalars[key].is_stale:
            self._scalars[key] = GraphScalars(
                parts, None if hasattr(self, "_arguments") else ["lr"]
            )
        return self._scalars[key].traced()

    def _settings_changed(self) -> None:
        self._self_saves_settings = True
        tf_scalars.refresh()

    def _steps(self) -> Array:
        if not tf.inside_function():
            return super()._steps()
        if (store := self._graph_store()) is None:
            raise TypeError(
                "this optimizer counts in Python, so tf.function would freeze the count"
            )
        return store.steps

    def _next_rate(self) -> Any:
        if not tf.inside_function():
            return super()._next_rate()
        rule: Any = self._traced("lr", lambda: [None, SGD(rate_of(self._current()).value)])[0][1]
        step = self._steps() // rate_of(self._current()).every
        return tf.cast(rate_of(Group(rule)).at(step), tf.float32)

    # `tf.train.Checkpoint` finds each variable's state as its "slot variables".

    def _part(self, name: str) -> Any:
        """Return a child that holds Python's values. A checkpoint knows it by its identity."""
        parts = self.__dict__.setdefault("_self_parts", {})
        if name not in parts:
            parts[name] = {"settings": Settings, "state": PythonState, "veto": Veto}[name](self)
        return parts[name]

    def _children(self, is_export: bool) -> dict[str, Any]:
        # A loaded SavedModel has no optimizer to hold slot variables, so they become children.
        self._self_exports, children = is_export, {}
        if (store := self._graph_store()) is not None:
            others = [*(x.variable for x in self._scalars.values()), *store.all()]
            children["iterations"] = store.step
            children |= {f"held{i}": x for i, x in enumerate(others) if is_export}
        elif self._store.variables and not is_export:
            children["state"] = self._part("state")
            children["state"].number_variables()
        if vars(self).get("_self_saves_settings") and not is_export:
            children["settings"] = self._part("settings")
        if self._store.is_swapped and not is_export:
            children["veto"] = self._part("veto")
        return children

    def _child_to_restore(self, name: str) -> Any:
        # Checkpoints of earlier releases have no settings, and `assert_consumed` must not miss
        # them. In any other, they come after the count.
        if name in ("iterations", "settings"):
            self._self_saves_settings = name == "settings"
        return (
            self._part(name) if name in ("settings", "state") else self._children(False).get(name)
        )

    def get_slot_names(self) -> list[str]:
        if vars(self).get("_self_exports"):
            return []
        return self._store.names() if isinstance(self._store, GraphStore) else [POSITION]

    def get_slot(self, variable: Variable, name: str) -> Any:
        if isinstance(self._store, GraphStore):
            return self._store.own(variable).get(name)
        return self._part("state").slot(variable)

    def _restore_slot(self, variable: Variable, name: str, value: Array) -> Any:
        with tf.init_scope():
            if name == POSITION:
                return self._part("state").restore_slot(variable, value)
            store = self._graph_store([variable])
            return None if store is None else store.restore(variable, name, value)
