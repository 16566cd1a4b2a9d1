"""Muon beyond one plain matrix, against the live `optax.contrib.muon`, and NorMuon."""

import jax
import numpy as np
import optax
import pytest
import torch
from optax.contrib import MuonDimensionNumbers
from support import displacement_error, host, on, peer, problem, train

import xpoptim as xo

AS_OPTAX = xo.Muon(
    0.1, weight_decay=0, eps=1e-8, eps_mode="add", debias=True, adjust_lr_fn="transposed"
)
TABLE = ((4.0, -6.9, 2.9), (3.7, -5.6, 2.3), (2.8, -3.0, 1.2))
# A shape, optax's input and output axes, its other arguments, and ours.
CASES = {
    "kernel": ((3, 2, 2, 4), (0, 1, 2), 3, {}, {"any_rank": True}),
    "stack": ((2, 3, 5), -2, -1, {}, {"row_axes": -2, "column_axes": -1}),
    "scattered": ((3, 2, 4, 2), (3, 0), 2, {}, {"row_axes": (3, 0), "column_axes": 2}),
    "table": ((5, 3), 0, 1, {"ns_coeffs": TABLE}, {"ns_coefficients": TABLE, "ns_steps": 3}),
    "dual": ((2, 3, 4), 1, 2, {"adaptive": True}, {"scale_by_dual_norm": True}),
} | {
    norm: ((2, 4, 3), 1, 2, {"preconditioning": norm}, {"ns_norm": norm})
    for norm in ("spectral", "schatten", "aol")
}


@pytest.mark.parametrize("case", CASES)
def test_follows_optax(case, x64):
    shape, inputs, outputs, theirs, ours = CASES[case]
    axes = MuonDimensionNumbers(inputs, outputs)
    native = optax.contrib.muon(0.1, muon_weight_dimension_numbers={"w": axes}, **theirs)
    opt = AS_OPTAX.replace(**ours)
    if case != "kernel":
        opt = opt.replace(row_axes=inputs, column_axes=outputs)
    update = jax.jit(native.update)
    for scale in (1.0, 1e-5):
        start, grads = problem({"w": shape}, steps=4, scale=scale)
        params, state = start, native.init(start)
        for grad in grads:
            change, state = update(grad, state, params)
            params = optax.apply_updates(params, change)
        for backend in ("numpy", "torch", "strict"):
            assert displacement_error(start, train(opt, backend, start, grads)[0], params) < 1e-9


@pytest.mark.parametrize("rule", [xo.Muon, xo.NorMuon])
def test_a_kernel_is_flattened_behind_its_first_axis_and_a_stack_is_its_matrices(rule):
    start, grads = problem({"w": (6, 2, 2)}, steps=3)

    def run(opt, view):
        first, *rest = ({"w": view(x["w"])} for x in (start, *grads))
        return train(opt, "numpy", first, rest)[0]["w"]

    flat = run(rule(0.1), lambda x: x.reshape(6, 4))
    np.testing.assert_allclose(
        run(rule(0.1, any_rank=True), np.array).reshape(6, 4), flat, rtol=1e-12
    )
    stacked = run(rule(0.1, row_axes=0, column_axes=2), np.array)
    np.testing.assert_allclose(stacked[:, 1], run(rule(0.1), lambda x: x[:, 1]), rtol=1e-12)
    turned = run(rule(0.1, adjust_lr_fn="transposed", any_rank=True), np.transpose)
    np.testing.assert_allclose(turned.T.reshape(6, 4), flat, rtol=1e-12)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_iterates_in_bfloat16(backend):
    start, grads = problem({"w": (24, 40)}, steps=1)
    start["w"] *= 0
    opt = xo.Muon(1.0, weight_decay=0, ns_dtype="bfloat16")
    ours = train(opt, backend, start, grads, "float32")[0]
    param = on("torch", start["w"], "float32")
    param.grad = on("torch", grads[0]["w"], "float32")
    peer(torch.optim, "Muon")([param], lr=1.0, weight_decay=0).step()
    # Five iterations of three products, each rounded to 2⁻⁹ in both.
    assert displacement_error(start, ours, {"w": param}) < 2 * 15 * 2**-9
    exact = train(opt.replace(ns_dtype=None), backend, start, grads, "float32")[0]
    assert displacement_error(start, ours, exact) > 2**-11


@pytest.mark.parametrize("norm", ["frobenius", "spectral", "schatten", "aol"])
def test_every_norm_is_blind_to_scale_and_spreads_nan(norm):
    opt, w = xo.Muon(1.0, weight_decay=0, eps=0, ns_norm=norm), np.zeros((3, 4), "float32")
    grad = problem({"w": w.shape})[1][0]["w"].astype("float32")
    grad[1] = 0
    usual, *scaled, none, broken = (
        host(opt.step(w, grad * np.float32(scale), opt.init(w))[0])
        for scale in (1, 1e-30, 1e30, 0, np.nan)
    )
    assert np.linalg.norm(usual) > 0.9
    np.testing.assert_allclose(scaled, [usual, usual], atol=1e-4)
    assert not none.any()
    assert np.isnan(broken).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"row_axes": 3}, ValueError, r"shape \(2, 3, 4\) must have .* different axes"),
        ({"row_axes": -4}, ValueError, "different axes"),
        ({"row_axes": 2, "column_axes": -1}, ValueError, "different axes"),
        ({"column_axes": 1.0}, TypeError, "column_axes must be an axis"),
        ({"ns_coefficients": TABLE}, ValueError, "3 for each of the 5 ns_steps"),
        ({"ns_dtype": "int8"}, ValueError, "ns_dtype must be one of"),
        ({"ns_dtype": "bfloat16", "row_axes": 0}, ValueError, "has no bfloat16"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        xo.Muon(**arguments).init(on("strict", np.ones((2, 3, 4))))


def plain_iteration(x, steps):
    x = x / np.linalg.norm(x)
    for a, b, c in steps:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def with_spectrum(shape, rank):
    """Return a matrix whose singular values span four decades."""
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in shape)
    return (u * np.logspace(0, -4, rank)) @ v.T


@pytest.mark.parametrize("shape", [(272, 272), (272, 416), (416, 272)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "ns_dtype", "steps", "tolerance"),
    [
        ("float64", "auto", 9, 1e-9),
        ("float64", "auto", 3, 1e-9),
        ("float32", "auto", 5, 1e-4),
        ("float32", "float16", 5, 0.03),  # 2⁻¹¹, which the iteration raises 60 times
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_the_gram_form_and_triangles_equal_the_plain_iteration(
    shape, dtype, ns_dtype, steps, tolerance, backend
):
    opt = xo.Muon(1.0, weight_decay=0, ns_steps=steps, ns_dtype=ns_dtype, adjust_lr_fn="none")
    start, grad = {"w": np.zeros(shape)}, with_spectrum(shape, min(shape))
    expected = -plain_iteration(grad, [opt.ns_coefficients] * steps)
    found = train(opt, backend, start, [{"w": grad}], dtype)[0]
    assert displacement_error(start, found, {"w": expected}) < tolerance


@pytest.mark.parametrize("rank", [1, 8])
def test_float16_stays_bounded_on_a_gradient_of_low_rank(rank):
    opt = xo.Muon(1.0, weight_decay=0, ns_dtype="float16")
    moved = train(opt, "torch", np.zeros((128, 512)), [with_spectrum((128, 512), rank)], "float32")
    assert 0.6 < np.linalg.norm(host(moved[0]), 2) < 1.25  # the polynomial peaks at 1.2


def test_a_wide_matrix_takes_half_the_plain_iterations_work():
    from torch.utils.flop_counter import FlopCounterMode

    opt, w = xo.Muon(), torch.ones(512, 2048)
    with FlopCounterMode(display=False) as counter:
        opt.step(w, w, opt.init(w))
    assert 0.3 < counter.get_total_flops() / (5 * 2 * 512**2 * (2 * 2048 + 512)) < 0.5


def test_in_8_bits_a_step_points_as_in_float32():
    """Momentum is mostly a few strong directions, whose rounding the iteration would raise."""
    w, rng, steps = np.zeros((128, 128), "float32"), np.random.default_rng(0), {}
    grads = [with_spectrum(w.shape, 8) + rng.normal(0, 2e-3, w.shape) for _ in range(20)]
    for encoding in (None, "linear", "float"):
        opt = xo.Muon(momentum_encoding=encoding or "linear")
        state = opt.init(w, state_dtype=encoding and "int8")
        for grad in grads:
            steps[encoding], state = opt.step(w, grad, state)
    linear, floats = (np.linalg.norm(steps[x] - steps[None]) for x in ("linear", "float"))
    assert linear < floats / 2
    assert linear < np.linalg.norm(steps[None]) / 3
