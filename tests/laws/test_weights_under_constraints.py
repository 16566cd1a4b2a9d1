"""Under a Keras constraint, Schedule-Free ships the constrained minimum."""

import keras
import numpy as np
import pytest

import xpoptim as xo
from xpoptim.adapters.keras import wrap


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [(keras.constraints.NonNeg(), [3, 0]), (keras.constraints.MaxNorm(1.0), [0.6, -0.8])],
    ids=["NonNeg", "MaxNorm"],
)
def test_fit_ends_at_the_nearest_allowed_point(constraint, expected):
    dense = keras.layers.Dense(1, None, False, "zeros", kernel_constraint=constraint)
    model, x = keras.Sequential([keras.Input((2,)), dense]), np.tile(np.eye(2), (300, 1))
    model.compile(wrap(xo.ScheduleFreeSGD(0.2)), "mse")
    model.fit(x, x @ [3.0, -4.0], batch_size=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0][:, 0], expected, atol=0.02)
