"""A function of arrays as a Relax function, with the signature that TVM's optimizers have."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from xpoptim._util.dtypes import in_numpy
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Array
from xpoptim.host.arrays import from_relax

_Step = Callable[[list[Array], list[Array], list[Array]], tuple[Sequence[Array], Sequence[Array]]]


def filled(variables: Sequence[Any], value: float) -> list[Array]:
    """Return a NumPy array like each variable, and the same one for a variable that is repeated."""
    made = {}
    for position, x in enumerate(variables):
        if not (isinstance(x, relax.Var) and isinstance(x.ty, relax.TensorType)):
            found = x.ty if isinstance(x, relax.Var) else type_name(x)
            raise ValueError(f"params[{position}] must be a variable for a tensor, found {found}")
        try:
            made[x] = np.full(tuple(map(int, x.ty.shape)), value, in_numpy(str(x.ty.dtype.dtype)))
        except (AttributeError, TypeError):
            raise ValueError(f"params[{position}] needs a static type, found {x.ty}") from None
    return [made[x] for x in variables]


def tensors(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(tvm.runtime.tensor(np.asarray(x)) for x in arrays)


def function(name: str, step: _Step, variables: Sequence[Any], state: Sequence[Any]) -> Any:
    """Trace `step(params, gradients, state)` for parameters like `variables`."""
    weights = [variable.ty for variable in variables]
    types = {"params": weights, "gradients": weights}
    types["optim_states"] = [relax.TensorType(x.shape, str(x.dtype)) for x in state]
    inputs = [relax.Var(key, relax.TupleType(fields)) for key, fields in types.items()]
    builder = relax.BlockBuilder()
    with builder.function(name, inputs):
        with builder.dataflow():
            params, grads, old = (
                [from_relax(relax.TupleGetItem(x, i)) for i in range(len(x.ty.fields))]
                for x in inputs
            )
            results = zip(step(params, grads, old), ("params_new", "optim_states_new"), strict=True)
            outputs = [
                builder.emit_output(relax.Tuple([x.expression for x in new]), key)
                for new, key in results
            ]
        builder.emit_func_output(outputs)
    return relax.analysis.remove_all_unused(builder.get()[name])
