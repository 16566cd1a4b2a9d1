"""Train a small network with torch.optim.Adam, move the run to Flax, and go on there.

The result is compared with a run that stays in torch. Needs torch, JAX and Flax.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from flax import nnx
from torch import nn

import xpoptim as xo
from xpoptim.adapters.optax import wrap
from xpoptim.adapters.torch import adopt

STEPS = 50
rng = np.random.default_rng(0)
IMAGES = rng.normal(1, 2, size=(256, 16, 16, 3)).astype("float32")
TARGETS = np.sin(IMAGES.mean((1, 2)) @ rng.normal(size=(3, 4))).astype("float32")


class TorchNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.norm(self.conv(x.permute(0, 3, 1, 2))).tanh().mean((2, 3)))


class FlaxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.norm(self.conv(x))).mean((1, 2)))


def train_in_torch(model, optimizer):
    """Return the predictions after some more steps."""
    for _ in range(STEPS):
        optimizer.zero_grad()
        (model(torch.from_numpy(IMAGES)) - torch.from_numpy(TARGETS)).square().mean().backward()
        optimizer.step()
    predictions = model.eval()(torch.from_numpy(IMAGES)).detach().numpy()
    model.train()
    return predictions


def go_on_in_flax(path):
    model = FlaxNetwork(nnx.Rngs(0))
    opt, params, state = xo.load(path, like=model)
    nnx.update(model, params)
    optimizer = nnx.Optimizer(model, wrap(opt, state=state), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: ((m(IMAGES) - TARGETS) ** 2).mean())(model))

    for _ in range(STEPS):
        step(model, optimizer)
    model.eval()
    return model(IMAGES)


def main():
    torch.manual_seed(0)
    model = TorchNetwork()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    halfway = train_in_torch(model, optimizer)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        xo.save(path, *adopt(model, optimizer))
        moved = go_on_in_flax(path)

    stayed = train_in_torch(model, optimizer)
    error = np.linalg.norm(moved - stayed) / np.linalg.norm(stayed - halfway)
    print(f"Flax's predictions are off by {error:.3%} of their change in the last {STEPS} steps")
    return error


if __name__ == "__main__":
    main()
