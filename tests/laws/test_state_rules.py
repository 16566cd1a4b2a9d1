"""From one rule to another, a slot is kept only with its meaning, and a moment with its count."""

import functools

import numpy as np
import pytest
from support import RULES

import xpoptim as xo

W = np.random.default_rng(0).normal(size=(3, 2))
GRAD = 1e-4 * np.random.default_rng(1).normal(size=(3, 2))  # so that scaled slots stand out
OPTIMIZERS = [
    *(rule() for rule in RULES),
    *(rule(momentum=0.9) for rule in (xo.SGD, xo.RMSprop, xo.Adafactor)),
    xo.SGD(momentum=0.9, lr_in_momentum=True),
    xo.LARS(lr_in_momentum=False),
]


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")


@functools.cache
def trained(opt, steps=3):
    w, state = W, opt.init(W)
    for _ in range(steps):
        w, state = opt.step(w, GRAD, state)
    return state


def slots(state):
    return state["slots"][""]


def same(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def misread(old, new):
    """List the slots that both rules have, and that the same gradients fill at another scale."""
    theirs, ours = slots(trained(old)), slots(trained(new))
    common = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
    # Rates of averaging differ by up to 100, and Yogi's squares start above zero.
    sizes = [(name, np.abs(theirs[name]).max(), np.abs(ours[name]).max()) for name in common]
    first = ("exp_avg", "momentum_buffer")
    return [name for name, a, b in sizes if name in first and not b / 100 < a < b * 100]


@pytest.mark.parametrize("new", OPTIMIZERS, ids=repr)
def test_init_keeps_the_count_only_with_every_moment(new):
    fresh = new.init(W)
    for old in OPTIMIZERS:
        state = new.init(W, state=trained(old))
        moments = slots(fresh).keys() - set(new.late_slots)
        assert state["step"] == 3
        if old is new:
            assert same(slots(state), slots(trained(old)))
            assert state["counts"] == 3
        elif not moments <= slots(trained(old)).keys():
            assert same(slots(state), slots(fresh)), old
            assert state["counts"] == 0, old


@pytest.mark.parametrize("new", OPTIMIZERS, ids=repr)
def test_no_way_in_takes_a_slot_for_another_rule_s(new, tmp_path):
    for old in (old for old in OPTIMIZERS if misread(old, new)):
        xo.save(tmp_path / "run", old, W, trained(old))
        with pytest.raises(ValueError, match="does not fit"):
            xo.load(tmp_path / "run", opt=new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (xo.Prodigy(), xo.AdamW()),
        (xo.SOAP(), xo.AdamW()),
        (xo.SOAP(), xo.EMA(xo.LAMB())),
        (xo.Adan(), xo.Adam()),
        (xo.CAME(), xo.Lion()),
        (xo.SM3(), xo.Signum()),
        (xo.Adafactor(momentum=0.9), xo.Lion()),
        (xo.RMSprop(momentum=0.9), xo.SGD(momentum=0.9)),
        (xo.Shampoo(merge_dims=False), xo.SGD(momentum=0.9)),
    ],
    ids=repr,
)
def test_slots_of_another_meaning_start_afresh_or_are_refused(old, new):
    state = new.init(W, state=trained(old))
    assert same(slots(state), slots(new.init(W)))
    assert state["counts"] == 0
    with pytest.raises(ValueError, match=r"would misread|has no slot"):
        new.step(W, GRAD, trained(old))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (xo.NovoGrad(), xo.EMA(xo.Lion())),
        (xo.NAdam(), xo.ADOPT()),
        (xo.Adam(amsgrad=True), xo.ADOPT()),
        (xo.NorMuon(), xo.SGD(momentum=0.9)),
    ],
    ids=repr,
)
def test_init_starts_afresh_where_the_arrays_give_another_rule_away(old, new):
    state = new.init(W, state=trained(old))
    assert same(slots(state), slots(new.init(W)))
    assert state["counts"] == 0


@pytest.mark.parametrize("opt", OPTIMIZERS, ids=repr)
def test_init_keeps_a_rule_s_own_state_under_a_small_steady_gradient(opt):
    w = np.ones((3, 2) if "Muon" in repr(opt) else 3)
    state = opt.init(w)
    for _ in range(20):
        state = opt.step(w, 1e-4 * w, state)[1]
    assert same(opt.init(w, state=state)["slots"][""], state["slots"][""])


@pytest.mark.parametrize("old", [xo.SGD(), xo.Lion(), xo.Adamax(), xo.EMA(xo.Lion())], ids=repr)
@pytest.mark.parametrize("storage", [None, "bfloat16"])
def test_adam_s_first_step_after_another_rule_is_its_rate(old, storage):
    w = W.astype("float32")
    state = old.step(w, GRAD, old.init(w, state_dtype=storage))[1]
    state["counts"] += 2000
    for opt in (xo.Adam(0.125, eps=0), xo.EMA(xo.Adam(0.125, eps=0))):
        new = opt.step(w, GRAD, opt.init(w, state=state))[0]
        np.testing.assert_allclose(new - w, -0.125 * np.sign(GRAD), rtol=1e-4)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (xo.Adam(), xo.Adam(amsgrad=True)),
        (xo.Adam(amsgrad=True), xo.AdamW()),
        (xo.Adam(), xo.LAMB()),
        (xo.Adam(), xo.Lion()),
        (xo.Adam(), xo.AdEMAMix()),
        (xo.Adam(), xo.EMA(xo.Lookahead(xo.Adam()))),
        (xo.EMA(xo.Adam()), xo.Adam()),
        (xo.RMSprop(), xo.RMSprop(momentum=0.9, centered=True)),
        (xo.Prodigy(beta1=None), xo.Prodigy()),
    ],
    ids=repr,
)
def test_what_has_the_same_meaning_goes_on(old, new):
    before, state = slots(trained(old)), new.init(W, state=trained(old))
    kept = before.keys() & slots(state).keys()
    assert kept
    assert all(np.array_equal(slots(state)[name], before[name]) for name in kept)
    assert state["counts"] == 3


def test_only_the_parameters_whose_rule_changed_start_afresh():
    params, grads = {"a": W, "b": W}, {"a": GRAD, "b": GRAD}
    state = xo.Lion().step(params, grads, xo.Lion().init(params))[1]
    state = xo.Groups({"a": xo.Lion(), "b": xo.Adam()}).init(params, state=state)
    assert state["counts"].tolist() == [1, 0]


def test_load_knows_the_saved_rule_through_code_groups_and_new_names(tmp_path):
    saved = xo.Groups({"w": xo.EMA(xo.ADOPT(lambda step: 0.1))})
    xo.save(tmp_path / "run", saved, {"w": W}, saved.init({"w": W}))
    xo.load(tmp_path / "run", opt=xo.ADOPT(0.5), rename={"w": "v"})
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter 'v' .* saved ADOPT"):
        xo.load(tmp_path / "run", opt=xo.Adam(), rename={"w": "v"})
