"""L-BFGS, which needs inner products over the whole model."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import Backend, require_array
from xpoptim._compose.clipping import clip_by_global_norm
from xpoptim._core.fields import Scalar
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule
from xpoptim._rules.sgd import SGD
from xpoptim._state import sparse
from xpoptim._state.layout import unpack
from xpoptim._state.model import MISSING, Model
from xpoptim._state.schema import GROW, check_parameter, fit, schema
from xpoptim._state.storage import Compensate
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, DType, Namespace, Slots, State, Tree

Vector = list[Array]
"""One array for each parameter that has a gradient."""


class LBFGS(Optimizer):
    """Limited-memory BFGS, for a smooth function whose gradient has no noise.

        s = w − w₋, y = g − g₋
        H = (I − syᵀ/sᵀy) H (I − ysᵀ/sᵀy) + ssᵀ/sᵀy for the latest pairs, from H = I·sᵀy/yᵀy
        w ← w − ηHg

    Give it to `minimize`, which chooses η by a line search. `step` has no function to search on,
    and takes η = `lr`. A pair without positive curvature is passed over, and until there is a
    pair, H = I / max(1, ‖g‖).

    Args:
        lr: η, or in `minimize` the first η to try.
        history_size: The number of pairs, each of which takes twice the parameters' memory.

    Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.

    >>> import numpy as np
    >>> opt, w = LBFGS(), np.array(5.0)
    >>> state = opt.init(w)
    >>> for _ in range(2):  # the second step knows the curvature of (w − 2)²
    ...     w, state = opt.step(w, 2 * (w - 2), state)
    >>> w.round(12)
    np.float64(2.0)
    """

    lr: Scalar = 1.0
    history_size: int = 10

    def __post_init__(self) -> None:
        if type(self.history_size) is not int or self.history_size < 1:
            found = self.history_size
            raise ValueError(f"LBFGS: history_size must be a count from 1, found {found!r}")

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> State:
        _check_model(Model.of(params))
        if state_dtype is not None:
            raise ValueError(
                f"LBFGS keeps its history in the parameters' dtype, found state_dtype={state_dtype}"
                ": lower history_size to save memory"
            )
        return _History(size=self.history_size).init(params, state=state)

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        model = Model.of(params)
        found = dense_gradients(model, grads)
        if inplace and found:
            with require_array(model.params[0], "a parameter").untracked():
                return self._proposal(model, found, state).taken(self.lr, inplace=True)
        return self._proposal(model, found, state).taken(self.lr)

    def _proposal(
        self, model: Model, grads: Mapping[str, Array], state: State, least_norm: float = 1.0
    ) -> "Proposal":
        """Work out Hg and the next slots. Without a pair, H = I / max(`least_norm`, ‖g‖)."""
        _check_model(model)
        params, records = model.by_name(), unpack(state)[1]
        history = _History(size=self.history_size)
        for name in grads:
            wanted = schema(history._template.at(0), name, params[name])._replace(rule="LBFGS")
            fit(wanted, name, records.get(name), advice=GROW)
        if not grads:
            return Proposal(model, state, {}, {}, False)
        w, g = [params[name] for name in grads], list(grads.values())
        backend = require_array(w[0], "a parameter")
        held = {slot: [records[name].slots[slot] for name in grads] for slot in history.names()}
        pairs = [(held[f"s{i}"], held[f"y{i}"]) for i in range(self.history_size)]
        has_moved = reduce(and_, (records[name].updates > 0 for name in grads))
        with np.errstate(all="ignore"), backend.on_device(w[0]):
            newest = _pair(
                backend, w, g, held["last_param"], held["last_grad"], has_moved, pairs[0]
            )
            pairs = [newest, *pairs[:-1]]
            product, has_pair = _two_loops(backend, g, pairs, least_norm)
            vectors = [list(map(backend.copy, w)), list(map(backend.copy, g))]
        vectors += [vector for pair in pairs for vector in pair]
        slots = {
            name: dict(zip(history.names(), arrays, strict=True))
            for name, *arrays in zip(grads, *vectors, strict=True)
        }
        return Proposal(model, state, dict(zip(grads, product, strict=True)), slots, has_pair)


class _History(Rule):
    """Declares the slots of L-BFGS. The newest pair is `s0` and `y0`, and one not met yet is 0."""

    size: int

    def names(self) -> list[str]:
        return ["last_param", "last_grad", *(f"{x}{i}" for i in range(self.size) for x in "sy")]

    def slots(self, xp: Namespace, param: Array) -> Slots:
        return {name: xp.zeros_like(param) for name in self.names()} | {"last_param": param}


class Proposal(NamedTuple):
    """A step of L-BFGS whose length is still open.

    Attributes:
        product: Hg, by name.
        slots: What the step leaves in the state, whatever its length.
        has_pair: Whether H knows any curvature, as a 0-d array.
    """

    model: Model
    state: State
    product: dict[str, Array]
    slots: dict[str, Slots]
    has_pair: Array

    def taken(self, lr: Any, inplace: bool = False) -> tuple[Tree, State]:
        """Step along −Hg. The engine sees to schedules, counts and writing in place."""
        model, held = self.model, self.state["slots"]
        grads = {name: self.product.get(name) for name in model.names}
        bare = {**self.state, "slots": {name: {} for name in held}}
        params, state = SGD(lr).step(model.rebuild(model.params), grads, bare, inplace=inplace)
        slots = {name: {**old, **self.slots.get(name, {})} for name, old in held.items()}
        if inplace and state is bare:
            self.state["slots"] = slots
            return params, self.state
        return params, {**state, "slots": slots}


def _pair(
    backend: Backend,
    w: Vector,
    g: Vector,
    last_w: Vector,
    last_g: Vector,
    has_moved: Any,
    newest: tuple[Vector, Vector],
) -> tuple[Vector, Vector]:
    """Return s and y, both divided by √(sᵀy), which leaves H the same and needs no 1/sᵀy.

    In place of a pair without curvature comes `newest` again: its second update changes nothing.
    """
    xp = backend.xp
    s, y = ([a - b for a, b in zip(*ends, strict=True)] for ends in ((w, last_w), (g, last_g)))
    curvature = dot(backend, s, y)
    is_curved = has_moved & (curvature > epsilon(backend, w) * xp.abs(dot(backend, s, g)))
    scale = 1 / xp.sqrt(xp.where(is_curved, curvature, xp.ones_like(curvature)))
    s, y = (
        [xp.where(is_curved, a, b) for a, b in zip(backend.scaled(new, scale), old, strict=True)]
        for new, old in zip((s, y), newest, strict=True)
    )
    return s, y


def _two_loops(
    backend: Backend, g: Vector, pairs: Sequence[tuple[Vector, Vector]], least_norm: float
) -> tuple[Vector, Array]:
    """Return Hg for pairs with sᵀy = 1, the newest first, and whether any of them is not zero."""
    xp, added = backend.xp, backend.compiled(_added)
    q, weights = g, []
    for s, y in pairs:
        weights.append(dot(backend, s, q))
        q = added(q, -weights[-1], y)
    stiffness = dot(backend, pairs[0][1], pairs[0][1])
    norm = backend.astype(clip_by_global_norm(g, 1.0)[1], stiffness.dtype)
    has_pair = stiffness > 0
    q = backend.scaled(q, 1 / xp.where(has_pair, stiffness, xp.clip(norm, min=least_norm)))
    for (s, y), weight in zip(reversed(pairs), reversed(weights), strict=True):
        q = added(q, weight - dot(backend, y, q), s)
    return q, has_pair


def dot(backend: Backend, xs: Vector, ys: Vector) -> Array:
    return backend.compiled(_dot)(xs, ys)


def _dot(xp: Namespace, xs: Vector, ys: Vector) -> Array:
    return sum(xp.sum(x * y) for x, y in zip(xs, ys, strict=True))


def _added(xp: Namespace, xs: Vector, factor: Array, ys: Vector) -> Vector:
    return [x + xp.astype(factor, x.dtype) * y for x, y in zip(xs, ys, strict=True)]


def epsilon(backend: Backend, arrays: Vector) -> float:
    """Return the relative rounding error of the least precise of `arrays`."""
    return max(float(np.finfo(name).eps) for name in set(map(backend.working_dtype, arrays)))


def _check_model(model: Model) -> None:
    for name, param in model.by_name().items():
        backend, first = check_parameter(name, param), model.params[0]
        if FLOATS[dtype := backend.dtype_name(param)] == 2:
            raise TypeError(
                f"{parameter(name)} is {dtype}, expected float32 or float64: "
                "LBFGS takes differences, which 16 bits would round away"
            )
        if backend is not require_array(first, "a parameter") or not backend.same_place(
            param, first
        ):
            raise ValueError(
                "LBFGS needs all parameters in one library and on one device, but "
                f"{parameter(name)} is not with {parameter(model.names[0])}"
            )


def dense_gradients(model: Model, grads: Tree) -> dict[str, Array]:
    """Return the gradients that are not None, checked, in the dtypes that steps compute in.

    They come in the order of the sorted names, so that sums do not depend on that of a dict.
    """
    found = {}
    for name, param, grad in zip(model.names, model.params, model.gradients(grads), strict=True):
        if grad is MISSING:
            raise ValueError(f"grads has no entry for {parameter(name)}: use None to skip it")
        if grad is None:
            continue
        backend, label = check_parameter(name, param), f"the gradient of {parameter(name)}"
        grad = sparse.gradient_of(name, param, grad)
        is_sparse = isinstance(grad, sparse.RowSparse)
        values = grad.values if is_sparse else grad
        if (owner := require_array(values, label)) is not backend or not owner.is_real(values):
            raise TypeError(
                f"{label} is a {owner.name} array of {owner.dtype_name(values)}, "
                f"expected a {backend.name} array of {backend.dtype_name(param)}"
            )
        grad = sparse.dense(backend, grad, param) if is_sparse else grad
        if (shape := backend.spec(grad)[1]) != (expected := backend.spec(param)[1]):
            raise ValueError(f"{label} has shape {shape}, expected {expected}")
        found[name] = backend.astype(grad, backend.dtype(backend.working_dtype(param)))
    return dict(sorted(found.items()))
