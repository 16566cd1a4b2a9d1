import jax.numpy as jnp
import optax

import xpoptim as xo
from xpoptim.adapters.optax import adamw, adopt, wrap

tx = adamw(1e-3, weight_decay=0.1)  # in place of optax.adamw
tx = optax.chain(optax.clip(1.0), wrap(xo.like.torch.RMSprop(lr=1e-2)))  # torch's numbers

params = grads = {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)}
updates, opt_state = tx.update(grads, tx.init(params), params)
params = optax.apply_updates(params, updates)


@optax.inject_hyperparams
def keras_adam(learning_rate, beta_1=0.9):
    return wrap(xo.like.keras.Adam(learning_rate, beta_1))


assert keras_adam(1e-3).init(params).hyperparams.keys() == {"learning_rate", "beta_1"}


native = optax.adam(1e-3)
_, opt_state = native.update(grads, native.init(params))

opt, params, state = adopt(xo.like.optax.adam(1e-3), params, opt_state)
params, state = opt.step(params, grads, state)

assert wrap(opt, state=state).init(params).count == 2
