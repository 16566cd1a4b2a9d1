"""A `Layout` against its own rule on the separate (out, in) matrices."""

import pickle

import numpy as np
import pytest
import torch
from support import RULES, displacement_error, host, on, peer, problem, train, visible_steps

import xpoptim as xo

# A shape, its layout, and its pieces as NumPy cuts them.
LAYOUTS = {
    "kernel": ((5, 2, 3), {"outputs": 0}, lambda x: [x.reshape(5, 6)]),
    "flax": ((2, 3, 4), {"outputs": -1}, lambda x: [x.reshape(6, 4).T]),
    "heads": ((5, 2, 3), {"outputs": (1, 2)}, lambda x: [x.reshape(5, 6).T]),
    "experts": ((2, 5, 3), {"stack": 0, "outputs": 1}, list),
    "scanned": ((3, 2, 4), {"stack": 1, "outputs": -1}, lambda x: list(x.transpose(1, 2, 0))),
    "fused": ((7, 4), {"outputs": 0, "split": (3, 2, 2)}, lambda x: [x[:3], x[3:5], x[5:]]),
    "all": (
        (2, 3, 6),
        {"stack": 0, "outputs": -1, "split": (4, 2)},
        lambda x: [part.T for one in x for part in (one[:, :4], one[:, 4:])],
    ),
}
SETTINGS = {
    xo.SOAP: {"eps": 0.1, "precondition_frequency": 2},
    xo.Shampoo: {"start_step": 2, "block_size": 3, "matrix_eps": 0.01},
}
COUPLING = [xo.Muon, xo.NorMuon, xo.SOAP, xo.Shampoo, xo.LAMB, xo.Adafactor]


def make(rule):
    return rule(**visible_steps(rule) | SETTINGS.get(rule, {}))


def error_of(opt, layout, backend="numpy", inplace=False):
    shape, axes, cut = LAYOUTS[layout]
    start, grads = problem({"w": shape}, steps=5)

    def apart(tree):
        return {str(i): x.copy() for i, x in enumerate(cut(host(tree["w"])))}

    found = train(xo.Layout(opt, **axes), backend, start, grads, inplace=inplace)[0]
    expected = train(opt, "numpy", apart(start), list(map(apart, grads)))[0]
    return displacement_error(apart(start), apart(found), expected)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_steps_each_piece_as_a_matrix_of_its_own(rule):
    assert error_of(make(rule).replace(weight_decay=0.1), "all") < 1e-9


@pytest.mark.parametrize("rule", COUPLING)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(rule, layout):
    assert error_of(make(rule), layout, "torch", inplace=True) < 1e-9


@pytest.mark.parametrize("rule", COUPLING)
@pytest.mark.parametrize("backend", ["jax", "strict"])
def test_every_backend(rule, backend, x64):
    assert error_of(make(rule), "all", backend) < 1e-9


@pytest.mark.parametrize(
    "opt",
    [
        xo.Cautious(xo.ScheduleFreeAdamW()),
        xo.EMA(xo.Accumulate(xo.LAMB(), 2)),
        xo.Clipped(xo.Muon(), 0.5),
        xo.AdamW(clip_norm=0.5),
        xo.Groups(by_ndim={2: xo.Muon()}, default=xo.SGD()),
    ],
    ids=repr,
)
def test_wrappers_and_groups_inside(opt):
    assert error_of(opt, "all") < 1e-9


def test_experts_take_torchs_steps():
    start, grads = problem({"w": (3, 40, 24)}, steps=1)
    opt = xo.Layout(xo.Muon(1.0), stack=0, outputs=1)
    ours = train(opt, "torch", start, grads, "float32")[0]
    each = list(on("torch", start["w"], "float32"))
    for x, grad in zip(each, on("torch", grads[0]["w"], "float32"), strict=True):
        x.grad = grad
    peer(torch.optim, "Muon")(each, lr=1.0).step()
    assert displacement_error(start, ours, {"w": torch.stack(each)}) < 2 * 15 * 2**-9


def test_around_an_elementwise_rule_it_costs_nothing():
    shape, axes, _ = LAYOUTS["all"]
    opt, w = xo.Layout(xo.AdamW(), **axes), np.ones(shape)
    np.testing.assert_equal(opt.init(w), xo.AdamW().init(w))
    assert xo.explain(opt, w).endswith("fused: one compiled CPU kernel, 1 pass over memory")


@pytest.mark.parametrize("storage", [{}, {"state_dtype": "int8"}])
def test_it_is_a_value_and_resumes(storage, tmp_path):
    opt = xo.Layout(xo.NorMuon(), stack=0, outputs=-1, split=(48, 16))
    start, grads = problem({"w": (2, 64, 64)}, steps=2)
    params, state = opt.step(start, grads[0], opt.init(start, **storage))
    xo.save(tmp_path / "run", opt, params, state)
    loaded, *run = xo.load(tmp_path / "run")
    assert loaded == opt == pickle.loads(pickle.dumps(opt))
    np.testing.assert_equal(
        loaded.step(run[0], grads[1], run[1]), opt.step(params, grads[1], state)
    )


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"outputs": 3}, r"'w' of shape \(2, 3, 4\) has no axis 3"),
        ({"outputs": 0, "stack": -3}, "'w' .* axis 0 named twice"),
        ({"outputs": 1, "split": (1, 1)}, "'w' .* has 3 outputs, but split"),
        ({"outputs": (1, 2), "split": (6, 6)}, "multiple of 4"),
        ({"outputs": 1, "split": 3}, "split must be the number of outputs of each piece"),
        ({"outputs": ()}, "outputs must be an axis"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(axes, message):
    with pytest.raises(ValueError, match=message):
        xo.Layout(xo.Muon(), **axes).init({"w": np.ones((2, 3, 4))})


def test_axes_are_named_only_once():
    with pytest.raises(ValueError, match="and so does its Layout"):
        xo.Layout(xo.Muon(adjust_lr_fn="transposed"), outputs=-1).init(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        *((rule, (2, 3, 4)) for rule in (xo.Muon, xo.NorMuon, xo.SOAP, xo.Shampoo)),
        (xo.Muon, (4, 2, 3, 3)),
    ],
)
def test_a_matrix_rule_does_not_guess_but_a_stored_one_goes_on(rule, shape):
    params = {"experts": np.ones(shape)}
    with pytest.raises(ValueError, match=r"'experts' of shape .* xo.Layout\(opt, stack=0"):
        rule().init(params)
    stored = object.__new__(rule)
    stored.__setstate__({k: x for k, x in rule().__getstate__().items() if k != "any_rank"})
    assert stored.init(params)["slots"]["experts"]


def test_a_matrix_that_is_named_kernel_is_not_taken_for_torchs():
    params = {"dense": {"kernel": np.ones((2, 3))}}
    with pytest.raises(ValueError, match=r"'dense.kernel' is named like a matrix of \(in, out\)"):
        xo.EMA(xo.Muon()).init(params)
    for told in (xo.Layout(xo.Muon(), outputs=0), xo.Muon(adjust_lr_fn="match_rms_adamw")):
        assert told.init(params)["slots"]["dense.kernel"]
