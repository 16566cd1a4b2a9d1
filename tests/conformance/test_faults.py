"""The suite is only worth its green if it turns red: each fault planted here must be reported."""

import itertools

import numpy as np
import pytest
from support import SignMomentum

import xpoptim as xo
from xpoptim._ir.trace import Tracer
from xpoptim.adapters import tvm
from xpoptim.conformance import _runner, _subjects, check


class Momentum(xo.Rule):
    """A user's rule. No recording knows it, so only the checks against itself can catch a fault."""

    lr: xo.Scalar = 0.05
    beta: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.beta * m + self.direction(xp, grad)
        return -self.lr * m, {"m": m}

    def direction(self, xp, grad):
        return grad


class EpsUnderRoot(xo.RAdam):
    def _adapt(self, xp, rate, mean, v, t):
        return rate * mean / xp.sqrt(v / (1 - self.beta2**t) + self.eps)


class BiasCorrectionOffByOne(xo.AdamW):
    def update(self, xp, param, grad, t, **slots):
        return super().update(xp, param, grad, t + 1, **slots)


class DecayForgotten(xo.Adadelta):
    def update(self, xp, param, grad, t, **slots):
        return self.descend(xp, param, grad, t, **slots)


class SlotsNeverWritten(Momentum):
    def update(self, xp, param, grad, t, m):
        return super().update(xp, param, grad, t, m)[0], {"m": m}


class StateDropped(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        return super().step(params, grads, state)[0], state


class SlotsResetEachStep(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        state = state | {"slots": self.init(params)["slots"]}
        return super().step(params, grads, state, inplace=inplace)


class DoesNothing(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        return params, state


class GradientOverwritten(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        result = super().step(params, grads, state, inplace=inplace)
        if inplace:
            grads["bias"][...] = 0
        return result


class AlwaysInPlace(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        return super().step(params, grads, state, inplace=True)


class NeverInPlace(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        return super().step(params, grads, state)


class NumPyOnlyCall(Momentum):
    def direction(self, xp, grad):
        return np.tanh(grad)


class NumPyOnlyName(Momentum):
    def direction(self, xp, grad):
        return xp.arctan(grad)  # the standard spells it atan


class HostRead(Momentum):
    def direction(self, xp, grad):
        return grad / float(xp.sqrt(xp.sum(grad * grad) + 1))


class BranchesOnAScalar(Momentum):
    def direction(self, xp, grad):
        return grad if self.beta > 0.5 else 2 * grad


class HiddenCounter(Momentum):
    calls = itertools.count(1)

    def init(self, params, **options):
        type(self).calls = itertools.count(1)
        return super().init(params, **options)

    def step(self, params, grads, state, *, inplace=False):
        slowed = Momentum(self.lr / next(self.calls))
        return slowed.step(params, grads, state, inplace=inplace)


class Widens(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        params, state = super().step(params, grads, state, inplace=inplace)
        return {name: np.asarray(x, "float64") for name, x in params.items()}, state


class NoCompensation(Momentum):
    lr: xo.Scalar = 1e-5

    def init(self, params, **options):
        return super().init(params, compensate=False)


class NoneMeansZero(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        grads = {name: 0 * params[name] if g is None else g for name, g in grads.items()}
        return super().step(params, grads, state, inplace=inplace)


class FailsOnEmpty(Momentum):
    def direction(self, xp, grad):
        return grad / xp.max(xp.abs(grad))


class CopiesViews(Momentum):
    def step(self, params, grads, state, *, inplace=False):
        params = {name: np.require(x, requirements="C") for name, x in params.items()}
        return super().step(params, grads, state, inplace=inplace)


class KernelDiffers(Momentum):
    def direction(self, xp, grad):
        return grad * (1 + 1e-9) if isinstance(xp, Tracer) else grad


class TorchDiffers(Momentum):
    def direction(self, xp, grad):
        return grad * 1.001 if hasattr(grad, "is_leaf") else grad


class BlowsUp(Momentum):
    def direction(self, xp, grad):
        return xp.sqrt(grad)


class DividesByADeadUnit(Momentum):
    def direction(self, xp, grad):
        return grad / xp.abs(grad)


class SquareUnderflows(Momentum):
    def direction(self, xp, grad):
        square = grad * grad * 1e-10
        return grad / xp.sqrt(xp.where(grad == 0, 1.0, square))


class SquareOverflows(Momentum):
    def direction(self, xp, grad):
        return grad * xp.abs(grad) / (grad * grad + 1)


class FourthPowerOverflows(Momentum):
    def direction(self, xp, grad):
        return xp.sign(grad) * (100 * grad) ** 4 / ((100 * grad) ** 4 + 1)


FAULTS = [
    (EpsUnderRoot, "numpy", "recordings", r"step \d+, parameter '[\w.]+': .* differs from"),
    (BiasCorrectionOffByOne, "numpy", "recordings", r"step 1, parameter '[\w.]+': .* differs from"),
    (DecayForgotten, "numpy", "recordings", r"weight_decay=.* differs from"),
    (SlotsNeverWritten, "numpy", "progress", "'weight': its slots are as init left them"),
    (StateDropped, "numpy", "progress", "'weight': its count is 0 after 4 updates"),
    (SlotsResetEachStep, "numpy", "progress", "'weight': the step is the same with its slots"),
    (DoesNothing, "numpy", "progress", "step 1, parameter 'weight': did not move"),
    (GradientOverwritten, "numpy", "purity", "'bias': an in-place step overwrote its gradient"),
    (AlwaysInPlace, "numpy", "purity", "step 1, parameter 'weight': a pure step overwrote its"),
    (NeverInPlace, "numpy", "purity", "'weight': an in-place step returned a new array"),
    (NumPyOnlyCall, "numpy", "host-read", r"'weight': .*TypeError.*\(test_faults.py:\d+\)"),
    (NumPyOnlyName, "array_api_strict", "agreement", "step 1, parameter 'weight': .*arctan"),
    (HostRead, "numpy", "host-read", "step 1, parameter 'weight': .*read on the host"),
    (BranchesOnAScalar, "numpy", "host-read", "read on the host"),
    (HiddenCounter, "numpy", "resume", "step 3, parameter 'weight': differs from the unbroken"),
    (Widens, "numpy", "dtypes", "'weight': was NumPy float32 .* and is NumPy float64"),
    (NoCompensation, "numpy", "agreement", "differs from eager NumPy in float64"),
    (NoneMeansZero, "numpy", "none", "step 3, parameter 'weight': its gradient was None, but"),
    (FailsOnEmpty, "numpy", "shapes", "step 1, parameter 'empty': ValueError"),
    (CopiesViews, "numpy", "strides", "step 1, parameter 'weight': differs from the contiguous"),
    (KernelDiffers, "numpy", "fusion", "step 1, parameter 'weight': differs from the eager path"),
    (TorchDiffers, "torch", "agreement", "step 1, parameter '.*': differs from eager NumPy"),
    (BlowsUp, "numpy", "agreement", "step 1, parameter 'weight': is not finite"),
    (DividesByADeadUnit, "numpy", "training", "step 1, parameter 'embedding.weight': is not fin"),
    (SquareUnderflows, "numpy", "finite", "not in float32, with gradients × 1e-20"),
    (FourthPowerOverflows, "numpy", "finite", r"not in float32, with gradients × 1e\+10"),
]


@pytest.mark.parametrize(
    ("fault", "backend", "name", "message"), FAULTS, ids=[row[0].__name__ for row in FAULTS]
)
def test_a_planted_fault_is_reported(fault, backend, name, message):
    headline = rf"{fault.__name__}: {name} (\(.*\) )?on {backend} \w+ \w+"
    with pytest.raises(AssertionError, match=rf"{headline}\n.*{message}"):
        check(fault(), backends=[backend])


def run(opt, **selection):
    return _runner.run(_runner.Selection([_subjects.describe(opt)], **selection))


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize("fault", [HostRead, NumPyOnlyCall, BranchesOnAScalar])
def test_each_framework_reports_a_host_read(fault, backend):
    assert run(Momentum(), backends=[backend], checks=["host-read"]).passed
    assert run(fault(), backends=[backend], checks=["host-read"]).failures


def test_an_answer_that_float32_cannot_hold_is_no_fault():
    class Quadratic(Momentum):
        def direction(self, xp, grad):
            return grad * xp.abs(grad)

    assert run(Quadratic(), backends=["numpy"], checks=["finite"]).passed


def test_a_square_that_overflows_at_1e20_fails_only_a_built_in_rule(capsys, monkeypatch):
    check(SquareOverflows(), backends=["numpy"])
    assert "not in float32, with gradients × 1e+20" in capsys.readouterr().out
    monkeypatch.setattr("xpoptim.conformance._checks.is_ours", lambda kind: True)
    assert run(SquareOverflows(), backends=["numpy"], paths=["eager"], checks=["finite"]).failures


def test_a_faulty_subclass_is_found_inside_a_wrapper():
    opt = xo.Clipped(xo.Groups({"*": BiasCorrectionOffByOne()}), 1.0)
    assert run(opt, backends=["numpy"], paths=["eager"], checks=["recordings:torch.*"]).failures


def test_an_adapter_that_strays_is_reported(monkeypatch):
    wrap = tvm.wrap
    monkeypatch.setattr(tvm, "wrap", lambda opt: wrap(opt.replace(beta=0.8)))
    report = run(Momentum(), backends=["numpy"], checks=["adapters"])
    assert {(case.variant, finding.step) for case, finding, _ in report.failures} == {("tvm", 2)}


class SameAsItsBase(xo.Lion):
    lr: xo.Scalar = 0.5
    label: str = "a field of its own"


class WholeModel(xo.Optimizer):
    """Descent along the gradient of the whole model, normalised. It keeps a state of its own."""

    lr: xo.Scalar = 0.1

    def init(self, params, **options):
        inner = xo.SGD().init(params, **options)
        return {"step": inner.pop("step"), "inner": inner}

    def step(self, params, grads, state, *, inplace=False):
        opt = xo.Clipped(xo.SGD(self.lr), 1.0)
        inner = state["inner"] | {"step": state["step"]}
        params, inner = opt.step(params, grads, inner, inplace=inplace)
        return params, {"step": inner.pop("step"), "inner": inner}


@pytest.mark.parametrize(
    "opt",
    [
        Momentum(),
        Momentum(1e-9),  # float32 rounds these steps away
        SameAsItsBase(),
        WholeModel(),
        xo.Groups({"encoder.*.w[0-9]": Momentum(lambda step: 0.1 / (1 + step)), "embed?": None}),
        xo.Groups(lambda name, param: Momentum() if param.ndim == 2 else None),
    ],
    ids=["rule", "tiny-steps", "subclass", "whole-model", "patterns", "selector"],
)
def test_a_sound_optimizer_conforms(opt):
    check(opt, backends=["numpy"])


@pytest.mark.long
def test_check_runs_every_installed_backend(monkeypatch):
    reports, real = [], _runner.run
    monkeypatch.setattr(_runner, "run", lambda *args: reports.append(real(*args)) or reports[0])
    check(SignMomentum())
    passed = {case.backend for case, finding, _ in reports[0].results if finding.status == "passed"}
    assert passed >= {"numpy", "torch", "jax", "array_api_strict", "dask"}


@pytest.mark.parametrize(
    ("opt", "backends", "error", "message"),
    [
        (Momentum, None, TypeError, "the class Momentum: pass an instance"),
        ("Adam", None, TypeError, "needs an optimizer, found str"),
        (Momentum(), [], ValueError, "one name or more"),
        (Momentum(), ["no_such_library"], AssertionError, "asked for, but cannot run"),
    ],
)
def test_check_refuses(opt, backends, error, message):
    with pytest.raises(error, match=message):
        check(opt, backends=backends)


def test_equal_slots_on_dask_are_no_fault():
    class Counting(xo.Rule):
        def slots(self, xp, param):
            return {"n": xp.zeros(())}

        def update(self, xp, param, grad, t, n):
            return -grad / (n + 1), {"n": n + 1}

    check(Counting(), backends=["dask"])
