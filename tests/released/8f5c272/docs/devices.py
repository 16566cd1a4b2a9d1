import jax, jax.numpy as jnp, xpoptim as xo
from jax.sharding import NamedSharding, PartitionSpec

rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))
params = {"w": jax.device_put(jnp.ones((8 * jax.device_count(), 4)), rows)}
grads = jax.tree.map(jnp.ones_like, params)

opt = xo.AdamW(1e-3)
params, state = jax.jit(opt.step)(params, grads, opt.init(params))
assert state["slots"]["w"]["exp_avg"].sharding.is_equivalent_to(rows, 2)


import dask, dask.array as da, xpoptim as xo

opt, w = xo.Adam(0.1), da.ones(1000, chunks=250)
state = opt.init(w)
for _ in range(5):
    w, state = opt.step(w, 2 * w, state)
    w, state = dask.persist(w, state)
assert len(w.dask) == w.npartitions
