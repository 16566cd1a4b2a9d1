"""Train 50 steps with torch.optim.Adam, move the run to Flax, and train 50 more.

The result is compared with 100 steps in torch. Needs torch, JAX and Flax.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx

import xpoptim as xo
from xpoptim.adapters.torch import adopt

STEPS = 50
rng = np.random.default_rng(0)
INPUTS = rng.normal(size=(256, 16)).astype("float32")
TARGETS = np.sin(INPUTS @ rng.normal(size=(16, 4))).astype("float32")

# Flax says "kernel" for "weight", and stores it as (in, out). The first one is square, so no
# check of shapes would notice if it, or one of Adam's moments, were not transposed.
RENAME = {
    "0.weight": "hidden.kernel",
    "0.bias": "hidden.bias",
    "2.weight": "output.kernel",
    "2.bias": "output.bias",
}
PERMUTE = {"hidden.kernel": (1, 0), "output.kernel": (1, 0)}


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(16, 16, rngs=rngs)
        self.output = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.output(nnx.tanh(self.hidden(x)))


def train_in_torch(model, optimizer):
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((model(torch.from_numpy(INPUTS)) - torch.from_numpy(TARGETS)) ** 2).mean().backward()
        optimizer.step()


def train_in_flax(path):
    graph, blank = nnx.split(Network(nnx.Rngs(0)))
    opt, params, state = xo.load(path, like=blank, rename=RENAME, permute=PERMUTE)

    def loss(params):
        return ((nnx.merge(graph, params)(INPUTS) - TARGETS) ** 2).mean()

    @jax.jit
    def train_step(params, state):
        return opt.step(params, jax.grad(loss)(params), state)

    for _ in range(STEPS):
        params, state = train_step(params, state)
    return nnx.merge(graph, params)


def torch_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def flax_weights(model):
    layers = (model.hidden, model.output)
    return np.concatenate([x.ravel() for one in layers for x in (one.kernel[...].T, one.bias[...])])


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    train_in_torch(model, optimizer)
    halfway = torch_weights(model)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        xo.save(path, *adopt(model, optimizer))
        moved = flax_weights(train_in_flax(path))

    train_in_torch(model, optimizer)
    stayed = torch_weights(model)
    error = np.linalg.norm(moved - stayed) / np.linalg.norm(stayed - halfway)
    print(f"Flax ends {error:.5%} of the last {STEPS} steps' displacement away from torch")
    return error


if __name__ == "__main__":
    main()
