"""The recordings are whole and true to their recorders, and a replay notices a difference."""

import ast
import dataclasses
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import RULES

import xpoptim as xo
from xpoptim.conformance import recorders
from xpoptim.conformance._cases import RECORDINGS, load_cases
from xpoptim.conformance._replay import replay
from xpoptim.conformance.recorders.__main__ import ENVIRONMENTS, RECORDERS

CASES = {case.name: case for case in load_cases()}
SCRIPTS = Path(recorders.__file__).parent


def on_numpy(case, **options):
    return replay(case, np.asarray, np.asarray, **options)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.tolerances.keys() != {case.dtype}]
)
def test_a_recording_replays_in_another_dtype(name):
    """The conformance suite replays each in the dtype that it was recorded in."""
    case = CASES[name]
    for dtype in case.tolerances.keys() - {case.dtype}:
        result = on_numpy(case, dtype=dtype, inplace=True)
        assert result.passed, str(result)


def test_every_framework_and_every_rule_were_really_run():
    recorded = [case for case in CASES.values() if case.source == "framework"]
    assert {case.framework.replace("LayerX", "Layer") for case in recorded} == {
        *("PyTorch", "optax", "Keras", "MindSpore", "TensorLayer", "MXNet", "TVM", "Caffe2"),
        *("schedulefree", "prodigyopt", "HeavyBall", "pytorch-optimizer", "timm", "MLX"),
    }
    assert set().union(*(case.rules() for case in recorded)) == {rule.__name__ for rule in RULES}


@pytest.mark.parametrize("dialect", xo.like.__all__)
@pytest.mark.parametrize("in_training", [False, True])
def test_every_function_of_a_dialect_has_a_case(dialect, in_training):
    cases = (c for c in CASES.values() if (c.dialect, c.in_training) == (dialect, in_training))
    called = {case.call.partition("(")[0] for case in cases}
    assert called == set(getattr(xo.like, dialect).__all__)


def test_only_what_mindspore_cannot_run_is_a_formula_and_says_so():
    for case in CASES.values():
        wraps_mindspore = case.dialect in ("mindspore_nn", "tensorlayer")
        no_kernel = wraps_mindspore and case.call.startswith(("Lamb(", "LARS("))
        assert (case.source == "formula") == no_kernel == ("not a recording" in case.label)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_mxnet_grid_is_fully_crossed(sparse):
    axes = ["eps", "clip_gradient", "rescale_grad", "initial_accumulator_value"]
    axes += [] if sparse else ["wd"]
    cases = [c for c in CASES.values() if c.dialect == "mxnet" and bool(c.rows) == sparse]
    found = {tuple(f"{axis}=" in case.call for axis in axes) for case in cases}
    assert found == set(itertools.product([False, True], repeat=len(axes)))


@pytest.mark.parametrize("name", RECORDERS)
def test_recording_is_of_its_recorder_as_it_stands(name):
    runs = importlib.import_module(f"{recorders.__name__}.{name}").RUNS
    cases = [case for case in CASES.values() if case.recorder == f"recorders/{name}.py"]
    assert [(c.name, c.call) for c in cases] == [(f"{name}.{r.name}", repr(r.call)) for r in runs]
    for case, run in zip(cases, runs, strict=True):
        assert {key: case.tolerances.get(key) for key in run.tolerances} == run.tolerances
        assert (run.skips, run.evaluates) == (case.skips, case.evaluates)
        grads = run.problem.grads("float32")
        for key, start in run.problem.start("float32").items():
            np.testing.assert_array_equal(case.start[key], start)
            np.testing.assert_array_equal(case.grads[key], [step[key] for step in grads])
    (environment,) = (key for key, (_, names) in ENVIRONMENTS.items() if name in names)
    assert f"=={cases[0].version}\n" in (SCRIPTS / f"requirements/{environment}.txt").read_text()


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.name)
def test_recorder_parses_as_python_38_and_never_imports_the_library(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"), feature_version=(3, 8))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "xpoptim" not in ast.unparse(node)
            assert getattr(node, "level", 0) <= 1


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("keras.Adam/tiny-gradients", {"eps_before_debias": False}),
        ("keras.SGD/tuned", {"lr_in_momentum": False}),
        ("torch.RMSprop/tiny-gradients", {"eps": 0.0, "eps_root": 1e-8}),
        ("torch.Adam/decay", {"decay_mode": "decoupled"}),
        ("torch.Adam/amsgrad", {"amsgrad": False}),
        ("torch.Muon/defaults", {"adjust_lr_fn": "transposed"}),
        ("optax.adamw/defaults", {"weight_decay": 0.0}),
        ("mindspore.RAdam/tiny-gradients", {"eps_before_debias": False}),
        ("mindspore_nn.Lamb/tiny-gradients", {"ratio_eps_in_root": False}),
        ("mindspore_nn.Adagrad/hidden-eps", {"eps_root": 1e-6}),
        ("pytorch_optimizer.SOAP/usual", {"precondition_frequency": 11}),
        ("pytorch_optimizer.ScalableShampoo/blocks", {"block_size": 3}),
        ("prodigyopt.Prodigy/safeguarded", {"safeguard_warmup": False}),
        ("tvm.MomentumSGD/tuned", {"dampen_first_step": False}),
        ("mlx.Muon/tiny-gradients", {"eps_mode": "floor"}),
        ("mlx.Adamax/tiny-gradients", {"eps_outside_max": False}),
        ("mxnet.AdaGrad/dense-wd0.5", {"decay_mode": "l2"}),
        ("mxnet.AdaGrad/tiny-sparse-gradients", {"eps": 1e-7, "eps_root": None}),
    ],
)
def test_one_wrong_switch_fails(name, mistake):
    case = CASES[name]
    assert not on_numpy(case, optimizer=case.optimizer().replace(**mistake)).passed


def test_every_case_moves_and_standing_still_scores_one():
    assert all(any(map(np.any, case.displacements.values())) for case in CASES.values())
    assert on_numpy(CASES["torch.Adam/defaults"], optimizer=xo.Groups({"*": None})).worst == 1


def test_report_names_the_first_step_and_parameter_that_differ():
    late = xo.SGD(xo.schedules.piecewise([1e-3, 2e-3], [6]))
    opt = xo.Groups({"*.bias": late}, default=xo.SGD(1e-3))
    result = on_numpy(CASES["torch.SGD/defaults"], optimizer=opt)
    assert result.first_difference == (7, "dense.bias")
    assert result.curve[:6].max() < 1e-10 < result.curve[6:].min()
    assert result.errors["dense.weight"].max() < 1e-10
    assert "first at step 7 in 'dense.bias', from PyTorch 2.13.0" in str(result)


def test_a_frozen_phase_of_none_is_not_one_of_zeros():
    case = CASES["torch.Adam/training-none"]
    assert not on_numpy(dataclasses.replace(case, skips=False)).passed


def test_the_weights_to_evaluate_are_not_those_that_are_trained():
    case = CASES["schedulefree.AdamWScheduleFree/defaults-evaluated"]
    assert not on_numpy(dataclasses.replace(case, evaluates=False)).passed


def test_nan_fails():
    case = CASES["torch.SGD/defaults"]
    result = replay(case, np.asarray, lambda x: x * np.nan)
    assert (result.worst, result.first_difference[0]) == (np.inf, 1)


def test_a_parameter_that_the_recording_leaves_alone_must_not_move():
    case = CASES["mindspore_nn.LARS/zero-norms"]
    assert not case.displacements["dense.weight"].any()
    result = on_numpy(case, optimizer=case.optimizer().replace(guard_zero_norms=True))
    assert result.errors["dense.weight"][-1] == np.inf


def test_replay_under_jit():
    case = CASES["mxnet.AdaGrad/sparse"]
    assert replay(case, jax.numpy.asarray, np.asarray, transform=jax.jit).passed


def test_dtype_that_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="replays in float32, not 'float64'"):
        on_numpy(CASES["mxnet.AdaGrad/dense"], dtype="float64")
    with pytest.raises(ValueError, match="came back as float32, expected float64"):
        replay(CASES["torch.SGD/defaults"], lambda x: x.astype("float32"), np.asarray)


def test_a_call_holds_no_other_code():
    case = dataclasses.replace(CASES["torch.SGD/defaults"], call="SGD(lr=(1).real)")
    with pytest.raises(ValueError, match="malformed"):
        case.optimizer()


def test_missing_or_newer_recordings_are_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no recordings"):
        load_cases(tmp_path)
    shutil.copy(RECORDINGS / "tvm.npz", tmp_path)
    index = json.loads((RECORDINGS / "tvm.json").read_text())
    (tmp_path / "tvm.json").write_text(json.dumps({**index, "format": 2}))
    with pytest.raises(ValueError, match="has format 2, expected 1"):
        load_cases(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("mxnot", "no recorder 'mxnot'"), ("mxnet", "found no Python 3.8")]
)
def test_command_stops_before_building_anything(name, message, tmp_path):
    done = subprocess.run(
        [sys.executable, SCRIPTS, name, "--output", "recordings"],
        cwd=tmp_path,
        env={**os.environ, "PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
