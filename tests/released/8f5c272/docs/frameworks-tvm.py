import jax
import jax.numpy as jnp
from xpoptim.adapters.tvm import Adam

params = (jnp.ones((2, 3)), jnp.ones(3))
optimizer = Adam(lr=0.01).init(params)  # one array, or a list of them
step, state = jax.jit(optimizer.get_function()), optimizer.state
for _ in range(5):
    params, state = step(params, tuple(2 * p for p in params), state)
assert state[0] == 5
