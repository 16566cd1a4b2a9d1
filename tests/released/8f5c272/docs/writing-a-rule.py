import numpy as np
import xpoptim as xo


class SignMomentum(xo.Rule):
    lr: xo.Scalar = 1e-3
    beta: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.beta * m + (1 - self.beta) * grad
        return -self.lr * xp.sign(m), {"m": m}


print(xo.explain(SignMomentum(), {"w": np.ones(3)}))  # w  SignMomentum  fused: ...


class Whitened(xo.Descent):
    every: int = 10

    def slots(self, xp, param):
        return {"whitener": xp.eye(param.shape[0])}

    def descend(self, xp, param, grad, t, whitener):
        def refreshed():
            values, vectors = xp.linalg.eigh(grad @ grad.mT)
            return (vectors / xp.sqrt(xp.abs(values) + 1e-6)) @ vectors.mT

        whitener = xo.cond(xp, t % self.every == 1, refreshed, lambda: whitener)
        return -self.lr * (whitener @ grad), {"whitener": whitener}


print(xo.explain(Whitened(), {"w": np.ones((4, 8))}))  # w  Whitened  staged: ...


class AdagradNorm(xo.Descent):
    shared_slots = ("total",)

    def slots(self, xp, param):
        return {"total": xp.zeros(())}

    def descend(self, xp, param, grad, t, total):
        total = total + xo.model_sum(xp, grad * grad)
        return -self.lr * grad / (xp.sqrt(total) + 1e-8), {"total": total}


class Bounded(xo.Rule):
    """Limits each element of a step."""

    inner: xo.Rule
    limit: xo.Scalar = 0.01

    def slots(self, xp, param):
        return self.inner.slots(xp, param)

    def update(self, xp, param, grad, t, **slots):
        change, slots = self.inner.update(xp, param, grad, t, **slots)
        return xp.clip(change, -self.limit, self.limit), slots


opt = Bounded(inner=xo.Adam()).replace(lr=0.1)
