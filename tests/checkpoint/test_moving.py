"""`rename` and `permute`."""

import numpy as np
import pytest
from checkpoint.files import bits, small_run
from support import RULES, displacement_error, problem, train

import xpoptim as xo

# A square kernel, which no shape check can vouch for, and one that Muon scales by its shape.
START, GRADS = problem({"square": (3, 3), "tall": (4, 2)}, steps=8)
NAMES = {"square": "z[0].kernel", "tall": "a.kernel"}
GROUPED = [
    xo.Groups({"sq*": xo.Adam(0.1)}, default=xo.SGD(0.01, momentum=0.9)),
    xo.Groups({"*.kernel": None}, default=xo.Adam(0.1), require_match=False),
    xo.Clipped(xo.Groups({"*": xo.Groups({"tall": xo.Muon(0.1), "square": xo.Lion()})}), 1.0),
]


def moved(tree):
    return {NAMES[name]: x.T for name, x in tree.items()}


@pytest.mark.parametrize("opt", [*(rule(0.1) for rule in RULES), *GROUPED], ids=repr)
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


def test_a_layer_is_renamed_with_its_arrays(file):
    params = dict.fromkeys(["fc1.w", "fc1.b", "fc10.w", "net.fc.w"], np.ones(2))
    xo.save(file, xo.Adam(), params, xo.Adam().init(params))
    state = xo.load(file, rename={"fc1.b": "c", "fc1": "dense", "net": ""})[2]
    assert state["slots"].keys() == {"dense.w", "c", "fc10.w", "fc.w"}


def test_patterns_that_still_fit_are_kept(file):
    opt = xo.Groups({"*b": None}, default=xo.Adam())
    xo.save(file, *small_run(opt))
    assert xo.load(file, rename={"w": "fc.w", "b": "fc.b"})[0] == opt


class Whitening(xo.Rule):
    """A user's rule, with a slot that looks like one value per element when the array is square."""

    lr: xo.Scalar = 0.1

    def slots(self, xp, param):
        return {"left": xp.eye(param.shape[0]), "rows": xp.zeros(param.shape[:1])}

    def update(self, xp, param, grad, t, left, rows):
        left, rows = left + grad @ grad.mT, rows + xp.sum(grad * grad, axis=1)
        return -self.lr * (left @ grad) / rows[:, None], {"left": left, "rows": rows}


@pytest.mark.parametrize("lay_out", [lambda x: x, lambda x: xo.Layout(x, outputs=1)])
@pytest.mark.parametrize("rule", [Whitening(), xo.SOAP(lambda _: 0.1, eps=0.1)], ids=type)
def test_an_optimizer_that_holds_code_is_shown_the_axes_that_its_slots_have(file, rule, lay_out):
    opt = lay_out(rule)
    xo.save(file, opt, *train(opt, "numpy", START, GRADS[:4]))
    permute = dict.fromkeys(NAMES.values(), (1, 0))
    new, params, state = xo.load(file, opt=opt, rename=NAMES.get, permute=permute)
    for grad in GRADS[4:]:
        params, state = new.step(params, moved(grad), state)
    unbroken = train(opt, "numpy", START, GRADS)[0]
    assert displacement_error(moved(START), params, moved(unbroken)) < 1e-10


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
        (xo.Muon(0.1, any_rank=True), (1, 0, 3, 2)),
        (xo.CAME(0.1), (1, 0, 2, 3)),
        (xo.Adafactor(0.1), (2, 3, 1, 0)),
        (xo.SM3(), (3, 2, 0, 1)),
        (xo.EMA(xo.Cautious(xo.SOAP(0.1, eps=0.1))), (2, 3, 1, 0)),
        (xo.Layout(xo.SOAP(0.1, eps=0.1, max_precondition_dim=4), outputs=0), (2, 3, 1, 0)),
        (xo.Shampoo(0.1, start_step=1, precondition_frequency=1, block_size=3), (3, 2, 0, 1)),
        (xo.Clipped(xo.Layout(xo.LAMB(0.1), stack=0), 1.0), (1, 0, 2, 3)),
        (xo.Layout(xo.Adafactor(0.1), outputs=0, split=(3, 6)), (2, 3, 1, 0)),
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


def test_only_some_matrices_are_transposed(file):
    opt = xo.Muon(0.1)
    start, grads = problem({"a": (4, 2), "b": (4, 2)}, steps=2)
    xo.save(file, opt, *train(opt, "numpy", start, grads[:1]))
    new, params, state = xo.load(file, permute={"a": (1, 0)})
    params, _ = new.step(params, grads[1] | {"a": grads[1]["a"].T}, state)
    unbroken = train(opt, "numpy", start, grads)[0]
    assert displacement_error(start, params | {"a": params["a"].T}, unbroken) < 1e-10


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
        ({"like": {"w": W, "b": B}, "flattened": {"": (3, 1)}}, ValueError, "needs a model"),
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
