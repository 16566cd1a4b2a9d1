"""Transformations, devices and other libraries."""

import re

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import RULES, displacement_error, host, needs_newer, on, problem, train

import xpoptim as xo

SCHEDULE = xo.schedules.warmup(xo.schedules.cosine(0.1, 10), 2, start=0.05)
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)


@every_rule
@pytest.mark.parametrize("backend", ["strict:no_x64", "dask"])
def test_any_conforming_library(rule, backend):
    """The conformance suite has the strict library on a device with float64."""
    opt, (start, grads) = rule(SCHEDULE, weight_decay=0.1), problem({"w": (3, 2)}, steps=2)
    dtype, rounding = ("float32", 2e-3) if "no_x64" in backend else ("float64", 1e-11)
    if (backend, rule) == ("dask", xo.SOAP):
        with pytest.raises(AttributeError, match=r"dask\S* has no eigh"):
            train(opt, backend, start, grads, dtype)
        return
    found, state = train(opt, backend, start, grads, dtype, inplace=True)
    assert displacement_error(start, found, train(opt, "numpy", start, grads, dtype)[0]) < rounding
    like = on(backend, start["w"], dtype)
    for x in (found["w"], *state["slots"]["w"].values()):
        assert (type(x), x.dtype) == (type(like), like.dtype)
        assert getattr(x, "device", None) == getattr(like, "device", None)


@every_rule
def test_no_value_is_read_back(rule, inplace):
    opt = xo.Clipped(rule(SCHEDULE), 1.0)
    w, grad = (torch.ones(3, 2, device="meta") for _ in range(2))
    state = opt.init(w)
    assert opt.step(w, grad, state, inplace=inplace)[0].is_meta
    # Counters that a user has moved to the device are not read either.
    state = jax.tree.map(lambda x: x.to("meta"), state)
    assert opt.step(w, grad, state, inplace=inplace)[1]["step"].is_meta
    shape = jax.ShapeDtypeStruct((3, 2), jnp.bfloat16)
    assert jax.eval_shape(lambda w: opt.step(w, w, opt.init(w), inplace=inplace)[0], shape) == shape


def test_jit_and_scan(x64):
    opt, (start, grads) = xo.NAdam(SCHEDULE), problem(steps=8)
    params = on("jax", start)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *grads)

    @jax.jit
    def run(params):
        return jax.lax.scan(
            lambda c, g: (opt.step(c[0], g, c[1]), None), (params, opt.init(params)), stacked
        )[0]

    with jax.checking_leaks():
        found, state = run(params)
    assert displacement_error(start, found, train(opt, "numpy", start, grads)[0]) < 1e-13
    assert state["step"] == 8


def test_many_jax_parameters_each_get_their_own_count():
    opt, names = xo.Adam(0.1), [f"p{i}" for i in range(70)]
    params = {name: jnp.zeros(2) for name in names}
    state = opt.init(params)
    for start in (8, 3, 0):
        grads = {name: jnp.ones(2) if i >= start else None for i, name in enumerate(names)}
        params, state = opt.step(params, grads, state)
    assert [x[0] for x in host(params).values()] == pytest.approx(
        [-0.1] * 3 + [-0.2] * 5 + [-0.3] * 62
    )


def test_jax_parameters_of_one_shape_share_their_kernels():
    """XLA compiles equal kernels once, so a count per parameter must not make them differ."""
    needs_newer("jax", "comes with an XLA that does not share them")

    def kernels(size):
        opt, params = xo.AdamW(), [jnp.ones(8)] * size
        text = jax.jit(opt.step).lower(params, params, opt.init(params)).compile().as_text()
        bodies = re.findall(r"^%fused.*?^}", text, re.DOTALL | re.MULTILINE)
        return len(bodies), len(
            {re.sub(r"%[\w.-]+|param_[\d.]+|, metadata.*", "", x) for x in bodies}
        )

    (few, few_distinct), (many, many_distinct) = kernels(3), kernels(13)
    assert many - few == 10 * 3  # one for each array that is written
    assert many_distinct == few_distinct


def two_steps(lr, w):
    """Minimise w²/2 with momentum 0.5: the result is w·((1 − lr)² − lr/2)."""
    opt = xo.SGD(momentum=0.5).replace(lr=lr)
    state = opt.init(w)
    for _ in range(2):
        w, state = opt.step(w, w, state)
    return w.sum()


def by_backward(lr, w):
    lr.requires_grad_(), w.requires_grad_()
    return torch.autograd.grad(two_steps(lr, w), (lr, w))


@pytest.mark.parametrize(
    ("backend", "gradient"),
    [
        ("jax", jax.grad(two_steps, (0, 1))),
        ("jax", jax.jit(jax.grad(two_steps, (0, 1)))),
        ("torch", by_backward),
        ("torch", torch.func.grad(two_steps, (0, 1))),
        ("numpy", autograd.grad(two_steps, (0, 1))),
    ],
)
def test_a_pure_step_is_differentiable(backend, gradient):
    by_lr, by_w = host(gradient(on(backend, 0.1, "float32"), on(backend, [1, 2], "float32")))
    assert by_lr == pytest.approx(3 * (-2 * 0.9 - 0.5), rel=1e-6)
    assert by_w == pytest.approx([0.76, 0.76], rel=1e-6)


@pytest.mark.parametrize(("backend", "vmap"), [("jax", jax.vmap), ("torch", torch.func.vmap)])
def test_vmap_over_learning_rates_and_weights(backend, vmap):
    found = vmap(two_steps)(on(backend, [0.1, 0.5], "float32"), on(backend, [[1], [3]], "float32"))
    assert host(found) == pytest.approx([0.76, 0.0], abs=1e-6)


def test_forward_mode_sees_the_step():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))
        tangent = torch.autograd.forward_ad.unpack_dual(two_steps(0.1, dual)).tangent
    assert float(tangent) == pytest.approx(0.76)


def test_in_place_updates_a_torch_model_without_recording(path):
    model, opt = torch.nn.Linear(2, 1), xo.SGD(0.5)
    params = dict(model.named_parameters())
    before = model.bias.item()
    model(torch.ones(2)).backward()
    opt.step(params, {name: p.grad for name, p in params.items()}, opt.init(params), inplace=True)
    assert model.bias.item() == pytest.approx(before - 0.5)
    assert model.bias.is_leaf


def test_a_step_inside_torch_compile():
    opt, w = xo.SGD(0.25, momentum=0.5), torch.ones(2)
    state = opt.init(w)

    @torch.compile(backend="eager")
    def step(w):
        return opt.step(w, 2 * w, state, inplace=True)[0] + 0

    assert [step(w)[0].item() for _ in range(2)] == [0.5, 0.0]


def test_libraries_can_share_one_tree(inplace):
    params = {name: on(name, [1.0], "float32") for name in ("numpy", "torch", "jax")}
    grads = {name: on(name, [1.0], "float32") for name in params}
    opt = xo.Adam(0.1)
    new, state = opt.step(params, grads, opt.init(params), inplace=inplace)
    assert [x[0] for x in host(new).values()] == pytest.approx([0.9] * 3)
    assert state["step"] == 1


def test_jax_takes_a_state_that_was_restored_as_numpy():
    opt, w = xo.Adam(0.1), jnp.ones(2)
    state = jax.tree.map(np.asarray, opt.init(w))
    assert host(opt.step(w, w, state)[0]) == pytest.approx(0.9)
