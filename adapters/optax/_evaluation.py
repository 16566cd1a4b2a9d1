"""The weights to evaluate, from a transformation's state."""

from typing import Any

import jax

from xpoptim._host import is_per_array, require_optimizer, rules_of
from xpoptim._state.model import Model
from xpoptim._util.typing import Tree
from xpoptim.adapters.optax import _state
from xpoptim.adapters.optax._transform import Named, Wrapped, WrappedState, as_jax


def eval_params(opt: Any, params: Tree, opt_state: Any) -> Tree:
    """Return the weights to evaluate and ship, as `xo.Optimizer.eval_params` does.

    Args:
        opt: A transformation of this module, or the optimizer that was given to `wrap`.
        params: The parameters.
        opt_state: Its state, which may be inside that of a chain.

    >>> import jax.numpy as jnp, xpoptim as xo
    >>> from xpoptim.adapters.optax import wrap
    >>> tx, params = wrap(xo.EMA(xo.SGD(1.0), decay=0.75)), jnp.zeros(())
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.ones(()), state, params)
    ...     params += updates
    >>> float(eval_params(tx, params, state))
    -1.25
    """
    if isinstance(ours := getattr(getattr(opt, "update", None), "__self__", None), Named | Wrapped):
        opt = ours.opt_for(params)
    if not require_optimizer(opt)._has_eval_weights():
        return params
    params = as_jax(params)
    if not is_per_array(opt):
        return opt.eval_params(params, opt_state)
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, WrappedState))
    if len(found := [node for node in nodes if isinstance(node, WrappedState)]) > 1:
        raise ValueError("the optax state holds more than one optimizer: pass the state of one")
    if found:
        return opt.eval_params(params, found[0].unpacked(params))
    arrays = Model.of(params).by_name()
    state = _state.read(as_jax(opt_state), arrays, rules_of(opt, arrays) or {})
    return opt.eval_params(params, state)
