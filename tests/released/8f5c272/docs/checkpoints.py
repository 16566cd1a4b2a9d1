import torch
import xpoptim as xo

opt = xo.AdamW(xo.schedules.cosine(3e-4, steps=1000))
params = {"fc.weight": torch.ones(3, 2), "fc.bias": torch.ones(3)}
params, state = opt.step(params, params, opt.init(params))
xo.save("run.safetensors", opt, params, state)

opt, params, state = xo.load("run.safetensors", like=params)  # torch again
opt, params, state = xo.load("run.safetensors")  # a dict of NumPy arrays by name


import jax.numpy as jnp

like = {"fc": {"kernel": jnp.zeros((2, 3)), "bias": jnp.zeros(3)}}
opt, params, state = xo.load(
    "run.safetensors",
    like=like,
    rename={"fc.weight": "fc.kernel"},
    permute={"fc.kernel": (1, 0)},
)
