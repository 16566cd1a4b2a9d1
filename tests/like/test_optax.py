import inspect

import equinox as eqx
import jax
import numpy as np
import pytest
from live import OPTAX_OPTIONS, mixed_problem, native_optax, optax_options, run_optax
from support import displacement_error, train

import xpoptim as xo
from xpoptim._compat.jax import enable_x64

like = xo.like.optax
START, GRADS = mixed_problem()


def tolerance(name):
    # optax computes Adafactor's decay rate in float32, whatever the parameters are.
    return 1e-7 if name == "adafactor" else 1e-9


@pytest.mark.parametrize("options", [False, True], ids=["defaults", "options"])
@pytest.mark.parametrize("name", like.__all__)
@pytest.mark.long
def test_matches_optax_on_every_backend(name, options, x64):
    arguments = optax_options(name) if options else {"learning_rate": 0.01}
    expected = run_optax(native_optax(name)(**arguments), START, GRADS)[0]
    opt = getattr(like, name)(**arguments)
    for backend in ["numpy", "torch", "jax", "strict"] if options else ["numpy"]:
        found = train(opt, backend, START, GRADS)[0]
        assert displacement_error(START, found, expected) < tolerance(name), backend


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adadelta", {}),
        ("adafactor", {"multiply_by_parameter_scale": False, "clipping_threshold": None}),
        ("adafactor", {"learning_rate": 0.5, "min_dim_size_to_factor": 2, "factored": False}),
        ("rmsprop", {"learning_rate": 0.01, "centered": True, "momentum": 0.0}),
        ("lars", {"learning_rate": 0.1, "trust_ratio_mask": False}),
    ],
)
def test_matches_optax_with_a_part_left_out(name, arguments, x64):
    expected = run_optax(native_optax(name)(**arguments), START, GRADS)[0]
    found = train(getattr(like, name)(**arguments), "numpy", START, GRADS)[0]
    assert displacement_error(START, found, expected) < tolerance(name)


@pytest.mark.parametrize("b2", [0.0, 0.9, 0.99999])
def test_radam_in_float32_keeps_to_optax_in_float64(b2):
    start, grads = {"w": np.zeros(1)}, [{"w": np.full(1, 1e-3)}] * 12
    found = train(like.radam(0.1, b2=b2, threshold=4.5), "jax", start, grads, "float32")[0]
    with enable_x64(True):
        expected = run_optax(native_optax("radam")(0.1, b2=b2, threshold=4.5), start, grads)[0]
    assert displacement_error(start, found, expected) < 2e-6


def test_adagrad_without_eps_stands_still_on_a_zero_gradient():
    opt = like.adagrad(0.5, initial_accumulator_value=0.0, eps=0.0)
    found = train(opt, "numpy", {"w": np.ones(2)}, [{"w": np.array([0.0, 3.0])}], "float32")[0]
    np.testing.assert_allclose(found["w"], [1.0, 0.5])


@pytest.mark.parametrize("name", like.__all__)
def test_signature_is_optaxs(name):
    def listed(function):
        parameters = inspect.signature(function).parameters.values()
        unlike = ("dtype_momentum", "clip_value_fn")  # a dtype of JAX, and a lambda
        return [(p.name, p.kind, p.name in unlike or p.default) for p in parameters]

    assert name in OPTAX_OPTIONS
    assert listed(getattr(like, name)) == listed(native_optax(name))


def decayed(mask, params):
    """Return the names of the parameters that a zero gradient shrinks."""
    opt = like.adamw(1.0, weight_decay=0.5, mask=mask)
    new = opt.step(params, jax.tree.map(lambda x: 0 * x, params), opt.init(params))[0]
    pairs = zip(jax.tree.leaves_with_path(new), jax.tree.leaves(params), strict=True)
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for (path, x), old in pairs
        if (x != old).any()
    ]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (False, []),
        ({"fc": True, "fc[0]": False}, ["fc.bias", "fc.kernel"]),
        ({"fc": {"bias": False, "kernel": True}, "fc[0]": True}, ["fc.kernel", "fc[0]"]),
        (lambda tree: {"fc": tree["fc"]["kernel"].ndim == 1, "fc[0]": True}, ["fc[0]"]),
    ],
)
def test_masks(mask, expected):
    params = {"fc": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}, "fc[0]": np.ones(2)}
    assert decayed(mask, params) == expected


def test_the_deepest_branch_of_a_mask_decides():
    params = {"a": {"x": np.ones(1)}, "a.b": {"x": np.ones(1)}}
    assert decayed({"a": True, "a.b": False}, params) == ["a.x"]


def test_a_callable_tree_is_a_tree():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    assert decayed(jax.tree.map(lambda x: x.ndim == 2, model), model) == ["weight"]


@pytest.mark.parametrize("mask", [{"bais": False}, lambda tree: {"bais": False}])
def test_a_mask_must_cover_the_parameters(mask):
    with pytest.raises(ValueError, match="'bias'"):
        like.adamw(0.1, mask=mask).init({"bias": np.ones(1)})


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("sgd", "accumulator_dtype", "bfloat16"),
        *((name, "mu_dtype", "bfloat16") for name in ("adam", "adamw", "amsgrad", "lion", "muon")),
        ("adafactor", "dtype_momentum", "bfloat16"),
        *((name, "mu_dtype", "bfloat16") for name in ("ademamix", "adopt")),
        ("signum", "accumulator_dtype", "bfloat16"),
        ("schedule_free_sgd", "state_dtype", "bfloat16"),
        ("schedule_free_adamw", "state_dtype", "bfloat16"),
    ],
)
def test_an_option_left_out_raises(name, option, value):
    with pytest.raises(ValueError, match=f"{option}.* is not supported"):
        getattr(like, name)(0.1, **{option: value})


def test_a_rate_that_no_later_link_could_apply_is_asked_for():
    with pytest.raises(TypeError, match="fromage needs its learning_rate"):
        xo.like.optax.fromage(None)
