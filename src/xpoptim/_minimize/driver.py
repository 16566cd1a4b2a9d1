"""The loop around an optimizer, for a function that can be evaluated anywhere."""

import math
import numbers
import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import Backend, backend_of, require_array
from xpoptim._core.optimizer import Optimizer, require_optimizer
from xpoptim._core.rule import rules_of
from xpoptim._minimize.lbfgs import LBFGS, Proposal, dense_gradients, dot, epsilon
from xpoptim._minimize.line_search import Trial, strong_wolfe
from xpoptim._state.model import Model
from xpoptim._util.messages import type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, State, Tree

_ROUNDINGS = 8  # how many roundings a value or a parameter is taken to be off by
_PATIENCE = 5  # steps that lower neither the value nor the gradient
_SCALES = 8  # how many scales of parameters are told apart before a run gives up
_CLEARANCE = 100  # the decrease that a probe first tries for, in roundings of the value


@stored("Minimum")
@dataclass(frozen=True, eq=False)
class Minimum:
    """What `minimize` found.

    Attributes:
        params: The last point, in a tree like the one given.
        value: The function there.
        steps: The number of steps that this call took.
        converged: Whether the gradient is within the tolerance, or L-BFGS has come as near to a
            minimum as rounding allows.
        state: The optimizer's state, with which `minimize` goes on from `params`.
    """

    params: Tree
    value: float
    steps: int
    converged: bool
    state: State = field(repr=False)


def minimize(
    value_and_grad: Callable[[Tree], tuple[Any, Tree]],
    params: Tree,
    opt: Optimizer = LBFGS(),  # noqa: B008  # optimizers are frozen
    *,
    max_steps: int = 1000,
    tolerance: float = 1e-5,
    state: State | None = None,
) -> Minimum:
    """Step from `params` until the gradient vanishes. `params` and `state` are left alone.

    `LBFGS` takes steps that meet the strong Wolfe conditions, and backs away from where the
    function is not finite. Any other optimizer takes its own steps, at one evaluation each. A run
    that cannot go on ends with a `RuntimeWarning`, at its last finite point.

    Args:
        value_and_grad: Takes a tree like `params`, and returns the value and the gradients there.
            A gradient of `None` holds its parameter fixed.
        tolerance: Stop once no element of the gradient is larger in magnitude.
        state: That of an earlier result or of a checkpoint, to go on from.

    Returns:
        An object with `params`, `value`, `steps`, `converged` and `state`.

    >>> import numpy as np, xpoptim as xo
    >>> result = xo.minimize(lambda x: (np.cosh(x - 2).sum(), np.sinh(x - 2)), np.zeros(2))
    >>> result.params.round(4), round(result.value, 4), result.converged
    (array([2., 2.]), 2.0, True)
    """
    require_optimizer(opt)
    if not callable(value_and_grad):
        raise TypeError(f"minimize takes a function first, found {type_name(value_and_grad)}")
    if isinstance(max_steps, bool) or not isinstance(max_steps, numbers.Integral) or max_steps < 0:
        raise ValueError(f"max_steps must be a count, found {max_steps!r}")
    if not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise ValueError(f"tolerance must be a number from 0, found {tolerance!r}")
    model = Model.of(params)
    if not model.params:
        raise ValueError(f"params must hold an array, found {params!r}")
    objective = _Objective(value_and_grad, model, opt)
    with objective.backend.untracked():
        state = opt.init(params) if state is None else state
        params = model.rebuild([require_array(x, "a parameter").copy(x) for x in model.params])
    point = objective.at(params, state)
    if not point.is_finite:
        raise ValueError(
            f"the function must be finite at the start, found the value {point.value} "
            f"and a gradient of up to {point.steepest}"
        )
    # A subclass with a step of its own is any other optimizer.
    searches = isinstance(opt, LBFGS) and type(opt).step is LBFGS.step
    path = (_searched if searches else _stepped)(opt, objective, point)
    steps, converged = 0, point.steepest <= tolerance
    try:
        while steps < max_steps and not converged:
            point, steps = next(path), steps + 1
            converged = point.steepest <= tolerance
    except StopIteration as stop:
        if not (converged := stop.value is None):
            message = f"minimize stopped after {steps} steps: {stop.value}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Minimum(point.params, point.value, steps, converged, point.state)


class _Point(NamedTuple):
    """A run's position.

    Attributes:
        given: The gradients as the function gave them, which its next call may overwrite.
        grads: Dense copies of them, by name.
        steepest: The largest magnitude in those of the parameters that are not frozen.
    """

    params: Tree
    model: Model
    state: State
    value: float
    given: Tree
    grads: dict[str, Array]
    steepest: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.steepest)


_Path = Generator[_Point, None, str | None]
"""Yields the point after each step. It ends with what went wrong, or with None at a minimum."""


class _Objective:
    """The user's function, with what it returns checked."""

    def __init__(self, function: Callable[[Tree], Any], start: Model, opt: Optimizer) -> None:
        self._function = function
        self.backend = require_array(start.params[0], "a parameter")
        self._tracked = [getattr(x, "requires_grad", False) for x in start.params]
        rules = rules_of(opt, start.by_name())
        self._free = set(start.names if rules is None else rules)

    def at(self, params: Tree, state: State) -> _Point:
        model = Model.of(params)
        for x, is_tracked in zip(model.params, self._tracked, strict=True):
            if is_tracked:  # so that torch.autograd.grad works at every point, as at the first
                x.requires_grad_()
        returned = self._function(params)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"the function must return (value, grads), found {type_name(returned)}")
        with self.backend.untracked():
            value, found = _number(returned[0]), dense_gradients(model, returned[1])
            if not found:
                raise ValueError("the function must return some gradient, found only None")
            grads = {name: require_array(x, name).copy(x) for name, x in found.items()}
            free = [x for name, x in grads.items() if name in self._free]
            return _Point(params, model, state, value, returned[1], grads, _largest(free))


def _number(value: Any) -> float:
    backend = backend_of(value)
    is_array = backend is not None and backend.is_real(value)
    if not (value.shape == () if is_array else isinstance(value, numbers.Real)):
        shape = f" of shape {tuple(value.shape)}" if backend else ""
        raise TypeError(
            "the function must return (value, grads) with a real number first, "
            f"found {type_name(value)}{shape}"
        )
    return float(value)


def _largest(arrays: Sequence[Array]) -> float:
    """Return the largest magnitude in any of `arrays`, or NaN if one has a NaN."""
    spaces = ((require_array(x, "an array").xp, x) for x in arrays if 0 not in x.shape)
    return float(np.max([float(xp.max(xp.abs(x))) for xp, x in spaces], initial=0.0))


def _stepped(opt: Optimizer, objective: _Objective, point: _Point) -> _Path:
    while True:
        with objective.backend.untracked():
            stepped = opt.step(point.params, point.given, point.state)
        if not (point := objective.at(*stepped)).is_finite:
            return "the next step leads to where the function is not finite. Is lr too large?"
        yield point


def _searched(opt: Any, objective: _Objective, point: _Point) -> _Path:
    backend = objective.backend

    def propose(state: State) -> Any:
        with backend.untracked():  # a first step of length 1 suits a function of any scale
            return opt._proposal(point.model, point.grads, state, least_norm=0.0)

    lowest, flattest, idle = point.value, point.steepest, 0
    while True:
        proposal = propose(point.state)
        found = None if idle == _PATIENCE else _search(opt, objective, point, proposal)
        if found is None and bool(proposal.has_pair):  # the history may be what misleads
            bare = {**point.state, "slots": {name: {} for name in point.state["slots"]}}
            blank = propose(opt.init(point.model.by_name(), state=bare))
            found = _search(opt, objective, point, blank)
            if found is None or found.value >= lowest - _noise(backend, point):
                # The estimate of the minimum is no proof: it knows only the directions taken.
                found = _escape(objective, point, blank, lowest)
                if found is None and _is_within_rounding(backend, point, proposal):
                    return None
        elif found is None and opt._fields["lr"].at(opt.lr, point.state["step"]) > 0:
            found = _escape(objective, point, proposal, lowest)
        if found is None:
            return (
                f"no step lowers the value, though the gradient is up to {point.steepest:.3g}. "
                "Is the gradient right, and the function smooth and free of noise?"
            )
        point = found
        idle = 0 if point.value < lowest or point.steepest < flattest else idle + 1
        lowest, flattest = min(lowest, point.value), min(flattest, point.steepest)
        yield point


def _escape(objective: _Objective, start: _Point, blank: Proposal, lowest: float) -> _Point | None:
    """Look for a point below `lowest` along directions that suit parameters of different scales.

    Along the gradient, the stiffest elements overshoot before the others have moved at all.
    """
    backend, xp = objective.backend, objective.backend.xp
    params, noise = start.model.by_name(), _noise(backend, start)
    overshot: list[Trial] = []  # the nearest trial of the last search that went uphill, if any

    def watch(trial: Trial) -> None:
        if trial.is_finite and trial.slope > 0:
            overshot[:] = [min([trial, *overshot], key=lambda one: one.length)]

    def search(direction: dict[str, Array]) -> _Point | None:
        overshot.clear()
        largest = _largest(list(direction.values()))
        if not 0 < largest < math.inf:
            return None
        proposal = blank._replace(product={name: x / largest for name, x in direction.items()})
        slope = _slope(backend, start, proposal)
        if not slope < 0:
            return None
        # The first length promises a decrease that stands well clear of the value's rounding.
        found = _follow(objective, start, proposal, _CLEARANCE * noise / -slope or 1.0, watch)
        return found if found is not None and found.value < lowest - noise else None

    # First in proportion to each parameter's size, as if all had been scaled to 1.
    with backend.untracked(), np.errstate(all="ignore"):
        relative = {name: g * params[name] * params[name] for name, g in start.grads.items()}
    found, direction = search(relative), start.grads

    # Then along the gradient, each time without the elements that overshot first.
    for _ in range(_SCALES):
        if found is not None or (found := search(direction)) is not None:
            break
        if not overshot:
            break
        beyond = overshot[0].point.grads
        direction = {
            name: xp.where(xp.sign(x) == xp.sign(beyond.get(name, x)), x, xp.zeros_like(x))
            for name, x in direction.items()
        }
    return found


def _search(opt: LBFGS, objective: _Objective, start: _Point, proposal: Proposal) -> _Point | None:
    length = float(opt._fields["lr"].at(opt.lr, start.state["step"]))
    return _follow(objective, start, proposal, length)


def _follow(
    objective: _Objective,
    start: _Point,
    proposal: Proposal,
    length: float,
    watch: Callable[[Trial], None] = lambda trial: None,
) -> _Point | None:
    """Search along a proposal, from a first length. `watch` sees every trial."""
    backend = objective.backend

    def evaluate(length: float) -> Trial:
        with backend.untracked():
            stepped = proposal.taken(length)
        point = objective.at(*stepped)
        trial = Trial(length, point.value, _slope(backend, point, proposal), point)
        watch(trial)
        return trial

    origin = Trial(0.0, start.value, _slope(backend, start, proposal))
    if not (origin.is_finite and origin.slope < 0 < length):
        return None
    trial = strong_wolfe(evaluate, origin, length, _noise(backend, start))
    return None if trial is None else trial.point


def _slope(backend: Backend, point: _Point, proposal: Proposal) -> float:
    """Return the derivative of the function along the step."""
    if not point.is_finite:
        return math.nan
    names = [name for name in proposal.product if name in point.grads]
    vectors = ([by_name[name] for name in names] for by_name in (point.grads, proposal.product))
    with np.errstate(all="ignore"):
        return -float(dot(backend, *vectors)) if names else 0.0


def _noise(backend: Backend, point: _Point) -> float:
    return _ROUNDINGS * epsilon(backend, point.model.params) * abs(point.value)


def _is_within_rounding(backend: Backend, point: _Point, proposal: Proposal) -> bool:
    """Tell whether the step to the estimated minimum is too small for the value or for `params`."""
    params = [x for name, x in point.model.by_name().items() if name in proposal.product]
    error = _ROUNDINGS * epsilon(backend, params)
    with backend.untracked():
        is_short = _largest(list(proposal.product.values())) <= error * _largest(params)
    return is_short or abs(_slope(backend, point, proposal)) <= 2 * _noise(backend, point)
