"""All that is used of TensorFlow's private names."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from xpoptim._util.typing import Array

__all__ = ["optimization_barrier"]


class Tracked(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Sends the private methods that a checkpoint calls to those of a subclass."""

    def _children(self, is_export: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_slot(self, variable: Any, name: str, value: Array) -> Any:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        self._maybe_initialize_trackable()
        return self._children(save_type == "savedmodel")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._trackable_children().get(name)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, **options: Any
    ) -> Any:
        (value,) = slot_variable_position.value_tensors().values()
        return self._restore_slot(variable, slot_name, value)


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def new_variable(value: Any, trainable: bool = False, **options: Any) -> Array:
    """Make one as `tf.Variable` does, but also for a later trace of a `tf.function`, if eagerly."""
    is_plain = tf.executing_eagerly() and not tf.distribute.has_strategy()
    return (ResourceVariable if is_plain else tf.Variable)(value, trainable, **options)
