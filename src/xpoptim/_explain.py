"""Telling a user which path each parameter takes."""

from typing import Any

from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import is_made_of_rules
from xpoptim._state.model import Model
from xpoptim._util.messages import type_name
from xpoptim._util.typing import State, Tree
from xpoptim.host import Binding


def explain(
    opt: Any,
    params: Tree = None,
    grads: Tree = None,
    state: State | None = None,
    *,
    inplace: bool = True,
) -> str:
    """Return text that says which path each parameter takes in a step, and why. No step is taken.

    Args:
        opt: An optimizer, or what an adapter has made of one.
        params: The parameters as `opt` takes them. Those of torch, Keras and MindSpore's
            optimizers need not be given.
        grads: By default, gradients are taken to be laid out like their parameters.
        state: By default, a new state is made for the purpose.
        inplace: Whether to explain an in-place step or a pure one. An adapter has its own way.

    >>> import numpy as np, xpoptim as xo
    >>> print(xo.explain(xo.Adam(), {"w": np.ones((4, 3)), "b": np.ones(6)[::2]}))
    w  Adam  fused: one compiled CPU kernel, 1 pass over memory
    b  Adam  eager: parameter 'b' is a strided view
    """
    owner = getattr(getattr(opt, "update", None), "__self__", opt)  # optax's is a pair of methods
    if isinstance(opt, Optimizer):
        model = Model.of(params)
        if state is None and is_made_of_rules(opt) and params is not None:
            opt._check_model(model.names, model.params)
        binding = Binding(opt, model.by_name(), mode="inplace" if inplace else "pure")
    elif hasattr(owner, "__xpoptim_bind__"):
        binding, arrays = owner.__xpoptim_bind__(params)
        model = Model.of(dict(zip(binding.names, arrays, strict=True)))
    else:
        raise TypeError(
            f"explain needs an optimizer of xpoptim or of an adapter, found {type_name(opt)}"
        )
    if params is None and not model.params:
        raise TypeError(f"explain needs the parameters for this {type(opt).__name__}")
    return binding.explain(model.params, None if grads is None else model.gradients(grads), state)
