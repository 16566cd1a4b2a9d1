"""The gradients of a small network as it trains in float32, for the recorders and the suite.

    tokens → embedding → layer norm → ReLU → dense → ReLU → dense → squared error

Only +, −, ×, ÷ and √ are used, and every sum runs in order. IEEE 754 fixes their results, so all
versions of NumPy on all machines give the same bits, which BLAS and `exp` would not.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ._runs import Arrays

STEPS = 20
SCALES = (1e-20, 1e-10, 1.0, 1e10, 1e20)
"""What the gradients are multiplied by, as a scaled loss would. The ends' squares leave float32."""

SHAPES: dict[str, tuple[int, ...]] = {
    "embedding.weight": (5, 3),
    "norm.gamma": (3,),
    "norm.bias": (3,),
    "hidden.weight": (3, 4),
    "head.weight": (4, 2),
}
FROZEN = {"embedding.weight": range(3), "norm.bias": range(6, 8)}
"""The steps, from 0, without a gradient: one phase before any state has built up, and one after."""

TARGETS = np.array([[1, -1], [-1, 2], [2, 1], [-2, -1]], "float32")  # the fifth token never comes
_BATCH, _RATE = 3, 1 / 64


def initial() -> Arrays:
    random = np.random.RandomState(0)
    weights = {name: random.randint(-255, 256, shape) / 256 for name, shape in SHAPES.items()}
    weights["norm.gamma"] = np.ones(3)
    # The second unit of each layer is dead, so a zero row meets a zero column in this gradient.
    weights["norm.bias"] = np.array([1, -2, 1])
    weights["hidden.weight"] = abs(weights["hidden.weight"]) * [1, -1, 1, 1]
    return {name: w.astype("float32") for name, w in weights.items()}


@lru_cache(maxsize=None)
def gradients() -> list[Arrays]:
    """Train by gradient descent, and return the gradients of each step."""
    random, weights, steps = np.random.RandomState(1), initial(), []
    for step in range(STEPS):
        grads = backward(weights, random.randint(len(TARGETS), size=_BATCH))
        for name, phase in FROZEN.items():
            if step in phase:
                grads[name] = np.zeros_like(grads[name])
        weights = {name: w - _RATE * grads[name] for name, w in weights.items()}
        steps.append(grads)
    return steps


def backward(weights: Arrays, tokens: Any) -> Arrays:
    """Return the gradients of half the squared error on a batch."""
    table, gamma, bias, hidden, head = (weights[name] for name in SHAPES)
    chosen = np.eye(len(table), dtype=table.dtype)[tokens]
    centred = table[tokens] - _row_mean(table[tokens])
    deviation = np.sqrt(_row_mean(centred * centred) + 1e-5)
    normal = centred / deviation
    first = np.maximum(normal * gamma + bias, 0)
    second = np.maximum(_product(first, hidden), 0)
    error = _product(second, head) - TARGETS[tokens]

    d_second = _product(error, head.T) * (second > 0)
    d_first = _product(d_second, hidden.T) * (first > 0)
    d_normal = d_first * gamma
    d_rows = (d_normal - _row_mean(d_normal) - normal * _row_mean(d_normal * normal)) / deviation
    grads = (
        _product(chosen.T, d_rows),
        _sum(d_first * normal),
        _sum(d_first),
        _product(first.T, d_second),
        _product(second.T, error),
    )
    return dict(zip(SHAPES, grads))


def _sum(terms: Any) -> Any:
    return reduce(np.add, terms)


def _row_mean(x: Any) -> Any:
    return _sum(x.T)[:, None] / x.shape[1]


def _product(a: Any, b: Any) -> Any:
    return _sum(map(np.outer, a.T, b))
