"""Train one small network on scikit-learn's digits, with one optimizer, on three array libraries.

The network is written once too, against the Array API standard. Each library differentiates it in
its own way: torch and JAX automatically, NumPy by hand.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from array_api_compat import array_namespace
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xpoptim as xo

BATCH = 64
TARGET_ACCURACY = 0.95


def forward(params, x):
    """Return the hidden activations and the log-probabilities."""
    xp = array_namespace(x)
    hidden = xp.tanh(x @ params[0]["weight"] + params[0]["bias"])
    logits = hidden @ params[1]["weight"] + params[1]["bias"]
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    return hidden, logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))


def cross_entropy(params, x, labels):
    return -array_namespace(x).sum(labels * forward(params, x)[1]) / x.shape[0]


def numpy_gradients(params, x, labels):
    hidden, log_p = forward(params, x)
    outer = (np.exp(log_p) - labels) / len(x)
    inner = outer @ params[1]["weight"].T * (1 - hidden**2)
    grads = [{"weight": a.T @ d, "bias": d.sum(axis=0)} for a, d in ((x, inner), (hidden, outer))]
    return grads, -(labels * log_p).sum() / len(x)


LIBRARIES = {
    "NumPy": (np.array, numpy_gradients),
    "PyTorch": (torch.tensor, torch.func.grad_and_value(cross_entropy)),
    "JAX": (jnp.array, jax.jit(lambda *args: jax.value_and_grad(cross_entropy)(*args)[::-1])),
}


@dataclass
class Run:
    library: str
    path: str
    losses: list[float]
    accuracy: float
    seconds_per_step: float
    weights: np.ndarray


def train(opt, library, start, batches, test, console) -> Run:
    array, gradients = LIBRARIES[library]
    params = jax.tree.map(array, start)
    state = opt.init(params)
    paths = {line.split()[2].rstrip(":") for line in xo.explain(opt, params).splitlines()}
    losses, seconds = [], []
    for x, labels in track(batches, f"{library:8}", console=console):
        grads, loss = gradients(params, array(x), array(labels))
        losses.append(float(loss))
        began = time.perf_counter()
        params, state = opt.step(params, grads, state, inplace=True)
        if library == "JAX":
            jax.block_until_ready(params)
        seconds.append(time.perf_counter() - began)
    guesses = np.asarray(forward(params, array(test[0]))[1]).argmax(axis=1)
    accuracy = float(np.mean(guesses == test[1]))
    path = "+".join(sorted(paths))
    return Run(library, path, losses, accuracy, statistics.median(seconds), flat(params))


def flat(params):
    return np.concatenate([np.asarray(x).ravel() for x in jax.tree.leaves(params)])


def problem(epochs):
    """Return the starting weights, every training batch in order, and the test set."""
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    x, x_test, y, y_test = train_test_split(images, digits, random_state=0, stratify=digits)
    rng = np.random.default_rng(0)
    start = [
        {"weight": rng.normal(0, n**-0.5, (n, m)).astype("float32"), "bias": np.zeros(m, "float32")}
        for n, m in pairwise((64, 64, 10))
    ]
    labels, whole = np.eye(10, dtype="float32")[y], len(x) // BATCH * BATCH
    order = np.concatenate([rng.permutation(len(x))[:whole] for _ in range(epochs)])
    return start, [(x[rows], labels[rows]) for rows in order.reshape(-1, BATCH)], (x_test, y_test)


def summary(runs, start, per_epoch):
    table = Table("", "Path", "Loss", "Test accuracy", "Optimizer step", "Distance from NumPy")
    travelled = np.linalg.norm(runs[0].weights - flat(start))
    for run in runs:
        table.add_row(
            run.library,
            run.path,
            f"{np.mean(run.losses[-per_epoch:]):.5f}",
            f"{run.accuracy:.1%}",
            f"{run.seconds_per_step * 1e6:.0f} µs",
            f"{np.linalg.norm(run.weights - runs[0].weights) / travelled:.1e}",
        )
    table.caption = "Loss: the last epoch's. Distance: relative to how far NumPy's run moved."
    return table


def plot(runs, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    # The curves coincide, so each is drawn thinner than the one below it.
    for run, width, colour in zip(runs, (5, 2.5, 0.8), ("#a6cee3", "#ee7733", "k"), strict=True):
        axes.semilogy(run.losses, linewidth=width, color=colour, label=run.library)
    axes.set(xlabel="step", ylabel="training loss", title="One optimizer, three array libraries")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("out/digits.png"))
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    start, batches, test = problem(args.epochs)
    lr = xo.schedules.warmup(xo.schedules.cosine(0.02, len(batches)), 10)
    opt = xo.Groups({"*.bias": xo.AdamW(lr, weight_decay=0)}, default=xo.AdamW(lr))

    console = Console()
    runs = [train(opt, library, start, batches, test, console) for library in LIBRARIES]
    console.print(summary(runs, start, len(batches) // args.epochs))
    plot(runs, args.plot)
    console.print(f"Saved the loss curves to {args.plot}", highlight=False)
    if min(run.accuracy for run in runs) < TARGET_ACCURACY:
        raise SystemExit(f"test accuracy is below {TARGET_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
