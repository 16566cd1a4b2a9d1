"""What runs is the rule as it is now, and not another that was once compiled."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim._engine import plan


def change(opt, backend, dtype="float32", inplace=False):
    w = on(backend, [0, 0], dtype)
    return host(opt.step(w, on(backend, [1, 1], dtype), opt.init(w), inplace=inplace)[0]).tolist()


@dataclasses.dataclass
class Config:
    scale: float = 1.0


class Plain:
    def __init__(self, scale=1.0):
        self.scale, self.me = scale, self


class Slotted:
    __slots__ = ("scale",)


class Configured(xo.Rule):
    config: object

    def update(self, xp, param, grad, t):
        return self.config.scale * grad, {}


@pytest.mark.parametrize("kind", [Config, Plain, Slotted])
def test_a_field_that_has_been_changed_in_place(backend, kind):
    config = kind()
    config.scale = 0.0
    old = Configured(config=config)
    for config.scale in (1.0, 2.0, 3.0):
        assert change(Configured(config=config), backend) == [config.scale] * 2
        assert change(old, backend) == [config.scale] * 2


def test_a_frozen_config_may_hold_an_array(backend):
    kind = dataclasses.make_dataclass("Frozen", ["scale"], frozen=True)
    for values in ([1, 2], [3, 4]):
        assert change(Configured(config=kind(on(backend, values, "float32"))), backend) == values


def test_masks_that_start_equal_stay_apart(backend):
    class Masked(xo.Rule):
        mask: object

        def update(self, xp, param, grad, t):
            return grad * xp.asarray(self.mask), {}

    a, b = np.ones(2, "float32"), np.ones(2, "float32")
    opt = xo.Groups({"a": Masked(mask=a), "b": Masked(mask=b)})
    w = on(backend, {"a": a, "b": b})
    state = opt.step(w, w, opt.init(w))[1]
    a[0] = 0
    np.testing.assert_equal(host(opt.step(w, w, state)[0]), {"a": [1, 2], "b": [2, 2]})


def test_values_that_are_equal_but_not_the_same(backend):
    class Repeat(xo.Rule):
        n: int = 3
        zero: float = 0.0

        def update(self, xp, param, grad, t):
            return xp.copysign(grad * len(range(self.n)), self.zero), {}

    with pytest.raises(TypeError, match="'float' object"):
        change(Repeat(n=3.0), backend)
    assert change(Repeat(n=3), backend) == [3, 3]
    assert change(Repeat(zero=-0.0), backend) == [-3, -3]


FACTOR = 1.0


def helper(x):
    return x


def test_code_that_is_patched_in_place(backend, monkeypatch):
    class Patched(xo.Rule):
        extra = 1.0

        def update(self, xp, param, grad, t):
            return helper(grad) * FACTOR * self.extra, {}

    def update(self, xp, param, grad, t):
        return -grad, {}

    opt = Patched()
    wrapped = xo.LARS(inner=opt)  # its ratio is 1 at w = 0
    for patch, right in [
        (lambda: None, 1),
        (lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0), 2),
        (lambda: monkeypatch.setattr(helper, "__code__", (lambda x: 3 * x).__code__), 6),
        (lambda: monkeypatch.setattr(Patched, "extra", 5.0), 30),
        (lambda: monkeypatch.setattr(Patched.update, "__code__", update.__code__), -1),
    ]:
        patch()
        assert [change(one, backend)[0] for one in (Patched(), opt, wrapped)] == [right] * 3


def test_a_function_as_a_field(backend):
    class Mapped(xo.Rule):
        function: object

        def update(self, xp, param, grad, t):
            return self.function(grad), {}

    scale, options = 1.0, Config()
    closed = Mapped(function=lambda x: scale * x)
    bound = Mapped(function=functools.partial(lambda config, x: config.scale * x, options))
    for scale in (1.0, 2.0):
        options.scale = scale
        assert change(closed, backend) == change(bound, backend) == [scale] * 2


def test_a_rule_that_has_not_changed_is_not_planned_again(monkeypatch):
    opt = Configured(config=Plain(2.0))
    change(opt, "numpy")
    monkeypatch.setattr(plan, "checked_leaf", None)
    assert change(opt, "numpy") == change(opt.replace(), "numpy") == [2, 2]


class Derived(xo.Rule):
    k: float = 2.0
    lr: xo.Scalar = 1.0
    product = 1.0

    def __post_init__(self):
        object.__setattr__(self, "product", self.k * self.lr)

    def update(self, xp, param, grad, t):
        return self.product * grad, {}


def test_what_post_init_derives_reaches_update(backend):
    opt = Derived(3.0)
    copies = [opt, copy.copy(opt), pickle.loads(pickle.dumps(opt)), opt.replace(lr=4.0)]
    assert [change(one, backend)[0] for one in copies] == [6, 6, 6, 8]


@pytest.mark.parametrize(
    ("library", "test"),
    [
        ("numpy", lambda xp, x: x.dtype == np.float64),
        ("numpy", lambda xp, x: x.dtype.itemsize == 8),
        ("torch", lambda xp, x: x.dtype is torch.float64),
        ("torch", lambda xp, x: x.dtype in {torch.float64}),
        ("torch", lambda xp, x: x.dtype == xp.float64),
        ("torch", lambda xp, x: x.dtype == xp.float64 and x.device == torch.device("cpu")),
        ("numpy", lambda xp, x: x.dtype == xp.float64 and str(x.device) == "cpu"),
    ],
)
def test_a_branch_on_the_dtype_or_the_device(library, test, path):
    class Branching(xo.Rule):
        def update(self, xp, param, grad, t):
            return grad * (2 if test(xp, param) else 1), {}

    assert [change(Branching(), library, dtype)[0] for dtype in ("float32", "float64")] == [1, 2]


@pytest.mark.parametrize("library", ["torch", "strict"])
def test_a_rule_that_cannot_be_traced_writes_no_input(library, inplace):
    class Impure(xo.Rule):
        def slots(self, xp, param):
            param[0] = 5
            return {"m": xp.zeros_like(param)}

        def update(self, xp, param, grad, t, m):
            total = xp.sum(grad, axis=-1, keepdims=True)
            grad[...] = grad / total
            m[...] = m + grad
            return -m, {"m": m}

    opt, w, grad = Impure(), on(library, [0.0, 0.0]), on(library, [1.0, 1.0])
    state = opt.init(w)
    assert host(w).tolist() == [0, 0]
    assert host(opt.step(w, grad, state, inplace=inplace)[0]).tolist() == [-0.5, -0.5]
    assert host(grad).tolist() == [1, 1]
    assert host(state["slots"][""]["m"]).tolist() == [0.5 * inplace] * 2


class Wrapper(xo.Rule):
    inner: xo.Rule
    merge: object

    def slots(self, xp, param):
        return self.merge(self.inner.slots(xp, param), xp.ones_like(param))

    def update(self, xp, param, grad, t, **slots):
        return grad, slots


@pytest.mark.parametrize("inner", [xo.Adam(), xo.Adafactor(momentum=0.9), xo.LARS(inner=xo.Lion())])
@pytest.mark.parametrize(
    "merge", [lambda slots, x: slots | {"exp_avg": x}, lambda slots, x: {"exp_avg": x, **slots}]
)
def test_a_wrapper_s_slot_may_not_have_an_inner_slot_s_name(inner, merge):
    with pytest.raises(ValueError, match="Wrapper and a rule inside it both have a slot 'exp_avg'"):
        Wrapper(inner=inner, merge=merge).init(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("merge", "names"),
    [
        (lambda slots, x: slots | {"slow": x}, ["exp_avg", "slow"]),
        (lambda slots, x: {"exp_avg": slots["exp_avg"] + x}, ["exp_avg"]),
        (
            lambda slots, x: {"exp_avg": x} | {f"inner_{k}": v for k, v in slots.items()},
            ["exp_avg", "inner_exp_avg"],
        ),
    ],
)
def test_a_wrapper_may_add_change_and_rename_slots(merge, names):
    opt, w = Wrapper(inner=xo.Lion(), merge=merge), np.ones(2)
    assert list(opt.step(w, w, opt.init(w))[1]["slots"][""]) == names
