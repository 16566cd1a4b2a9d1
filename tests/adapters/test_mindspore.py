"""The MindSpore adapter and dialects without MindSpore. tests/hosts/mindspore has the real one."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import displacement_error, host, new_ref, on, problem, train

import xpoptim as xo
from xpoptim.adapters import mindspore as ms

nn = xo.like.mindspore_nn

# MindSpore's classes, but for Adam, compute what torch's do.
LIKE_TORCH = {
    "NAdam": {"weight_decay": 0.1, "momentum_decay": 0.01, "betas": (0.8, 0.9)},
    "AdamW": {"amsgrad": True, "maximize": True},
    "Adamax": {"weight_decay": 0.1},
    "RAdam": {"weight_decay": 0.1},
    "Adadelta": {"rho": 0.8},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 1e-6},
    "ASGD": {"lambd": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {"etas": (0.4, 1.3), "step_sizes": (1e-3, 0.02)},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2},
}


@pytest.fixture
def double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("name", LIKE_TORCH)
def test_groups_and_a_live_rate_track_torch(name, backend, double):
    start, grads = problem(steps=12, scale=1e-3)
    ours, theirs = on(backend, start), on("torch", start)
    optimizer, reference = (
        getattr(module, name)(
            [{"params": [p["w"]]}, {"params": p["b"], "lr": 0.03}], **LIKE_TORCH[name]
        )
        for module, p in ((ms, ours), (torch.optim, theirs))
    )
    for grad in grads:
        assert optimizer(tuple(on(backend, grad).values())) is True
        theirs["w"].grad, theirs["b"].grad = on("torch", grad).values()
        reference.step()
        for each in (optimizer, reference):
            each.param_groups[1]["lr"] *= 0.9
    assert displacement_error(start, ours, theirs) < 1e-9


def test_adam_adds_eps_before_debiasing():
    w = np.zeros(1)
    ms.Adam([w], lr=1.0, eps=1e-3)([np.ones(1)])
    assert w[0] == pytest.approx(-np.sqrt(1e-3) / (np.sqrt(1e-3) + 1e-3))


def test_parameters_and_groups():
    a, b, c = np.ones(1), np.ones(1), np.ones(1)
    optimizer = ms.SGD(iter([a, b]), 0.5)
    optimizer.add_param_group({"params": [c], "weight_decay": 0.5, "name": "head"})
    assert list(map(id, optimizer.parameters)) == [id(a), id(b), id(c)]
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]
    optimizer([np.ones(1), None, np.ones(1)])
    assert (a[0], b[0], c[0]) == (0.5, 1.0, 0.25)


def test_momentum_can_be_switched_on_and_the_rate_set_to_zero():
    w = np.zeros(1)
    optimizer = ms.RMSprop([w], lr=0.5, alpha=0.0, eps=1e-30)
    for edit in ({}, {"momentum": 0.5}, {"lr": 0.0}, {"lr": xo.schedules.constant(1.0)}):
        optimizer.param_groups[0].update(edit)
        optimizer([np.ones(1)])
    assert w[0] == -0.5 - 0.5 - 0 - 1.75


def test_wrap_clips_over_all_groups_and_shows_its_scalars():
    a, b = np.zeros(1), new_ref(jnp.zeros(1))
    optimizer = ms.wrap(xo.Adam(0.1, beta1=0.8), [a, b])
    assert (optimizer.defaults["lr"], optimizer.defaults["betas"]) == (0.1, (0.8, 0.999))
    optimizer.param_groups[0]["betas"] = (0.0, 0.0)
    for size in (1.0, 100.0):
        optimizer([np.full(1, size), jnp.full(1, size)])
    assert [a[0], float(b[0])] == pytest.approx([-0.2, -0.2])
    a, b = np.zeros(1), np.zeros(1)
    groups = [{"params": [a]}, {"params": [b], "lr": 2.0}]
    ms.wrap(xo.Clipped(xo.SGD(1.0), 2.5), groups)([np.full(1, 3.0), np.full(1, 4.0)])
    assert (a[0], b[0]) == (-1.5, -4.0)


def test_wrap_keeps_the_different_rates_of_groups():
    matrix, vector = np.zeros((1, 1)), np.zeros(1)
    opt = xo.Groups(by_ndim={2: xo.SGD(0.5)}, default=xo.SGD(0.25))
    ms.wrap(opt, [matrix, vector])([np.ones((1, 1)), np.ones(1)])
    assert (matrix[0, 0], vector[0]) == (-0.5, -0.25)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_or_copied_run_is_bit_equal(dtype):
    def make(params):
        groups = [{"params": [params["w"]]}, {"params": [params["b"]], "lr": 0.2}]
        return ms.NAdam(groups, lr=xo.schedules.cosine(0.1, 6))

    start, grads = problem(steps=6)
    grads = [list(on("torch", grad, dtype).values()) for grad in grads]
    params = on("torch", start, dtype)
    optimizer = make(params)
    for grad in grads[:3]:
        optimizer(grad)
    loaded, (clone, cloned) = copy.deepcopy(params), copy.deepcopy((optimizer, params))
    resumed, state = make(loaded), optimizer.state_dict(params)
    resumed.load_state_dict(loaded, state)
    for each in (resumed, clone, optimizer):
        for grad in grads[3:]:
            each(grad)
    assert state["slots"]["w"]["exp_avg"].dtype == params["w"].dtype
    np.testing.assert_equal(host([loaded, cloned]), host([params, params]))
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.state_dict(loaded)


W = np.ones(2)


@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        ([W], {"lr": 0.0}, ValueError, "lr must be greater than 0"),
        ([W], {"eps": 0.0}, ValueError, "eps must be greater than 0"),
        ([W], {"betas": (0.9, 1.0)}, ValueError, "beta2"),
        ([W], {"betas": (0, 0.9)}, TypeError, r"betas\[0\] must be a float"),
        ([W], {"betas": 0.9}, TypeError, "pair"),
        ([W], {"weight_decay": -1.0}, ValueError, "weight_decay"),
        ([W], {"momentum_decay": -1.0}, ValueError, "momentum_decay"),
        ([W], {"weight_decy": 0.1}, TypeError, "Did you mean 'weight_decay'"),
        ([{"params": [W], "weight_decy": 0.1}], {}, TypeError, "Did you mean 'weight_decay'"),
        ([{"params": [W], "lr": -1.0}], {}, ValueError, "lr must be in"),
        ([{"params": [W], "grad_centralization": True}], {}, ValueError, "not supported"),
        ([{"params": [W]}, {"params": [W]}], {}, ValueError, "listed twice"),
        ([{"params": [W]}, W], {}, TypeError, "must be a dict"),
        ([{"lr": 0.1}], {}, ValueError, "'params'"),
        (iter([]), {}, ValueError, "exhausted"),
        (None, {}, ValueError, "empty"),
        (W, {}, TypeError, "ordered iterable"),
        ([jnp.ones(2)], {}, TypeError, r"jax\.new_ref"),
    ],
)
def test_bad_arguments(params, options, error, message):
    with pytest.raises(error, match=message):
        ms.NAdam(params, **options)


@pytest.mark.parametrize(
    ("grads", "edit", "message"),
    [
        ([W, np.ones(1)], {}, "has shape"),
        ([W], {}, "expected 2 gradients"),
        ([W, W, W], {}, "expected 2 gradients"),
        ([W, W], {"lr": float("inf")}, "lr must be in"),
        ([W, W], {"betas": (1.0, 0.9)}, "beta1 must be in"),
        ([W, W], {"params": []}, "add_param_group"),
    ],
)
def test_a_bad_last_group_changes_nothing(grads, edit, message):
    params = [np.ones(2), np.ones(2)]
    optimizer = ms.NAdam([{"params": [p]} for p in params])
    optimizer([W, W])
    before, group = host([params, optimizer.state_dict(params)]), dict(optimizer.param_groups[1])
    optimizer.param_groups[1].update(edit)
    with pytest.raises(ValueError, match=message):
        optimizer(grads)
    optimizer.param_groups[1].update(group)
    np.testing.assert_equal(host([params, optimizer.state_dict(params)]), before)


# mindspore.nn, where its CPU kernels cannot serve as the reference


def after(opt, w, *grads, name="w"):
    start = {name: np.array(w, float)}
    return train(opt, "numpy", start, [{name: np.array(g, float)} for g in grads])[0][name].tolist()


@pytest.mark.parametrize(
    ("opt", "w", "grads", "expected"),
    [
        (nn.Momentum(0.5, 0.5, use_nesterov=True), [0], [[1], [1]], [-0.75 - 0.875]),
        (nn.Adagrad(4.0, 0.5, update_slots=False), [0], [[3], [3]], [-1.5]),
        (nn.FTRL(9.0, 1.0, l1=1.0), [0, 0], [[4, -4]], [-0.6, 0.6]),
        (nn.SGD([0.5, 0.25], loss_scale=4.0), [0], [[4], [4]], [-0.75]),
        (nn.Lamb(0.1, eps=1e-30), [300, 400], [[0, 1]], [300, 399]),  # a ratio of 500, capped
        (nn.Lamb(0.1, eps=1e-30), [0, 0], [[0, 1]], [0, -0.1]),
        (nn.Lamb(0.1, weight_decay=0.5), [3, 4], [[0, 0]], [2.85, 3.8]),
        (nn.LARS(nn.SGD(1.0)), [0, 0], [[3, 4]], [0, 0]),
        (nn.LARS(nn.SGD(1.0, weight_decay=1.0), 0.0, 0.1), [3, 4], [[0, 5]], [2.85, 3.55]),
    ],
)
def test_nn_worked_examples(opt, w, grads, expected):
    assert after(opt, w, *grads) == pytest.approx(expected)


def test_nn_decay_spares_norm_layers_except_in_ftrl():
    assert after(nn.SGD(0.5, weight_decay=0.5), [1], [0], name="bn.gamma") == [1.0]
    assert after(nn.SGD(0.5, weight_decay=0.5), [1], [0], name="fc.bias") == [0.75]
    ftrl = nn.FTRL(9.0, 1.0, weight_decay=4.0)
    assert after(ftrl, [1], [0], name="bn.gamma") == pytest.approx([-(4 - 2) / 5])


def test_group_keys_act_once_or_are_refused():
    nn, w, twin = xo.like.mindspore_nn, np.ones(1), np.ones(1)
    ms.wrap(nn.LARS(nn.Momentum(0.1, 0.9)), [{"params": [w], "weight_decay": 0.5}])([w * 2])
    ms.wrap(nn.LARS(nn.Momentum(0.1, 0.9, weight_decay=0.5)), [twin])([twin * 2])
    assert w == twin == pytest.approx(1 - 0.1 * 1e-3 * 2.5 / (2.5 + 1e-5), abs=1e-12)
    with pytest.raises(TypeError, match="Did you mean 'lr'"):
        ms.NAdam([{"params": [w], "learning_rate": 0.5}])
