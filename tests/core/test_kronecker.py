"""SOAP and Shampoo on what their recordings cannot show: any shape, and awkward gradients."""

import math

import jax
import numpy as np
import pytest
import torch
from support import displacement_error, host, on, problem, train

import xpoptim as xo
from xpoptim.adapters import torch as optim

SOAP = xo.SOAP(0.01, precondition_frequency=2, weight_decay=0)
SHAMPOO = xo.Shampoo(0.01, start_step=2, precondition_frequency=2, block_size=4, graft="sign")
BOTH = pytest.mark.parametrize("opt", [SOAP, SHAMPOO], ids=["SOAP", "Shampoo"])


@BOTH
@pytest.mark.parametrize("backend", ["torch", "strict"])
def test_libraries_agree_on_any_shape_though_the_gradients_lack_full_rank(opt, backend):
    shapes = {"scalar": (), "vector": (9,), "tall": (12, 5), "row": (1, 6), "kernel": (5, 2, 1, 3)}
    start, grads = problem(shapes | {"empty": (0, 3)}, steps=13)
    if opt is SOAP:  # by step 11, every axis has statistics of full rank
        opt = opt.replace(precondition_frequency=10, precondition_1d=True)
    found, expected = (train(opt, library, start, grads)[0] for library in (backend, "numpy"))
    assert found["empty"].shape == (0, 3)
    assert displacement_error({name: start[name] for name in shapes}, found, expected) < 1e-9


@BOTH
@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("scale", [0, 1e-40, 1e-20, 1, 1e20, 1e36])
def test_rank_one_gradients_of_any_size_give_bounded_steps_in_float32(opt, backend, scale):
    grad = {"w": scale * np.outer([1, 0, -2, 3, 1, 2], [2, 1, 0, -1, 4])}
    start, nothing = {"w": np.zeros((6, 5))}, {"w": np.zeros((6, 5))}
    params, state = train(opt, backend, start, [nothing, grad, grad, nothing, grad], "float32")
    assert all(np.isfinite(x).all() for x in host(state["slots"]["w"]).values())
    moved = host(params["w"])
    assert np.linalg.norm(moved) < 1
    if scale >= 1:
        assert np.sum(moved * grad["w"]) < 0


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("shape", [(5, 4), (32, 32), (64, 16)])
def test_soap_leaves_a_dead_unit_where_it_is_in_float32(backend, shape):
    grads = np.random.default_rng(0).normal(size=(25, *shape))
    grads[:, 1] = 0
    opt = SOAP.replace(precondition_frequency=10)
    moved = host(train(opt, backend, np.zeros(shape), list(grads), "float32")[0])
    assert moved.any(axis=1).tolist() == [row != 1 for row in range(shape[0])]


@BOTH
@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_gradient_that_is_not_finite_spreads_and_raises_nothing(opt, backend, bad, step):
    start, grads = problem({"w": (6, 5), "other": (5, 5)}, steps=4)
    grads[step]["w"][1, 1] = bad
    params = host(train(opt, backend, start, grads, "float32", inplace=True)[0])
    assert not np.isfinite(params["w"]).all()
    assert np.isfinite(params["other"]).all()


@pytest.mark.parametrize(
    ("opt", "shape", "elements"),
    [
        (xo.SOAP(), (3000, 10), 2 * 30_000 + 2 * 10**2),
        (xo.Shampoo(block_size=10), (300, 25), 2 * 7500 + 2 * (150 * 10**2 + 30 * 5**2)),
        (xo.Shampoo(max_precondition_dim=8192), (9000, 10), 90_000),
        (xo.SOAP(max_precondition_dim=10), (30, 16), 2 * 480 + 2 * (3 * 10**2 + 2 * 8**2)),
    ],
)
def test_a_long_axis_costs_no_square_of_its_length(opt, shape, elements):
    slots = opt.init(np.zeros(shape, "float32"))["slots"][""]
    assert sum(math.prod(x.shape) for x in slots.values()) == elements


def test_shampoos_blocks_are_separate_matrices():
    opt = SHAMPOO.replace(graft="none")
    start, grads = problem({"w": (9, 7)}, steps=4)
    whole = train(opt, "numpy", start, grads)[0]["w"]
    for block in (np.s_[4:8, :4], np.s_[:4, 4:]):
        first, *rest = ({"w": x["w"][block]} for x in (start, *grads))
        alone = train(opt, "numpy", first, rest)[0]["w"]
        np.testing.assert_allclose(whole[block], alone, rtol=1e-10)


def test_shampoo_on_one_gradient_is_its_orthogonal_factor():
    opt = xo.Shampoo(1.0, beta1=0, beta2=1, start_step=1, precondition_frequency=1, graft="none")
    opt = opt.replace(merge_dims=False, matrix_eps=1e-13)
    w, grad = np.zeros((3, 3)), problem({"w": (3, 3)})[1][0]["w"]
    u, _, vh = np.linalg.svd(grad)
    np.testing.assert_allclose(opt.step(w, grad, opt.init(w))[0], -u @ vh, atol=1e-9)


@BOTH
def test_matrices_stay_wide_beside_narrow_slots_and_through_a_checkpoint(opt, tmp_path):
    params = {"w": np.ones((6, 5), "float32")}
    xo.save(tmp_path / "run", opt, params, opt.init(params, state_dtype="bfloat16"))
    slots = xo.load(tmp_path / "run", like=params)[2]["slots"]["w"]
    del slots["rounding-seed"]
    assert {(x.ndim, x.dtype.name) for x in slots.values()} == {(2, "bfloat16"), (3, "float32")}


@pytest.mark.parametrize("rule", [xo.SOAP, xo.Shampoo])
@pytest.mark.parametrize("value", [0, 2.5, None, True])
def test_a_frequency_is_a_positive_integer(rule, value):
    with pytest.raises(ValueError, match="precondition_frequency must be a positive integer"):
        rule(precondition_frequency=value)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_soaps_blocks_are_those_of_a_block_diagonal_gradient(backend, x64):
    """Each block of such a gradient has a basis of its own, as if it stood alone."""
    opt = SOAP.replace(max_precondition_dim=3, eps=1e-3)
    blocks = {"a": np.s_[:3, :3], "b": np.s_[3:6, 3:6], "c": np.s_[6:, 6:]}
    start, grads = problem({"a": (3, 3), "b": (3, 3), "c": (2, 2)}, steps=6)

    def joined(parts):
        whole = np.zeros((8, 8))
        for name, block in blocks.items():
            whole[block] = parts[name]
        return {"w": whole}

    found = train(opt, backend, joined(start), list(map(joined, grads)))[0]
    expected = joined(train(opt, "numpy", start, grads)[0])
    assert displacement_error(joined(start), found, expected) < 1e-9


def test_soaps_steps_stay_bounded_after_a_refresh():
    """Rows of an embedding that are seldom used have tiny second moments in the old basis."""
    rng, w, largest = np.random.default_rng(1), np.zeros((2500, 16), "float32"), {}
    grads = rng.normal(size=(25, *w.shape)) * (rng.random((25, len(w), 1)) < 0.005)
    for opt in (xo.SOAP(1.0), xo.SOAP(1.0, bounded=False)):
        state, largest[opt.bounded] = opt.init(w), 0
        for grad in grads:
            step, state = opt.step(w, grad, state)
            largest[opt.bounded] = max(largest[opt.bounded], abs(step).max())
    # Adam's steps are at most 1.17, and a rotation of 16 columns can put 4 times that in one.
    assert 1 < largest[True] < 4 * 1.17 < largest[False]


def test_soap_has_a_derivative_by_its_rate(x64):
    start = problem({"w": (3, 6)})[0]["w"]

    @jax.jit
    def loss(lr):
        opt, w = SOAP.replace(lr=lr, eps=0.1, precondition_frequency=10), jax.numpy.array(start)
        step = lambda run, _: (opt.step(run[0], run[0] - 1, run[1]), None)  # noqa: E731
        return ((jax.lax.scan(step, (w, opt.init(w)), None, 4)[0][0] - 1) ** 2).sum()

    expected = float(loss(0.0101) - loss(0.0099)) / 2e-4
    assert float(jax.grad(loss)(0.01)) == pytest.approx(expected, rel=1e-4)


def test_shampoo_preconditions_from_its_start_step():
    start, grads = problem({"w": (30, 20)}, steps=25)
    sgd = xo.SGD(1e-3, momentum=0.9, nesterov=True)
    ends = [[train(x, "numpy", start, grads[:n])[0] for x in (xo.Shampoo(), sgd)] for n in (24, 25)]
    assert displacement_error(start, *ends[0]) < 1e-12 < 1e-4 < displacement_error(start, *ends[1])


@BOTH
@pytest.mark.parametrize("fuse", "01")
def test_a_failed_decomposition_is_tried_again_in_float64(opt, fuse, monkeypatch):
    start, grads = problem({"w": (4, 4)}, steps=4)
    expected, eigh, failed = train(opt, "torch", start, grads, "float32")[0], torch.linalg.eigh, []

    def failing(x):
        if x.dtype is torch.float32:
            failed.append(x)
            raise torch.linalg.LinAlgError("The algorithm failed to converge")
        return eigh(x)

    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    monkeypatch.setattr("array_api_compat.torch.linalg.eigh", failing)
    found = train(opt, "torch", start, grads, "float32")[0]
    assert failed
    assert displacement_error(start, found, expected) < 1e-3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SOAP.replace(max_precondition_dim=4, blocks=False), SOAP.replace(max_precondition_dim=4)),
        (SHAMPOO.replace(max_precondition_dim=4), SHAMPOO),
    ],
)
def test_a_state_dict_from_before_long_axes_had_factors_goes_on(old, new):
    w = torch.zeros(6, 5)
    w.grad, first = torch.randn(6, 5), optim.wrap(old, [w])
    for _ in range(3):
        first.step()
    second = optim.wrap(new, [w])
    second.load_state_dict(first.state_dict())
    for key, x in first.state[w].items():
        assert torch.equal(second.state[w][key], x)
    before = w.clone()
    second.step()
    assert (second.state[w]["step"], "statistics_0" in second.state[w]) == (4, True)
    assert ((w - before) * w.grad).sum() < 0


@BOTH
def test_slots_may_be_wider_than_their_parameter(opt, path):
    start, grads = problem({"w": (5, 5)}, steps=4)
    params = on("torch", start, "float32")
    state = opt.init(params, state_dtype="float64")
    for grad in grads:
        params, state = opt.step(params, on("torch", grad, "float32"), state)
    assert displacement_error(start, params, train(opt, "torch", start, grads)[0]) < 1e-3
