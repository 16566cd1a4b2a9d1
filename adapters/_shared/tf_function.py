"""TensorFlow's variables and gradients, and a step that has to call back into Python."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from xpoptim import RowSparse
from xpoptim._compat.tensorflow import under_xla
from xpoptim._compat.versions import KERAS_VARIABLE
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array
from xpoptim.adapters._shared.variables import Variable


def resource_of(variable: Variable) -> Any:
    return variable.value if is_a(variable, KERAS_VARIABLE) else variable


def are_variables(variables: Sequence[Variable]) -> bool:
    return all(isinstance(resource_of(variable), tf.Variable) for variable in variables)


def is_mirrored(resource: Any) -> bool:
    return isinstance(resource, tf.distribute.DistributedValues)


def gradients(grads: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
    """Return gradients as the core takes them: summed over the replicas, with known shapes."""
    resources = list(map(resource_of, variables))
    tensors, replica = list(map(_tensor, grads, resources)), tf.distribute.get_replica_context()
    if tensors and replica is not None and replica.num_replicas_in_sync > 1:
        for resource in (x for x in resources if not is_mirrored(x)):
            raise ValueError(
                f"every replica would update the one variable {resource.name!r}: "
                "make it under the scope of a mirrored strategy"
            )
        tensors = replica.all_reduce("SUM", tensors)
    return list(map(_shaped, tensors, grads, resources))


def _tensor(grad: Any, resource: Any) -> Any:
    if isinstance(grad, RowSparse):
        rows = map(tf.convert_to_tensor, (grad.values, grad.indices, resource.shape))
        return tf.IndexedSlices(*rows)
    return tf.constant(grad) if isinstance(grad, np.ndarray | np.generic) else grad


def _shaped(grad: Any, given: Any, resource: Any) -> Any:
    """Fill in the lengths that a graph leaves open. The core refuses a wrong shape."""

    def known(x: Any, shape: Sequence[int | None]) -> Any:
        is_open = tf.is_tensor(x) and not x.shape.is_fully_defined()
        return tf.ensure_shape(x, shape) if is_open and x.shape.is_compatible_with(shape) else x

    if not isinstance(grad, tf.IndexedSlices):
        return known(grad, resource.shape)
    indices = known(grad.indices, [None])
    rows = RowSparse(indices, known(grad.values, [indices.shape[0], *resource.shape[1:]]))
    return replace(rows, lazy=getattr(given, "lazy", False))


def constrain(variables: Sequence[Variable]) -> None:
    for variable in variables:
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable))


def call_back(
    step: Callable[[Sequence[Any], list[Array]], list[Array]],
    variables: Sequence[Variable],
    grads: Sequence[Any],
) -> None:
    """Add `step(grads, values) -> values` to the graph, to run in Python on NumPy arrays."""
    if under_xla():
        raise TypeError(
            "this optimizer keeps its state in Python, which XLA cannot call: "
            "apply the gradients outside the function that has jit_compile=True"
        )
    resources = list(map(resource_of, variables))

    def run(*tensors: Any) -> list[Array]:
        values = [np.array(tensor) for tensor in tensors[: len(resources)]]
        return step(tensors[len(resources) :], values)

    # The reads and writes are the graph's own, so that it orders them among its other uses.
    inputs = [*(resource.read_value() for resource in resources), *grads]
    results = tf.py_function(run, inputs, [resource.dtype for resource in resources])
    for resource, result in zip(resources, results if resources else (), strict=True):
        resource.assign(tf.ensure_shape(result, resource.shape))
