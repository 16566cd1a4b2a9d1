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

    def _child_to_restore(self, name: str) -> Any:
        raise NotImplementedError

    def _restore_slot(self, variable: Any, name: str, value: Array) -> Any:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        self._maybe_initialize_trackable()
        return self._children(save_type == "savedmodel")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._child_to_restore(name)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, **options: Any
    ) -> Any:
        (value,) = slot_variable_position.value_tensors().values()
        return self._restore_slot(variable, slot_name, value)


class InPython(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """A value in a checkpoint. Unlike TensorFlow's `PythonState`, no `tf.function` freezes it."""

    def to_bytes(self) -> bytes:
        raise NotImplementedError

    def from_bytes(self, data: bytes) -> None:
        raise NotImplementedError

    def _serialize_to_tensors(self) -> dict[str, Any]:
        with tf.device("CPU:0"):
            if tf.executing_eagerly():
                return {"bytes": tf.constant(self.to_bytes())}
            return {"bytes": tf.ensure_shape(tf.py_function(self.to_bytes, [], tf.string), ())}

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> Any:
        if tf.executing_eagerly():
            return self.from_bytes(restored_tensors["bytes"].numpy())
        return tf.py_function(lambda x: self.from_bytes(x.numpy()), [restored_tensors["bytes"]], [])


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def new_variable(value: Any, trainable: bool = False, **options: Any) -> Array:
    """Make one as `tf.Variable` does, but also for a later trace of a `tf.function`, if eagerly."""
    is_plain = tf.executing_eagerly() and not tf.distribute.has_strategy()
    return (ResourceVariable if is_plain else tf.Variable)(value, trainable, **options)
