"""`cond`, `model_sum`, and slots that are shared or wide, against sums worked out here."""

from typing import ClassVar

import jax
import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo

BACKENDS = ["numpy", "torch", "jax", "jax under jit", "strict"]


def run(opt, backend, params, grads, inplace=False):
    """Step through `grads`, and return the parameters and the state in NumPy."""
    library = backend.split()[0]
    params = on(library, params, "float32")
    state = opt.init(params)
    step = jax.jit(opt.step) if "jit" in backend else lambda *x: opt.step(*x, inplace=inplace)
    for grad in grads:
        params, state = step(params, on(library, grad, "float32"), state)
    return host(params), host(state)


def lists(params):
    return {name: x.tolist() for name, x in params.items()}


def test_descent_gives_a_users_rule_its_terms(path):
    class Plain(xo.Descent):
        def descend(self, xp, param, grad, t):
            return -self.lr * grad, {}

    opt = Plain(0.5, maximize=True, grad_scale=2.0, clip_value=3.0, weight_decay=0.25)
    w = np.array([4.0, 8.0])
    assert opt.step(w, np.array([1.0, 5.0]), opt.init(w))[0].tolist() == [4.5, 8.5]


# cond


class Periodic(xo.Rule):
    every: xo.Scalar = 2.0
    by_value: bool = False

    def slots(self, xp, param):
        return {"held": xp.zeros_like(param), "times": xp.zeros(())}

    def update(self, xp, param, grad, t, held, times):
        due = xp.sum(grad) > 15 if self.by_value else t % self.every == 0
        held, times = xo.cond(xp, due, lambda: (grad, times + 1), lambda: (held, times))
        return held, {"held": held, "times": times}


@pytest.mark.parametrize("backend", BACKENDS)
def test_cond_follows_each_parameters_own_count(backend, path, inplace):
    grads = [{"a": [10.0**k], "b": None if k == 0 else [10.0**k]} for k in range(4)]
    params, state = run(Periodic(), backend, {"a": [0.0], "b": [0.0]}, grads, inplace)
    assert lists(params) == {"a": [10 + 10 + 1000], "b": [100 + 100]}
    assert [slots["times"] for slots in state["slots"].values()] == [2, 1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_cond_on_a_value(backend, path):
    grads = [{"a": [9.0, 9.0], "b": [1.0, 1.0]}, {"a": [1.0, 1.0], "b": [8.0, 8.0]}]
    params, _ = run(Periodic(by_value=True), backend, {"a": [0.0] * 2, "b": [0.0] * 2}, grads)
    assert lists(params) == {"a": [18, 18], "b": [8, 8]}


@pytest.mark.parametrize("by_value", [False, True])
def test_cond_is_fused(by_value):
    assert "fused" in xo.explain(Periodic(by_value=by_value), np.ones(3))


class Decomposes(xo.Rule):
    by_value: bool = False

    def update(self, xp, param, grad, t):
        due = xp.max(grad) == 2 if self.by_value else t == 2
        return xo.cond(xp, due, lambda: xp.linalg.eigh(grad)[1], lambda: grad), {}


@pytest.mark.parametrize("by_value", [False, True])
def test_the_other_branch_does_not_run(by_value, path, monkeypatch):
    opt, w, calls, eigh = Decomposes(by_value=by_value), torch.eye(2), [], torch.linalg.eigh
    monkeypatch.setattr("array_api_compat.torch.linalg.eigh", lambda x: calls.append(t) or eigh(x))
    state = opt.init(w)
    for t in (1, 2, 3):
        state = opt.step(w, t * w, state)[1]
    assert calls == [2]


def test_under_jit_the_branches_stay_apart():
    opt, w = Decomposes(), on("jax", np.eye(2), "float32")
    program = str(jax.make_jaxpr(opt.step)(w, w, opt.init(w)))
    assert 0 < program.index("cond[") < program.index("eigh")


# model_sum


class Shares(xo.Rule):
    """Steps by g / Σg, and then by that share over the sum of the squared shares."""

    lr: xo.Scalar = 1.0
    reads: bool = False

    def update(self, xp, param, grad, t):
        if self.reads:
            grad = xp.sort(grad)  # which is not traced
        share = grad / xo.model_sum(xp, grad)
        return self.lr * share / xo.model_sum(xp, share * share), {}


class Others(Shares):
    pass


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_model_sum_spans_the_groups_of_one_class(backend, reads, path, inplace):
    rules = {"b": Shares(2.0, reads=reads), "other": Others(), "sgd": xo.SGD(1.0), "frozen": None}
    grads = {"a": [1.0, 1.0], "b": [2.0], "other": [7.0], "sgd": [5.0], "frozen": [9.0]}
    params = {name: np.zeros_like(x) for name, x in grads.items()} | {"idle": [0.0]}
    opt = xo.Groups(rules, default=Shares())
    found, _ = run(opt, backend, params, [grads | {"idle": None}], inplace)
    squares = 1 / 16 + 1 / 16 + 1 / 4
    expected = {"a": [0.25 / squares] * 2, "b": [1 / squares], "other": [1.0], "sgd": [-5.0]}
    for name, x in found.items():
        assert x.tolist() == pytest.approx(expected.get(name, [0.0]), rel=1e-6)


def test_model_sum_spans_dtypes_and_sparse_gradients(path):
    params = {"a": np.zeros((3, 1)), "b": on("numpy", [0.0], "bfloat16")}
    grads = {"a": xo.RowSparse([2, 2], np.ones((2, 1))), "b": on("numpy", [2.0], "bfloat16")}
    found = Shares().step(params, grads, Shares().init(params), inplace=True)[0]
    assert lists(host(found)) == {"a": [[0], [0], [1]], "b": [1]}


def test_model_sum_is_differentiable():
    grads = [torch.tensor([x], requires_grad=True) for x in (1.0, 3.0)]
    params = [torch.zeros(1), torch.zeros(1)]
    Shares().step(params, grads, Shares().init(params))[0][0].sum().backward()
    # The first step is a(a + b) / (a² + b²).
    assert [float(x.grad) for x in grads] == pytest.approx([0.42, -0.14])


def test_a_rule_with_model_sum_is_fused():
    assert xo.explain(Shares(), [np.ones(2), np.ones(3)]).count("fused") == 2


def _in_a_branch(self, xp, param, grad, t):
    return xo.cond(xp, t > 0, lambda: grad / xo.model_sum(xp, grad), lambda: grad), {}


def _by_element(self, xp, param, grad, t):
    return xo.cond(xp, grad > 0, lambda: grad, lambda: -grad), {}


class Twice(xo.Rule):
    inner: xo.Rule

    def update(self, xp, param, grad, t):
        return sum(self.inner.update(xp, param, g, t)[0] for g in (grad, param)), {}


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (type("Bad", (xo.Rule,), {"update": _in_a_branch})(), "in a branch of its own cond"),
        (type("Bad", (xo.Rule,), {"update": _by_element})(), "needs a scalar predicate"),
        (Twice(inner=Shares()), "two updates"),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_misuse_is_refused_before_anything_is_written(opt, message, backend, path):
    w, grad = (on(backend, [1.0, 2.0], "float32") for _ in range(2))
    with pytest.raises(ValueError, match=message):
        opt.step(w, grad, opt.init(w), inplace=True)
    assert host(w).tolist() == [1, 2]


def test_model_sum_is_refused_outside_a_step():
    with pytest.raises(ValueError, match="only in a rule's update"):
        Shares().update(np, np.ones(1), np.ones(1), 1.0)


# Slots


class Tally(xo.Rule):
    """Steps by the total of all gradients so far."""

    shared_slots: ClassVar = ("total",)
    wide_slots: ClassVar = ("start",)

    def slots(self, xp, param):
        return {"total": xp.zeros(()), "start": param, "last": param}

    def update(self, xp, param, grad, t, total, start, last):
        total = total + xo.model_sum(xp, grad)
        return total - param, {"total": total, "start": start, "last": grad}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_parameter_that_was_idle_catches_up_on_shared_slots(backend, path, inplace):
    grads = [{"a": [1.0], "b": [2.0]}, {"a": None, "b": [10.0]}, {"a": [100.0], "b": None}]
    params, _ = run(Tally(), backend, {"a": [0.0], "b": [0.0]}, grads, inplace)
    assert lists(params) == {"a": [113], "b": [13]}


def test_a_new_parameter_joins_the_shared_slots():
    opt, params = xo.EMA(Tally()), {"old": np.zeros(1)}
    params, state = opt.step(params, {"old": np.array([5.0])}, opt.init(params))
    params = {"new": np.zeros(1)} | params
    grads = {"new": np.ones(1), "old": None}
    assert opt.step(params, grads, opt.init(params, state=state))[0]["new"] == 6


def test_a_shared_slot_must_be_0_d():
    with pytest.raises(ValueError, match="0-d slot 'last'"):
        type("Bad", (Tally,), {"shared_slots": ("last",)})().init(np.ones(2))


@pytest.mark.parametrize("wrapped", [False, True])
def test_wide_slots_are_never_narrowed(wrapped):
    opt, w = xo.Cautious(Tally()) if wrapped else Tally(), torch.ones(2)
    for state in (None, opt.init(w)):
        slots = opt.init(w, state=state, state_dtype=torch.bfloat16)["slots"][""]
        assert (slots["start"].dtype, slots["last"].dtype) == (torch.float32, torch.bfloat16)
