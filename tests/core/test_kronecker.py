"""SOAP and Shampoo on what their recordings cannot show: any shape, and awkward gradients."""

import math

import numpy as np
import pytest
from support import displacement_error, host, problem, train

import xpoptim as xo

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
        (xo.Shampoo(), (9000, 10), 90_000),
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
