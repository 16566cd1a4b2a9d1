"""Frameworks that are too old, and platforms without llvmlite."""

import re
import runpy
import subprocess
import sys
import sysconfig
import tomllib

import pytest
import setuptools
from packaging.requirements import Requirement
from test_packaging import ROOT

from xpoptim._compat.versions import OLDEST

TOO_OLD = """
import jax, keras, numpy as np, optax, pytest, torch, torch._dynamo
torch.__version__, jax.__version__, keras.__version__ = "2.5.1+cpu", "0.5.2", "3.5.0"
import xpoptim as xo
from xpoptim.adapters import tensorlayer

w = np.ones(1)
tensorlayer.SGD(0.25).apply_gradients([(np.ones(1), w)])
assert w == 0.75
for name, x in ("torch 2.6", torch.ones(1)), ("jax 0.5.3", jax.numpy.ones(1)):
    with pytest.raises(ImportError, match=f"xpoptim needs {name} or later, found"):
        xo.SGD().init(x)
for adapter, name in ("torch", "torch 2.6"), ("optax", "jax 0.5.3"), ("keras", "keras 3.6"):
    with pytest.raises(ImportError, match=f"xpoptim needs {name} or later, found"):
        __import__(f"xpoptim.adapters.{adapter}")
"""


def test_an_old_framework_is_named_and_breaks_no_other():
    subprocess.run([sys.executable, "-c", TOO_OLD], check=True)


def test_the_minimums_are_those_declared_and_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    declared = {line for lines in extras.values() for line in lines}
    tested = (ROOT / "tests/hosts/oldest/environment.yml").read_text()
    for name, version in OLDEST.items():
        assert f"{name}>={version}" in declared
        assert re.search(rf"{name}==?{re.escape(version)}\b", tested)


@pytest.mark.parametrize(
    ("system", "machine", "libc", "python", "expected"),
    [
        ("linux", "x86_64", "gnu", "3.14", [">=0.45"]),
        ("linux", "aarch64", "gnu", "3.11", [">=0.45"]),
        ("win32", "AMD64", "", "3.11", [">=0.45"]),
        ("darwin", "arm64", "", "3.11", [">=0.45"]),
        ("darwin", "x86_64", "", "3.13", ["==0.45.*"]),
        ("darwin", "x86_64", "", "3.14", []),
        ("linux", "x86_64", "musl", "3.11", []),
        ("linux", "ppc64le", "gnu", "3.11", []),
        ("win32", "ARM64", "", "3.11", []),
    ],
)
def test_llvmlite_is_asked_for_only_where_it_has_a_wheel(
    system, machine, libc, python, expected, monkeypatch
):
    given = {}
    monkeypatch.setattr(setuptools, "setup", given.update)
    monkeypatch.setitem(sysconfig.get_config_vars(), "HOST_GNU_TYPE", f"{machine}-{system}-{libc}")
    runpy.run_path(ROOT / "setup.py")
    place = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    wanted = [x for x in map(Requirement, given["install_requires"]) if x.name == "llvmlite"]
    assert [str(x.specifier) for x in wanted if x.marker.evaluate(place)] == expected
