"""Every rule on what real training gives it, and a user's rule with fields that could mislead."""

import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import strategies as draws
from support import RULES, host, on, problem, train, visible_steps

import xpoptim as xo

pytestmark = pytest.mark.usefixtures("optimizing_xla")

SUBJECTS = [
    *(rule(0.01, **visible_steps(rule)) for rule in RULES),
    xo.RMSprop(0.01, centered=True, momentum=0.9),
    xo.like.optax.adafactor(0.01, min_dim_size_to_factor=2),
    xo.like.keras.Adafactor(0.01),
    xo.SGD(0.01, clip_norm=1.0),
    xo.Clipped(xo.Adam(0.01), 1.0),
]
SHAPE = (5, 4)
ROUNDING = 2e-7  # of float32 weights below 0.3, over four steps


@st.composite
def gradients(draw, exponents):
    """Four steps of one scale, with dead rows and columns. One step may have no signal at all."""
    rng, scale = np.random.default_rng(draw(st.integers(0, 99))), 10.0 ** draw(exponents)
    grads = scale * (rng.uniform(0.5, 2, (4, *SHAPE)) * rng.choice([-1, 1], SHAPE))
    grads[:, draw(st.lists(st.integers(0, 4), max_size=3))] = 0
    grads[:, :, draw(st.lists(st.integers(0, 3), max_size=2))] = 0
    grads[draw(st.lists(st.integers(0, 3), max_size=1))] = 0
    return [{"w": grad.astype("float32")} for grad in grads]


def moves(opt, backend, grads):
    start = {"w": np.linspace(-0.25, 0.3, 20, dtype="float32").reshape(SHAPE)}
    with mock.patch.dict(os.environ, XPOPTIM_FUSE="0"):
        wide = train(opt, "numpy", start, grads, "float64")[0]["w"]
    return host(train(opt, backend, start, grads, "float32")[0]["w"]) - start["w"], wide - start[
        "w"
    ]


BACKENDS = st.sampled_from(["numpy", "torch", "jax"])


@pytest.mark.parametrize("opt", SUBJECTS, ids=repr)
@draws.seeded(12)
@given(grads=gradients(st.sampled_from([20, -20, 30, -30, 19, -38])), backend=BACKENDS)
def test_float32_stays_finite_at_any_scale(opt, grads, backend):
    found, expected = moves(opt, backend, grads)
    assert np.isfinite(expected).all()
    assert np.isfinite(found).all()


@pytest.mark.parametrize("opt", SUBJECTS, ids=repr)
@draws.seeded(12)
@given(grads=gradients(st.sampled_from([17, -17, 10, -10, 0])), backend=BACKENDS)
def test_float32_follows_float64_wherever_it_can_hold_a_square(opt, grads, backend):
    if opt == xo.Adafactor(0.01):  # by default, its ε is the dtype's
        opt = opt.replace(eps1=1e-7)
    found, expected = moves(opt, backend, grads)
    assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected) + ROUNDING


@pytest.mark.parametrize("opt", SUBJECTS, ids=repr)
def test_each_subject_moves_far_beyond_that_rounding(opt):
    found = moves(opt, "numpy", problem({"w": SHAPE}, steps=4)[1])[0]
    assert np.linalg.norm(found) > 1000 * ROUNDING


@dataclasses.dataclass
class Box:
    value: object


HOLDERS = {
    "bare": (lambda x: x, lambda held: held),
    "tuple": (lambda x: (x,), lambda held: held[0]),
    "list": (lambda x: [x], lambda held: held[0]),
    "dict": (lambda x: {"k": x}, lambda held: held["k"]),
    "object": (Box, lambda held: held.value),
    "array": (lambda x: np.array([x]), lambda held: held.item()),
    "closure": (lambda x: lambda: x, lambda held: held()),
}
LOOKALIKES = st.sampled_from([0, 0.0, -0.0, False, 1, 1.0, True, 2, 2.0])


class Telling(xo.Rule):
    """Takes another step for each of the values that Python calls equal."""

    holder: str
    held: object

    def update(self, xp, param, grad, t):
        x = HOLDERS[self.holder][1](self.held)
        return xp.copysign(grad * (x + 3 * len(type(x).__name__)), float(x)), {}


@pytest.mark.parametrize("holder", HOLDERS)
@draws.seeded(4)
@given(values=st.lists(st.tuples(LOOKALIKES, st.booleans()), min_size=4, max_size=6), on_=BACKENDS)
def test_fields_that_change_or_only_look_equal(holder, values, on_):
    w, opt = on(on_, [1.0], "float32"), None
    for value, in_place in values:
        new = HOLDERS[holder][0](value)
        if in_place and opt is not None and holder == "object":
            opt.held.value = value
        elif in_place and opt is not None and holder in ("list", "dict"):
            opt.held[0 if holder == "list" else "k"] = value
        else:
            opt = Telling(holder=holder, held=new)
        expected = 1 + opt.update(np, None, np.ones(1), 1)[0]
        assert host(opt.step(w, w, opt.init(w))[0]) == expected
