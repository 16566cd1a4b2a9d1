"""EMA, Cautious, Lookahead and Accumulate, against torch, optax and sums worked out here."""

import itertools
import pickle

import jax
import numpy as np
import optax
import pytest
import torch
from support import SignMomentum, displacement_error, host, on, problem, train
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import xpoptim as xo

pytestmark = pytest.mark.usefixtures("x64")
START, GRADS = problem(steps=12)
BACKENDS = ["numpy", "torch", "jax", "strict"]
WRAPPERS = {
    "EMA": lambda opt: xo.EMA(opt, 0.8, debias=False),
    "Cautious": xo.Cautious,
    "Lookahead": lambda opt: xo.Lookahead(opt, 2, 0.3),
    "Accumulate": lambda opt: xo.Accumulate(opt, 3),
}


def with_optax(tx, params=START, grads=GRADS):
    state = tx.init(params)
    for grad in grads:
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
    return params


def means(grads, every):
    chunks = (grads[i : i + every] for i in range(0, len(grads) - every + 1, every))
    return [{name: np.mean([g[name] for g in some], axis=0) for name in some[0]} for some in chunks]


def evaluated(opt, backend="numpy", start=START, grads=GRADS, **options):
    return opt.eval_params(*train(opt, backend, start, grads, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_ema_is_torchs_averaged_model(backend):
    model = torch.nn.ParameterDict(on("torch", START))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    native = torch.optim.Adam(model.parameters(), 0.1)
    for grad in GRADS:
        for name, param in model.items():
            param.grad = on("torch", grad[name])
        native.step()
        average.update_parameters(model)
    opt = xo.EMA(xo.Adam(0.1), 0.8, debias=False)
    params, state = train(opt, backend, START, GRADS, inplace=True)
    assert displacement_error(START, params, dict(model)) < 1e-12
    assert displacement_error(START, opt.eval_params(params, state), dict(average.module)) < 1e-12


def test_a_debiased_ema_is_optaxs():
    tx, params = optax.ema(0.8), START
    state = tx.init(params)
    for grad in GRADS:
        params = {name: params[name] - 0.1 * grad[name] for name in params}
        expected, state = tx.update(params, state)
    found = evaluated(xo.EMA(xo.SGD(0.1), 0.8))
    assert displacement_error(START, found, expected) < 1e-6  # optax corrects in float32


@pytest.mark.parametrize("backend", BACKENDS)
def test_lookahead_is_optaxs(backend):
    tx, params = optax.lookahead(optax.adam(0.1), 5, 0.3), optax.LookaheadParams.init_synced(START)
    found = train(xo.Lookahead(xo.Adam(0.1), rate=0.3), backend, START, GRADS, inplace=True)[0]
    assert displacement_error(START, found, with_optax(tx, params).fast) < 1e-9


@pytest.mark.parametrize("backend", BACKENDS)
def test_accumulate_is_optaxs_multi_steps_with_a_schedule(backend):
    tx = optax.MultiSteps(
        optax.adamw(lambda step: 0.1 * 0.5 ** float(step)), 4, accumulator_dtype=np.float64
    )
    inner = xo.like.optax.adamw(xo.schedules.exponential(0.1, 1, 0.5))
    found = train(xo.Accumulate(inner), backend, START, GRADS, inplace=True)[0]
    with jax.disable_jit():
        assert displacement_error(START, found, with_optax(tx)) < 1e-9


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("maximize", [False, True])
def test_cautious_rescales_and_leaves_the_decay_alone(backend, maximize):
    expected = {}
    for name, w in START.items():
        m = v = 0
        for t, g in enumerate((grad[name] * (-1) ** maximize for grad in GRADS), 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            w = w * (1 - 0.1 * 0.5) - 0.1 * step * (m * g > 0) / np.mean(m * g > 0)
        expected[name] = w
    opt = xo.Cautious(xo.AdamW(0.1, weight_decay=0.5, maximize=maximize))
    found = train(opt, backend, START, GRADS, inplace=True)[0]
    assert displacement_error(START, found, expected) < 1e-12


def test_cautious_masks_a_users_rule_and_gradients_whose_products_underflow():
    grads = [{"w": np.array([4e-30, 4e-30])}, {"w": np.array([1e-30, -1e-30])}]
    found = train(xo.Cautious(SignMomentum(1e-20)), "numpy", {"w": np.zeros(2)}, grads, "float32")
    np.testing.assert_allclose(found[0]["w"], [-3e-20, -1e-20], rtol=1e-6)


def by_hand(order):
    """Return a function that makes one call of the nest on a vector, and one for its average."""
    box = {"m": 0.0}

    def step(w, g):
        box["m"] = m = 0.5 * box["m"] + g
        return w - 0.1 * m * ((m * g > 0) / np.mean(m * g > 0) if "Cautious" in order else 1)

    def around(name, inner):
        seen = []

        def call(w, g):
            seen.append(g)
            if name == "Accumulate":
                return w if len(seen) % 3 else inner(w, np.mean(seen[-3:], axis=0))
            slow, w = box.setdefault(name, w), inner(w, g)
            if name == "EMA":
                box[name] = 0.8 * slow + 0.2 * w if len(seen) > 1 else w
            elif name == "Lookahead" and len(seen) % 2 == 0:
                w = box[name] = slow + 0.3 * (w - slow)
            return w

        return call

    for name in order:
        step = around(name, step)
    return step, lambda: box["EMA"]


def nest(order, opt):
    for name in order:
        opt = WRAPPERS[name](opt)
    return opt


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS)), ids="-".join)
def test_wrappers_nest_in_any_order(order, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    (step, average), w, start = by_hand(order), START["b"], {"b": START["b"]}
    for grad in GRADS:
        w = step(w, grad["b"])
    opt = nest(order, xo.SGD(0.1, momentum=0.5))
    params, state = train(opt, "numpy", start, [{"b": grad["b"]} for grad in GRADS])
    assert displacement_error(start, params, {"b": w}) < 1e-12
    assert displacement_error(start, opt.eval_params(params, state), {"b": average()}) < 1e-12


def test_replace_stops_at_the_first_wrapper_that_has_the_field():
    opt = xo.Accumulate(xo.EMA(xo.Lookahead(xo.RMSprop()))).replace(every=8, debias=False, lr=0.5)
    assert opt == xo.Accumulate(xo.EMA(xo.Lookahead(xo.RMSprop(0.5)), debias=False), 8)


def test_a_wrapper_goes_around_itself():
    adam = xo.Adam(xo.schedules.linear(0.1, 0.01, 2))
    found = train(xo.Accumulate(xo.Accumulate(adam, 2), 3), "numpy", START, GRADS)[0]
    expected = train(adam, "numpy", START, means(GRADS, 6))[0]
    assert displacement_error(START, found, expected) < 1e-12
    opt = xo.EMA(xo.EMA(xo.SGD(1.0), 0.5, debias=False), 0.5, debias=False)
    twice = evaluated(opt, "numpy", 0.0, [1.0, 1.0])
    assert twice == -1.25  # the weights are -1 and -2, and their averages -1 and -1.5
    once, twice = (train(nest(["Cautious"] * n, adam), "numpy", START, GRADS)[0] for n in (1, 2))
    assert displacement_error(START, twice, once) == 0


GROUPED = xo.Groups({"w": xo.Adam(xo.schedules.cosine(0.1, 9))}, default=xo.SGD(0.1, momentum=0.9))
NEST = nest(["Cautious", "Lookahead", "EMA", "Accumulate"], GROUPED)


def test_jit_gives_the_same_weights_and_evaluation_weights():
    params, step = on("jax", START), jax.jit(NEST.step)
    state = NEST.init(params)
    assert displacement_error(GRADS[0], jax.jit(NEST.eval_params)(params, state), START) == 0
    for grad in GRADS[:-1]:
        params, state = step(params, on("jax", grad), state)
    expected = train(NEST, "numpy", START, GRADS[:-1], inplace=True)
    assert displacement_error(START, params, expected[0]) < 1e-12
    found = jax.jit(NEST.eval_params)(params, state)
    assert displacement_error(START, found, NEST.eval_params(*expected)) < 1e-12


def test_a_nest_is_fused_and_explained():
    rows = xo.explain(NEST, START).splitlines()
    assert "Accumulate(EMA(Lookahead(Cautious(Adam))))" in rows[0]
    assert all("fused" in row for row in rows)


def test_a_checkpoint_and_a_pickle_resume_between_two_real_steps(tmp_path):
    xo.save(tmp_path / "run", NEST, *train(NEST, "numpy", START, GRADS[:7]))
    opt, params, state = xo.load(tmp_path / "run", like=on("torch", START))
    assert opt == NEST == pickle.loads(pickle.dumps(NEST))
    for grad in GRADS[7:]:
        params, state = opt.step(params, on("torch", grad), state)
    assert displacement_error(START, opt.eval_params(params, state), evaluated(NEST)) < 1e-12


CLIPPED = xo.Clipped(xo.SGD(0.1), xo.schedules.linear(1.0, 0.1, 4))
CLIPS = {
    "whole": xo.Clipped(GROUPED, 0.5),
    "each entry": xo.Groups({"w": CLIPPED, "b": CLIPPED}),
    "nested": xo.Clipped(xo.Groups({"w": CLIPPED}, default=xo.SGD(0.1)), 2.0),
    "function": xo.Groups(lambda name, param: CLIPPED),
}


@pytest.mark.parametrize("inner", CLIPS.values(), ids=CLIPS)
def test_accumulate_clips_the_mean(inner):
    found = train(xo.Accumulate(inner, 3), "numpy", START, GRADS, inplace=True)[0]
    expected = train(inner, "numpy", START, means(GRADS, 3))[0]
    assert displacement_error(START, found, expected) < 1e-12


def test_a_rule_with_sums_over_the_model_goes_in_every_wrapper():
    prodigy = xo.Prodigy(d0=0.01)
    found = train(xo.EMA(xo.Accumulate(xo.Lookahead(prodigy, 1, 1.0), 2)), "numpy", START, GRADS)[0]
    expected = train(prodigy, "numpy", START, means(GRADS, 2))[0]
    assert displacement_error(START, found, expected) < 1e-12
    steady = GRADS[:1] * 6  # so that no element ever goes uphill
    found, expected = (train(x, "numpy", START, steady)[0] for x in (xo.Cautious(prodigy), prodigy))
    assert displacement_error(START, found, expected) < 1e-12


def test_two_entries_that_accumulate_take_two_norms():
    each = xo.Accumulate(CLIPPED, 3)
    found = train(xo.Groups({"w": each, "b": each}), "numpy", START, GRADS)[0]
    expected = train(CLIPS["each entry"], "numpy", START, means(GRADS, 3))[0]
    assert displacement_error(START, found, expected) < 1e-12


@pytest.mark.parametrize("scale", [1.0, 1e30])
def test_the_clipped_mean_is_optaxs_under_jit_and_does_not_overflow(scale):
    opt, params = xo.Accumulate(xo.Clipped(xo.SGD(0.1), 0.5)), on("jax", START, "float32")
    state, step = opt.init(params), jax.jit(opt.step)
    for grad in GRADS:
        grad = {name: scale * x for name, x in grad.items()}
        params, state = step(params, on("jax", grad, "float32"), state)
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)), 4)
    assert displacement_error(START, params, with_optax(tx)) < 1e-5


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_16_bit_weights_are_averaged_in_full_and_evaluated_in_their_dtype(backend):
    opt, params = (
        xo.EMA(xo.SGD(1e-3), 0.99, debias=False),
        on(backend, {"w": np.ones(3)}, "bfloat16"),
    )
    state, grads = opt.init(params, state_dtype="bfloat16"), on(backend, host(params), "bfloat16")
    for _ in range(100):
        params, state = opt.step(params, grads, state, inplace=True)
    found = opt.eval_params(params, state)["w"]
    expected = 0.999 - 1e-3 * sum(1 - 0.99**k for k in range(1, 100))
    assert found.dtype == params["w"].dtype
    assert host(found) == pytest.approx(expected, abs=2**-9)


class Halved(xo.Rule):
    """A user's wrapper that knows nothing of evaluation."""

    inner: xo.Rule

    def slots(self, xp, param):
        return self.inner.slots(xp, param) | {"unused": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, unused, **slots):
        change, slots = self.inner.update(xp, param, grad / 2, t, **slots)
        return change, slots | {"unused": unused}


class Polyak(xo.Descent):
    def slots(self, xp, param):
        return {"total": xp.zeros_like(param)}

    def descend(self, xp, param, grad, t, total):
        return -self.lr * grad, {"total": total + param - self.lr * grad}

    def eval_param(self, xp, param, t, total):
        return xp.where(t == 0, param, total / xp.maximum(t, 1.0))


class Logged(xo.Optimizer):
    """A user's wrapper with a step of its own."""

    inner: xo.Optimizer

    def init(self, params, **options):
        return self.inner.init(params, **options)

    def step(self, params, grads, state, *, inplace=False):
        return self.inner.step(params, grads, state, inplace=inplace)


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        (Polyak(1.0), -3.0),
        (Halved(inner=Polyak(1.0)), -1.5),
        (Logged(inner=Polyak(1.0)), -3.0),
        (xo.Clipped(Logged(inner=Polyak(1.0)), 0.5), -1.5),
        (xo.Groups(lambda name, param: xo.Cautious(Polyak(1.0))), -3.0),
        (xo.Accumulate(Polyak(1.0), 2), -1.5),
        (xo.EMA(Polyak(1.0), 0.0), -3.0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_every_kind_of_wrapper_passes_evaluation_weights_on(opt, expected):
    assert evaluated(opt, "numpy", 0.0, [1.0] * 5) == expected


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_evaluation_weights_outlive_the_next_step_and_the_rest_are_the_parameters(backend):
    opt = xo.Groups({"w": xo.EMA(xo.SGD(0.1), 0.5)}, default=xo.Lookahead(xo.SGD(0.1)))
    params, state = train(opt, backend, START, GRADS[:2])
    found = opt.eval_params(params, state)
    assert found["b"] is params["b"]
    before = host(found["w"])
    opt.step(params, on(backend, GRADS[2]), state, inplace=True)
    np.testing.assert_array_equal(host(found["w"]), before)


def test_eval_params_refuses_another_optimizers_state():
    with pytest.raises(ValueError, match="no slot 'ema' for parameter 'w'"):
        xo.EMA(xo.Adam()).eval_params(START, xo.Adam().init(START))


class Clashing(SignMomentum):
    def slots(self, xp, param):
        return {"ema": param}


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: xo.EMA(xo.Adam), TypeError, "needs an optimizer first"),
        (lambda: xo.EMA(xo.Adam(), 1.0), ValueError, r"decay must be in \[0, 1\)"),
        (lambda: xo.Lookahead(xo.Adam(), 0), ValueError, "every must be at least 1"),
        (lambda: xo.Accumulate(xo.Adam(), 2.0), TypeError, "every must be an integer"),
        (lambda: xo.Cautious(Logged(inner=xo.Adam())), TypeError, "the step that Logged defines"),
        (lambda: xo.EMA(Clashing()).init(START), ValueError, "Clashing has a slot 'ema'"),
        (lambda: xo.EMA(xo.Groups({"x": None}, default=None)).init(START), ValueError, "'x'"),
    ],
)
def test_bad_input_is_refused(make, error, text):
    with pytest.raises(error, match=text):
        make()
