"""The shape of the package: what ships, what is public, and what may import what."""

import ast
import doctest
import importlib
import re
import tomllib
from pathlib import Path

import pytest

import xpoptim as xo

ROOT = Path(__file__).parent.parent
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
SOURCES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in SETUP["package-dir"].items()
    for path in (ROOT / folder).rglob("*.py")
}


def test_every_package_ships():
    found = {name.removesuffix(".__init__") for name in SOURCES if name.endswith(".__init__")}
    assert found == set(SETUP["packages"])


def test_the_public_names():
    rules = "SGD Adam AdamW NAdam Adamax RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor Muon"
    others = (
        "FTRL LAMB LARS Lion Optimizer Rule Scalar Groups Clipped RowSparse schedules like host"
    )
    functions = "all_finite bias_correction clip_by_global_norm explain save load"
    rules += " ScheduleFreeAdamW ScheduleFreeSGD Prodigy SOAP Shampoo NorMuon AdEMAMix ADOPT CAME"
    rules += " AdaBelief Adan NovoGrad Yogi SM3 Fromage Signum"
    others += " Descent EMA Cautious Lookahead Accumulate LBFGS Layout Guarded Monitored"
    functions += " cond model_sum minimize for_model stats"
    assert sorted(xo.__all__) == sorted(f"{rules} {others} {functions}".split())
    assert all(hasattr(xo, name) for name in xo.__all__)


@pytest.mark.parametrize("name", [name for name in SOURCES if name.startswith("xpoptim._rules.")])
def test_no_rule_names_a_framework(name):
    assert not re.search(
        r"(?i)torch|jax|optax|keras|cupy|mindspore|mxnet|tvm", SOURCES[name].read_text()
    )


@pytest.mark.parametrize("name", [name for name in SOURCES if name.startswith("xpoptim.like.")])
def test_no_dialect_imports_a_framework(name):
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            assert not {module.partition(".")[0] for module in modules} & {*xo.like.__all__, "jax"}


@pytest.mark.parametrize("name", [name for name in SOURCES if ">>> " in SOURCES[name].read_text()])
def test_docstring_examples(name):
    # doctest's own finder would pass over the public classes, whose `__module__` is "xpoptim".
    module, runner = (
        importlib.import_module(name.removesuffix(".__init__")),
        doctest.DocTestRunner(),
    )
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text, label = ast.get_docstring(node) or "", getattr(node, "name", name)
            runner.run(doctest.DocTestParser().get_doctest(text, vars(module), label, name, 0))
    assert runner.tries
    assert not runner.failures
