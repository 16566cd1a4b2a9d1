"""All that is used of TensorFlow's private names."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from xpoptim._util.typing import Array

__all__ = ["optimization_barrier"]

Trackable: Any = tf.__internal__.tracking.Trackable


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def new_variable(value: Any, trainable: bool = False, **options: Any) -> Array:
    """Make one as `tf.Variable` does, but also for a later trace of a `tf.function`, if eagerly."""
    is_plain = tf.executing_eagerly() and not tf.distribute.has_strategy()
    return (ResourceVariable if is_plain else tf.Variable)(value, trainable, **options)
