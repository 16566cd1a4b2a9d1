"""`apply_gradients` knows a variable again when it comes as a new view of the same memory."""

import numpy as np
import pytest
import torch

import xpoptim as xo
from xpoptim.adapters import tensorlayer as tl

VIEWS = {
    "a row": (np.zeros, lambda x: x[1]),
    "a reshaped array": (np.zeros, lambda x: x.reshape(-1)),
    "a buffer": (np.zeros, lambda x: np.asarray(x.data)),
    "a tensor over an array": (np.zeros, torch.from_numpy),
    "data": (torch.zeros, lambda x: x.data),
    "a tensor's row": (torch.zeros, lambda x: x[1]),
    "an array over a tensor": (torch.zeros, lambda x: x.detach().numpy()),
}


@pytest.mark.parametrize(("zeros", "view"), VIEWS.values(), ids=VIEWS)
def test_fresh_views_keep_their_momentum_in_any_order(zeros, view):
    owners, optimizer = [zeros((2, 1)), zeros((2, 1))], tl.Momentum(1.0, 0.5)
    for order in ([0, 1], [1, 0], [0, 1]):
        optimizer.apply_gradients((0 * view(owners[i]) + i + 1, view(owners[i])) for i in order)
    assert [float(x[1, 0]) for x in owners] == [-(1 + 1.5 + 1.75), -2 * (1 + 1.5 + 1.75)]
    state = optimizer.state_dict({"w": view(owners[1])})
    assert float(state["slots"]["w"]["momentum_buffer"].max()) == 3.5


def test_views_that_have_gone_cannot_be_evaluated():
    table, optimizer = np.zeros((2, 1)), tl.wrap(xo.EMA(xo.SGD(1.0)))
    optimizer.apply_gradients([(np.ones(1), table[0])])
    with pytest.raises(ValueError, match="Keep the views"), optimizer.evaluating():
        pass
