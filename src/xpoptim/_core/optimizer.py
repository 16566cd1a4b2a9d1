"""The base class, which makes every optimizer a frozen, comparable, picklable value."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from xpoptim._backends import backend_of
from xpoptim._compat.tracers import unconverted
from xpoptim._core.clock import Hand, Timing
from xpoptim._core.fields import Field, read_fields
from xpoptim._core.fingerprint import Same, is_ours
from xpoptim._state.storage import Compensate
from xpoptim._util.messages import refuse_unknown, type_name
from xpoptim._util.typing import DType, State, Tree

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Optimizer:
    """A method that turns parameters, gradients and state into new parameters and state.

    A subclass declares its hyperparameters as annotated class attributes. `lr` may be passed by
    position; the rest are keywords. Most optimizers treat each array on its own: for those,
    subclass `Rule`. Subclass `Optimizer` itself for a method that needs the whole model at once.
    """

    _fields: ClassVar[dict[str, Field]] = {}
    _positional: ClassVar[tuple[str, ...]] = ("lr",)
    _clips_together: ClassVar[bool] = False
    _is_rule: ClassVar[bool] = False
    # Values for some fields, where an optimizer was stored before it had them.
    _former_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    _MEMOS: ClassVar[tuple[str, ...]] = (
        "_in_engine",
        "_made",
        "_may_clip",
        "_may_keep_time",
        "_template",
    )
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        doc = cls.__doc__
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        cls.__doc__ = doc
        cls._fields = read_fields(cls)
        cls.__signature__ = _signature(cls._fields, cls._positional)
        for method in (cls.init, cls.step, cls.eval_params, cls.replace) if is_ours(cls) else ():
            unconverted(method)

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
        refuse_unknown(name, arguments, fields)
        for key, field in fields.items():
            value = arguments[key] if key in arguments else field.default()
            if value is dataclasses.MISSING:
                raise TypeError(f"{name} needs the argument {key!r}")
            self.__dict__[key] = field.accept(value)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the fields against each other. Runs on every new optimizer and copy."""

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> State:
        """Return the state for `params`, as nested dicts of arrays.

        Args:
            params: An array, or a nest of dicts, lists, tuples and JAX pytrees of arrays.
            state: An earlier state. What still fits is kept and the rest is added. A parameter
                whose rule needs a new moment, or would misread a slot, starts afresh.
            state_dtype: The dtype in which to store slots, or its name. The default is the
                parameter's dtype, and float32 for 16-bit parameters. With "int8", large slots take
                8 bits, in blocks with a scale each. float16 is refused.
            compensate: Whether a 16-bit parameter carries its rounding error to the next step.
                With "int8" it does so in 8 bits. With "stochastic" it carries nothing, and is
                rounded at random without bias. Unless it is False, so are 16-bit slots.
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

    def eval_params(self, params: Tree, state: State) -> Tree:
        """Return the weights to evaluate and ship. Training goes on from `params`.

        They are an average under `EMA` and the Schedule-Free rules, in new arrays of the same
        dtypes. A parameter that has no such weights comes back as the same array.

        An optimizer with a `step` of its own asks the one inside it, if it passes that one's state
        through. Otherwise it must define this.
        """
        inner = list(self._inner())
        if not any(member._has_eval_weights() for member in inner):
            return params
        if len(inner) > 1 or "slots" not in state:
            raise TypeError(
                f"{type(self).__name__} holds an optimizer that may have weights of its own to "
                "evaluate, but its state is not just that one's: define eval_params"
            )
        return inner[0].eval_params(params, state)

    def _has_eval_weights(self) -> bool:
        """Tell whether `eval_params` may give other weights than the parameters."""
        is_own = type(self).eval_params is not Optimizer.eval_params
        return is_own or any(member._has_eval_weights() for member in self._inner())

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` set here and in every inner optimizer that has the field.

        A term that would then act twice, such as `weight_decay`, is set only in that layer of a
        wrapper which has it on, or else in the outer one.
        """
        unclaimed = changes.keys() - self._fields.keys()
        if unclaimed:
            refuse_unknown_fields(type(self).__name__, changes, [self])
            unclaimed -= {key for member in self._walk() for key in member._fields}
        return changed(self, changes, unclaimed)

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        """Return what `changes` mean for this optimizer's own fields."""
        return {key: value for key, value in changes.items() if key in self._fields}

    def _is_on(self, key: str) -> bool:
        value = self.__dict__.get(key)
        return key in self._fields and value is not False and not self._fields[key].is_off(value)

    def _with(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with some of its own fields changed."""
        copy = object.__new__(type(self))
        for key, field in self._fields.items():
            copy.__dict__[key] = field.accept(values[key]) if key in values else self.__dict__[key]
        copy.__dict__.update(self._scope())
        copy.__post_init__()
        return copy

    def _takes_dial(self, key: str) -> bool:
        """Tell whether a field's value may change in place, with no new copy to check it."""
        kind = type(self)
        has_no_own_checks = is_ours(kind) or kind.__post_init__ is Optimizer.__post_init__
        return self._fields[key].is_resolved and has_no_own_checks

    def _calls_per_step(self) -> int:
        """Return how many of its steps make one for the schedules of the optimizers inside."""
        return 1

    @property
    def _guard(self) -> Any:
        """What decides whether a step is taken, if anything does."""
        return None

    def _hands(self) -> dict[str, Hand]:
        """Return the attributes in which its `update` finds the run's time."""
        return {}

    def _timing(self, inner: Timing) -> Timing:
        """Return when it acts, around a rule that does so as `inner` says."""
        return inner

    @cached_property
    def _may_keep_time(self) -> bool:
        return any(member._hands() or member._takes_any_change() for member in self._walk())

    def _takes_any_change(self) -> bool:
        """Tell whether some inner optimizers are unknown until a step, which then checks them."""
        return False

    def _steps_itself(self) -> bool:
        """Tell whether running its rules, if it has any, would skip a `step` of its own."""
        return True

    @cached_property
    def _in_engine(self) -> bool:
        return not any(member._steps_itself() for member in self._walk())

    def _walk(self) -> Iterator["Optimizer"]:
        """Yield this optimizer and all those inside it."""
        yield self
        for inner in self._inner():
            yield from inner._walk()

    def _inner(self) -> Iterator["Optimizer"]:
        pending = list(self._values().values())
        for value in pending:
            if isinstance(value, Optimizer):
                yield value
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

    def _scope(self) -> dict[str, Any]:
        """Return what is part of its value, but no field: only a `Clipped` within a step has it."""
        return {"_sum_scope": self.__dict__["_sum_scope"]} if "_sum_scope" in self.__dict__ else {}

    def __getstate__(self) -> dict[str, Any]:
        return self._values() | self._scope()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A field that is newer than the pickle takes its default.
        self.__dict__.update({key: field.default() for key, field in self._fields.items()} | state)
        self.__dict__.update(dict(self._former_defaults) | state)
        self.__post_init__()  # for what it derives. The fields have been through it already.
        self.__dict__.update(state)

    def __setattr__(self, name: str, value: Any) -> None:
        cure = f"use replace({name}=...)"
        if not vars(self):  # so this is another constructor's first assignment
            cure = "annotated attributes are their fields, without @dataclass or an __init__"
        raise dataclasses.FrozenInstanceError(f"optimizers are frozen: {cure}")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"optimizers are frozen: cannot delete {name}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Optimizer) or type(other) is not type(self):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((type(self), self._identity()))

    def _identity(self) -> tuple[Any, ...]:
        # Every field counts, even one declared with compare=False: `jax.jit` runs the code that it
        # has compiled for one optimizer for any that is equal.
        values = (_comparable(field, self.__dict__[key]) for key, field in self._fields.items())
        return *values, *self._scope().values()

    def __repr__(self) -> str:
        shown = (
            f"{key}={self.__dict__[key]!r}"
            for key, field in self._fields.items()
            if _comparable(field, self.__dict__[key]) != _comparable(field, field.default())
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def require_optimizer(opt: Any) -> Optimizer:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected an xo.Optimizer (any xpoptim optimizer), found {type_name(opt)}")
    return opt


_ATOMS = {bool, int, float, str, type(None), object}


def hashable(value: Any) -> Any:
    """Return a key that is equal for equal values. An array on a device equals only itself."""
    if type(value) in _ATOMS:
        return value
    if type(value) in (list, tuple):
        return (type(value), *map(hashable, value))
    if type(value) is dict:
        return (dict, *((key, hashable(item)) for key, item in value.items()))
    if (backend := backend_of(value)) is not None:
        view = backend.numpy_view(value)
        if view is None:
            return Same(value)
        return view.item() if view.ndim == 0 else (backend, view.dtype, view.shape, view.tobytes())
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return value


def _comparable(field: Field, value: Any) -> Any:
    return None if field.is_off(value) else hashable(value)


_HOLDERS = (Optimizer, tuple, dict)


def map_rules(
    value: T,
    changes: Callable[[Optimizer], Mapping[str, Any]],
    rebuild: Callable[[Optimizer, Mapping[str, Any]], Optimizer] = Optimizer._with,
) -> T:
    """Return an optimizer, or a nest of them, with each one in it changed.

    Args:
        changes: Gives new values for some of an optimizer's own fields, which are not looked into.
        rebuild: Makes the copy of an optimizer, given all that is new in it.
    """

    def mapped(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(mapped, item))
        if type(item) is dict:
            return {key: mapped(inner) for key, inner in item.items()}
        if not isinstance(item, Optimizer):
            return item
        own, held = changes(item), vars(item)
        inner = (k for k in item._fields if isinstance(held[k], _HOLDERS) and k not in own)
        return rebuild(item, {**own, **{key: mapped(held[key]) for key in inner}})

    result: T = mapped(value)
    return result


def changed(opt: T, changes: Mapping[str, Any], unclaimed: Set[str] = frozenset()) -> T:
    """Do as `replace` does, but pass over a name that is no field of any optimizer in `opt`.

    Args:
        unclaimed: The names that the optimizers chosen by a selector must have.
    """
    return map_rules(opt, lambda member: member._own(changes, unclaimed))


def refuse_unknown_fields(owner: str, given: Iterable[str], among: Iterable[Optimizer]) -> None:
    """Raise unless each name in `given` is a field somewhere in or inside `among`."""
    members = [member for optimizer in among for member in optimizer._walk()]
    if not any(member._takes_any_change() for member in members):
        refuse_unknown(owner, given, {key for member in members for key in member._fields})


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
