import contextlib

import pytest


@pytest.fixture(autouse=True, scope="session")
def mindspore_ready(tmp_path_factory):
    import mindspore as ms

    # Under NumPy 2, a first operation that has a Python number as an operand raises SystemError.
    ms.Tensor(1.0) + ms.Tensor(1.0)
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):  # a failed compilation writes ./rank_0
        yield
