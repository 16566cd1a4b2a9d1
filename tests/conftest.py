import gc
import os

import pytest

# Before anything imports JAX or Keras. Tests ask for float64 through the `x64` fixture.
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("KERAS_X64_MODE", "explicit_x64")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Several test processes share the cores, so torch's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    meaning = "leave out the cases whose `backend` is one of these"
    parser.addoption("--without-backends", nargs="+", default=[], metavar="NAME", help=meaning)


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return str(parameters.get("backend")).partition(":")[0]

    unwanted = config.getoption("--without-backends")
    config.hook.pytest_deselected(items=[item for item in items if backend_of(item) in unwanted])
    items[:] = [item for item in items if backend_of(item) not in unwanted]


def pytest_collection_finish():
    gc.freeze()  # or each collection walks the millions of objects that the frameworks import
    gc.set_threshold(20_000)


@pytest.fixture
def x64():
    from xpoptim._compat.jax import enable_x64

    with enable_x64(True):
        yield


@pytest.fixture(params=["fused", "eager"])
def path(request, monkeypatch):
    """Run a test with compiled kernels on, and again with them off."""
    monkeypatch.setenv("XPOPTIM_FUSE", "1" if request.param == "fused" else "0")
    return request.param


@pytest.fixture(params=[False, True], ids=["pure", "inplace"])
def inplace(request):
    return request.param
