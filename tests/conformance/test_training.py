"""The real gradients are real, and they catch what Gaussian ones let through."""

import json
import subprocess
import sys

import numpy as np
import torch
from torch.nn import functional

from xpoptim.conformance.recorders import _training


def test_the_gradients_are_those_that_autograd_finds():
    tokens = np.array([3, 0, 3, 2])
    weights = [torch.tensor(w, requires_grad=True) for w in _training.initial().values()]
    table, gamma, bias, hidden, head = weights
    output = (functional.layer_norm(table[tokens], (3,), gamma, bias).relu() @ hidden).relu() @ head
    (output - torch.tensor(_training.TARGETS[tokens])).square().sum().div(2).backward()
    found = _training.backward(_training.initial(), tokens)
    for grad, weight in zip(found.values(), weights, strict=True):
        assert grad.dtype == np.float32
        np.testing.assert_allclose(grad, weight.grad, rtol=1e-5, atol=1e-5)


def test_they_have_dead_units_an_unused_row_frozen_phases_and_squares_that_leave_float32():
    steps = _training.gradients()
    live = {name: np.array([step[name] for step in steps]) != 0 for name in steps[0]}
    assert live["hidden.weight"].any(axis=(0, 1)).tolist() == [True, False, True, True]
    assert live["hidden.weight"].any(axis=(0, 2)).tolist() == [True, False, True]
    assert live["head.weight"].any(axis=(0, 2)).tolist() == [True, False, True, True]
    assert live["embedding.weight"].any(axis=(0, 2)).tolist() == [True] * 4 + [False]
    assert np.flatnonzero(~live["embedding.weight"].any(axis=(1, 2))).tolist() == [0, 1, 2]
    assert np.flatnonzero(~live["norm.bias"].any(axis=1)).tolist() == [6, 7]
    largest, limits = float(abs(steps[0]["hidden.weight"]).max()), np.finfo("float32")
    assert (largest * min(_training.SCALES)) ** 2 < float(limits.smallest_normal)
    assert (largest * max(_training.SCALES)) ** 2 > float(limits.max)


# Adafactor's formula in 0.1.0. Where a zero row meets a zero column, `variance` underflows.
PLANTED = """
import sys
import xpoptim as xo
from xpoptim._cli import main
from xpoptim._rules.adafactor import average

def descend(self, xp, param, grad, t, **slots):
    age = t if self.step_offset is None else t - self.step_offset
    beta, square, floor = 1 - age**self.beta2_decay, grad * grad, None
    if self.eps_mode == "floor":
        floor = float(xp.finfo(param.dtype).eps) if self.eps1 is None else self.eps1
    elif self.eps1 is not None:
        square = square + self.eps1
    if (axes := self._factored_axes(param.shape)) is None:
        variance = slots["variance"] = average(beta, slots["variance"], square)
    else:
        for name, axis in zip(("row_var", "col_var"), axes):
            slots[name] = average(beta, slots[name], xp.mean(square, axis=axis, keepdims=True))
        overall = xp.mean(slots["row_var"], axis=axes[1], keepdims=True)
        overall = overall if floor is None else xp.maximum(overall, floor)
        variance = slots["row_var"] / overall * slots["col_var"]
    u = grad / xp.sqrt(variance if floor is None else xp.maximum(variance, floor * floor))
    rate = xp.minimum(self.lr, 1 / xp.sqrt(t)) if self.relative_step else self.lr
    if self.scale_by_param:
        rate = rate * xp.maximum(self.eps2, self._rms(xp, param))
    decay = rate * self.weight_decay * param if self._decays_itself else 0.0
    if self.d is not None:
        rate = rate / xp.maximum(1.0, self._rms(xp, u) / self.d)
    if self.momentum is None:
        return -rate * u - decay, slots
    slots["exp_avg"] = average(self.momentum, slots["exp_avg"], rate * u)
    return -slots["exp_avg"] - decay, slots

xo.Adafactor.descend = descend
sys.exit(main(sys.argv[1:]))
"""


def test_adafactors_underflow_planted_again_fails_the_command(tmp_path):
    options = "conformance --optimizer Adafactor --backend numpy --path eager --dtype float32"
    command = [sys.executable, "-c", PLANTED, *options.split(), "--json", "report.json"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    failed = {(r["check"], r["variant"]): r for r in results if r["status"] == "failed"}
    assert ("finite", "optax.adafactor/training-factored") in failed
    assert failed["recordings", "optax.adafactor/training-factored"]["error"] is None  # NaN
    assert all(check == "finite" or "training" in variant for check, variant in failed)
