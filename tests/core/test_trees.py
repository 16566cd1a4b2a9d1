"""Names, gradients that are matched by name, groups, and state that grows."""

import io
from collections import OrderedDict, defaultdict, namedtuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from support import host, on

import xpoptim as xo

Pair = namedtuple("Pair", "left right")
HALF = xo.SGD(0.5)


def one():
    return np.ones(2)


def test_containers_keep_their_types_and_give_names():
    params = OrderedDict(
        a=[one(), (one(), "relu")], b=Pair(one(), None), c=defaultdict(list, {3: one()}), d=7
    )
    state = HALF.init(params)
    assert list(state["slots"]) == ["a.0", "a.1.0", "b.left", "c.3"]
    new = HALF.step(params, dict.fromkeys(state["slots"], one()), state)[0]
    assert [type(x) for x in (new, *new.values())] == [OrderedDict, list, Pair, defaultdict, int]
    assert (new["a"][1][1], new["b"].right, new["c"].default_factory) == ("relu", None, list)
    assert new["c"][3].tolist() == [0.5, 0.5]


def test_gradients_match_by_name_not_order():
    params = {"a": one(), "b": one()}
    new = HALF.step(params, {"b": 2 * one(), "a": 4 * one()}, HALF.init(params))[0]
    assert (new["a"][0], new["b"][0]) == (-1, 0)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict:device1"])
def test_none_skips_decay_and_the_count(backend, inplace):
    opt = xo.AdamW(0.1, weight_decay=0.5)
    params = on(backend, {"early": one(), "late": {"w": one()}}, "float32")
    state, grad = opt.init(params), on(backend, one(), "float32")
    for late in (None, {"w": None}, {"w": grad}):
        params, state = opt.step(params, {"early": grad, "late": late}, state, inplace=inplace)
    assert host(params["late"]["w"]) == pytest.approx(0.85)
    assert host(state["step"]) == 3


@pytest.mark.parametrize(
    ("params", "grads", "message"),
    [
        ({"w": one(), "n": 2.0}, {"w": one(), "n": 2.0}, "'n' has a gradient but is a float"),
        ({"w": one()}, {"w": one(), "v": one()}, "gradient named 'v'"),
        ({"weight": one()}, {"wieght": None}, "Did you mean 'weight'"),
        ({"w": one(), "v": one()}, {"w": one()}, "no entry for parameter 'v'"),
        ({"w": one()}, one(), "one bare numpy.ndarray"),
        ({"w": one()}, {"w": 1.0}, "must be an array, found float"),
        ({"a.b": one(), "a": {"b": one()}}, None, "two paths"),
        (iter([one()]), None, "found list_iterator"),
    ],
)
def test_trees_that_do_not_line_up(params, grads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HALF.step(params, grads, HALF.init(params))


def test_nnx_has_one_name_for_boxed_and_bare_arrays():
    boxed = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    state, bare = HALF.init(boxed), nnx.to_pure_dict(boxed)
    assert sorted(state["slots"]) == ["bias", "kernel"]
    new = HALF.step(boxed, bare, state)[0]
    assert type(new["kernel"]) is type(boxed["kernel"])
    np.testing.assert_equal(host(nnx.to_pure_dict(new)["kernel"]), host(bare["kernel"]) / 2)


def test_equinox_modules():
    model = equinox.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    grads = equinox.filter_grad(lambda m: m(jnp.ones(2))[0])(model)
    state = HALF.init(model)
    assert "layers.1.bias" in state["slots"]
    new = HALF.step(model, grads, state)[0]
    assert new.activation is model.activation
    assert host(new.layers[1].bias) == pytest.approx(host(model.layers[1].bias) - 0.5)


def moved(opt, params):
    new = opt.step(params, {name: np.ones_like(x) for name, x in params.items()}, opt.init(params))
    return [float(x.flat[0]) for x in new[0].values()]


MODEL = {"embed.weight": np.ones((2, 2)), "fc.weight": np.ones((2, 2)), "fc.bias": np.ones(2)}


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        (xo.Groups({"embed.*": None, "*.weight": HALF}, default=xo.SGD(1.0)), [1, 0.5, 0]),
        (xo.Groups({"embed.*": None}, by_ndim={1: HALF}, default=xo.SGD(1.0)), [1, 0, 0.5]),
        (xo.Groups({"x": None}, default=HALF, require_match=False), [0.5, 0.5, 0.5]),
        (xo.Groups(lambda name, p: HALF if p.ndim == 2 else None), [0.5, 0.5, 1]),
        (xo.Groups(lambda name, p: xo.SGD()).replace(lr=9).replace(lr=0.25), [0.75] * 3),
        (xo.Groups({"fc.*": xo.Groups({"*.bias": None}, default=HALF)}, default=None), [1, 0.5, 1]),
        # Only the group's own gradients count: their norm is 2.
        (xo.Groups({"embed.*": xo.Clipped(HALF, 1.0)}, default=HALF), [0.75, 0.5, 0.5]),
    ],
)
def test_groups(opt, expected):
    assert moved(opt, MODEL) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xo.Groups({"fc.bais": None}, default=HALF), "Did you mean 'fc.bias'"),
        (lambda: xo.Groups({"FC.*": None}, default=HALF), "matches no parameter"),
        (lambda: xo.Groups({"*.weight": HALF}), "'fc.bias' matches no pattern"),
        (lambda: xo.Groups({"*": xo.SGD}), "must be a rule"),
        (lambda: xo.Groups(lambda name, p: 0.1), "must be a rule"),
        (lambda: xo.Groups({"*": HALF}).replace(beta1=0.5), "no argument 'beta1'"),
        (lambda: xo.Groups(lambda name, p: HALF).replace(beta1=0.5), "no argument 'beta1'"),
    ],
)
def test_bad_groups(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().init(MODEL)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict:device1"])
def test_state_grows_with_the_model(backend):
    opt, params = xo.Adam(0.1), on(backend, {"z": one()}, "float32")
    grad = on(backend, one(), "float32")
    params, state = opt.step(params, {"z": grad}, opt.init(params))
    params["a"] = on(backend, one(), "float32")
    with pytest.raises(ValueError, match=r"init\(params, state=state\)"):
        opt.step(params, {"z": grad, "a": grad}, state)
    params, state = opt.step(params, {"z": grad, "a": grad}, opt.init(params, state=state))
    # A steady gradient moves Adam by lr per step only if each count and moment is right.
    assert [x[0] for x in host(params).values()] == pytest.approx([0.8, 0.9])
    assert host(state["step"]) == 2


def test_state_grows_with_the_rule():
    w = one()
    state = xo.RMSprop().step(w, w, xo.RMSprop().init(w))[1]
    with pytest.raises(ValueError, match="no slot 'momentum_buffer'"):
        xo.RMSprop(momentum=0.9).step(w, w, state)
    slots = xo.RMSprop(momentum=0.9).init(w, state=state)["slots"][""]
    assert {name: x[0] for name, x in slots.items()} == pytest.approx(
        {"square_avg": 0.01, "momentum_buffer": 0}
    )


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_state_dtype_and_compensation(backend, path):
    opt, w = xo.NAdam(), on(backend, one(), "bfloat16")

    def dtypes(state):
        return sorted(str(x.dtype).removeprefix("torch.") for x in jax.tree.leaves(state))

    for options, floats in [
        ({}, ["float32"] * 4),
        ({"compensate": False}, ["float32"] * 3),
        ({"compensate": False, "state_dtype": w.dtype}, ["bfloat16", "bfloat16", "float32"]),
    ]:
        state = opt.init(w, **options)
        new, after = opt.step(w, w, state)
        assert dtypes(state) == dtypes(after) == [*floats, "int32", "int32"]
        assert new.dtype == w.dtype
    with pytest.raises(TypeError, match="state_dtype"):
        opt.init(w, state_dtype="int32")


def test_torch_load_accepts_the_state():
    opt, w, file = xo.Adam(0.1), torch.ones(2), io.BytesIO()
    torch.save(opt.step(w, w, opt.init(w))[1], file)
    file.seek(0)
    assert host(opt.step(w, w, torch.load(file))[0]) == pytest.approx(0.9)


def test_orbax_accepts_the_state(tmp_path):
    import orbax.checkpoint

    opt, params = xo.Groups({"b": HALF}, default=xo.Adam(0.1)), {"a": jnp.ones(2), "b": jnp.ones(2)}
    state = opt.step(params, params, opt.init(params))[1]
    with orbax.checkpoint.StandardCheckpointer() as store:
        store.save(tmp_path / "state", state)
        store.wait_until_finished()
        restored = store.restore(tmp_path / "state", opt.init(params))
    assert host(opt.step(params, params, restored)[0]["a"]) == pytest.approx(0.9)


@pytest.mark.parametrize(
    "groups",
    [
        lambda member: xo.Groups({"a": member, "b": member}),
        lambda member: xo.Groups({"a": member}, default=member),
        lambda member: xo.Groups(by_ndim={1: member}, default=member),
    ],
)
def test_each_entry_of_groups_is_clipped_by_its_own_norm(groups):
    opt, grads = groups(xo.Clipped(xo.SGD(1.0), 1.0)), {"a": np.full(1, 3.0), "b": np.array(4.0)}
    new = opt.step(grads, grads, opt.init(grads))[0]
    assert [x.item() for x in new.values()] == pytest.approx([2, 3])


def test_replace_needs_the_field_in_only_one_member_beside_a_function():
    chosen, grads = xo.Groups(lambda name, p: xo.SGD(1.0)), {"a": np.array(3.0), "b": np.array(4.0)}
    for opt, expected in [
        (xo.Clipped(chosen, 9.0).replace(max_norm=2.5), [1.5, 2]),
        (xo.Groups({"a": chosen}, default=xo.Adam(1.0)).replace(beta1=0.5), [0, 3]),
        (chosen.replace(lr=9).replace(members={"*": HALF}), [1.5, 2]),
    ]:
        new = opt.step(grads, grads, opt.init(grads))[0]
        assert list(new.values()) == pytest.approx(expected)
    for opt in (xo.Clipped(chosen, 1.0).replace(beta1=0.5), chosen.replace(max_norm=1.0)):
        with pytest.raises(TypeError, match="no argument"):
            opt.init(grads)
