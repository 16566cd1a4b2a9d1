"""`xo.like.torch` against the live `torch.optim`, in float64."""

import functools
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import displacement_error, host, on, problem, train

import xpoptim as xo

LIKE = xo.like.torch
MOMENTS = {"betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
OPTIONS = {
    "SGD": [
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True},
        {"momentum": 0.8, "nesterov": True},
    ],
    "Adam": [
        MOMENTS | {"amsgrad": True, "maximize": True},
        MOMENTS | {"decoupled_weight_decay": True},
    ],
    "AdamW": [MOMENTS | {"amsgrad": True, "maximize": True}],
    "NAdam": [
        MOMENTS | {"momentum_decay": 0.05, "maximize": True},
        MOMENTS | {"decoupled_weight_decay": True},
    ],
    "Adamax": [MOMENTS | {"maximize": True}],
    "RAdam": [MOMENTS | {"maximize": True}, MOMENTS | {"decoupled_weight_decay": True}],
    "Adagrad": [
        {"lr_decay": 0.05, "weight_decay": 0.1, "eps": 1e-5, "maximize": True}
        | {"initial_accumulator_value": 1e-3}
    ],
    "Adadelta": [{"rho": 0.7, "eps": 1e-4, "weight_decay": 0.1, "maximize": True}],
    "RMSprop": [
        {"alpha": 0.9, "eps": 1e-5, "weight_decay": 0.1, "momentum": 0.8}
        | {"centered": True, "maximize": True}
    ],
    "Rprop": [{"etas": (0.3, 1.5), "step_sizes": (1e-3, 0.05), "maximize": True}],
    "ASGD": [{"lambd": 0.05, "alpha": 0.6, "t0": 30, "weight_decay": 0.1, "maximize": True}],
    "Adafactor": [
        {"lr": 0.5, "beta2_decay": -0.6, "eps": (1e-5, 0.8), "d": 1.1, "weight_decay": 0.01}
        | {"maximize": True},
        {"eps": (0.0, 1e-3)},
    ],
    "Muon": [
        {"weight_decay": 0.02, "momentum": 0.8, "nesterov": False, "eps": 1e-4, "ns_steps": 3}
        | {"ns_coefficients": (3.0, -4.0, 1.8), "adjust_lr_fn": "match_rms_adamw"}
    ],
}
CASES = [(name, i) for name, options in OPTIONS.items() for i in range(len(options) + 1)]
# A gradient's scale, and whether the rate changes. Small gradients show where ε sits.
SETTINGS = [(1.0, False), (1e-4, True), (1e-9, False)]


def problem_for(name, scale, steps=100):
    shapes = {"Muon": {"tall": (5, 3), "wide": (2, 4)}, "Adafactor": {"w": (2, 3, 4), "b": (5,)}}
    return problem(shapes.get(name, {"w": (5, 4)}), steps, scale)


def arguments_for(name, case, changing):
    arguments = [{}, *OPTIONS[name]][case]
    lr = arguments.get("lr", inspect.signature(getattr(torch.optim, name)).parameters["lr"].default)
    return (
        arguments | {"lr": xo.schedules.linear(2 * lr, lr / 5, steps=80)} if changing else arguments
    )


def run_torch(name, arguments, start, grads):
    params, lr = on("torch", start), arguments.get("lr")
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # torch keeps its 0-d state in the default dtype
    try:
        fixed = arguments | ({"lr": lr(0)} if callable(lr) else {})
        optimizer = getattr(torch.optim, name)(params.values(), **fixed)
        for step, grad in enumerate(grads):
            if callable(lr):
                optimizer.param_groups[0]["lr"] = lr(step)
            for key, param in params.items():
                param.grad = on("torch", grad[key])
            optimizer.step()
    finally:
        torch.set_default_dtype(before)
    return params, {key: optimizer.state[param] for key, param in params.items()}


@functools.cache
def expected(name, case, scale, changing):
    with pytest.MonkeyPatch.context() as patch:
        # Muon's cast is all that keeps torch from running in float64. The real one is below.
        patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        return run_torch(name, arguments_for(name, case, changing), *problem_for(name, scale))


def compare(name, case, scale, changing, backend):
    start, grads = problem_for(name, scale)
    opt = getattr(LIKE, name)(**arguments_for(name, case, changing))
    theirs, their_state = expected(name, case, scale, changing)
    params, state = train(opt, backend, start, grads, inplace=True)
    assert displacement_error(start, params, theirs) < 1e-9
    for key, slots in their_state.items():
        wanted = {slot: host(x) for slot, x in slots.items() if slot != "step"}
        assert state["slots"][key].keys() == wanted.keys()
        for slot, x in wanted.items():
            assert np.linalg.norm(host(state["slots"][key][slot]) - x) <= 1e-9 * np.linalg.norm(x)


@pytest.mark.parametrize(("name", "case"), CASES)
@pytest.mark.long
def test_follows_torch_for_100_steps(name, case):
    for scale, changing in SETTINGS:
        # A step of 1e-12 on a weight of 1 is lost in float64 rounding, in torch too.
        if scale > 1e-9 or name not in ("SGD", "RAdam", "Adadelta", "ASGD"):
            compare(name, case, scale, changing, "numpy")


@pytest.mark.parametrize("backend", ["torch", "jax", "strict"])
@pytest.mark.parametrize(("name", "case"), [(name, case) for name, case in CASES if case])
@pytest.mark.long
def test_its_options_follow_torch_on_other_backends(name, case, backend, x64):
    compare(name, case, 1e-4, True, backend)


@pytest.mark.parametrize("case", [0, 1])
def test_muon_follows_torch_to_the_rounding_of_its_bfloat16_iteration(case):
    start, grads = problem_for("Muon", 1.0)
    arguments = arguments_for("Muon", case, changing=True)
    ours = train(LIKE.Muon(**arguments), "numpy", start, grads)[0]
    theirs = run_torch("Muon", arguments, start, grads)[0]
    # Five iterations of three products, each rounded to 2⁻⁹.
    assert displacement_error(start, ours, theirs) < 15 * 2**-9


def test_has_every_rule_that_torch_has():
    assert set(LIKE.__all__) == set(torch.optim.__all__) & set(xo.__all__) - {"LBFGS", "Optimizer"}
    assert set(LIKE.__all__) == set(OPTIONS)


@pytest.mark.parametrize("name", OPTIONS)
def test_signature_is_torchs_without_params(name):
    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert outline(getattr(LIKE, name)) == outline(getattr(torch.optim, name))[1:]


@pytest.mark.parametrize("name", OPTIONS)
def test_defaults_are_the_rules_own(name):
    exact = {"ns_dtype": None} if name == "Muon" else {}  # a dialect has its numbers on any device
    assert getattr(LIKE, name)() == getattr(xo, name)(**exact)


def test_implementation_flags_change_nothing():
    assert LIKE.AdamW(foreach=True, capturable=True, differentiable=True) == LIKE.AdamW(fused=True)


@pytest.mark.parametrize(
    ("name", "arguments", "word"),
    [
        ("SGD", {"lr": -1.0}, "lr"),
        ("SGD", {"momentum": -0.1}, "momentum"),
        ("SGD", {"nesterov": True}, "nesterov"),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening"),
        ("Adam", {"betas": (0.9, 1.0)}, "beta2"),
        ("Adam", {"eps": -1e-8}, "eps"),
        ("AdamW", {"weight_decay": -0.1}, "weight_decay"),
        ("NAdam", {"momentum_decay": -1.0}, "momentum_decay"),
        ("Adagrad", {"initial_accumulator_value": -1.0}, "initial_accumulator_value"),
        ("Adadelta", {"rho": 1.5}, "rho"),
        ("Rprop", {"etas": (1.0, 1.2)}, "eta_minus"),
        ("Adafactor", {"d": 0.0}, "d must"),
        ("Adafactor", {"beta2_decay": 0.8}, "beta2_decay"),
        ("Muon", {"adjust_lr_fn": "transposed"}, "adjust_lr_fn"),
    ],
)
def test_refuses_what_torch_refuses(name, arguments, word):
    with pytest.raises(ValueError):  # noqa: PT011
        getattr(torch.optim, name)([torch.ones(2, 2)], **arguments)
    with pytest.raises(ValueError, match=word):
        getattr(LIKE, name)(**arguments)


@pytest.mark.parametrize("betas", [0.9, (0.9,), (0.9, 0.99, 0.999)])
def test_betas_must_be_a_pair(betas):
    with pytest.raises(ValueError, match="betas must be a pair"):
        LIKE.Adam(betas=betas)


def test_does_not_import_torch():
    code = "import sys, xpoptim as xo; xo.like.torch.Adam(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
