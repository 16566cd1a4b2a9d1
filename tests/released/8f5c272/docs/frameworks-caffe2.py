import numpy as np
import xpoptim as xo
from xpoptim.adapters.caffe2 import lars

w, grad = np.array([3.0, 4.0]), np.array([0.0, 7.5])
rate = lars(w, grad, wd=0.0, trust=1.0, lr_max=10.0)
assert rate == 0.5
opt = xo.SGD(0.1 * rate)
w, _ = opt.step(w, grad, opt.init(w))
