"""A step inside `tf.function`, as one stateful operation that calls back into Python."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpoptim._backends import is_a
from xpoptim._typing import Array
from xpoptim.adapters._shared.variables import Variable


def _resource(variable: Variable) -> Any:
    return variable.value if is_a(variable, "keras.Variable") else variable


def can_stage(variables: Sequence[Variable]) -> bool:
    """Tell whether a `tf.function` is being traced, with variables that it can assign to."""
    tf = sys.modules.get("tensorflow")
    tracing = tf is not None and tf.inside_function()
    return tracing and all(is_a(_resource(v), "tensorflow.Variable") for v in variables)


def refuse_replicas() -> None:
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.distribute.has_strategy():
        raise TypeError(
            "tf.distribute is not supported: gradients would not be summed over replicas"
        )


def stage(
    step: Callable[[Sequence[Any], list[Array]], list[Array]],
    variables: Sequence[Variable],
    grads: Sequence[Any],
) -> None:
    """Add `step(grads, values) -> values` to the graph, to run each time that the graph does."""
    tf = sys.modules["tensorflow"]
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise TypeError(
            "this optimizer keeps its state in Python, which XLA cannot call: "
            "apply the gradients outside the function that has jit_compile=True"
        )
    resources = list(map(_resource, variables))

    def run(*tensors: Any) -> list[Array]:
        values = [np.array(tensor) for tensor in tensors[: len(resources)]]
        return step(tensors[len(resources) :], values)

    # The reads and writes are the graph's own, so that it orders them among its other uses.
    inputs = [*(resource.read_value() for resource in resources), *grads]
    results = tf.py_function(run, inputs, [resource.dtype for resource in resources])
    for resource, result in zip(resources, results if resources else (), strict=True):
        resource.assign(tf.ensure_shape(result, resource.shape))
