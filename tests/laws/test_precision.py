"""A 16-bit or 8-bit run follows the float32 one, for every rule and host, with no option."""

import copy
import io
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ml_dtypes import bfloat16

import xpoptim as xo
from xpoptim._ir import codecs
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import mindspore, mxnet, tensorlayer, tvm
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import torch as in_torch
from xpoptim.conformance import _runner, _subjects

pytestmark = pytest.mark.usefixtures("optimizing_xla")

KINDS = [getattr(xo, name) for name in xo.__all__ if name not in ("Rule", "Descent")]
RULES = [kind for kind in KINDS if isinstance(kind, type) and issubclass(kind, xo.Rule)]
TORCHS_OWN = [name for name in xo.like.torch.__all__ if hasattr(torch.optim, name)]
SHAPE, STEPS, RATE = (64, 64), 10, 5e-4  # a quarter of what rounding to the nearest would keep


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")


# Hosts. Each takes steps from ones, under a gradient of ones, and returns the weights.


def through_torch(make, **options):
    w = torch.ones(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    optimizer, w.grad = make([w], RATE, **options), torch.ones_like(w)
    for _ in range(STEPS):
        optimizer.step()
    return w.detach().float().numpy()


def through_keras(make, **options):
    w = keras.Variable(np.ones(SHAPE), dtype="bfloat16")
    optimizer = make(RATE, **options)
    for _ in range(STEPS):
        optimizer.apply([keras.ops.ones(SHAPE, "bfloat16")], [w])
    return keras.ops.convert_to_numpy(keras.ops.cast(w, "float32"))


def through_optax(make, **options):
    tx, w = make(RATE, **options), jnp.ones(SHAPE, "bfloat16")

    def step(carry, _):
        updates, state = tx.update(jnp.ones_like(w), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (w, tx.init(w)), None, STEPS)[0][0]


def through_tensorlayer(make, **options):
    optimizer, w = make(RATE, **options), np.ones(SHAPE, bfloat16)
    for _ in range(STEPS):
        optimizer.apply_gradients([(np.ones_like(w), w)])
    return w


def through_mindspore(make, **options):
    optimizer = make([w := np.ones(SHAPE, bfloat16)], lr=RATE, **options)
    for _ in range(STEPS):
        optimizer([np.ones_like(w)])
    return w


def through_mxnet(make, **options):
    # With so full an accumulator, every step is the rate's hundredth.
    optimizer = make(learning_rate=100 * RATE, initial_accumulator_value=1e4, **options)
    state = optimizer.create_state(0, w := np.ones(SHAPE, bfloat16))
    for _ in range(STEPS):
        optimizer.update(0, w, np.ones_like(w), state)
    return w


def through_tvm(make, **options):
    optimizer = make(RATE, **options).init(w := np.ones(SHAPE, bfloat16))
    state = optimizer.state
    for _ in range(STEPS):
        w, state = optimizer.get_function()(w, np.ones_like(w), state)
    return w


HOSTS = {
    "torch.Adam": partial(through_torch, in_torch.Adam),
    "torch.SGD": partial(through_torch, in_torch.SGD),
    "keras.Adam": partial(through_keras, in_keras.Adam),
    "optax.adam": partial(through_optax, in_optax.adam),
    "optax.sgd": partial(through_optax, in_optax.sgd),
    "optax.wrap": partial(through_optax, lambda lr, **x: in_optax.wrap(xo.Adam(lr), **x)),
    "tensorlayer.Adam": partial(through_tensorlayer, tensorlayer.Adam),
    "mindspore.Adam": partial(through_mindspore, mindspore.Adam),
    "mxnet.AdaGrad": partial(through_mxnet, mxnet.AdaGrad),
    "tvm.SGD": partial(through_tvm, tvm.SGD),
}


@pytest.mark.parametrize("run", HOSTS.values(), ids=HOSTS)
def test_small_updates_add_up_unless_the_frameworks_rounding_is_asked_for(run):
    moved = 1 - np.asarray(run(), "float32")
    assert moved.mean() == pytest.approx(STEPS * RATE, rel=0.06)
    assert (moved == 0).mean() < 0.35  # 0.25 if each step has new bits, and 0.87 if none has
    assert (np.asarray(run(compensate=False), "float32") == 1).all()


def torch_steps(optimizer, steps):
    (w,) = optimizer.param_groups[0]["params"]
    for step in steps:
        grad = torch.randn(w.shape, generator=torch.Generator().manual_seed(step))
        w.grad = (grad + 0.5).to(w.dtype)
        optimizer.step()
    return optimizer


def weights(dtype=torch.bfloat16):
    return torch.linspace(1, 2, 128).reshape(8, 16).to(dtype).requires_grad_()


def layout(saved):
    entries = {(i, k): (x.dtype, x.shape) for i, e in saved["state"].items() for k, x in e.items()}
    return list(saved), entries


@pytest.mark.parametrize("name", TORCHS_OWN)
def test_a_torch_class_keeps_torchs_state_and_resumes_bit_for_bit(name):
    kind, w = getattr(in_torch, name), weights()
    ours = torch_steps(kind([w]), range(3))
    theirs = torch_steps(getattr(torch.optim, name)([weights()]), range(3))
    assert layout(ours.state_dict()) == layout(theirs.state_dict())

    torch.save(ours.state_dict(), file := io.BytesIO())
    resumed, copied = kind([w.detach().clone().requires_grad_()]), copy.deepcopy(ours)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ends = [torch_steps(x, range(3, 8)).param_groups[0]["params"] for x in (ours, resumed, copied)]
    assert all(torch.equal(end, w) for (end,) in ends)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("make", [lambda x: x.AdamW, lambda x: partial(x.SGD, momentum=0.9)])
def test_a_distributed_checkpoint_loads_in_both_directions(make, tmp_path):
    for source, target in ((torch.optim, in_torch), (in_torch, torch.optim)):
        saved = torch_steps(make(source)([weights()]), range(2)).state_dict()
        dcp.save(saved, checkpoint_id=tmp_path / source.__name__, no_dist=True)
        loaded = torch_steps(make(target)([weights()]), [9]).state_dict()
        dcp.load(loaded, checkpoint_id=tmp_path / source.__name__, no_dist=True)
        torch.testing.assert_close(loaded["state"], saved["state"], rtol=0, atol=0)


@pytest.mark.parametrize("compensate", [None, "stochastic"])
def test_lone_parameters_draw_bits_of_their_own(compensate):
    ups = []
    for start in (1.25, 1.5):
        w = torch.full((4096,), start, dtype=torch.bfloat16, requires_grad=True)
        w.grad = torch.ones_like(w)
        in_torch.SGD([w], 2**-8, compensate=compensate).step()  # half of a last digit
        ups.append(w == start)
    assert (ups[0] == ups[1]).float().mean() == pytest.approx(0.5, abs=0.05)


def test_mxnet_gives_each_weight_a_seed():
    optimizer, w = mxnet.wrap(xo.SGD(2**-9), compensate="stochastic"), np.ones((2, 4096), bfloat16)
    for index, row in enumerate(w):
        optimizer.update(index, row, np.ones_like(row), optimizer.create_state(index, row))
    assert (w[0] == w[1]).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"compensate": True}),
        (torch.bfloat16, {"compensate": True, "state_dtype": "bfloat16"}),
        (torch.float32, {"state_dtype": "bfloat16"}),
    ],
)
def test_a_second_moment_does_not_stall(dtype, options):
    w = torch.ones(4096, dtype=dtype, requires_grad=True)
    optimizer, w.grad = in_torch.Adam([w], **options), torch.ones_like(w)
    optimizer.step()
    optimizer.state[w]["exp_avg_sq"].fill_(0.5)  # where its steps are an eighth of a last digit
    for _ in range(20):
        optimizer.step()
    risen = optimizer.state[w]["exp_avg_sq"].float().mean().item() - 0.5
    assert risen == pytest.approx(0.5 * (1 - 0.999**20), rel=0.05)


@pytest.mark.parametrize("dtype", ["float32", bfloat16])
def test_nor_does_it_in_the_core(dtype):
    opt, w = xo.Adam(), np.ones(4096, dtype)
    state = opt.init(w, state_dtype="bfloat16")
    state["slots"][""]["exp_avg_sq"][:] = 0.5
    for _ in range(20):
        opt.step(w, np.ones_like(w), state, inplace=True)
    risen = state["slots"][""]["exp_avg_sq"].astype(float).mean() - 0.5
    assert risen == pytest.approx(0.5 * (1 - 0.999**20), rel=0.05)


@pytest.mark.parametrize("fuse", "01")
def test_nor_does_a_factor_of_adafactor(fuse, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    w = weights()
    optimizer, w.grad = in_torch.Adafactor([w]), torch.ones_like(w)
    optimizer.step()
    optimizer.state[w]["row_var"].fill_(0.5)
    optimizer.state[w]["step"].fill_(5000)
    for _ in range(100):
        optimizer.step()
    right = 1 - 0.5 * np.prod(1 - np.arange(5001, 5101) ** -0.8)
    found = optimizer.state[w]["row_var"].float().mean().item()
    assert found - 0.5 == pytest.approx(right - 0.5, rel=0.15)


def test_float16_slots_are_refused_for_a_new_run_and_stepped_in_a_stored_one():
    opt, w = xo.Adam(0.1), np.ones(4, "float32")
    state = opt.init(w)
    for make in (
        partial(opt.init, w),
        partial(opt.init, w, state=state),
        partial(in_torch.Adam, [weights()]),
    ):
        with pytest.raises(ValueError, match=r"state_dtype must not be float16.*bfloat16"):
            make(state_dtype="float16")
    state["slots"][""] = {name: x.astype("float16") for name, x in state["slots"][""].items()}
    assert opt.step(w, w, opt.init(w, state=state))[0] == pytest.approx(0.9)


def test_optax_asks_for_the_parameters_that_it_must_round():
    w = jnp.ones(4, "bfloat16")
    with pytest.raises(ValueError, match=r"update\(updates, state, params\)"):
        in_optax.sgd(0.5).update(w, optax.sgd(0.5).init(w))
    assert (in_optax.sgd(0.5, compensate=False).update(w, optax.sgd(0.5).init(w))[0] == -0.5).all()


def test_an_injected_beta_that_was_rounded_to_one_under_jit():
    tx, w = in_optax.inject_hyperparams(in_optax.adam)(0.25, b2=0.999), jnp.ones(4, "bfloat16")
    updates, state = jax.jit(tx.update)(w, jax.jit(tx.init)(w), w)
    assert np.asarray(updates, "float32") == pytest.approx(-0.25, rel=0.02)
    assert np.asarray(state.inner_state[0].nu, "float32") == pytest.approx(1e-3, rel=0.05)


def test_optax_evaluates_the_state_of_nnx():
    nnx = pytest.importorskip("flax.nnx")
    model, tx = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), in_optax.wrap(xo.ScheduleFreeAdamW())
    optimizer, params = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(model, nnx.Param)
    found = in_optax.eval_params(tx, params, optimizer.opt_state)
    np.testing.assert_allclose(jax.tree.leaves(found)[1], model.kernel[...], rtol=1e-6)


# Rules


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_huge_gradients_leave_finite_slots(kind):
    opt, w, grad = kind(), np.ones((4, 4), "float32"), np.ones((4, 4), "float32")
    grad[0, 0], state = 1e22, opt.init(w)
    for _ in range(6):  # enough for a sum of the largest squares to overflow
        w, state = opt.step(w, grad, state)
    assert [k for k, x in {"w": w, **state["slots"][""]}.items() if not np.isfinite(x).all()] == []


def narrow_failures(opt):
    checks = ["precision", "storage"]
    report = _runner.run(
        _runner.Selection([_subjects.describe(opt)], ["numpy"], paths=["eager"], checks=checks)
    )
    assert len(report.results) == 2
    return [result.case.check for result in report.failures]


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_every_rule_follows_float64_in_narrow_storage(kind):
    assert narrow_failures(kind()) == []


def test_the_checks_notice_lost_updates_and_weights_in_8_bits(monkeypatch):
    class Copying(xo.Rule):
        def slots(self, xp, param):
            return {"copy": param}

        def update(self, xp, param, grad, t, copy):
            return copy - 1e-4 * grad - param, {"copy": copy - 1e-4 * grad}

    assert "storage" in narrow_failures(Copying())
    monkeypatch.setattr(codecs, "round_at_random", lambda xp, x, to, _: xp.astype(x, xp.dtype(to)))
    assert narrow_failures(xo.Adam()) == ["precision"]


# Blocks of 8 bits


def test_what_is_below_a_blocks_range_is_rounded_without_bias():
    opt, w = xo.SGD(1.0, momentum=0.5), np.zeros((4096, 16), "float32")
    grad = np.full_like(w, 1e-5)
    grad[:, 0] = -1
    state = opt.step(w, grad, opt.init(w, state_dtype="int8"))[1]
    assert opt.step(w, 0 * w, state)[0][:, 1:].mean() == pytest.approx(-0.5e-5, rel=0.05)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_an_element_that_is_not_finite_spares_its_block(bad):
    opt, w = xo.Adam(1e-3), np.zeros(SHAPE, "float32")
    state = opt.init(w, state_dtype="int8")
    for step in range(10):
        grad = np.full_like(w, 0.01)
        grad[:, 0] = bad if step == 2 else 0.01
        w, state = opt.step(w, grad, state)
    assert np.isnan(w[:, 0]).all()
    np.testing.assert_allclose(w[:, 1:16], -0.01, rtol=0.3)


def test_amsgrads_maximum_keeps_no_rounding_noise():
    opt, w = xo.Adam(amsgrad=True), np.zeros(4096, "float32")
    state = opt.init(w)
    state["slots"][""]["exp_avg_sq"][:] = 1
    state, rng = opt.init(w, state=state, state_dtype="int8"), np.random.default_rng(0)
    for _ in range(200):
        opt.step(w, rng.standard_normal(4096, "float32"), state, inplace=True)
    peak = opt.init(w, state=state, state_dtype="float32")["slots"][""]["max_exp_avg_sq"]
    assert peak.max() <= 1.125  # the next code: v itself stays within 0.1 of 1
