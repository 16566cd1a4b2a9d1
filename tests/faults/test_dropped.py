"""Nothing that a user gave is passed over without a word."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim.adapters import keras as keras_adapter
from xpoptim.adapters import mindspore, mxnet, optax, tensorlayer
from xpoptim.adapters import torch as optim


@pytest.mark.parametrize("key", ["step", "counts"])
def test_a_negative_count_is_refused(backend, key, inplace):
    opt, w = xo.Adam(), on(backend, [1.0], "float32")
    grad, state = w * 1, opt.init(w)
    for _ in range(2):
        w, state = opt.step(w, grad, state, inplace=inplace)
    before = host(w)
    with pytest.raises(ValueError, match=f"{key}.* must be a count.*found -3"):
        opt.step(
            w, grad, state | {key: on(backend, host(state[key]) - 5, "int32")}, inplace=inplace
        )
    assert host(w) == before


def test_optax_s_wrap_refuses_a_negative_count():
    tx, w = optax.wrap(xo.Adam()), jnp.ones(2)
    with pytest.raises(ValueError, match="must be a count"):
        tx.update(w, tx.init(w)._replace(counts=jnp.array([-3])), w)


def test_counts_with_their_bytes_swapped(path, inplace):
    opt, w = xo.Adam(0.25, eps=0.0), np.ones(3)
    state = opt.init(w)
    state |= {key: state[key].astype(">i4") for key in ("step", "counts")}
    for _ in range(2):
        w, state = opt.step(w, np.ones(3), state, inplace=inplace)
    assert (state["step"], state["counts"].tolist(), w[0]) == (2, [2], pytest.approx(0.5))


def test_row_indices_of_a_tensor_subclass(path):
    def rows(*indices):
        return xo.RowSparse(torch.tensor(indices).as_subclass(Sub), torch.ones(2))

    class Sub(torch.Tensor): ...

    opt, w = xo.SGD(1.0), torch.zeros(3)
    opt.step(w, rows(0, 1), opt.init(w), inplace=True)
    with pytest.raises(ValueError, match="lists row 3"):
        opt.step(w, rows(0, 3), opt.init(w), inplace=True)
    assert w.tolist() == [-1, -1, 0]


class Foreign:
    """An array of a library that does not follow the standard."""

    shape, dtype = (3,), "float32"


def test_arrays_of_an_unknown_library_are_refused():
    opt, params = xo.Adam(), {"w": Foreign(), "b": np.ones(1)}
    with pytest.raises(TypeError, match=r"Foreign at 'w', whose arrays would be left out"):
        opt.init({"w": Foreign()})
    with pytest.raises(TypeError, match=r"'w' has a gradient but is a .*Foreign"):
        opt.step(params, params, opt.init(params))
    assert opt.step(params, params | {"w": None}, opt.init(params))[0]["w"] is params["w"]


class Holder:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Holder.__init__


@pytest.mark.parametrize("holder", [Holder, Slotted, functools.partial(functools.partial, print)])
def test_save_refuses_arrays_inside_any_object(holder, tmp_path):
    opt, path = xo.SGD(), tmp_path / "run"
    params = {"w": np.ones(2), "norm": holder([Holder(np.ones(3))])}
    with pytest.raises(TypeError, match="at 'norm'"):
        xo.save(path, opt, params, opt.init(params))
    assert not path.exists()
    params |= {"norm": holder("text"), "activation": jax.nn.relu, "library": np}
    xo.save(path, opt, params, opt.init(params))
    assert list(xo.load(path)[1]) == ["w"]


def _keras(opt):
    keras_adapter.wrap(opt).build([keras.Variable(np.ones(2), name="w")])


@pytest.mark.parametrize(
    "use",
    [
        lambda opt: optim.wrap(opt, {"w": torch.ones(2)}),
        lambda opt: optax.wrap(opt).init({"w": jnp.ones(2)}),
        lambda opt: tensorlayer.wrap(opt).apply_gradients([(np.ones(2), np.ones(2))]),
        lambda opt: mindspore.wrap(opt, [np.ones(2)])([np.ones(2)]),
        lambda opt: mxnet.wrap(opt, param_idx2name={0: "w"}),
        _keras,
    ],
    ids=["torch", "optax", "tensorlayer", "mindspore", "mxnet", "keras"],
)
def test_every_wrap_names_a_pattern_that_matches_nothing(use):
    opt = xo.Groups(default=xo.Groups({"embed*": xo.Adam()}, default=xo.SGD()))
    with pytest.raises(ValueError, match=r"'embed\*' matches no parameter"):
        use(opt)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        use(opt.replace(require_match=False))


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.02, total_steps=10),
        lambda o: torch.optim.lr_scheduler.CyclicLR(o, 0.01, 0.02, step_size_up=3),
    ],
)
def test_a_scheduler_cycles_the_momentum_that_each_group_reads(schedule, reloaded):
    def run(*optimizers):
        schedulers = list(map(schedule, optimizers))
        for step in range(6):
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                for param in (x for group in optimizer.param_groups for x in group["params"]):
                    param.grad = torch.full_like(param, step - 2.5)
                optimizer.step()
                scheduler.step()
                if reloaded:
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    ours, theirs = ([torch.zeros(2, 2), torch.zeros(2)] for _ in range(2))
    run(optim.wrap(xo.Groups(by_ndim={2: xo.SGD(momentum=0.5)}, default=xo.Adam()), ours))
    run(torch.optim.SGD(theirs[:1], momentum=0.5), torch.optim.Adam(theirs[1:]))
    torch.testing.assert_close(ours, theirs)


def _trained(make, names):
    params = {name: torch.zeros(2) for name in names}
    optimizer = make(list(params.items()))
    for i, param in enumerate(params.values(), 1):
        param.grad = torch.full((2,), float(i))
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("make", [optim.Adam, functools.partial(optim.wrap, xo.Adam())])
@pytest.mark.parametrize(
    ("names", "grads"),
    [("bac", [2, 1, 3]), ("bax", [2, 1, 3]), ("xyz", [1, 2, 3]), ("bcd", [1, 2, 3])],
)
def test_saved_slots_follow_names_that_have_changed_places(make, names, grads):
    params = {name: torch.zeros(2) for name in names}
    optimizer = make(list(params.items()))
    optimizer.load_state_dict(_trained(torch.optim.Adam, "abc"))
    found = [float(optimizer.state[param]["exp_avg"][0]) for param in params.values()]
    assert found == pytest.approx(0.1 * np.array(grads))


def test_names_that_have_changed_groups_are_refused():
    def make(pairs):
        return optim.Adam([{"params": [pair]} for pair in pairs])

    optimizer = make([(name, torch.zeros(2)) for name in "ba"])
    with pytest.raises(ValueError, match="'a' was saved in group 0 and is in group 1"):
        optimizer.load_state_dict(_trained(make, "ab"))
    assert not optimizer.state


def _replaced(opt, w, grad, **term):
    opt = opt.replace(**term)
    return opt.step(w, grad, opt.init(w))[0]


def _in_torch(opt, w, grad, **term):
    param = torch.from_numpy(w)
    param.grad = torch.from_numpy(grad)
    optim.wrap(opt, [{"params": [param], **term}]).step()
    return w


def _in_mindspore(opt, w, grad, **term):
    mindspore.wrap(opt, [{"params": [w], **term}])([grad])
    return w


@pytest.mark.parametrize("step", [_replaced, _in_torch, _in_mindspore])
@pytest.mark.parametrize(
    ("outer", "inner", "term", "right"),
    [
        # With w = 2 and g = 3, LARS hands on u = g + λw scaled to the length 1.
        (0, 0, {"weight_decay": 0.5}, 2 - 1),
        (0.25, 0, {"weight_decay": 0.5}, 2 - 1),
        (0, 0.25, {"weight_decay": 0.5}, 2 - 1 - 0.5 * 2),
        (0, 0.25, {"weight_decay": 0.0}, 2 - 1),
        (0, 0, {"weight_decay": 0.5, "maximize": True}, 2 + 1),
        (0, 0, {"grad_scale": 4.0}, 2 - 1),
    ],
)
def test_a_term_that_is_set_on_a_wrapper_acts_once(step, outer, inner, term, right):
    opt = xo.LARS(trust_coefficient=0.5, weight_decay=outer, inner=xo.SGD(1.0, weight_decay=inner))
    assert step(opt, np.array([2.0]), np.array([3.0]), **term) == pytest.approx([right])


@pytest.mark.parametrize("step", [_replaced, _in_torch, _in_mindspore])
@pytest.mark.parametrize(("decay", "right"), [(0.0, [3, 1.5]), (1.0, [1.5, 2])])
def test_a_wrapper_s_own_decay_can_be_changed(step, decay, right):
    """u = g + λw is (0, 1) without decay, and (3, 4) with g = 0. The step is 2.5 long."""
    opt = xo.LARS(trust_coefficient=0.5, weight_decay=0.25, inner=xo.SGD(1.0))
    found = step(opt, np.array([3.0, 4.0]), np.array([0.0, 1 - decay]), weight_decay=decay)
    assert found == pytest.approx(right)
