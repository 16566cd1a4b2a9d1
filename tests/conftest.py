import os

import pytest

# Before anything imports JAX or Keras. Tests ask for float64 through the `x64` fixture.
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("KERAS_X64_MODE", "explicit_x64")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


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


@pytest.fixture(scope="module")
def optimizing_xla():
    """Compile as for users, in tests of rounding: optimised code fuses products with sums."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def no_heap_search(monkeypatch):
    """Keep `in_backward` from looking for a GradScaler, which is slow in a heap this large."""
    from xpoptim.adapters.torch import _backward_checks

    monkeypatch.setattr(_backward_checks, "find_instances", lambda kinds: [])
