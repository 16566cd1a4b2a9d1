import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import host, on

from xpoptim.adapters.caffe2 import lars

NAN, INF = float("nan"), float("inf")
USUAL = {"wd": 0.25, "trust": 0.5, "lr_max": 10.0}
CASES = {
    "usual": ([3, 4], [0, 6.25], {}, 0.5 / (1.25 + 0.25 + 0.5)),
    "above lr_max": ([3, 4], [0, 6.25], {"lr_max": 0.125}, 0.125),
    "below lr_min": ([3, 4], [0, 1e4], {}, 0.02),
    "lr_min wins": ([3, 4], [0, 6.25], {"lr_max": 0.125, "lr_min": 0.5}, 0.5),
    "X = 0": ([0, 0], [1, 1], {}, 1.0),
    "X = 0 is clipped": ([0, 0], [1, 1], {"lr_max": 0.5}, 0.5),
    "X underflows": ([1e-30, 0], [1, 1], {}, 1.0),
    "X is empty": ([], [], {}, 1.0),
    "NaN in X": ([NAN, 1], [1, 1], {}, 1.0),
    "dX = 0": ([3, 4], [0, 0], {}, 0.5 / 0.75),
    "zero denominator": ([3, 4], [0, 0], {"wd": 0.0, "offset": 0.0}, 10.0),
    "0 / 0": ([3, 4], [0, 0], {"wd": 0.0, "offset": 0.0, "trust": 0.0}, 10.0),
    "NaN in dX": ([3, 4], [NAN, 0], {}, 10.0),
    "infinite dX": ([3, 4], [INF, 0], {}, 0.02),
    "NaN lr_max": ([3, 4], [0, 6.25], {"lr_max": NAN}, 0.25),
    "another shape": ([3, 4], [[0], [6.25]], {}, 0.25),
}


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict:device1", "dask"])
@pytest.mark.parametrize("case", CASES)
def test_the_rate(case, backend):
    *arrays, options, expected = CASES[case]
    x, dx = (on(backend, np.array(values), "float32") for values in arrays)
    rate = lars(x, dx, **USUAL | options)
    assert (type(rate), tuple(rate.shape), rate.dtype) == (type(x), (), x.dtype)
    with np.errstate(all="ignore"):  # Dask computes only now
        assert host(rate.compute(scheduler="sync") if backend == "dask" else rate) == pytest.approx(
            expected, rel=1e-6
        )


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict:device1"])
def test_scalars_may_be_arrays_of_one_element(backend):
    arrays = ([3, 4], [0, 6.25], [0.25], [0.5], 10)
    assert host(lars(*(on(backend, np.array(x), "float32") for x in arrays))) == 0.25


def test_float16_is_computed_in_float32():
    rate = lars(np.full(3, 300, "float16"), np.full(3, 150, "float16"), 0.0, 1.0, 10.0)
    assert (rate.dtype, float(rate)) == ("float32", 1.0)


def test_no_value_is_read():
    x, one = torch.ones(3, device="meta"), torch.ones(1, device="meta")
    assert lars(x, x, one, one, one).is_meta
    arrays = ([3, 4], [0, 6.25], [0.25], [0.5], [10])
    assert jax.jit(lars)(*(jnp.array(x, "float32") for x in arrays)) == 0.25


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"offset": -1.0}, ValueError, "offset must not be negative"),
        ({"lr_min": -1.0}, ValueError, "lr_min must not be negative"),
        ({"dX": np.ones(3)}, ValueError, "3 elements, expected 2"),
        ({"dX": torch.ones(2)}, TypeError, "torch array"),
        ({"X": np.ones(2, int)}, TypeError, "int64"),
        ({"X": [1.0, 1.0]}, TypeError, "must be an array"),
        ({"wd": np.ones(2)}, ValueError, "one element"),
        ({"trust": None}, TypeError, "real number"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        lars(**{"X": np.ones(2), "dX": np.ones(2)} | USUAL | bad)
