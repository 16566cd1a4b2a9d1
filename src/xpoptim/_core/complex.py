"""Complex parameters. Rules, kernels and slots see each as real, with one more axis of length 2."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Any

from xpoptim._backends import backend_of, require_array
from xpoptim._core.optimizer import Optimizer, map_rules
from xpoptim._core.stepper import Arrays, LossScale, RuleStepper, Then
from xpoptim._state.sparse import RowSparse, from_native
from xpoptim._state.storage import Storage
from xpoptim._targets.job import Mode
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, DType, State


@lru_cache(typed=True)  # or it would compare the dtypes of two libraries, which some warn of
def _is_complex_dtype(dtype: DType) -> bool:
    return "complex" in str(dtype).lower()


def is_complex(x: Any) -> bool:
    """Tell whether `x` is a complex array, or a sparse gradient with such values."""
    return _is_complex_dtype(getattr(x.values if type(x) is RowSparse else x, "dtype", None))


def as_pairs(x: Any) -> Any:
    """Return a complex array or gradient as pairs of reals, and anything else as it is."""
    if not is_complex(x):
        return x
    if isinstance(x := from_native(x), RowSparse):
        return replace(x, values=as_pairs(x.values))
    return require_array(x, "a complex value").as_pairs(x)


def from_pairs(x: Any) -> Any:
    if isinstance(x, RowSparse):
        return replace(x, values=from_pairs(x.values))
    return require_array(x, "a pair").from_pairs(x)


def viewed(rule: Any, name: str, param: Array) -> tuple[Any, Array]:
    """Return the real rule and the real array that stand for a rule and its parameter."""
    return (_paired(rule, name), as_pairs(param)) if is_complex(param) else (rule, param)


def _paired(rule: Any, name: str) -> Any:
    """Return the rule that knows its last axis for a pair, if that changes what it does."""
    modes = {id(member): getattr(member, "complex_mode", "pairs") for member in rule._walk()}
    for member in rule._walk():
        if (mode := modes[id(member)]) not in member._complex_modes:
            other = "".join(f": use complex_mode={x!r}" for x in member._complex_modes)
            raise TypeError(
                f"{parameter(name)} is complex, but {type(member).__name__} has no meaning for "
                f"that with complex_mode={mode!r}{other or ', nor with the other'}"
            )

    def marked(member: Optimizer, changes: Any) -> Optimizer:
        copy = member._with(changes)
        vars(copy).update({"_paired": True} if id(member) in heeding else {})
        return copy

    heeding = {
        id(x) for x in rule._walk() if modes[id(x)] == "modulus" or getattr(x, "_names_axes", False)
    }
    if not heeding:
        return rule
    return rule._made.get("paired", lambda: map_rules(rule, lambda _: {}, marked))


def stepper_for(
    names: Sequence[str], params: Arrays, storage: Storage, *options: Any
) -> RuleStepper:
    """Return a `RuleStepper`, which costs a model without complex parameters nothing more."""
    dtypes = set(map(getattr, params, repeat("dtype"), repeat(None)))
    kind = ComplexStepper if any(map(_is_complex_dtype, dtypes)) else RuleStepper
    return kind(names, storage, *options)


class ComplexStepper(RuleStepper):
    """Steps the pairs. Selectors still see the parameters themselves."""

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        rules = self._choose_rules(opt, params) if rules is None else rules
        each = zip(rules, self.names, params, strict=True)
        paired = [rule and (_paired(rule, n) if is_complex(x) else rule) for rule, n, x in each]
        super().assign(opt, params, paired)

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        return super().init(list(map(as_pairs, params)), state, recycle=recycle)

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        return super().load(state, list(map(as_pairs, params)), convert=convert)

    def routes(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode
    ) -> dict[str, tuple[str, str]]:
        return super().routes(list(map(as_pairs, params)), self._real(params, grads), arrays, mode)

    def step(
        self,
        params: Arrays,
        grads: Arrays,
        arrays: Arrays,
        mode: Mode,
        then: Then = None,
        scaler: LossScale | None = None,
    ) -> tuple[Arrays, Arrays]:
        pairs, results = list(map(as_pairs, params)), list[Array]()

        def finish(new: Arrays, arrays: Arrays) -> None:
            results.extend(map(_restored, params, pairs, new, repeat(mode)))
            if then is not None:
                then(results, arrays)

        arrays = super().step(pairs, self._real(params, grads), arrays, mode, finish, scaler)[1]
        return results, arrays

    def find_sole_call(self) -> None:
        return None  # the views come before and after it

    def _real(self, params: Arrays, grads: Arrays) -> list[Any]:
        for name, param, grad in zip(self.names, params, grads, strict=True):
            values = grad.values if isinstance(grad, RowSparse) else grad
            if (backend := backend_of(values)) and is_complex(param) and not is_complex(values):
                found = backend.dtype_name(values)
                raise TypeError(f"the gradient of {parameter(name)} is {found}, expected complex")
        return [as_pairs(g) if is_complex(x) else g for x, g in zip(params, grads, strict=True)]


def _restored(param: Array, pairs: Array, new: Array, mode: Mode) -> Array:
    """Return what a step has made of `param`, given what it has made of its `pairs`."""
    if pairs is param:
        return new
    backend = require_array(param, "a parameter")
    if mode != "inplace" or not backend.is_mutable(param):
        return param if new is pairs and mode == "pure" else backend.from_pairs(new)
    if not backend.views_pairs(param):
        backend.write(param, backend.from_pairs(new))
    return param
