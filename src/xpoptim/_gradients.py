"""Functions of all the gradients at once: global clipping, and the check for overflow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np

from xpoptim import _sparse
from xpoptim._backends import FLOATS, NUMPY, Backend, backend_of
from xpoptim._engine.checks import owner
from xpoptim._engine.form import value_at
from xpoptim._engine.namespace import EagerNamespace
from xpoptim._fields import Scalar
from xpoptim._messages import parameter, type_name
from xpoptim._optimizer import Optimizer
from xpoptim._rule import PerArray, Rule
from xpoptim._sparse import RowSparse
from xpoptim._tree import flatten
from xpoptim._typing import Array, DType, State, Tree


def clip_by_global_norm(grads: Tree, max_norm: Any) -> tuple[Tree, Array]:
    """Scale all gradients by one factor, so that together their 2-norm is at most `max_norm`.

    The inputs are left alone, and no value is read back from a device.

    Returns:
        The clipped gradients, and their norm before clipping as a 0-d array.

    >>> import numpy as np, xpoptim as xo
    >>> xo.clip_by_global_norm([np.array([3.0]), np.array([4.0]), None], 2.5)
    ([array([1.5]), array([2.]), None], array(5.))
    """
    tree = flatten(grads)
    limit = Clipped._fields["max_norm"]._replace(label="max_norm").read(max_norm)
    clipped, norm = _clipped(tree.names, tree.leaves, limit)
    return tree.rebuild(clipped), norm


def all_finite(grads: Tree) -> Array:
    """Return a 0-d boolean array: whether no gradient holds a NaN or an infinity.

    >>> import numpy as np, xpoptim as xo
    >>> bool(xo.all_finite({"w": np.array([1.0, np.inf]), "b": None}))
    False
    """
    tree = flatten(grads)
    backend, found = _present(tree.names, tree.leaves)
    arrays = [grad.values if isinstance(grad, RowSparse) else grad for grad in found.values()]
    if not arrays:
        return np.array(True)
    xp = backend.xp
    flags = [backend.beside(xp.all(xp.isfinite(x)), arrays[0]) for x in arrays]
    return backend.result(xp.all(xp.stack(flags)), ())


class Clipped(PerArray):
    """Applies `clip_by_global_norm` to the gradients before each step of `inner`.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Clipped(xo.SGD(1.0), 2.5), np.zeros(2)
    >>> opt.step(w, np.array([3.0, 4.0]), opt.init(w))[0]
    array([-1.5, -2. ])
    """

    inner: Optimizer
    max_norm: Annotated[Scalar, "[0, inf]"]

    _positional: ClassVar[tuple[str, ...]] = ("inner", "max_norm")

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Optimizer):
            raise TypeError(f"Clipped needs an optimizer first, found {type_name(self.inner)}")

    @property
    def _per_array(self) -> PerArray:
        assert isinstance(self.inner, PerArray)
        return self.inner

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list[Rule | None]:
        return self._per_array._assign(names, params)

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        self._per_array._check_model(names, params)

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        clipped = _clipped(names, grads, self._limit(step))[0]
        return self._per_array._condition(names, params, clipped, step)

    def _limit(self, step: Array) -> Any:
        return value_at(self._fields["max_norm"], self.max_norm, step)

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: bool = True,
    ) -> State:
        return self.inner.init(params, state=state, state_dtype=state_dtype, compensate=compensate)

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        if all(isinstance(member, PerArray) for member in self._walk()):
            return super().step(params, grads, state, inplace=inplace)
        clipped = clip_by_global_norm(grads, self._limit(state.get("step")))[0]
        return self.inner.step(params, clipped, state, inplace=inplace)


def _present(names: Sequence[str], leaves: Sequence[Any]) -> tuple[Backend, dict[int, Any]]:
    """Return the one backend of the gradients, and those that are not None by position."""
    first, found = None, {}
    for position, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        grad, label = _sparse.from_native(leaf), f"the gradient of {parameter(name)}"
        if grad is None or isinstance(grad, str) or (callable(grad) and backend_of(grad) is None):
            continue
        if isinstance(grad, RowSparse):
            grad = _sparse.checked(grad, label)[1]
        values = grad.values if isinstance(grad, RowSparse) else grad
        backend = owner(values, label)
        if not backend.is_real(values):
            raise TypeError(f"{label} is {backend.dtype_name(values)}, expected a real dtype")
        if first is None or (first is NUMPY and backend.wraps_numpy):
            first = backend
        if backend is not first and not (backend is NUMPY and first.wraps_numpy):
            raise TypeError(f"{label} is a {backend.name} array among {first.name} arrays")
        found[position] = grad
    return first or NUMPY, found


def _clipped(names: Sequence[str], leaves: Sequence[Any], limit: Any) -> tuple[list[Any], Array]:
    backend, found = _present(names, leaves)
    arrays = [grad.values if isinstance(grad, RowSparse) else grad for grad in found.values()]
    if not arrays:
        return list(leaves), np.array(0.0)
    working = max(map(backend.working_dtype, arrays))
    xp, clipped = EagerNamespace(backend, arrays[0], working), list(leaves)
    with np.errstate(all="ignore"), backend.on_device(arrays[0]):
        summed = [_merged(backend, g) if isinstance(g, RowSparse) else g for g in found.values()]
        norm = xp.sqrt(xp.number(backend.sum_of_squares(summed)))
        limit = xp.number(limit)
        # A NaN norm takes the second branch, so that it reaches every gradient.
        scale = xp.array(xp.where(norm <= limit, 1.0, limit / xp.where(norm == 0, 1.0, norm)))
        for (position, grad), x in zip(found.items(), arrays, strict=True):
            wide = backend.astype(x, backend.dtype(backend.working_dtype(x)))
            scaled = wide * backend.astype(backend.beside(scale, x), wide.dtype)
            scaled = backend.astype(
                scaled, x.dtype if backend.dtype_name(x) in FLOATS else wide.dtype
            )
            clipped[position] = (
                replace(grad, values=scaled) if isinstance(grad, RowSparse) else scaled
            )
    return clipped, backend.astype(xp.array(norm), xp.working)


def _merged(backend: Backend, grad: RowSparse) -> Array:
    return _sparse.merged(backend, grad, backend.dtype(backend.working_dtype(grad.values)))[0]
