"""Telling a user which path each parameter takes."""

from types import EllipsisType
from typing import Any

from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import is_made_of_rules, is_per_array
from xpoptim._explain.report import make_report
from xpoptim._models.walk import is_module, list_weights
from xpoptim._models.weight import Weight
from xpoptim._state.model import Model
from xpoptim._util.messages import type_name
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, DType, State, Tree
from xpoptim.host import Binding, Compensate, Storage, choose_name, is_for_model


def explain(
    opt: Any,
    params: Tree = None,
    grads: Tree = None,
    state: State | None = None,
    *,
    inplace: bool = True,
    state_dtype: DType = None,
    compensate: Compensate | EllipsisType = ...,
) -> str:
    """Return text that says which path each parameter takes in a step, and why. No step is taken.

    Given a model, a storage option, or what `for_model` has made, it is a table that also has each
    parameter's rate, decay and bytes of state, with totals. For a model, which may be on the `meta`
    device, it has the roles too.

    Args:
        opt: An optimizer, or what an adapter has made of one.
        params: A model, or the parameters as `opt` takes them. Those of torch, Keras and
            MindSpore's optimizers need not be given.
        grads: By default, gradients are taken to be laid out like their parameters.
        state: By default, a new state is made for the purpose.
        inplace: Whether to explain an in-place step or a pure one. An adapter has its own way.
        state_dtype, compensate: As in `Optimizer.init`. An adapter and a `state` have their own.

    >>> import numpy as np, xpoptim as xo
    >>> print(xo.explain(xo.Adam(), {"w": np.ones((4, 3)), "b": np.ones(6)[::2]}))
    w  Adam  fused: one compiled CPU kernel, 1 pass over memory
    b  Adam  eager: parameter 'b' is a strided view
    """
    owner = getattr(getattr(opt, "update", None), "__self__", opt)  # optax's is a pair of methods
    options: Any = {"mode": "inplace" if inplace else "pure"}
    options["storage"] = Storage(state_dtype, True if compensate is ... else compensate)
    if state_dtype is not None or compensate is not ...:
        _check_countable(opt, grads, state)
        return _explain_model(owner, params, options)
    is_read = isinstance(opt, Optimizer) and is_for_model(opt) and params is not None
    if is_module(params) or (is_read and grads is None and state is None):
        return _explain_model(owner, params, options)
    if isinstance(opt, Optimizer):
        model = Model.of(params)
        if state is None and is_made_of_rules(opt) and params is not None:
            opt._check_model(model.names, model.params)
        binding = Binding(opt, model.by_name(), **options)
    elif hasattr(owner, "__xpoptim_bind__"):
        binding, arrays = owner.__xpoptim_bind__(params)
        model = Model.of(dict(zip(binding.names, arrays, strict=True)))
    else:
        raise _make_type_error(opt)
    if params is None and not model.params:
        raise TypeError(f"explain needs the parameters for this {type(opt).__name__}")
    return binding.explain(model.params, None if grads is None else model.gradients(grads), state)


def _check_countable(opt: Any, grads: Tree, state: State | None) -> None:
    """Raise unless the table can show what the storage options do."""
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"state_dtype and compensate need an xo.Optimizer, found {type_name(opt)}. An "
            "adapter's has its own, and explain(optimizer, model) counts its bytes"
        )
    if grads is not None or state is not None:
        raise TypeError("state_dtype and compensate describe a new run: pass no grads or state")
    if not is_per_array(opt):
        raise TypeError(f"explain cannot count the bytes of {type(opt).__name__}'s own step")


def _make_type_error(opt: Any) -> TypeError:
    found = type_name(opt)
    return TypeError(f"explain needs an optimizer of xpoptim or of an adapter, found {found}")


def _explain_model(opt: Any, model: Any, options: Any) -> str:
    trained = [x for x in list_weights(model).weights if not x.is_frozen]
    variables = {x.name: x.array for x in trained}
    if isinstance(opt, Optimizer):
        params = {x.name: _find_array(x) for x in trained}
        aliases = [choose_name(opt, x.names) for x in trained]
        binding, arrays = Binding(opt, params, aliases=aliases, **options), [*params.values()]
    elif hasattr(opt, "__xpoptim_bind__"):
        is_keras = is_a(model, "keras.Layer")
        binding, arrays = opt.__xpoptim_bind__([*variables.values()] if is_keras else variables)
    else:
        raise _make_type_error(opt)
    if binding.is_whole:
        return binding.explain(arrays)
    return make_report(model, binding, arrays)


def _find_array(weight: Weight) -> Array:
    return weight.array.value if is_a(weight.array, "keras.Variable") else weight.array
