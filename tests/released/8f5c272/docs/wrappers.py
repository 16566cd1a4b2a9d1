import numpy as np
import xpoptim as xo

opt = xo.Accumulate(xo.EMA(xo.Clipped(xo.AdamW(1e-2), max_norm=1.0), decay=0.99), every=4)
params = {"w": np.ones(3)}
state = opt.init(params)
for _ in range(100):
    params, state = opt.step(params, {"w": 2 * params["w"]}, state, inplace=True)
to_ship = opt.eval_params(params, state)


class AveragedSGD(xo.Descent):
    wide_slots = ("mean",)

    def slots(self, xp, param):
        return {"mean": param}

    def descend(self, xp, param, grad, t, mean):
        change = -self.lr * grad
        return change, {"mean": mean + (param + change - mean) / t}

    def eval_param(self, xp, param, t, mean):
        return mean
