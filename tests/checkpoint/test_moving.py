"""`rename` and `permute`."""

import numpy as np
import pytest
from checkpoint.files import bits, small_run
from support import RULES, displacement_error, problem, train

import xpoptim as xo

# A square kernel, which no shape check can vouch for, and one that Muon scales by its shape.
START, GRADS = problem({"square": (3, 3), "tall": (4, 2)}, steps=8)
NAMES = {"square": "z[0].kernel", "tall": "a.kernel"}
BY_AXIS = (xo.Adafactor, xo.CAME, xo.SM3, xo.SOAP)
GROUPED = [
    xo.Groups({"sq*": xo.Adam(0.1)}, default=xo.SGD(0.01, momentum=0.9)),
    xo.Groups({"*.kernel": None}, default=xo.Adam(0.1), require_match=False),
    xo.Clipped(xo.Groups({"*": xo.Groups({"tall": xo.Muon(0.1), "square": xo.Lion()})}), 1.0),
]


def moved(tree):
    return {NAMES[name]: x.T for name, x in tree.items()}


@pytest.mark.parametrize(
    "opt", [*(rule(0.1) for rule in RULES if rule not in BY_AXIS), *GROUPED], ids=repr
)
def test_a_moved_run_takes_the_same_steps(file, opt):
    xo.save(file, opt, *train(opt, "numpy", START, GRADS[:4]))
    permute = dict.fromkeys(NAMES.values(), (1, 0))
    new, params, state = xo.load(file, like=moved(START), rename=NAMES, permute=permute)
    for grad in GRADS[4:]:
        params, state = new.step(params, moved(grad), state)
    unbroken = train(opt, "numpy", START, GRADS)[0]
    assert displacement_error(moved(START), params, moved(unbroken)) < 1e-10
    assert bits(new.init(params, state=state)) == bits(state)


def test_every_slot_and_the_residual_follow_a_convolution_kernel(file):
    opt, w = xo.NAdam(), np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype("float16")
    w, state = opt.step(w, w, opt.init(w))
    xo.save(file, opt, w, state)
    _, params, loaded = xo.load(file, permute={"": (2, -1, 1, 0)})
    for held in (state["slots"][""], state["residuals"]):
        held.update({key: x.transpose(2, 3, 1, 0) for key, x in held.items() if x.ndim})
    assert bits((params[""], loaded)) == bits((w.transpose(2, 3, 1, 0), state))


def test_two_names_swap(saved):
    params = small_run()[1]
    swapped = xo.load(saved, rename={"w": "b", "b": "w"})[1]
    assert bits(swapped) == bits({"b": params["w"], "w": params["b"]})


def test_patterns_that_still_fit_are_kept(file):
    opt = xo.Groups({"*b": None}, default=xo.Adam())
    xo.save(file, *small_run(opt))
    assert xo.load(file, rename={"w": "fc.w", "b": "fc.b"})[0] == opt


class Whitening(xo.Rule):
    """A user's rule, with a slot that looks like one value per element when the array is square."""

    def slots(self, xp, param):
        return {"left": xp.eye(param.shape[0])}


@pytest.mark.parametrize(
    ("opt", "shape", "slot"),
    [
        (xo.Adafactor(), (3, 3), "row_var"),
        (xo.CAME(), (4, 2), "exp_avg_sq_row"),
        (xo.SM3(), (3, 3), "sum_0"),
        (xo.SOAP(), (3, 3), "statistics_0"),
        (xo.EMA(xo.SOAP()), (1, 3, 3), "statistics_1"),
        (xo.Shampoo(block_size=2, merge_dims=False, any_rank=True), (2, 2, 2), "statistics_0"),
        (Whitening(), (3, 3), "left"),
    ],
    ids=repr,
)
def test_slots_that_belong_to_one_axis_cannot_be_permuted(file, opt, shape, slot):
    params, rank = {"w": np.ones(shape)}, len(shape)
    xo.save(file, opt, params, opt.init(params))
    with pytest.raises(ValueError, match=f"cannot permute parameter 'w'.*{slot}"):
        xo.load(file, opt=opt, permute={"w": (*range(rank - 2), -1, -2)})
    assert list(xo.load(file, opt=opt, rename={"w": "v"})[1]) == ["v"]


@pytest.mark.parametrize(
    ("opt", "order"),
    [
        *(
            (rule(0.1, adjust_lr_fn=scale, any_rank=True), (2, 3, 1, 0))
            for rule in (xo.Muon, xo.NorMuon)
            for scale in (None, "match_rms_adamw")
        ),
        (xo.NorMuon(0.1, row_axes=-2, column_axes=-1), (1, 0, 3, 2)),
        (xo.Muon(0.1, column_axes=-1), (3, 0, 1, 2)),
        (xo.Muon(0.1, any_rank=True), (0, 3, 1, 2)),
        (xo.CAME(0.1), (1, 0, 2, 3)),
    ],
    ids=repr,
)
def test_a_moved_kernel_takes_the_same_steps(file, opt, order):
    start, grads = problem({"w": (9, 2, 2, 2) if order[0] == 2 else (2, 2, 4, 3)}, steps=4)

    def turned(tree):
        return {"w": tree["w"].transpose(order)}

    xo.save(file, opt, *train(opt, "numpy", start, grads[:2]))
    new, params, state = xo.load(file, permute={"w": order})
    for grad in grads[2:]:
        params, state = new.step(params, turned(grad), state)
    unbroken = train(opt, "numpy", start, grads)[0]
    assert displacement_error(turned(start), params, turned(unbroken)) < 1e-10


def test_muon_refuses_an_order_that_mixes_its_rows_and_columns(file):
    params, opt = {"w": np.ones((2, 3, 4))}, xo.Muon(any_rank=True)
    xo.save(file, opt, params, opt.init(params))
    with pytest.raises(ValueError, match=r"reorders 'w'.*row_axes"):
        xo.load(file, permute={"w": (1, 0, 2)})


def test_a_layout_is_not_left_with_the_old_axes(file):
    params, opt = {"w": np.ones((2, 2, 2))}, xo.Layout(xo.LAMB(), stack=0)
    xo.save(file, opt, params, opt.init(params))
    with pytest.raises(ValueError, match="whose Layout names its old axes"):
        xo.load(file, permute={"w": (1, 0, 2)})


def test_muon_cannot_have_only_some_matrices_transposed(file):
    params = {"a": np.ones((4, 2)), "b": np.ones((4, 2))}
    xo.save(file, xo.Muon(), params, xo.Muon().init(params))
    with pytest.raises(ValueError, match=r"'a' but not 'b'.*adjust_lr_fn"):
        xo.load(file, permute={"a": (1, 0)})


W, B = np.ones((2, 3), "float32"), np.ones(2, "float32")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"like": {"w": W}}, ValueError, "only the file has 'b'"),
        ({"like": {"w": W, "b": B, "c": B}}, ValueError, "only like has 'c'"),
        ({"like": {"W": W, "b": B}}, ValueError, "Did you mean 'w'.*rename"),
        ({"like": {"w": W.T, "b": B}}, ValueError, r"'w' has shape \(2, 3\).*\(3, 2\).*permute"),
        ({"like": {"w": W, "b": B[:1]}}, ValueError, r"'b' has shape \(2,\), expected \(1,\)$"),
        ({"like": "model"}, TypeError, "like must be an array or a nest"),
        ({"opt": xo.Adam}, TypeError, "opt must be an optimizer"),
        ({"opt": xo.Adagrad()}, ValueError, "does not fit Adagrad.*no slot 'sum'"),
        ({"rename": {"W": "v"}}, ValueError, "no such parameter. Did you mean 'w'"),
        ({"rename": {"w": "b"}}, ValueError, "both 'w' and 'b'"),
        ({"rename": {"w": 0}}, TypeError, "a string"),
        ({"rename": [("w", "v")]}, TypeError, "rename must be a dict"),
        ({"rename": {"w": "v"}, "permute": {"w": (1, 0)}}, ValueError, "after rename"),
        ({"permute": {"w": (0, 0)}}, ValueError, r"axes \(0, 0\)"),
        ({"permute": {"w": (1, 2, 0)}}, ValueError, "axes"),
        ({"permute": {"w": 1}}, TypeError, "a tuple of axes"),
    ],
)
def test_what_does_not_fit_is_named(saved, options, error, message):
    with pytest.raises(error, match=message):
        xo.load(saved, **options)


def test_a_clipped_group_keeps_its_one_norm(file):
    opt = xo.Groups({"g.*": xo.Clipped(xo.SGD(1.0), 2.5)}, default=xo.SGD(1.0))
    params = {"g.a": np.array(3.0), "g.b": np.array(4.0), "rest": np.array(12.0)}
    xo.save(file, opt, params, opt.init(params))
    opt, params, state = xo.load(file, rename={"g.a": "gen.a", "g.b": "gen.b"})
    assert list(opt.step(params, params, state)[0].values()) == pytest.approx([1.5, 2, 0])
    with pytest.raises(ValueError, match=r"safetensors clips .* one norm.*opt="):
        xo.load(file, rename={"g.a": "x", "g.b": "y"})
