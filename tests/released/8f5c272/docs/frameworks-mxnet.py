import numpy as np
import xpoptim as xo
from xpoptim.adapters.mxnet import AdaGrad, wrap

optimizer = AdaGrad(learning_rate=0.1, param_idx2name={0: "embed_weight"})
optimizer.set_lr_mult({"embed_weight": 2.0})
weight = np.ones((1000, 16), "float32")
state = optimizer.create_state(0, weight)  # the accumulator
optimizer.update(0, weight, xo.RowSparse(np.array([3, 7]), np.ones((2, 16), "float32")), state)
assert np.flatnonzero(state.any(axis=1)).tolist() == [3, 7]

adam = wrap(xo.Adam(1e-3))  # any rule or Groups
adam.update(0, weight, np.ones_like(weight), adam.create_state(0, weight))
