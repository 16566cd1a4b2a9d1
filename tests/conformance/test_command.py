"""`xpoptim conformance` and `xpoptim inspect`, as a user runs them."""

import json
import os
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import xpoptim as xo
from xpoptim._cli import main
from xpoptim._ir.trace import UntraceableError
from xpoptim.conformance import _subjects

QUICK = ["conformance", "--backend", "numpy", "--dtype", "float64", "--check", "agreement"]
HOSTILE = "<script>[bold]&:smile:"
USER_MODULE = """
import xpoptim as xo

class Good(xo.Rule):
    lr: xo.Scalar = 0.1

    def update(self, xp, param, grad, t):
        return -self.lr * grad, {}

class Late(xo.Adagrad):
    def update(self, xp, param, grad, t, **slots):
        change, slots = super().update(xp, param, grad, t, **slots)
        return xp.where(t < 7, change, 1.01 * change), slots

class Rude(xo.Rule):
    lr: xo.Scalar = 0.1
    note: str = ""

    def update(self, xp, param, grad, t):
        raise RuntimeError(self.note)

class Turned(Good):
    def update(self, xp, param, grad, t):
        return -self.lr * (xp.roll(grad, 0) if param.ndim == 2 else grad), {}

class Rolled(Good):
    def update(self, xp, param, grad, t):
        return -self.lr * xp.roll(grad, 0), {}

class Needy(Good):
    width: int
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """Work in a folder that holds a user's module, on a terminal of 80 columns."""
    (tmp_path / "mine.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "80")
    yield
    sys.modules.pop("mine", None)


def load(path="report.json"):
    with open(path) as file:
        return json.load(file, parse_constant=pytest.fail)


def test_the_matrix_shows_the_worst_error_of_each_cell(capsys):
    assert (
        main([*QUICK, "--optimizer", "ADAM", "mine:Rolled", "-j1", "--json", "out/report.json"])
        == 0
    )
    text, progress = capsys.readouterr()
    worst = max(r["error"] or 0 for r in load("out/report.json")["results"] if r["path"] == "fused")
    eager, fused = re.search(r"(?m)^Adam +(\S+) +(\S+)$", text).groups()
    assert (float(eager), float(fused)) == (0, float(f"{worst:.0e}"))
    assert re.search(r"(?m)^Rolled +0 +not run$", text)  # it has no kernel, so that is no pass
    assert re.search(r"not run: torch, .*jax, .*\(not asked for\)", " ".join(text.split()))
    assert "3 passed, 0 failed, 1 not run" in text
    assert "Rolled" in progress


def test_a_failure_gives_its_step_its_parameter_and_a_command_that_repeats_it(capsys):
    options = ["--optimizer", "mine:Late", "--check", "recordings:torch.*", "--json", "all.json"]
    assert main(["conformance", "--backend", "numpy", *options]) == 1
    text = capsys.readouterr().out
    assert re.search(r"step 7, parameter '[\w.]+'", text)
    assert all(len(line) <= 80 for line in text.splitlines() if "--optimizer" not in line)
    command = shlex.split(re.search(r"xpoptim (conformance .*)", text)[1])
    assert main([*command, "--json", "report.json"]) == 1
    assert load()["results"] == load("all.json")["results"][:1]


def test_a_backend_that_was_asked_for_and_is_missing_fails(capsys):
    assert main([*QUICK, "--backend", "torhc", "--optimizer", "SGD", "--json", "report.json"]) == 1
    assert "not installed. Did you mean 'torch'?" in capsys.readouterr().out
    status = {backend["name"]: backend["status"] for backend in load()["backends"]}
    assert (status["numpy"], status["torhc"], status["jax"]) == ("run", "failed", "not run")
    assert load()["passed"] is False


def test_any_array_api_module_is_a_backend():
    options = ["--optimizer", "mine:Good(lr=0.2)", "--json", "report.json"]
    assert main(["conformance", "--backend", "array_api_compat.numpy", *options]) == 0
    assert {result["backend"] for result in load()["results"]} == {"array_api_compat.numpy"}
    assert main(["conformance", "--backend", "json", *options]) == 1


def test_optimizers_that_share_a_name_are_all_run():
    options = ["--optimizer", "sgd", "SGD", "xpoptim:SGD", "-j1", "--json", "report.json"]
    assert main([*QUICK, *options]) == 0
    assert [r["optimizer"] for r in load()["results"][::2]] == ["SGD", "xpoptim:SGD"]


def test_a_run_that_checks_nothing_does_not_pass(capsys):
    assert main([*QUICK, "--optimizer", "SGD", "--path", "jit"]) == 1
    assert "nothing was checked" in capsys.readouterr().out


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path, capsys):
    optimizers = [f"mine:Rude(note={HOSTILE!r})", "mine:Good"]
    options = ["--backend", HOSTILE, "--optimizer", *optimizers, "--html", "page.html", "-j1"]
    assert main([*QUICK, *options]) == 1
    assert f"RuntimeError: {HOSTILE}" in " ".join(capsys.readouterr().out.split())
    page = Page(tmp_path / "page.html")
    assert f"Rude(note={HOSTILE!r})" in page.text
    assert f"backend {HOSTILE}" in page.text
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.tags.count("polyline") == 1


def raising(error):
    def broken(*arguments):
        raise error

    return broken


@pytest.mark.parametrize(
    ("backend", "place", "broken", "message"),
    [
        ("numpy", "cpu.machine.compile_graph", raising(RuntimeError("bad IR")), "raised Runtime"),
        ("numpy", "cpu.machine.compile_graph", raising(UntraceableError("probe")), "eager: probe"),
        ("torch", "cpu.missing_compiler", lambda: "no LLVM", "but is eager: no LLVM"),
        ("jax", "jax.Program", raising(UntraceableError("no XLA")), "but is eager: no XLA"),
    ],
    ids=["compilation", "probe", "compiler", "jit"],
)
def test_a_path_that_should_have_run_and_did_not_fails(
    backend, place, broken, message, monkeypatch
):
    monkeypatch.setattr(f"xpoptim._targets.{place}", broken)
    options = ["--optimizer", "mine:Turned", "--dtype", "float32", "--check", "agreement"]
    assert main(["conformance", "--backend", backend, *options, "--json", "report.json"]) == 1
    eager, compiled = load()["results"]
    assert (eager["status"], compiled["status"]) == ("passed", "failed")
    assert message in compiled["message"]
    if backend == "jax":  # which, unlike a kernel, should have taken the matrix too
        assert compiled["parameter"] == "weight"


@pytest.mark.parametrize(
    ("fuse", "has_kernel", "cell"),
    [("1", True, "FAIL"), ("1", False, r"part [\de-]+"), ("foreach", True, r"[\de-]+")],
)
def test_foreach_stands_for_a_kernel_only_if_asked(fuse, has_kernel, cell, capsys, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    monkeypatch.setattr(xo.host.arrays, "has_gpu_kernel", lambda param: has_kernel)
    routes = {"bias": (xo.SGD(), ("foreach", "its fallback"))}
    monkeypatch.setattr(xo.host.Binding, "find_routes", lambda *arguments: routes)
    assert main([*QUICK, "--optimizer", "SGD", "--path", "fused"]) == (cell == "FAIL")
    assert re.search(rf"(?m)^SGD +{cell}$", capsys.readouterr().out)


def test_a_path_that_only_some_parameters_take_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")  # a cell selects its own path
    options = ["--optimizer", "mine:Turned", "--json", "report.json", "--html", "page.html"]
    assert main([*QUICK, *options]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"Turned 0 part [\de-]+ ", text)
    assert (
        "part: 1 case of Turned did not show the fused path for every parameter ('weight'" in text
    )
    assert [list(result["eager"]) for result in load()["results"]] == [[], ["weight"]]
    assert re.search(r'<td class="partial"[^>]*>part ', (tmp_path / "page.html").read_text("utf-8"))


def test_a_built_in_rule_needs_neither_a_rate_nor_weight_decay(monkeypatch):
    class Bare(xo.Rule):
        def update(self, xp, param, grad, t):
            return -grad, {}

    monkeypatch.setitem(_subjects.RULES, "Bare", Bare)
    assert main(["conformance", "--backend", "numpy", "--optimizer", "Bare"]) == 0


def test_a_matrix_too_wide_for_the_terminal_is_split(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "16")
    assert main([*QUICK, "--optimizer", "SGD"]) == 0
    assert len(re.findall(r"(?m)^SGD +[\de-]+$", capsys.readouterr().out)) == 2


def test_inspect_describes_a_checkpoint(capsys):
    params = {"[red]weight": np.ones((4, 3))}
    xo.save("run.safetensors", xo.Adam(), params, xo.Adam().init(params))
    assert main(["inspect", "run.safetensors"]) == 0
    assert "[red]weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("conformanse", "invalid choice"),
        ("conformance --colour", "unrecognized"),
        ("conformance --optimizer Adagard", "Did you mean 'Adagrad'?"),
        ("conformance --optimizer 'Adam(lr=-1)'", "lr must be in"),
        ("conformance --optimizer 'Adam(lr=open(1))'", "expected literals"),
        ("conformance --optimizer nowhere:Rule", "cannot import 'nowhere'"),
        ("conformance --optimizer :Rule", "cannot import ''"),
        ("conformance --optimizer mine:God", "Did you mean 'Good'?"),
        ("conformance --optimizer mine:Needy", "needs the argument 'width'"),
        ("conformance --optimizer builtins:dict", "gives a dict"),
        ("conformance --dtype float8", "no dtype 'float8'"),
        ("conformance --check purety", "Did you mean 'purity'?"),
        ("conformance --jobs 0", "at least 1"),
        ("conformance --json .", "directory"),
        ("conformance --json a --html a", "the same file"),
        ("diff keras.RMSprop", "required"),
        ("diff RMSprop torch.RMSprop", "expected framework.Optimizer"),
        ("diff kers.RMSprop torch.RMSprop", "Did you mean 'keras'?"),
        ("diff torch.banana.Adam torch.Adam", "no dialect has 'torch.banana.Adam'"),
        ("diff keras.optimizers.legacy.Adam keras.Adam", "no dialect has"),
        ("conformance --optimizer optax.tree.adam", "no dialect has"),
        ("diff keras.RMSprob torch.RMSprop", "Did you mean 'RMSprop'?"),
        ("diff 'torch.SGD(rho=1)' keras.SGD", "rho"),
        ("diff 'torch.SGD(lr=\"fast\")' keras.SGD", "torch.SGD"),
        ("diff tvm.MomentumSGD torch.SGD", "no default momentum"),
        ("inspect absent.safetensors", "absent.safetensors"),
        ("inspect mine.py", "mine.py"),
    ],
)
def test_bad_input_gets_one_line(command, message, capsys):
    assert main(shlex.split(command)) == 2
    text, error = capsys.readouterr()
    assert (text, error.count("\n")) == ("", 1)
    assert message in error


def test_numpy_alone_is_enough(tmp_path):
    for absent in ("torch", "jax", "optax", "keras", "array_api_strict", "cupy", "matplotlib"):
        (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    options = ["--optimizer", "Rprop", "--json", "report.json", "--html", "page.html"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-m", "xpoptim", "conformance", *options], check=True, env=environment
    )
    reasons = {backend["name"]: backend["reason"] for backend in load()["backends"]}
    assert reasons["torch"] == reasons["jax"] == "not installed"
    passed = {result["check"] for result in load()["results"] if result["status"] == "passed"}
    assert passed >= {"recordings", "fusion", "host-read", "adapters"}
