import xpoptim as xo
from xpoptim.conformance import check


class SignMomentum(xo.Rule):
    lr: xo.Scalar = 1e-3
    beta: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.beta * m + (1 - self.beta) * grad
        return -self.lr * xp.sign(m), {"m": m}


check(SignMomentum(), backends=["numpy"])  # without `backends`: all that are installed
