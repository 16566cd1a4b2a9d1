"""The cases that every lowering must get right. It needs only NumPy, as tests/hosts/cuda does."""

from itertools import combinations

import numpy as np

import xpoptim as xo
from xpoptim._ir.graph import COMPARISONS, ELEMENTWISE, LOGICAL

SHAPES = {"w": (5, 4), "twin": (5, 4), "b": (19,), "scalar": (), "empty": (0, 3)}


class Extremes(xo.Rule):
    """Each kind of reduction, in two levels, and a 0-d slot that follows them."""

    lr: xo.Scalar = 0.1

    def slots(self, xp, param):
        return {"spread": xp.ones(())}

    def update(self, xp, param, grad, t, spread):
        if 0 in param.shape:
            return grad, {"spread": spread + t}
        centred = grad - 0.5 * xp.mean(grad)
        spread = 0.5 * spread + xp.max(centred) - xp.min(centred) + xp.max(xp.abs(param))
        step = xp.where(spread > t, centred / spread, t / spread - centred)
        return -self.lr * step, {"spread": spread}


class Shuffle(xo.Rule):
    """Slots that take each other's old values, which a lowering that works in place may lose."""

    def slots(self, xp, param):
        return {name: xp.full_like(param, i) for i, name in enumerate("abcdefg")}

    def update(self, xp, param, grad, t, a, b, c, d, e, f, g):
        both = 0.5 * e + grad
        slots = {"a": b, "b": a, "c": param, "d": grad, "e": both, "f": both, "g": g}
        return 0.01 * (a - 2 * b + c * d + f - g), slots


class Reduce(xo.Rule):
    """Keeps one reduction of the gradient, and moves the parameter by it."""

    op: str = "sum"
    axes: tuple = (0,)

    def slots(self, xp, param):
        return {"total": xp.zeros_like(xp.sum(param, axis=self.axes, keepdims=True))}

    def update(self, xp, param, grad, t, total):
        total = getattr(xp, self.op)(grad, axis=self.axes, keepdims=True)
        return total + 0 * param, {"total": total}


class Margins(xo.Rule):
    """A slot for each set of axes, and each way in which values of unlike shapes can meet."""

    def _sets(self, param):
        axes = range(param.ndim if param.size else 0)
        return {f"over{x}": x for n in axes[1:] for x in combinations(axes, n)}

    def slots(self, xp, param):
        shapes = {
            name: [1 if k in axes else n for k, n in enumerate(param.shape)]
            for name, axes in self._sets(param).items()
        }
        return {"level": xp.ones(())} | {name: xp.ones(tuple(x)) for name, x in shapes.items()}

    def update(self, xp, param, grad, t, level, **old):
        step, new = grad / level, {"level": level + 0.25}
        for k, (name, axes) in enumerate(self._sets(param).items()):
            first, second = (xp.mean, xp.max, xp.min)[k % 3], (xp.max, xp.min, xp.sum)[k % 3]
            total = first(grad * old[name], axis=axes, keepdims=True)
            new[name] = 0.5 * old[name] + total / (1 + xp.abs(total)) / level + xp.mean(old[name])
            others = [axis for axis in range(param.ndim) if axis not in axes]
            fewer = second(new[name], axis=others[0], keepdims=True)
            step = step + xp.where(total > 0.3, grad, old[name]) + total + new[name] / fewer
        if old:  # a second level, whose result is written as it is
            new[name] = xp.max(xp.abs(step) / (1 + xp.abs(step)), axis=axes, keepdims=True)
        return -0.01 * step, new


class Apply(xo.Rule):
    """One function, with its arguments whole, on the host and on the device, in either order."""

    op: str = "add"

    def slots(self, xp, param):
        return {"level": xp.full((), 0.75)}

    def update(self, xp, param, grad, t, level):
        x, y = xp.abs(grad) + 0.25, 3 * grad
        pairs = [(x, y), (x, t - 2.5), (t, y), (x, level), (level, y), (level, t), (t, t - 2.5)]
        if self.op == "where":
            conditions = (y > x, t > 1, level < t)
            values = [xp.where(c, a, b) for c in conditions for a, b in pairs]
        elif self.op == "logical_not":
            values = [xp.logical_not(a > b) for a, b in pairs]
        elif self.op in LOGICAL:
            values = [getattr(xp, self.op)(a > 1, b > 0) for a, b in pairs]
        elif self.op in COMPARISONS:
            values = [getattr(xp, self.op)(xp.round(a), xp.round(b)) for a, b in pairs]
        elif self.op in _BINARY:
            values = [getattr(xp, self.op)(a, b) for a, b in pairs]
        else:
            signed = () if self.op.startswith(("log", "sqrt")) else (y,)
            values = [getattr(xp, self.op)(a) for a in (x, t, level, *signed)]
        terms = (xp.astype(value, param.dtype) / (i + 2) for i, value in enumerate(values))
        return 0.1 * sum(terms, grad), {"level": level + 0.5}


_BINARY = {"add", "subtract", "multiply", "divide", "remainder", "pow", "copysign"}
_BINARY |= {"maximum", "minimum"}

STAGED = {"Muon", "NorMuon", "SOAP", "Shampoo", "Prodigy"}
"""Rules that no single kernel takes."""

BUILT_IN = {
    name: kind(0.01)
    for name, kind in vars(xo).items()
    if isinstance(kind, type)
    and issubclass(kind, xo.Rule)
    and name not in STAGED | {"Rule", "Descent"}
}
VARIANTS = {
    "SGD-nesterov": xo.SGD(0.01, momentum=0.9, dampening=0.1, nesterov=True, weight_decay=0.1),
    "Adam-amsgrad": xo.Adam(0.01, amsgrad=True, maximize=True, clip_value=1.0),
    "AdamW-clipped": xo.AdamW(xo.schedules.linear(0.02, 0.01, 4), clip_norm=1.0),
    "RMSprop-centered": xo.RMSprop(0.01, centered=True, momentum=0.9),
    "LARS-Adam": xo.LARS(inner=xo.Adam(0.01), clip_ratio=True, weight_decay=0.1),
    "Extremes": Extremes(),
    "Shuffle": Shuffle(),
}
RULES = BUILT_IN | VARIANTS
ALONG_AXES = {name: x for name, x in RULES.items() if name in ("Adafactor", "CAME", "SM3")}
"""On a matrix, only the compiled kernels take these."""
OPERATIONS = {op: Apply(op=op) for op in sorted(ELEMENTWISE)}


def problem(opt, steps=7):
    """Return parameters and gradients. One is skipped on a step, so that the counts differ."""
    factors = type(opt).__name__ in ALONG_AXES
    shapes = {n: s for n, s in SHAPES.items() if not (factors and len(s) > 1)}
    rng = np.random.default_rng(0)
    start = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    grads = [{n: rng.normal(0.3, size=s) for n, s in shapes.items()} for _ in range(steps)]
    grads[1]["b"] = None
    return start, grads


def run(opt, start, grads, put, get, inplace=True):
    """Train on the arrays that `put` makes. Return how far each parameter and slot has moved."""
    params = {name: put(x) for name, x in start.items()}
    state = opt.init(params)

    def snapshot():
        found = {(name, ""): get(x) for name, x in params.items()}
        for name, residual in state.get("residuals", {}).items():
            found[name, ""] = found[name, ""] + get(residual)
        slots = state["slots"]
        return found | {(n, key): get(x) for n in slots for key, x in slots[n].items()}

    before = snapshot()
    for grad in grads:
        grad = {name: None if x is None else put(x) for name, x in grad.items()}
        params, state = opt.step(params, grad, state, inplace=inplace)
    return {key: x - before[key] for key, x in snapshot().items()}


def shaped(shapes, steps=2):
    """Return parameters of these shapes, and gradients."""
    rng = np.random.default_rng(0)
    start, *grads = ({str(x): rng.normal(0.3, size=x) for x in shapes} for _ in range(1 + steps))
    return start, grads


def assert_norms_span_the_range(put, get, dtype):
    """LARS scales a gradient of any size to the length of the weight."""
    for scale in {"float32": (1e30, 1.0, 1e-30), "float64": (1e300, 1.0, 1e-300)}[dtype]:
        opt, grads = xo.LARS(1.0, trust_coefficient=1.0), [{"w": np.array([3.0, 4.0]) * scale}]
        moved = run(opt, {"w": np.array([0.0, 1.0])}, grads, put, get)["w", ""]
        np.testing.assert_allclose(moved, [-0.6, -0.8], rtol=1e-6)


def assert_same_moves(found, expected, tolerance):
    assert found.keys() == expected.keys()
    assert any(np.any(x) for x in expected.values())
    for key, move in expected.items():
        assert np.linalg.norm(found[key] - move) <= tolerance * np.linalg.norm(move), key


# float32 rounds a weight of about 1 by 6e-8 on each step, and the shortest moves are about 1e-3.
# A 16-bit weight is carried as float32, through its residual.
TOLERANCES = {"float64": 1e-11, "float32": 5e-4, "float16": 5e-4, "bfloat16": 5e-4}
