"""The base class, which makes every optimizer a frozen, comparable, picklable value."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self, dataclass_transform

from xpoptim._backends import backend_of
from xpoptim._fields import Field, read_fields
from xpoptim._messages import suggest
from xpoptim._typing import DType, State, Tree


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Optimizer:
    """A method that turns parameters, gradients and state into new parameters and state.

    A subclass declares its hyperparameters as annotated class attributes. `lr` may be passed by
    position; the rest are keywords. Most optimizers treat each array on its own: for those,
    subclass `Rule`. Subclass `Optimizer` itself for a method that needs the whole model at once.
    """

    _fields: ClassVar[dict[str, Field]] = {}
    _positional: ClassVar[tuple[str, ...]] = ("lr",)
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        doc = cls.__doc__
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        cls.__doc__ = doc
        cls._fields = read_fields(cls)
        cls.__signature__ = _signature(cls._fields, cls._positional)

    def __init__(self, *args: Any, **arguments: Any) -> None:
        name, fields = type(self).__name__, self._fields
        positional = [key for key in self._positional if key in fields]
        if len(args) > len(positional):
            allowed = " and ".join(positional) or "nothing"
            raise TypeError(f"{name} takes {allowed} by position, found {len(args)} arguments")
        for key, value in zip(positional, args, strict=False):
            if key in arguments:
                raise TypeError(f"{name} got {key} both by position and by keyword")
            arguments[key] = value
        _refuse_unknown(name, arguments, fields)
        for key, field in fields.items():
            value = arguments[key] if key in arguments else field.default()
            if value is dataclasses.MISSING:
                raise TypeError(f"{name} needs the argument {key!r}")
            self.__dict__[key] = field.accept(value)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the fields against each other. Runs after construction and after `replace`."""

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: bool = True,
    ) -> State:
        """Return the state for `params`, as nested dicts of arrays.

        Args:
            params: An array, or a nest of dicts, lists, tuples and JAX pytrees of arrays.
            state: An earlier state. What still fits is kept and the rest is added.
            state_dtype: The dtype in which to store slots, or its name. The default is the
                parameter's dtype, and float32 for 16-bit parameters.
            compensate: Whether a 16-bit parameter carries its rounding error to the next step.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define init")

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        """Take one step and return `(params, state)`.

        Args:
            params: The parameters, named as they were for `init`.
            grads: Their gradients, matched by name. `None` skips a parameter.
            state: What `init` or the last step returned.
            inplace: Overwrite mutable parameters and state, and donate JAX buffers. Otherwise
                the inputs are left alone and the step is differentiable.

        Raises:
            TypeError, ValueError: For bad input, before anything is written.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define step")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` set here and in every inner optimizer that has the field."""
        if not changes.keys() <= self._fields.keys():
            refuse_unknown_fields(type(self).__name__, changes, [self])
        return self._replace(changes)

    def _takes_any_change(self) -> bool:
        """Tell whether some inner optimizers are unknown until a step, which then checks them."""
        return False

    def _replace(self, changes: dict[str, Any]) -> Self:
        copy = object.__new__(type(self))
        for key, field in self._fields.items():
            value = self.__dict__[key]
            if key in changes:
                value = field.accept(changes[key])
            elif isinstance(value, _HOLDERS):
                value = _replace_nested(value, changes)
            copy.__dict__[key] = value
        copy.__post_init__()
        return copy

    def _walk(self) -> Iterator["Optimizer"]:
        """Yield this optimizer and all those inside it."""
        yield self
        pending = list(self._values().values())
        for value in pending:
            if isinstance(value, Optimizer):
                yield from value._walk()
            elif type(value) in (tuple, dict):
                pending += value.values() if type(value) is dict else value

    def _schedules(self) -> list[Any]:
        """Return every schedule, here and in the optimizers inside."""
        return [
            value
            for member in self._walk()
            for key, value in member._values().items()
            if member._fields[key].is_schedule(value)
        ]

    def _values(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in self._fields}

    def __getstate__(self) -> dict[str, Any]:
        return self._values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A field that is newer than the pickle takes its default.
        self.__dict__.update({key: field.default() for key, field in self._fields.items()} | state)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"optimizers are frozen: use replace({name}=...)")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"optimizers are frozen: cannot delete {name}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Optimizer) or type(other) is not type(self):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((type(self), self._identity()))

    def _identity(self) -> tuple[Any, ...]:
        return tuple(_comparable(f, self.__dict__[key]) for key, f in self._fields.items())

    def __repr__(self) -> str:
        shown = (
            f"{key}={self.__dict__[key]!r}"
            for key, field in self._fields.items()
            if _comparable(field, self.__dict__[key]) != _comparable(field, field.default())
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class Identity:
    """Stands for an unhashable object in a key, and keeps its id from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


_ATOMS = {bool, int, float, str, type(None), object}


def hashable(value: Any) -> Any:
    """Return a key that is equal for equal values. An array off the host equals only itself."""
    if type(value) in _ATOMS:
        return value
    if type(value) in (list, tuple):
        return (type(value), *map(hashable, value))
    if type(value) is dict:
        return (dict, *((key, hashable(item)) for key, item in value.items()))
    if (backend := backend_of(value)) is not None:
        host = backend.host_view(value)
        if host is None:
            return Identity(value)
        return host.item() if host.ndim == 0 else (backend, host.dtype, host.shape, host.tobytes())
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return value


def _comparable(field: Field, value: Any) -> Any:
    return None if field.is_off(value) else hashable(value)


_HOLDERS = (Optimizer, tuple, dict)


def _replace_nested(value: Any, changes: dict[str, Any]) -> Any:
    if type(value) is tuple:
        return tuple(_replace_nested(item, changes) for item in value)
    if type(value) is dict:
        return {key: _replace_nested(item, changes) for key, item in value.items()}
    return value._replace(changes) if isinstance(value, Optimizer) else value


def refuse_unknown_fields(owner: str, given: Iterable[str], among: Iterable[Optimizer]) -> None:
    """Raise unless each name in `given` is a field somewhere in or inside `among`."""
    members = [member for optimizer in among for member in optimizer._walk()]
    if not any(member._takes_any_change() for member in members):
        _refuse_unknown(owner, given, {key for member in members for key in member._fields})


def _refuse_unknown(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    spelled_out = {"learning_rate": "lr", "epsilon": "eps", "b1": "beta1", "b2": "beta2"}
    for key in given:
        if key not in known:
            hint = suggest(spelled_out.get(key, key), known)
            if key == "betas" and "beta2" in known:
                hint = " Pass beta1 and beta2."
            raise TypeError(f"{owner} has no argument {key!r}.{hint}")


def _signature(fields: dict[str, Field], positional: tuple[str, ...]) -> inspect.Signature:
    parameter = inspect.Parameter
    parameters = [
        parameter(
            key,
            parameter.POSITIONAL_OR_KEYWORD if key in positional else parameter.KEYWORD_ONLY,
            default=parameter.empty if field.default() is dataclasses.MISSING else field.default(),
        )
        for key, field in fields.items()
    ]
    return inspect.Signature(sorted(parameters, key=lambda p: p.kind))
