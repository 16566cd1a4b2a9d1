import numpy as np
import xpoptim as xo
from xpoptim.adapters import tensorlayer as optimizers

weights = {"w": np.ones(3), "b": np.ones(1)}
optimizer = optimizers.Adam(learning_rate=0.1)
for _ in range(10):
    optimizer.apply_gradients((2 * w, w) for w in weights.values())
    optimizer.learning_rate *= 0.9

resumed = optimizers.wrap(xo.like.tensorlayer.Adam(optimizer.learning_rate))
resumed.load_state_dict(weights, optimizer.state_dict(weights))
assert resumed.iterations == 10
