import numpy as np
import xpoptim as xo
from xpoptim.adapters import mindspore as optim

w, b = np.ones(3), np.ones(1)
optimizer = optim.NAdam([{"params": [w], "weight_decay": 0.01}, {"params": [b], "lr": 0.1}])
optimizer((2 * w, 2 * b))
optimizer.param_groups[1]["lr"] = 0.05  # takes effect at the next call
state = optimizer.state_dict({"w": w, "b": b})

lion = optim.wrap(xo.Lion(1e-4), [w, b])  # any xo.Optimizer
lion((2 * w, None))  # None skips a parameter


nn = xo.like.mindspore_nn
opt = nn.LARS(nn.Momentum([0.1, 0.05, 0.01], 0.9, weight_decay=1e-4), use_clip=True)
optimizer = optim.wrap(opt, [w, b])
optimizer((2 * w, 2 * b))
