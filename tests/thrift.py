"""A pytest plugin for every environment: no time goes to idle threads or to the collector."""

import gc
import os

import pytest

# Several test processes share the cores, and the idle threads of these libraries would spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")

# Frameworks import and cache millions of objects, and each full collection would walk them all.
gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def freeze_survivors():
    yield
    gc.collect()
    gc.freeze()
