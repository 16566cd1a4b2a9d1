"""Replays a recorded case on any backend, and measures how far it strays from the recording."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpoptim._core.optimizer import Optimizer
from xpoptim._state.sparse import RowSparse
from xpoptim._util.typing import Array
from xpoptim.conformance._cases import Case, Tolerance


@dataclass(frozen=True, eq=False)
class Replay:
    """The outcome of one replay.

    Attributes:
        errors: For each parameter, its distance from the recording after each step, over the
            farthest that the recording took it. Standing still scores 1, and NaN scores infinity.
    """

    case: Case
    dtype: str
    errors: Mapping[str, NDArray[np.float64]] = field(repr=False)

    @property
    def tolerance(self) -> Tolerance:
        return self.case.tolerances[self.dtype]

    @property
    def curve(self) -> NDArray[np.float64]:
        """The worst parameter's error after each step."""
        worst: NDArray[np.float64] = np.max(list(self.errors.values()), axis=0)
        return worst

    @property
    def worst(self) -> float:
        return float(self.curve.max())

    @property
    def passed(self) -> bool:
        return self.worst <= self.tolerance.value

    @property
    def first_difference(self) -> tuple[int, str] | None:
        """The first step, counted from 1, that is out of tolerance, and its worst parameter."""
        if self.passed:
            return None
        index = int(np.argmax(self.curve > self.tolerance.value))
        return index + 1, max(self.errors, key=lambda name: float(self.errors[name][index]))

    def __str__(self) -> str:
        case, (limit, reason) = self.case, self.tolerance
        verdict = "agrees with"
        if self.first_difference is not None:
            verdict = "differs, first at step {} in {!r}, from".format(*self.first_difference)
        return (
            f"{case.dialect}.{case.call} in {self.dtype} {verdict} {case.label}: "
            f"worst error {self.worst:.1e}, tolerance {limit:.0e} ({reason})"
        )


def replay(
    case: Case,
    to_backend: Callable[[NDArray[Any]], Array],
    to_numpy: Callable[[Array], NDArray[Any]],
    dtype: str | None = None,
    *,
    inplace: bool = False,
    optimizer: Optimizer | None = None,
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
) -> Replay:
    """Run `case` on a backend and compare every step with the recording.

    Args:
        to_backend: Moves a NumPy array to the backend and keeps its dtype. It is given a fresh
            array each time, so it need not copy. Sparse cases also pass it int32 row numbers.
        to_numpy: Brings an array back.
        dtype: One of `case.tolerances`. The default is the dtype of the recording.
        inplace: Passed to `step`.
        optimizer: Runs in place of the one that the case names.
        transform: Wraps the step function `(params, grads, state)`, as `jax.jit` does.

    Raises:
        ValueError: If the case cannot be replayed in `dtype`, or the backend changes the dtype.
    """
    dtype = dtype or case.dtype
    if dtype not in case.tolerances:
        raise ValueError(f"{case.name} replays in {' or '.join(case.tolerances)}, not {dtype!r}")
    opt = case.optimizer() if optimizer is None else optimizer
    step: Callable[..., Any] = partial(opt.step, inplace=inplace)
    step = step if transform is None else transform(step)

    def gradient(name: str, index: int) -> Any:
        dense = case.grads[name][index].astype(dtype)
        if case.skips and not dense.any():
            return None
        if name not in case.rows:
            return to_backend(dense)
        rows = case.rows[name][index].astype("int32")
        return RowSparse(to_backend(rows), to_backend(dense[rows]))

    params = {name: to_backend(start.astype(dtype)) for name, start in case.start.items()}
    state = opt.init(params)
    visited: dict[str, list[NDArray[Any]]] = {name: [] for name in params}
    for index in range(case.steps):
        params, state = step(params, {name: gradient(name, index) for name in visited}, state)
        shown = opt.eval_params(params, state) if case.evaluates else params
        for name, path in visited.items():
            path.append(np.array(to_numpy(shown[name])))

    errors = {}
    for name, path in visited.items():
        found = np.stack(path)
        if found.dtype != dtype:
            raise ValueError(f"{case.name}: {name!r} came back as {found.dtype}, expected {dtype}")
        errors[name] = _errors(found.astype("float64") - case.start[name], case.displacements[name])
    return Replay(case, dtype, errors)


def _errors(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    def lengths(displacements: NDArray[Any]) -> Any:
        return np.linalg.norm(displacements.reshape(len(found), -1).astype("float64"), axis=1)

    with np.errstate(all="ignore"):
        distance = lengths(found - expected)
        # A parameter that the recording leaves alone must not move at all.
        errors = np.where(distance == 0, 0.0, distance / lengths(expected).max())
    return np.where(np.isnan(errors), np.inf, errors)
