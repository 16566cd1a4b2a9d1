import inspect

import keras
import numpy as np
import pytest
from live import (
    KERAS_OPTIONS,
    falling,
    keras_float64,  # noqa: F401
    keras_options,
    mixed_problem,
    run_keras,
    variables_of,
)
from support import displacement_error, train

import xpoptim as xo

like = xo.like.keras
START, GRADS = mixed_problem()


@pytest.mark.usefixtures("keras_float64")
@pytest.mark.parametrize("options", [False, True], ids=["defaults", "options"])
@pytest.mark.parametrize("name", like.__all__)
@pytest.mark.long
def test_matches_keras_on_every_backend(name, options):
    arguments = keras_options(name) if options else {}
    expected = run_keras(getattr(keras.optimizers, name)(**arguments), variables_of(START), GRADS)
    opt = getattr(like, name)(**arguments | ({"learning_rate": falling} if options else {}))
    for backend in ["numpy", "torch", "jax", "strict"] if options else ["numpy"]:
        found = train(opt, backend, START, GRADS)[0]
        assert displacement_error(START, found, expected) < 1e-9, backend


@pytest.mark.usefixtures("keras_float64")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", {"learning_rate": lambda: 0.25}),
        (
            "SGD",
            {"learning_rate": keras.optimizers.schedules.PiecewiseConstantDecay([4], [1.0, 0.5])},
        ),
        ("Adafactor", {"learning_rate": 0.5, "relative_step": False}),
    ],
)
def test_learning_rates(name, arguments):
    native = getattr(keras.optimizers, name)(**arguments)
    expected = run_keras(native, variables_of(START), GRADS[:8])
    found = train(getattr(like, name)(**arguments), "numpy", START, GRADS[:8])[0]
    assert displacement_error(START, found, expected) < 1e-9


@pytest.mark.parametrize("name", like.__all__)
def test_signature_is_kerass(name):
    def listed(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.VAR_KEYWORD]

    assert name in KERAS_OPTIONS
    assert listed(getattr(like, name)) == listed(getattr(keras.optimizers, name).__init__)[1:]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"exclude_embeddings": False},
        {"exclude_layers": ["head/kernel"]},
        {"exclude_layers": [r"block_\d/", "head"]},
    ],
)
def test_muon_excludes_the_variables_that_keras_does(arguments):
    variables = []
    for layer, shape in [
        ("tokenEmbedding", (3, 2)),
        ("block_1", (2, 2)),
        ("head", (2, 2)),
        ("conv", (2, 2, 2)),
    ]:
        with keras.name_scope(layer):
            variables.append(keras.Variable(np.ones(shape, "float32"), name="kernel"))
    native = keras.optimizers.Muon(**arguments)
    native.build(variables)
    params = {v.path.replace("/", "."): v.numpy() for v in variables}
    slots = like.Muon(**arguments).init(params)["slots"]
    expected = [velocity is not None for velocity in native.adam_velocities]
    assert ["exp_avg_sq" in slots[name] for name in params] == expected


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Adam", {"use_ema": True}, "use_ema is not supported"),
        ("Muon", {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps is not"),
        ("Adam", {"clipnorm": 1.0, "clipvalue": 1.0}, "clipnorm and clipvalue"),
        ("AdamW", {"weight_decay": None}, "weight_decay"),
        ("SGD", {"momentum": 1.5}, "momentum"),
        ("RMSprop", {"epsilon": 0.0}, "epsilon"),
        ("Lion", {"beta_1": 0.0}, "beta_1"),
        ("Muon", {"adam_lr_ratio": 0}, "adam_lr_ratio"),
    ],
)
def test_refusals(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(like, name)(**arguments)
