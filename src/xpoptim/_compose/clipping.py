"""Functions of all the gradients at once: global clipping, and the check for overflow."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from xpoptim._backends import NUMPY, Backend, backend_of, require_array
from xpoptim._backends.namespace import EagerNamespace
from xpoptim._compat.tracers import unconverted
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.clips import Clip
from xpoptim._core.complex import as_pairs, from_pairs, is_complex
from xpoptim._core.fields import Scalar
from xpoptim._core.language import model_sum
from xpoptim._core.rule import PerArray, Rule
from xpoptim._engine.norms import Norms, norms_for
from xpoptim._ir.norm import two_norm
from xpoptim._rules.shared import Update, clip_factor
from xpoptim._state import sparse
from xpoptim._state.model import Model
from xpoptim._state.sparse import RowSparse
from xpoptim._state.storage import Compensate
from xpoptim._state.tree import flatten
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, DType, Namespace, State, Tree


@unconverted
def clip_by_global_norm(grads: Tree, max_norm: Any) -> tuple[Tree, Array]:
    """Scale all gradients by one factor, so that together their 2-norm is at most `max_norm`.

    The inputs are left alone, and no value is read back from a device. A `max_norm` of None or a
    literal 0 does not clip.

    Returns:
        The clipped gradients, and their norm before clipping as a 0-d array.

    >>> import numpy as np, xpoptim as xo
    >>> xo.clip_by_global_norm([np.array([3.0]), np.array([4.0]), None], 2.5)
    ([array([1.5]), array([2.]), None], array(5.))
    """
    tree = flatten(grads)
    is_off = max_norm is None or (isinstance(max_norm, numbers.Real) and max_norm == 0)
    limit = math.inf if is_off else _MAX_NORM.read(max_norm)
    found = _measured(tree.leaves, limit)
    if (products := found and found.kernels.scaled(found.arrays, found.factor)) is None:
        real, norm = _clipped(tree.names, list(map(as_pairs, tree.leaves)), limit, widen=False)
        pairs = zip(real, tree.leaves, strict=True)
        return tree.rebuild([from_pairs(x) if is_complex(old) else x for x, old in pairs]), norm
    assert found is not None
    scaled, norm = iter(products), found.kernels.as_array(found.norm, found.arrays[0])
    return tree.rebuild([leaf if leaf is None else next(scaled) for leaf in tree.leaves]), norm


@unconverted
def all_finite(grads: Tree) -> Array:
    """Return a 0-d boolean array: whether no gradient holds a NaN or an infinity.

    >>> import numpy as np, xpoptim as xo
    >>> bool(xo.all_finite({"w": np.array([1.0, np.inf]), "b": None}))
    False
    """
    tree = flatten(grads)
    arrays = [leaf for leaf in tree.leaves if leaf is not None]
    if (kernels := norms_for(arrays)) and (verdict := kernels.all_finite(arrays)) is not None:
        return verdict
    backend, found = _present(tree.names, list(map(as_pairs, tree.leaves)))
    arrays = [grad.values if isinstance(grad, RowSparse) else grad for grad in found.values()]
    if not arrays:
        return np.array(True)
    return backend.result(backend.all_finite(arrays), ())


class Clipped(Wrapper):
    """Applies `clip_by_global_norm` to the gradients before each step of `inner`.

    Args:
        max_norm: None and a literal 0 switch the clipping off. The norm is still taken.
        keep_norm: Put the norm before clipping in `state["grad_norm"]`, as a 0-d float32. Inside
            `Accumulate` it is 0 after a call that takes no step. Inside `Groups` it is refused.

    >>> import numpy as np, xpoptim as xo
    >>> opt, w = xo.Clipped(xo.SGD(1.0), 2.5, keep_norm=True), np.zeros(2)
    >>> w, state = opt.step(w, np.array([3.0, 4.0]), opt.init(w))
    >>> w, float(state["grad_norm"])
    (array([-1.5, -2. ]), 5.0)
    """

    max_norm: Annotated[Scalar, "[0, inf]"] | None
    keep_norm: bool = False

    _positional: ClassVar[tuple[str, ...]] = ("inner", "max_norm")
    _clips_together: ClassVar[bool] = True
    _is_resolved: ClassVar[bool] = False

    _sum_scope: ClassVar[tuple[Hashable, ...] | None] = None
    """Set on a copy that clips within the step: its place in the nest, which tells norms apart."""

    def _check(self) -> None:
        """It needs only the gradients, so `inner` may have a step of its own."""

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        """A new `max_norm` goes on to any `Clipped` inside."""
        return PerArray._own(self, changes, unclaimed)

    def _within(self, scope: tuple[Hashable, ...]) -> Self:
        """Return a copy that clips within the step, by the norm of all that have this scope."""
        copy = self._with({"keep_norm": False})
        vars(copy)["_sum_scope"] = scope
        return copy

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        if self._sum_scope is not None:
            return [cast(Rule, self)] * len(names)
        rules: list[Rule | None] = self.inner._assign(names, params, clipping)
        if not clipping:
            return rules
        return self._derived(self._scoped(rules, "inner"), self._around)

    def _around(self, rule: Rule) -> Rule:
        return Wrapper._around(self._within(self._sum_scope or ()), rule)

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        def squares(scale: Array) -> Array:
            return model_sum(xp, xp.square(grad * scale))

        # All parameters must take one scale, whatever their dtypes. `read_norm` reads both sums.
        norm = two_norm(xp, "float32", squares(1.0), squares)
        clipped = grad * clip_factor(xp, norm, math.inf if self.max_norm is None else self.max_norm)
        return cast(Update, self.inner.update(xp, param, clipped, t, **slots))

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        inner = [x._replace(scope=("inner", *x.scope)) for x in super()._clips(names, params)]
        return [Clip(self._clip, range(len(names)), last=not inner), *inner]

    def _clip(
        self,
        names: Sequence[str],
        grads: list[Any],
        step: Array,
        clip: Clip,
        loss_scale: Array,
        whole: Any,
    ) -> tuple[list[Any], Any, Any]:
        limit = self._limit(step)
        is_read = type(limit) is float and type(self.max_norm) not in (int, float, type(None))
        if is_read and require_array(step, "the step").is_capturing(step):
            raise ValueError("a CUDA graph would freeze max_norm, which is read on the host")
        limit = limit if loss_scale is None else limit * loss_scale
        factor: Any = None
        if whole is None and clip.last and (found := _measured(grads, limit)) is not None:
            factor, norm = found.factor, found.norm
        elif clip.last and (whole is not None or clip.is_watched):
            norm = measure_norm(names, grads) if whole is None else whole
            factor = _find_factor(norm, limit)
        else:
            grads, norm = _clipped(names, grads, limit, widen=True, whole=whole)
        return grads, factor, norm if loss_scale is None else norm / loss_scale

    def _steps_itself(self) -> bool:
        return type(self).step is not Clipped.step

    def _limit(self, step: Array) -> Any:
        if _MAX_NORM.is_off(self.max_norm):
            return math.inf
        return self._fields["max_norm"].at(self.max_norm, step)

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> State:
        options = {"state": state, "state_dtype": state_dtype, "compensate": compensate}
        return self._with_norm(self.inner.init(params, **options), params)

    def _shown(self, norm: Any, params: Tree) -> State:
        if not self.keep_norm:
            return {}
        like = next(iter(Model.of(params).params), np.zeros(()))
        backend = require_array(like, "a parameter")
        if type(norm) is float or backend_of(norm) is not backend:
            return {"grad_norm": backend.from_numpy(np.array(norm, "float32"), like)}
        return {"grad_norm": backend.astype(norm, backend.dtype("float32"))}

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        if self.inner._in_engine:
            return super().step(params, grads, state, inplace=inplace)
        # As an array, so that a schedule's 0 is a limit, as it is in the engine.
        limit = self._limit(state.get("step"))
        clipped, norm = clip_by_global_norm(
            grads, np.array(limit) if type(limit) is float else limit
        )
        params, state = self.inner.step(params, clipped, state, inplace=inplace)
        state.update(self._shown(norm, params))
        return params, state

    def eval_params(self, params: Tree, state: State) -> Tree:
        return self.inner.eval_params(params, state)


_MAX_NORM = Clipped._fields["max_norm"]._replace(label="max_norm")


def _present(names: Sequence[str], leaves: Sequence[Any]) -> tuple[Backend, dict[int, Any]]:
    """Return the one backend of the gradients, and those that are not None by position."""
    first, found = None, {}
    for position, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        grad, label = sparse.from_native(leaf), f"the gradient of {parameter(name)}"
        if grad is None or isinstance(grad, str) or (callable(grad) and backend_of(grad) is None):
            continue
        if isinstance(grad, RowSparse):
            grad = sparse.check_rows(grad, label)[1]
        values = grad.values if isinstance(grad, RowSparse) else grad
        backend = require_array(values, label)
        if not backend.is_real(values):
            raise TypeError(f"{label} is {backend.dtype_name(values)}, expected a real dtype")
        if first is None or (first is NUMPY and backend.wraps_numpy):
            first = backend
        if backend is not first and not (backend is NUMPY and first.wraps_numpy):
            raise TypeError(f"{label} is a {backend.name} array among {first.name} arrays")
        found[position] = grad
    return first or NUMPY, found


class _Measured(NamedTuple):
    kernels: Norms
    arrays: list[Array]
    norm: Any
    factor: Any


def _measured(leaves: Sequence[Any], limit: Any) -> _Measured | None:
    """Take the norm with a kernel, if one can take every gradient."""
    arrays = [leaf for leaf in leaves if leaf is not None]
    if (kernels := norms_for(arrays)) is None:
        return None
    if type(limit) is not float and (
        kernels.gpu is None or kernels.backend.obstacle([limit], False)
    ):
        return None
    if (norm := kernels.norm(arrays)) is None:
        return None
    if type(norm) is float and not math.isfinite(norm):
        return None
    return _Measured(kernels, arrays, norm, _find_factor(norm, limit))


def _find_factor(norm: Any, limit: Any) -> Any:
    """Return a float for floats, and otherwise a 0-d array."""
    if type(norm) is float and type(limit) is float:
        return 1.0 if norm <= limit else limit / norm
    like = limit if type(norm) is float else norm
    backend = require_array(like, "max_norm")
    xp = EagerNamespace(backend, like, backend.name_of(backend.widest_float(like)))
    with backend.on_device(like):
        return xp.array(clip_factor(xp, xp.number(norm), xp.number(limit)))


def _clipped(
    names: Sequence[str], leaves: Sequence[Any], limit: Any, *, widen: bool, whole: Any = None
) -> tuple[list[Any], Array]:
    """Clip with the library's own operations. With `widen`, 16-bit gradients become float32.

    Args:
        whole: The norm to go by, if these are only some of the gradients.
    """
    backend, found = _present(names, leaves)
    arrays = [grad.values if isinstance(grad, RowSparse) else grad for grad in found.values()]
    if not arrays:
        return list(leaves), np.array(0.0)
    working = max(map(backend.working_dtype, arrays))
    xp, clipped = EagerNamespace(backend, arrays[0], working), list(leaves)
    with np.errstate(all="ignore"), backend.on_device(arrays[0]):
        # Rows that cancel must do so before they are scaled and rounded.
        summed = [_merged(backend, g) if isinstance(g, RowSparse) else g for g in found.values()]
        norm = _norm(xp, working, summed) if whole is None else xp.number(whole)
        factor = xp.array(xp.astype(clip_factor(xp, norm, xp.number(limit)), xp.working))
        wide = [backend.astype(x, backend.dtype(backend.working_dtype(x))) for x in summed]
        products = backend.scaled(wide, factor)
        for (position, grad), x, scaled in zip(found.items(), arrays, products, strict=True):
            if not widen and backend.dtype_name(x) in FLOATS:
                scaled = backend.astype(scaled, x.dtype)
            is_sparse = isinstance(grad, RowSparse)
            clipped[position] = replace(grad, values=scaled) if is_sparse else scaled
    return clipped, backend.astype(xp.array(norm), xp.working)


def measure_norm(names: Sequence[str], leaves: Sequence[Any]) -> Any:
    """Return the norm that `Clipped` takes: a float, or a 0-d array if it is on a device."""
    arrays = [leaf for leaf in leaves if leaf is not None]
    if (kernels := norms_for(arrays)) and (norm := kernels.norm(arrays)) is not None:
        return norm
    backend, found = _present(names, leaves)
    summed = [_merged(backend, g) if isinstance(g, RowSparse) else g for g in found.values()]
    if not summed:
        return 0.0
    working = max(map(backend.working_dtype, summed))
    xp = EagerNamespace(backend, summed[0], working)
    with np.errstate(all="ignore"), backend.on_device(summed[0]):
        norm = xp.array(_norm(xp, working, summed))
    # No kernel on shards takes a scalar that is on the device, so those are better off waiting.
    is_read = backend.numpy_view(norm) is not None or backend.any_sharded(summed)
    return float(norm) if is_read else norm


def _norm(xp: EagerNamespace, working: str, arrays: Sequence[Array]) -> Array:
    def squares(scale: Array) -> Array:
        return xp.wrap(xp.backend.sum_of_squares(arrays, xp.array(scale)))

    return xp.norm(working, squares)


def _merged(backend: Backend, grad: RowSparse) -> Array:
    """Return the values with each row's total at one of its places, and zeros at the others."""
    totals = sparse.merge_rows(backend, grad, backend.dtype(backend.working_dtype(grad.values)))[0]
    ranks = backend.xp.argsort(backend.xp.argsort(grad.indices))
    return backend.xp.take(totals, ranks, axis=0)
