"""Train a Flax model on handwritten digits with torch's RMSprop, inside an optax chain."""

import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xpoptim as xo
from xpoptim.adapters.optax import wrap

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = map(jnp.array, train_test_split(images / 16, labels, random_state=0))

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))

# torch's arguments and numbers: ε outside the root, and the learning rate outside the momentum.
rmsprop = xo.like.torch.RMSprop(lr=xo.schedules.cosine(2e-3, steps=100), momentum=0.9)
tx = optax.chain(optax.clip_by_global_norm(1.0), wrap(rmsprop))
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)


def loss(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def step(model, optimizer, x, y):
    optimizer.update(model, nnx.grad(loss)(model, x, y))


for _ in range(100):
    step(model, optimizer, x, y)
print(f"test accuracy: {(model(x_test).argmax(axis=1) == y_test).mean():.1%}")
