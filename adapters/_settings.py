"""Hyperparameters as the adapters that need no framework take them in and show them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xpoptim import Clipped, Groups, Optimizer, Scalar, schedules
from xpoptim._backends import backend_of
from xpoptim._engine.checks import owner
from xpoptim._engine.form import value_at
from xpoptim._optimizer import _refuse_unknown, hashable
from xpoptim._typing import Array, DType
from xpoptim.adapters._variables import holder_of, is_a


class Precision(NamedTuple):
    """How the state of 16-bit parameters is stored.

    Attributes:
        like_host: Without a `state_dtype`, give bfloat16 parameters bfloat16 slots.
    """

    state_dtype: DType
    compensate: bool
    like_host: bool = False

    def options(self, param: Array) -> dict[str, Any]:
        """Return the keywords of `init` for this parameter."""
        dtype = self.state_dtype
        if dtype is None and self.like_host:
            is_bfloat16 = owner(param, "a parameter").dtype_name(param) == "bfloat16"
            dtype = "bfloat16" if is_bfloat16 else None
        return {"state_dtype": dtype, "compensate": self.compensate}


def bound(
    dialect: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call of `dialect` by name, with the defaults."""
    signature = inspect.signature(dialect)
    _refuse_unknown(dialect.__name__, keywords, signature.parameters)
    try:
        call = signature.bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{dialect.__name__}: {error}") from None
    call.apply_defaults()
    return dict(call.arguments)


def name_after(cls: Any, dialect: Callable[..., Any]) -> None:
    """Give a class its dialect function, and its text and arguments in place of `*args`."""
    own = list(inspect.signature(cls.__init__).parameters.values())[1:]
    parameters = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
    parameters += inspect.signature(dialect).parameters.values()
    parameters += [p for p in own if p.kind is p.KEYWORD_ONLY]
    cls._dialect = staticmethod(dialect)
    cls.__signature__ = inspect.Signature(parameters)
    cls.__doc__ = cls.__doc__ or dialect.__doc__


def _is_foreign(value: Any) -> bool:
    tensor = is_a(value, "tensorflow", "Tensor") or is_a(value, "mindspore", "Tensor")
    return tensor or holder_of(value) is not None


@dataclass(frozen=True, eq=False)
class _Polled:
    """A schedule that reads a framework's own scalar, scheduler or schedule at each step."""

    source: Any
    arguments: int | None  # None if it is not to be called

    def __call__(self, step: Array) -> Any:
        value = self.source if self.arguments is None else self.source(*[step][: self.arguments])
        if (holder := holder_of(value)) is not None:
            return holder.read(value)
        return float(value) if _is_foreign(value) else value


def as_rate(value: Any) -> Scalar:
    """Return a framework's way to give a learning rate as a `Scalar`."""
    if type(value) is float or backend_of(value) or isinstance(value, schedules._Schedule):
        return value
    if _is_foreign(value):
        return _Polled(value, None)
    if not callable(value):
        return value
    try:
        inspect.signature(value).bind(0)
    except TypeError:
        return _Polled(value, 0)
    except ValueError:  # a builtin that tells nothing of its arguments
        pass
    return _Polled(value, 1)


def steppers(opt: Optimizer) -> list[Optimizer]:
    """Return the optimizers in `opt` that compute steps, and do not only choose or clip."""
    return [member for member in opt._walk() if not isinstance(member, Groups | Clipped)]


def shared_scalars(opt: Optimizer) -> dict[str, Scalar]:
    """Return the scalar fields on whose values the rules of `opt` agree."""
    seen: dict[str, dict[Any, Scalar]] = {}
    rules = steppers(opt)
    # A wrapper's inner rule has the last word: LARS, for one, steps at its inner rule's rate.
    for layer in (rules, [rule for rule in rules if len(list(rule._walk())) == 1]):
        found: dict[str, dict[Any, Scalar]] = {}
        for rule in layer:
            for key, value in rule._values().items():
                if rule._fields[key].interval is not None and value is not None:
                    found.setdefault(key, {})[hashable(value)] = value
        seen |= found
    return {key: values.popitem()[1] for key, values in seen.items() if len(values) == 1}


def current(opt: Optimizer, key: str, step: Array) -> Any:
    """Return the value of a scalar after `step` steps, or raise if `opt` has no single one."""
    scalars = shared_scalars(opt)
    if key not in scalars:
        raise ValueError(f"{opt!r} has no single {key}")
    field = next(member._fields[key] for member in opt._walk() if key in member._fields)
    return value_at(field, scalars[key], step)
