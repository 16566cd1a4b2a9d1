"""The quick ways of the JAX target give what the plain ones do."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import displacement_error, host, needs_newer, on, problem, train

import xpoptim as xo
from xpoptim._compat.jax import CAN_KEEP_CALLS, enable_x64
from xpoptim._core import shortcuts
from xpoptim._core.stepper import RuleStepper
from xpoptim._targets.jax.program import Program

SHAPES = {"w": (9, 6), "conv": (2, 4, 3, 3), "b": (6,)}


def by_optax(transformation, start, grads):
    params = on("jax", start, "float32")
    state = transformation.init(params)
    for grad in on("jax", dict(enumerate(grads)), "float32").values():
        changes, state = transformation.update(grad, state, params)
        params = optax.apply_updates(params, changes)
    return params


def test_short_rows_are_stepped_as_vectors_with_no_copy():
    opt, (start, grads) = xo.AdamW(0.1, weight_decay=0.1), problem(SHAPES, steps=3)
    found, state = train(opt, "jax", start, grads, "float32", inplace=True)
    expected = by_optax(optax.adamw(0.1, weight_decay=0.1), start, grads)
    assert displacement_error(start, found, expected) < 1e-4
    if not CAN_KEEP_CALLS:
        needs_newer("jax", "inlines every call")
    text = jax.jit(opt.step, donate_argnums=(0, 2)).lower(found, found, state).compile().as_text()
    assert "f32[54]" in text
    assert "f32[72]" in text
    assert " copy(" not in text


@pytest.fixture
def traced(monkeypatch):
    """The number of parameters in each program that gets traced."""
    sizes, trace = [], Program._update_all
    monkeypatch.setattr(
        Program, "_update_all", lambda *args: sizes.append(len(args[2])) or trace(*args)
    )
    return sizes


def test_dozens_of_like_matrices_share_a_program(traced):
    start, grads = problem({f"w{i}": (3, 7) for i in range(65)}, steps=2)
    found, expected = (train(xo.Muon(), x, start, grads, "float32")[0] for x in ("jax", "numpy"))
    assert displacement_error(start, found, expected) < 1e-4
    assert set(traced) == {8, 1}


def test_hundreds_of_like_parameters_share_a_program_and_keep_their_own_counts(traced):
    opt, params = xo.Adam(1.0, beta1=0.5), {f"w{i:03}": jnp.zeros(7) for i in range(515)}
    state = opt.init(params)
    state["counts"] = jnp.arange(515, dtype="int32") % 4
    params, state = opt.step(params, dict.fromkeys(params, jnp.ones(7)), state, inplace=True)
    t = np.arange(515) % 4 + 1
    expected = -0.5 / (1 - 0.5**t) / np.sqrt(0.001 / (1 - 0.999**t))
    assert np.stack([*params.values()])[:, 0] == pytest.approx(expected, rel=1e-5)
    assert state["counts"].tolist() == t.tolist()
    assert set(traced) == {64, 3}


class ByRank(xo.Rule):
    def update(self, xp, param, grad, t):
        return -grad * param.ndim, {}


def test_a_rule_that_reads_the_shape_sees_the_true_one():
    start, grads = problem(SHAPES, steps=1)
    expected = {name: x - x.ndim * grads[0][name] for name, x in start.items()}
    found = train(ByRank(), "jax", start, grads, "float32")[0]
    assert displacement_error(start, found, expected) < 1e-6


def test_a_step_on_short_rows_can_be_mapped_and_differentiated():
    w = on("jax", np.ones((3, 2)), "float32")

    def total(lr):
        opt = xo.SGD(lr)
        return (opt.step(w, 2 * w, opt.init(w))[0] ** 2).sum()

    rates = np.array([0.25, 1.0], "float32")
    found = jax.jit(jax.vmap(jax.grad(total)))(rates)
    assert host(found) == pytest.approx(-24 * (1 - 2 * rates))


def test_an_8_bit_step_stores_no_wide_copy():
    params = [jnp.ones((384, 128)) for _ in range(4)]
    state = xo.AdamW().init(params, state_dtype="int8")
    step = jax.jit(xo.AdamW().step, donate_argnums=(0, 2)).lower(params, params, state).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * sum(x.size for x in params)


# A run that goes on as it was skips the stepper


def count_steppers(monkeypatch):
    calls, step = [], RuleStepper.step
    monkeypatch.setattr(RuleStepper, "step", lambda *args: calls.append(1) or step(*args))
    return calls


def test_a_shortcut_follows_the_scalars_and_keeps_every_order(monkeypatch, inplace):
    calls, (start, grads) = count_steppers(monkeypatch), problem(SHAPES, steps=6)
    params = {"z": on("jax", start, "float32"), "label": "kept"}
    state = xo.Adam().init(params)
    for t, grad in enumerate(grads):
        given = {"z": dict(reversed(on("jax", grad, "float32").items()))}
        params, state = xo.Adam(0.1 / (t + 1)).step(params, given, state, inplace=inplace)
    assert len(calls) == 2
    expected = by_optax(optax.adam(lambda t: 0.1 / (t + 1)), start, grads)
    assert displacement_error(start, params["z"], expected) < 1e-4
    assert (list(params), list(params["z"])) == (["z", "label"], list(SHAPES))
    assert list(state["slots"]) == ["z.w", "z.conv", "z.b"]
    assert (int(state["step"]), state["counts"].tolist()) == (6, [6, 6, 6])


@pytest.fixture
def run():
    """Parameters, gradients and a state whose next step would take a shortcut."""
    start, grads = problem({"a": (3,), "b": (3,)}, steps=3)
    params, state = train(xo.SGD(1.0, momentum=0.5), "jax", start, grads, "float32", inplace=True)
    return params, on("jax", grads[0], "float32"), state


def deleted():
    (x := jnp.ones(3)).delete()
    return x


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, g, s: g.update(a=jnp.ones(1)), "gradient of parameter 'a' has shape"),
        (lambda p, g, s: g.update(a=jnp.ones(3, "complex64")), "'a' is complex64"),
        (lambda p, g, s: g.update(a=np.ones(3, "float32")), "is a NumPy array"),
        (lambda p, g, s: g.update(a=deleted()), "is deleted"),
        (lambda p, g, s: g.update(a=p["b"]), "are the same array"),
        (lambda p, g, s: g.update(c=g.pop("a")), "no such parameter"),
        (lambda p, g, s: p.update(c=p.pop("b")), "no such parameter"),
        (lambda p, g, s: s.update(counts=-s["counts"]), "not negative"),
        (lambda p, g, s: s.update(step=-s["step"]), "not negative"),
        (lambda p, g, s: s["slots"]["a"].clear(), "momentum_buffer"),
    ],
)
def test_a_shortcut_hides_no_error_and_donates_nothing_before_one(run, spoil, message):
    spoil(*run)
    with pytest.raises((TypeError, ValueError), match=message):
        xo.SGD(1.0, momentum=0.5).step(*run, inplace=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves((run[0], run[2])))


@pytest.mark.parametrize("change", ["pure", "rule", "skip", "order", "device", "x64", "note"])
def test_a_shortcut_declines_what_has_changed(run, change, monkeypatch):
    (params, grads, state), calls = run, count_steppers(monkeypatch)
    sign = -1 if change == "rule" else 1
    velocity = 0.5 * host(state["slots"]["a"]["momentum_buffer"]) + sign * host(grads["a"])
    expected = host(params["a"]) - velocity
    if change == "skip":
        grads["b"] = None
    elif change == "order":
        params = dict(reversed(params.items()))
    elif change == "device":
        params = jax.device_put(params, jax.devices()[0])
    elif change == "note":
        state["epoch"] = 3
    step = partial(xo.SGD(1.0, momentum=0.5, maximize=sign < 0).step, inplace=change != "pure")
    with enable_x64(change == "x64"):
        new, after = step(params, grads, state)
    assert calls == [1]
    assert host(new["a"]) == pytest.approx(expected, rel=1e-5)
    assert (list(new), after.keys()) == (list(params), state.keys())


def test_a_shortcut_ends_with_its_state():
    gc.collect()
    before = len(shortcuts._RUNS)
    state = train(xo.SGD(1.0), "jax", *problem(steps=4), "float32")[1]
    assert len(shortcuts._RUNS) == before + 1
    del state
    assert len(shortcuts._RUNS) == before
