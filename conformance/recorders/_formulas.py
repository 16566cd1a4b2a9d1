"""MindSpore's Lamb and LARS in plain NumPy. With no CPU kernel, they cannot be recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterator

import numpy as np

from ._runs import UNIT, Call, Changing, Problem, Run, rate_at

if TYPE_CHECKING:
    from ._runs import Arrays


def worked_out(variant: str, call: Call, problem: Problem = UNIT) -> Run:
    note = f"MindSpore's {call.function} has no CPU kernel: see recorders/_formulas.py"
    return Run(variant, call, problem, source="formula", note=note)


def is_decayed(name: str) -> bool:
    """Tell whether `mindspore.nn` decays a parameter that it got in a flat list."""
    return "beta" not in name and "gamma" not in name


def lamb(
    problem: Problem,
    learning_rate: Any,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    decayed: Callable[[str], bool] = is_decayed,
) -> Iterator[Arrays]:
    """Yield the weights after each step. `learning_rate` is a number or a function of the step."""
    params = problem.start("float64")
    m = {name: np.zeros_like(w) for name, w in params.items()}
    v = dict(m)
    for t, grads in enumerate(problem.grads("float64"), start=1):
        lr = learning_rate(t - 1) if callable(learning_rate) else learning_rate
        for name, g in grads.items():
            w = params[name]
            m[name] = beta1 * m[name] + (1 - beta1) * g
            v[name] = beta2 * v[name] + (1 - beta2) * g**2
            m_hat, v_hat = m[name] / (1 - beta1**t), v[name] / (1 - beta2**t)
            decay = weight_decay * w if decayed(name) else 0.0
            ratio = 1.0
            if w.any() and g.any():
                # eps is under the root for the ratio, and outside it for the step.
                ratio = min(_norm(w) / _norm(m_hat / np.sqrt(v_hat + eps) + decay), 10.0)
            params[name] = w - lr * ratio * (m_hat / (np.sqrt(v_hat) + eps) + decay)
        yield params


def lars(
    problem: Problem,
    optimizer: Call,
    epsilon: float = 1e-5,
    coefficient: float = 0.001,
    use_clip: bool = False,
) -> Iterator[Arrays]:
    """Yield the weights after each step of LARS around `optimizer`, a call of Momentum."""
    inner = {"momentum": 0.0, "weight_decay": 0.0, "loss_scale": 1.0, **optimizer.arguments}
    rate: float | Changing = inner["learning_rate"]
    params = problem.start("float64")
    velocity = {name: np.zeros_like(w) for name, w in params.items()}
    for completed, grads in enumerate(problem.grads("float64")):
        lr = rate_at(rate, completed)
        for name, scaled in grads.items():
            w, g = params[name], scaled / inner["loss_scale"]
            if "LayerNorm" not in name and "bias" not in name:
                decay = inner["weight_decay"] if is_decayed(name) else 0.0
                ratio = coefficient * _norm(w) / (_norm(g) + decay * _norm(w) + epsilon)
                g = (min(ratio / lr, 1.0) if use_clip else ratio) * (g + decay * w)
            velocity[name] = inner["momentum"] * velocity[name] + g
            params[name] = w - lr * velocity[name]
        yield params


def _norm(x: Any) -> float:
    return float(np.sqrt(np.sum(x * x)))
