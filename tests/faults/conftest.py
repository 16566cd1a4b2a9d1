import pytest


@pytest.fixture(params=["numpy", "torch", "jax"])
def backend(request, path):
    """Each library with a fused path, on that path and on the eager one."""
    return request.param


@pytest.fixture(params=["numpy", "torch"])
def mutable(request, path):
    """The same, for the libraries that have views and raw memory."""
    return request.param
