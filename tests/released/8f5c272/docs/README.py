import numpy as np
import xpoptim as xo
from xpoptim.adapters import tensorlayer as optimizers

w = np.ones(3)  # or a variable of torch, TensorFlow, Keras, MindSpore, Paddle, MLX or CuPy
optimizer = optimizers.Adam(0.1)  # or optimizers.wrap(xo.Prodigy())
for _ in range(100):
    optimizer.apply_gradients([(2 * w, w)])


import torch
import xpoptim.adapters.torch as optim  # was: import torch.optim as optim

model = torch.nn.Linear(4, 2)
optimizer = optim.AdamW(model.parameters(), lr=1e-3, state_dtype="int8")
optimizer = optim.wrap(xo.like.keras.RMSprop(1e-3), model.parameters())  # Keras's trajectory


params = {"w": np.ones((3, 2)), "b": np.zeros(2)}  # or torch, JAX or CuPy arrays
grads = {"w": np.ones((3, 2)), "b": np.ones(2)}

opt = xo.AdamW(3e-4, weight_decay=0.1)
state = opt.init(params)
params, state = opt.step(params, grads, state)  # pure: works under jit, vmap and grad
params, state = opt.step(params, grads, state, inplace=True)  # fastest
xo.save("run.safetensors", opt, params, state)  # resume on any backend
