"""What the TensorLayer adapter's optimizers do once TensorFlow has been imported."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from xpoptim import SGD, Optimizer
from xpoptim._compat.tensorflow import Trackable
from xpoptim._util.typing import Array
from xpoptim.adapters._shared import tf_dials, tf_function
from xpoptim.adapters._shared.settings import current, single
from xpoptim.adapters._shared.store import Store
from xpoptim.adapters._shared.tf_dials import Dials, Parts
from xpoptim.adapters._shared.tf_store import GraphStore, suited
from xpoptim.adapters._shared.variables import Variable, refuse_traces


class InTensorFlow(Trackable):  # type: ignore[misc]
    """A base of `tensorlayer.Optimizer`. As in TensorFlow, its attributes start with `_self_`."""

    _store: Store
    _current: Callable[[], Optimizer]

    def _graph_store(self, variables: Sequence[Variable] = ()) -> GraphStore | None:
        """Put the state where a step of `variables` needs it. Return the store if that is here."""
        self._store = store = suited(self._store, self._current(), variables)
        if isinstance(store, GraphStore):
            return store
        while self._dials:  # their graphs would go on with a state that has been left behind
            self._dials.popitem()[1].expire()
        return None

    def _step(
        self,
        configured: Callable[[], Optimizer],
        options: Hashable,
        variables: Sequence[Variable],
        grads: Sequence[Any],
    ) -> None:
        """Take a step with the optimizer that `configured` returns for the `options` of a call."""
        is_ours = tf_function.are_variables(variables)
        if not (is_ours and tf.inside_function()):
            refuse_traces()
        if (store := self._graph_store(variables)) is not None:

            def settings(keys: Hashable, split: Callable[[Optimizer], Parts]) -> Any:
                return self._traced((options, keys), lambda: split(configured()))

            store.update(configured(), variables, grads, settings)
        elif tf.distribute.has_strategy():
            raise TypeError(
                "tf.distribute needs TensorFlow's variables and a rule that can be traced: "
                "these gradients would not be summed over the replicas"
            )
        elif tf.inside_function():

            def step(grads: Sequence[Any], values: list[Array]) -> list[Array]:
                return self._store.apply(configured(), variables, grads, values=values)

            tf_function.call_back(step, variables, grads)
        else:
            self._store.apply(configured(), variables, grads)
        tf_function.constrain([x for x in variables if tf_function.are_variables([x])])

    @property
    def _dials(self) -> dict[Hashable, Dials]:
        return self.__dict__.setdefault("_self_dials", {})  # type: ignore[no-any-return]

    def _traced(self, key: Hashable, parts: Callable[[], Parts]) -> tuple[Parts, list[Array]]:
        if key not in self._dials or self._dials[key].is_stale:
            self._dials[key] = Dials(parts, None if hasattr(self, "_arguments") else ["lr"])
        return self._dials[key].traced()

    def _settings_changed(self) -> None:
        tf_dials.refresh()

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
        rule = self._traced("lr", lambda: [None, SGD(single(self._current(), "lr"))])[0][1]
        assert rule is not None
        return tf.cast(current(rule, "lr", self._steps()), tf.float32)

    # `tf.train.Checkpoint` finds each variable's state as its "slot variables".

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        self._maybe_initialize_trackable()
        if (store := self._graph_store()) is None:
            message = "this optimizer's state is not in TensorFlow's variables: use state_dict"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return {}
        # A loaded SavedModel has no optimizer to hold slot variables, so they become children.
        self._self_exports = exports = save_type == "savedmodel"
        others = [*(x.variable for x in self._dials.values()), *store.all()] if exports else []
        return {"iterations": store.step} | {f"held{i}": x for i, x in enumerate(others)}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._trackable_children().get(name)

    def get_slot_names(self) -> list[str]:
        is_wanted = not vars(self).get("_self_exports")
        return self._store.names() if is_wanted and isinstance(self._store, GraphStore) else []

    def get_slot(self, variable: Variable, name: str) -> Any:
        return self._store.own(variable).get(name) if isinstance(self._store, GraphStore) else None

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Variable, **options: Any
    ) -> Any:
        (value,) = slot_variable_position.value_tensors().values()
        with tf.init_scope():
            store = self._graph_store([variable])
            return None if store is None else store.restore(variable, slot_name, value)
