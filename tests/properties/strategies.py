"""What Hypothesis draws: arrays in any layout, trees, and rules composed at random."""

import math
from collections import namedtuple
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from support import RULES, on, visible_steps

import xpoptim as xo
from xpoptim import schedules

# Hypothesis mixes in the literals of every imported module, which depend on the tests run before.
providers._get_local_constants = lambda: providers._local_constants


def seeded(examples):
    """The same examples on every run, with no clock and no database to make a run differ."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


DTYPES = st.sampled_from(["float64", "float32", "float16", "bfloat16"])
SHAPES = st.lists(st.sampled_from([3, 17, 2, 1, 5, 16, 0]), max_size=3).map(tuple)


class Layout(NamedTuple):
    """A view: its axes from slowest to fastest, a step along the fastest, and an offset."""

    order: tuple[int, ...]
    step: int
    offset: int

    def view(self, backend, values, dtype):
        """Return `values` in this layout, and the array that the view is cut from."""
        size, shape = values.size * self.step, tuple(values.shape[axis] for axis in self.order)
        flat = np.full(self.offset + size + 3, 7.0)
        flat[self.offset : self.offset + size : self.step] = values.transpose(self.order).ravel()
        base = on(backend, flat, dtype)
        x = base[self.offset : self.offset + size : self.step].reshape(shape)
        back = tuple(np.argsort(self.order).tolist())
        return (x.permute(back) if backend == "torch" else x.transpose(back)), base


def layouts(ndim):
    steps = st.sampled_from([1, 1, 1, 2])
    return st.builds(Layout, st.permutations(range(ndim)).map(tuple), steps, st.integers(0, 3))


Pair = namedtuple("Pair", "left right")


def trees(leaves, keys):
    def containers(children):
        items = st.lists(children, min_size=1, max_size=3)
        named = st.dictionaries(keys, children, min_size=1, max_size=3)
        return named | items | items.map(tuple) | st.builds(Pair, children, children)

    return st.recursive(leaves, containers, max_leaves=4)


def mapped(function, tree):
    """Apply `function` to the leaves of a drawn tree, whose containers are exactly these."""
    if type(tree) is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if type(tree) in (list, tuple, Pair):
        items = [mapped(function, item) for item in tree]
        return Pair(*items) if type(tree) is Pair else type(tree)(items)
    return function(tree)


RATES = st.floats(0.01, 0.5)
SCHEDULES = st.recursive(
    RATES | st.builds(schedules.linear, RATES, RATES, st.integers(1, 5)),
    lambda inner: st.builds(schedules.warmup, inner, st.integers(0, 3), start=RATES),
    max_leaves=2,
)
SWITCHES = {
    "weight_decay": st.just(0.1),
    "decay_mode": st.sampled_from(["l2", "decoupled", "unscaled", "shrink", "cautious"]),
    "momentum": st.sampled_from([0.0, 0.5]),
    "grad_scale": st.just(0.5),
    "clip_norm": st.sampled_from([1.0, math.inf]),
    "clip_value": st.just(1.5),
    "eps_root": st.just(0.01),
    **dict.fromkeys(
        ["maximize", "nesterov", "amsgrad", "centered", "lr_in_momentum", "eps_before_debias"],
        st.booleans(),
    ),
}


def _with_switches(rule):
    optional = {key: value for key, value in SWITCHES.items() if key in rule._fields}
    if rule is xo.ScheduleFreeSGD:  # it divides by its momentum, and so refuses 0
        optional["momentum"] = st.just(0.5)
    fixed = visible_steps(rule) | ({"any_rank": True} if "any_rank" in rule._fields else {})
    return st.fixed_dictionaries({"lr": SCHEDULES}, optional=optional).map(
        lambda f: rule(**f, **fixed)
    )


_ANY_SHAPE = [rule for rule in RULES if rule not in (xo.Muon, xo.NorMuon)]
_PLAIN = st.sampled_from(_ANY_SHAPE).flatmap(_with_switches)
_RULES = _PLAIN | st.builds(xo.LARS, inner=_PLAIN, trust_coefficient=RATES)
OPTIMIZERS = st.recursive(
    _RULES,
    lambda inner: (
        st.builds(xo.Clipped, inner, st.sampled_from([2.0, math.inf]))
        | st.builds(
            xo.Groups,
            st.dictionaries(st.sampled_from(["*0", "a*", "*.*"]), inner | st.none(), max_size=2),
            by_ndim=st.dictionaries(st.integers(0, 2), inner, max_size=1),
            default=inner,
            require_match=st.just(False),
        )
    ),
    max_leaves=3,
)

# Each stays finite and near 1, so that a difference between two paths is not amplified.
UNARY = {
    "negative": lambda xp, x: -x,
    "square": lambda xp, x: xp.minimum(x**2, 4.0),
    "sqrt": lambda xp, x: xp.sqrt(xp.abs(x) + 0.5),
    "exp": lambda xp, x: xp.exp(-xp.abs(x)),
    "expm1": lambda xp, x: xp.expm1(-xp.abs(x)),
    "log": lambda xp, x: xp.log(1.5 + x * x),
    "log1p": lambda xp, x: xp.log1p(xp.abs(x)),
    "tanh": lambda xp, x: xp.tanh(x),
    "sin": lambda xp, x: xp.sin(x) * xp.cos(x),
    "clip": lambda xp, x: xp.clip(x, -0.5, 1.0),
    "mean": lambda xp, x: xp.mean(x),
    "norm": lambda xp, x: x / (1 + xp.sqrt(xp.sum(x * x))),
    "range": lambda xp, x: xp.max(x) - 0.5 * xp.min(x),
}
BINARY = {
    "add": lambda xp, x, y: x + y,
    "subtract": lambda xp, x, y: x - y,
    "multiply": lambda xp, x, y: x * y,
    "divide": lambda xp, x, y: x / (1 + xp.abs(y)),
    "power": lambda xp, x, y: (1 + xp.abs(x)) ** xp.tanh(y),
    "maximum": lambda xp, x, y: xp.maximum(x, y),
    "where": lambda xp, x, y: xp.where((x > y) & ~(x < 0), x, xp.maximum(y, xp.minimum(x, 0.0))),
}
EXPRESSIONS = st.recursive(
    st.sampled_from(["grad", "param", "m", "total", "t", "beta"]),
    lambda inner: (
        st.tuples(st.sampled_from(list(UNARY)), inner)
        | st.tuples(st.sampled_from(list(BINARY)), inner, inner)
    ),
    max_leaves=6,
)


class Formula(xo.Rule):
    """A rule that nobody wrote, with a full slot and a 0-d one."""

    lr: xo.Scalar = 0.1
    beta: xo.Scalar = 0.7
    expressions: tuple = ()

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param), "total": xp.ones(())}

    def update(self, xp, param, grad, t, m, total):
        inputs = {"param": param, "grad": grad, "m": m, "total": total, "t": t, "beta": self.beta}

        def value(expression):
            if isinstance(expression, str):
                return inputs[expression]
            name, *operands = expression
            return (UNARY | BINARY)[name](xp, *map(value, operands))

        change, moment, term = map(value, self.expressions)
        slots = {"m": self.beta * m + moment, "total": total + xp.tanh(xp.mean(term))}
        return -self.lr * (grad + change), slots


FORMULAS = st.builds(Formula, expressions=st.tuples(EXPRESSIONS, EXPRESSIONS, EXPRESSIONS))
