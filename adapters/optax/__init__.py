"""Any optimizer as an optax transformation, and optax's own under their usual names.

>>> import jax.numpy as jnp, optax, xpoptim as xo
>>> from xpoptim.adapters.optax import wrap
>>> tx = optax.chain(optax.clip(1.0), wrap(xo.like.keras.SGD(0.25)))
>>> params = jnp.ones(2)
>>> updates, state = tx.update(jnp.array([1.0, -8.0]), tx.init(params), params)
>>> optax.apply_updates(params, updates).tolist()
[0.75, 1.25]
"""

import optax

from xpoptim import Optimizer
from xpoptim._util.typing import DType, State
from xpoptim.adapters._shared.stand_in import stand_in
from xpoptim.adapters.optax import contrib
from xpoptim.adapters.optax._adopt import adopt as adopt
from xpoptim.adapters.optax._adopt import eval_params, stats
from xpoptim.adapters.optax._factory import Factory
from xpoptim.adapters.optax._transform import Wrapped
from xpoptim.host import NATIVE, Compensate, Group, Storage
from xpoptim.like import optax as _dialect

__all__ = ["contrib", "eval_params", "stats", "wrap"]
__all__ += _dialect.__all__  # `adopt` here is this module's own: the optimizer is `contrib.adopt`


def wrap(
    opt: Optimizer,
    *,
    state: State | None = None,
    state_dtype: DType = None,
    compensate: Compensate = NATIVE.compensate,
) -> optax.GradientTransformationExtraArgs:
    """Return `opt` as a transformation, whose updates go to `optax.apply_updates`.

    Args:
        opt: Any optimizer.
        state: A state of `opt` from any backend, for `init` to go on from.
        state_dtype: As in `Optimizer.init`.
        compensate: By default, the update of a 16-bit parameter takes it to one of the two
            neighbours of its exact value, at random. "stochastic" does so with a seed in the
            state, and False leaves the rounding to `apply_updates`. No residual can follow that.
    """
    if compensate and compensate != "stochastic":
        raise ValueError(
            "an optax transformation cannot compensate with a residual, since its caller adds the "
            "updates: leave it out to round at random, as compensate='stochastic' does"
        )
    wrapped = Wrapped(Group(opt).opt, state, Storage(state_dtype, compensate))
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)


adabelief = Factory(_dialect.adabelief)
adadelta = Factory(_dialect.adadelta)
adafactor = Factory(_dialect.adafactor)
adagrad = Factory(_dialect.adagrad)
adam = Factory(_dialect.adam)
adamax = Factory(_dialect.adamax)
adamaxw = Factory(_dialect.adamaxw)
adamw = Factory(_dialect.adamw)
adan = Factory(_dialect.adan)
ademamix = contrib.ademamix
amsgrad = Factory(_dialect.amsgrad)
fromage = Factory(_dialect.fromage)
lamb = Factory(_dialect.lamb)
lars = Factory(_dialect.lars)
lion = Factory(_dialect.lion)
muon = contrib.muon
nadam = Factory(_dialect.nadam)
nadamw = Factory(_dialect.nadamw)
novograd = Factory(_dialect.novograd)
prodigy = contrib.prodigy
radam = Factory(_dialect.radam)
rmsprop = Factory(_dialect.rmsprop)
rprop = Factory(_dialect.rprop)
schedule_free_adamw = contrib.schedule_free_adamw
schedule_free_sgd = contrib.schedule_free_sgd
sgd = Factory(_dialect.sgd)
sign_sgd = Factory(_dialect.sign_sgd)
signum = Factory(_dialect.signum)
sm3 = Factory(_dialect.sm3)
yogi = Factory(_dialect.yogi)

# Pickles then name no private path.
adopt.__module__ = eval_params.__module__ = stats.__module__ = __name__

stand_in(__name__, optax)
