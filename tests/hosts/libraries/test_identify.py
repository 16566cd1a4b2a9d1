"""MLX's, Paddle's and TensorFlow's optimizers as subjects of `identify` and `check`."""

import mlx.optimizers
import paddle
import pytest
import tensorflow as tf

import xpoptim as xo
from xpoptim.conformance import check, identify


class OnVariables:
    def __init__(self, learning_rate=0.1):
        self.learning_rate = learning_rate

    def apply_gradients(self, pairs):
        for grad, variable in pairs:
            variable.assign_sub(self.learning_rate * tf.identity(grad))


@pytest.mark.parametrize(
    ("subject", "meant"),
    [
        (mlx.optimizers.Adam, xo.Adam(debias_mean=False, debias_square=False)),
        (paddle.optimizer.Adamax, xo.Adamax(0.001, eps_on_old_max=True)),
        (OnVariables, xo.SGD(0.1)),
    ],
)
def test_it_is_identified(subject, meant):
    assert identify(subject).opt == meant


def test_recordings_are_replayed():
    check(paddle.optimizer.AdamW, like="torch.AdamW")
    check(mlx.optimizers.Adam, like="mlx.Adam")
    check(mlx.optimizers.Adam, like="torch.Adam", bias_correction=True)
    with pytest.raises(AssertionError, match="step 1"):
        check(mlx.optimizers.Adam, like="torch.Adam")
