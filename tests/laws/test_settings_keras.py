"""The Keras dialect's `loss_scale_factor` takes effect in Keras's own loop."""

import keras
import numpy as np
import pytest

import xpoptim as xo
from xpoptim import host
from xpoptim.adapters.keras import wrap

like = xo.like.keras


def stepped(optimizer):
    """Return the weights after a gradient of (-6, -8), which Keras's own loop scales first."""
    w = keras.Variable(np.zeros((1, 2), "float32"), name="w")
    optimizer.apply([optimizer.scale_loss(keras.ops.array([[-6.0, -8.0]]))], [w])
    return w.numpy()


@pytest.mark.parametrize("clip", [{}, {"clipnorm": 5.0}, {"global_clipnorm": 5.0}], ids=str)
def test_a_wrapped_dialect_moves_as_kerass_own(clip):
    options = {"learning_rate": 0.1, "loss_scale_factor": 128.0} | clip
    expected = stepped(keras.optimizers.SGD(**options))
    saved = host.from_json(host.to_json(xo.EMA(like.SGD(**options))), str)
    ours = wrap(saved)
    for optimizer in (ours, type(ours).from_config(ours.get_config())):
        assert optimizer.scale_loss(1.0) == 128
        np.testing.assert_allclose(stepped(optimizer), expected, rtol=1e-6)


@pytest.mark.parametrize("name", like.__all__)
def test_every_class_hands_its_factor_to_keras(name):
    make, options = getattr(like, name), {"exclude_layers": ["^a$"]} if name == "Muon" else {}
    optimizer = wrap(make(loss_scale_factor=128.0, **options))
    assert (optimizer.loss_scale_factor, optimizer.opt) == (128, make(**options))


def test_a_plain_grad_scale_stays_and_two_factors_are_refused():
    np.testing.assert_allclose(stepped(wrap(xo.SGD(1.0, grad_scale=0.5))), [[3, 4]])
    with pytest.raises(ValueError, match="only once"):
        wrap(like.SGD(loss_scale_factor=2.0), loss_scale_factor=4.0)
    with pytest.raises(ValueError, match="differ in loss_scale_factor"):
        wrap(xo.Groups({"b": like.SGD(loss_scale_factor=2.0)}, default=like.SGD()))
