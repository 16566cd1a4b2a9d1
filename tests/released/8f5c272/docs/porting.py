import numpy as np

import xpoptim as xo


def first_step(opt, grad):
    w = np.zeros(())
    return -opt.step(w, np.array(grad), opt.init(w))[0]


in_torch = xo.like.torch.RMSprop(lr=1e-3, alpha=0.9, eps=1e-7)
in_keras = xo.like.keras.RMSprop(learning_rate=1e-3, rho=0.9, epsilon=1e-7)
assert round(first_step(in_torch, 1.0) / first_step(in_keras, 1.0)) == 1
assert round(first_step(in_torch, 3e-5) / first_step(in_keras, 3e-5)) == 33
