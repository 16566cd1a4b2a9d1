import numpy as np
import xpoptim as xo

params = {"encoder": [{"weight": np.ones((4, 3)), "bias": np.zeros(4)}], "scale": np.ones(())}
grads = {"encoder": [{"weight": np.ones((4, 3)), "bias": np.ones(4)}], "scale": None}

opt = xo.AdamW(3e-4, weight_decay=0.1)
state = opt.init(params)
params, state = opt.step(params, grads, state)


import jax


@jax.jit
def train_step(params, grads, state, lr):
    return opt.replace(lr=lr).step(params, grads, state)


opt = xo.Groups({"*.bias": xo.AdamW(weight_decay=0), "scale": None}, default=xo.AdamW())
opt = opt.replace(lr=1e-4)  # in every member that has an lr


clipped, norm = xo.clip_by_global_norm(grads, max_norm=1.0)
opt = xo.Clipped(xo.AdamW(), max_norm=1.0)  # the same before each step
if xo.all_finite(grads):
    params, state = opt.step(params, grads, opt.init(params))


table, opt = np.ones((1000, 8)), xo.Adagrad(0.1)
grad = xo.RowSparse(indices=np.array([3, 17, 3]), values=np.ones((3, 8)))
table, state = opt.step(table, grad, opt.init(table), inplace=True)
