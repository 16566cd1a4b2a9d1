"""In a TensorFlow graph, the eager path's operations marked for XLA, which fuses them."""

import tensorflow as tf

from xpoptim._compat.tensorflow import under_xla
from xpoptim._targets.eager import Eager
from xpoptim._targets.job import Commit, Job, Leaf, Refusal, Route
from xpoptim._targets.refusals import kernel_refusal
from xpoptim._util.dtypes import has_16_bits

_SMALLEST = 1 << 16  # elements, below which calling a compiled piece costs more than it saves


def route(leaf: Leaf, job: Job) -> Route | Refusal:
    if tf.executing_eagerly():
        return Refusal("TensorFlow fuses only inside tf.function")
    if leaf.size < _SMALLEST:
        return Refusal("it is too small to gain from XLA")
    if any(has_16_bits(leaf.backend.dtype_name(x)) for x in leaf.take(job)):
        return Refusal("XLA might skip a rounding to 16 bits")
    return kernel_refusal(leaf, job, True) or Route(Marked, "jit", "fused by XLA", None, True)


class Marked(Eager):
    def prepare(self, job: Job) -> Commit:
        if under_xla():
            return super().prepare(job)
        with tf.xla.experimental.jit_scope():
            return super().prepare(job)
