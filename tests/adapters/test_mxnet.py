import pickle
from itertools import product
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import displacement_error, host, new_ref, on, problem, train

import xpoptim as xo
from xpoptim.adapters import mxnet as mx


def variable(backend, values, dtype=None):
    array = on(backend, values, dtype)
    return new_ref(array) if backend == "jax" else array


def by_formula(w, grads, eps, clip, rescale, wd, initial):
    history = initial
    for g in grads:
        g = rescale * g if clip is None else np.clip(rescale * g, -clip, clip)
        history = history + g * g
        w = w - 0.1 * (g / np.sqrt(history + eps) + wd * w)
    return w, history


GRID = list(product([1e-7, 0.1], [None, 0.4], [1.0, 0.3], [0.0, 0.2], [0, 0.5]))


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_adagrad_follows_its_formula(backend, sparse):
    start, grads = problem({"w": (5, 4)}, steps=4)
    rows = [np.array([step, 4]) for step in range(4)]
    dense = [g["w"] * np.isin(range(5), r)[:, None] for g, r in zip(grads, rows, strict=True)]
    for eps, clip, rescale, wd, initial in GRID:
        if sparse and wd:
            continue
        optimizer = mx.AdaGrad(
            eps, initial, learning_rate=0.1, clip_gradient=clip, rescale_grad=rescale, wd=wd
        )
        w = variable(backend, start["w"], "float32")
        state = optimizer.create_state(0, w)
        for g, listed in zip(dense, rows, strict=True):
            values = on(backend, g[listed] if sparse else g, "float32")
            optimizer.update(0, w, xo.RowSparse(listed, values) if sparse else values, state)
        expected, history = by_formula(start["w"], dense, eps, clip, rescale, wd, initial)
        assert displacement_error(start, {"w": w[...]}, {"w": expected}) < 1e-5
        np.testing.assert_allclose(host(state[...]), history, rtol=1e-5)


def one_update(optimizer, index=0, grad=None):
    w = np.ones(2)
    optimizer.update(
        index, w, np.ones(2) if grad is None else grad, optimizer.create_state(index, w)
    )
    return w.tolist()


def test_zeros_that_mean_something():
    sparse = xo.RowSparse(np.array([1, 1]), np.array([1.0, 2.0]))
    assert one_update(mx.AdaGrad(clip_gradient=0)) == [1, 1]
    assert one_update(mx.AdaGrad(rescale_grad=0)) == [1, 1]
    assert one_update(mx.AdaGrad(0, learning_rate=0.5, clip_gradient=0), grad=sparse) == [1, 0.5]


def test_multipliers_go_by_param_dict_then_index_then_name():
    names = dict(enumerate(["a_weight", "b_weight", "c_gamma", "d_bias", "e_bias"]))
    param_dict = {0: SimpleNamespace(lr_mult=4.0, wd_mult=0.0)}
    optimizer = mx.AdaGrad(
        0, learning_rate=0.125, wd=1, param_idx2name=names, param_dict=param_dict
    )
    optimizer.set_lr_mult({0: 9, 1: 2, "b_weight": 9, "c_gamma": 0.5})
    optimizer.set_wd_mult({"e_bias": 3})
    moved = [1 - one_update(optimizer, index)[0] for index in names]
    assert moved == [0.5, 0.25 * 2, 0.0625 * 2, 0.125, 0.125 * 4]


class Halving:
    base_lr = 0.01

    def __call__(self, num_update):
        assert type(num_update) is int
        return self.base_lr / 2**num_update


def test_the_scheduler_gets_the_highest_count_from_one():
    optimizer = mx.AdaGrad(0, learning_rate=1.0, lr_scheduler=Halving(), begin_num_update=1)
    assert [1 - one_update(optimizer, i)[0] for i in (0, 1, 0, 2)] == [0.25, 0.25, 0.125, 0.125]
    assert (optimizer.num_update, optimizer.learning_rate) == (3, 0.125)
    with pytest.raises(ValueError, match="lr_scheduler gives it"):
        optimizer.set_learning_rate(0.1)


def test_attributes_are_read_at_each_update():
    optimizer = mx.AdaGrad(0, 12)
    optimizer.set_learning_rate(0.5)
    optimizer.rescale_grad, optimizer.wd = 2.0, 0.5
    assert one_update(optimizer) == [1 - 0.5 * (2 / 4 + 0.5)] * 2


def test_the_dialect_has_the_scheduler_and_the_name_filter():
    names = {0: "fc_weight", 1: "fc_bias"}
    opt = xo.like.mxnet.AdaGrad(
        0, learning_rate=1.0, lr_scheduler=Halving(), wd=0.5, param_idx2name=names
    )
    for params in ([np.ones(1), np.ones(1)], {name: np.ones(1) for name in names.values()}):
        new = opt.step(params, params, opt.init(params))[0]
        assert [w[0] for w in (new.values() if isinstance(new, dict) else new)] == [0.25, 0.5]


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(("multi_precision", "expected"), [(False, 1.0), (True, 0.9)])
def test_multi_precision_adds_up_small_updates(backend, multi_precision, expected):
    optimizer = mx.AdaGrad(
        0, 1e6, learning_rate=1.0, multi_precision=multi_precision, compensate=False
    )
    w, grad = variable(backend, np.ones(1), "bfloat16"), on(backend, np.ones(1), "bfloat16")
    state = optimizer.create_state_multi_precision(0, w)
    for _ in range(100):
        optimizer.update_multi_precision(0, w, grad, state)
    assert host(w[...])[0] == pytest.approx(expected, abs=2e-3)
    assert str(optimizer.create_state(0, w).dtype).endswith("float32")


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_wrap_tracks_torch_and_resumes_from_a_pickled_state(backend):
    start, grads = problem(steps=6)
    opt = xo.AdamW(xo.schedules.exponential(0.1, 1, 0.5), weight_decay=0.1)
    theirs = on("torch", start)
    groups = [{"params": [theirs["w"]]}, {"params": [theirs["b"]], "lr": 0.2, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.1)
    weights = {name: variable(backend, w, "float32") for name, w in start.items()}
    states = {name: mx.wrap(opt).create_state(name, w) for name, w in weights.items()}
    for step, grad in enumerate(grads):
        if step % 3 == 0:
            optimizer, states = mx.wrap(opt), pickle.loads(pickle.dumps(states))
            optimizer.set_lr_mult({"b": 2})
            optimizer.set_wd_mult({"b": 0})
        for name, w in weights.items():
            optimizer.update(name, w, on(backend, grad[name], "float32"), states[name])
            theirs[name].grad = on("torch", grad[name])
        reference.step()
        for group in reference.param_groups:
            group["lr"] /= 2
    assert displacement_error(start, {n: w[...] for n, w in weights.items()}, theirs) < 1e-5


def test_wrap_shows_names_to_groups_and_multiplies_an_inner_rate():
    opt = xo.Groups({"*_bias": None, "7": xo.SGD(0.25)}, default=xo.SGD(0.5), require_match=False)
    optimizer = mx.wrap(opt, param_idx2name={0: "fc_bias", 1: "fc_weight"})
    assert [one_update(optimizer, index)[0] for index in (0, 1, 7)] == [1, 0.5, 0.75]
    optimizer = mx.wrap(xo.LARS(trust_coefficient=0.5, inner=xo.SGD(0.25)))
    optimizer.set_lr_mult({0: 2})
    assert (one_update(optimizer), optimizer.learning_rate) == ([0.75, 0.75], 0.25)


def test_wrap_refuses_a_global_norm():
    clipped = xo.Clipped(xo.SGD(), 1.0)
    for opt in (clipped, xo.Groups({"*": clipped}), xo.Groups(lambda name, param: clipped)):
        with pytest.raises(TypeError, match="one array at a time"):
            one_update(mx.wrap(opt))


def test_adagrad_agrees_with_its_dialect():
    options = {"learning_rate": xo.schedules.cosine(0.1, 5), "wd": 0.1, "clip_gradient": 0.5}
    (start, grads), optimizer = problem({"w": (3,)}, steps=5), mx.AdaGrad(**options)
    w = start["w"].copy()
    state = optimizer.create_state(0, w)
    for grad in grads:
        optimizer.update(0, w, grad["w"], state)
    expected = train(xo.like.mxnet.AdaGrad(**options), "numpy", start, grads)[0]
    assert displacement_error(start, {"w": w}, expected) < 1e-12


NDARRAY = type("NDArray", (), {"__module__": "mxnet.ndarray.ndarray", "shape": (2,)})()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"weight": NDARRAY}, TypeError, "MXNet NDArray"),
        ({"grad": NDARRAY}, TypeError, "MXNet NDArray"),
        ({"state": NDARRAY}, TypeError, "MXNet NDArray"),
        ({"weight": jnp.ones(2)}, TypeError, r"jax\.new_ref"),
        ({"grad": np.ones(1)}, ValueError, "has shape"),
        ({"state": np.ones(3)}, ValueError, "another model"),
        ({"state": None}, TypeError, "the state of 0"),
        ({"grad": xo.RowSparse(np.array([0]), np.ones(1))}, ValueError, "needs wd=0"),
        ({"grad": torch.nn.Parameter(torch.ones(2))}, ValueError, "swapped"),
    ],
)
def test_bad_input_changes_nothing(bad, error, message):
    optimizer, w = mx.AdaGrad(wd=0.1), np.ones(2)
    state = optimizer.create_state(0, w)
    with pytest.raises(error, match=message):
        optimizer.update(**{"index": 0, "weight": w, "grad": np.ones(2), "state": state} | bad)
    assert (w.tolist(), state.tolist(), optimizer.num_update) == ([1, 1], [0, 0], 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: mx.AdaGrad(eps=-1.0), ValueError, "must be in"),
        (lambda: mx.AdaGrad(learning_rate=float("nan")), ValueError, "must be in"),
        (lambda: mx.AdaGrad().set_learning_rate(-1.0), ValueError, "must be in"),
        (lambda: mx.AdaGrad().set_lr_mult({0: -1.0}), ValueError, "lr_mult of 0"),
        (lambda: mx.AdaGrad(rescale_grads=1.0), TypeError, "Did you mean 'rescale_grad'"),
        (lambda: mx.AdaGrad(sym=object()), ValueError, "sym is not supported"),
        (lambda: mx.AdaGrad().create_state(0, NDARRAY), TypeError, "MXNet NDArray"),
        (lambda: one_update(mx.AdaGrad(lr_scheduler=lambda n: -1.0)), ValueError, "must be in"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
