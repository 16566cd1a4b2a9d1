"""An optimizer's hyperparameters one by one, wherever in a nest of optimizers they stand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from xpoptim._backends import backend_of
from xpoptim._compose.groups import Groups
from xpoptim._core.fields import Field, Signed, undialed
from xpoptim._core.optimizer import Optimizer, hashable, map_rules
from xpoptim._core.rule import PerArray
from xpoptim._util.typing import Array

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


@dataclass(frozen=True, eq=False)
class Setting:
    """One hyperparameter.

    Attributes:
        every: How many steps make one for a schedule here. That is more than 1 in `Accumulate`.
        is_shared: False where the members of `Groups` differ. It is then that of the default one.
    """

    _field: Field
    _stored: Any
    every: int = 1
    is_shared: bool = True

    @property
    def name(self) -> str:
        return self._field.spec.name

    @property
    def value(self) -> Any:
        """What it was set to: a switch's value, or a number, a 0-d array, a schedule or None."""
        return _as_given(self._stored)

    @property
    def is_scalar(self) -> bool:
        """Whether it is a `Scalar`, and not a switch."""
        return self._field.interval is not None

    @property
    def is_on(self) -> bool:
        """Whether the rule has its term at all."""
        return self._stored is not False and not self._field.is_off(self._stored)

    @property
    def is_schedule(self) -> bool:
        return self._field.is_schedule(self._stored)

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of `xo.schedules`, which any backend's graph can compute."""
        return bool(getattr(self.value, "_is_plain", False))

    def at(self, step: Array) -> Any:
        """Return a scalar for the step after `step` others: a float, or 0-d if that is traced."""
        return self._field.at(self._stored, step, self.every)


def _as_given(stored: Any) -> Any:
    value = undialed(stored)
    return value.rate if type(value) is Signed else value


def settings_of(opt: Optimizer, every: int = 1) -> dict[str, Setting]:
    """Return the fields of `opt` and of those in it. Of two of one name, the inner one counts."""
    found = {key: Setting(field, vars(opt)[key], every) for key, field in opt._fields.items()}
    if opt._scope():  # a norm within the step spans all groups, so no group may set it
        found.clear()
    members = list(opt._inner())
    if isinstance(opt, Groups) and isinstance(opt.default, Optimizer):
        members.insert(0, opt.default)
    layers = [settings_of(member, every * opt._calls_per_step()) for member in members]
    chooses = isinstance(opt, PerArray) and not opt._is_rule
    for layer in [_side_by_side(layers)] if chooses else layers:
        found |= {key: new for key, new in layer.items() if new.is_on or key not in found}
    return found


def _side_by_side(members: list[dict[str, Setting]]) -> dict[str, Setting]:
    """Merge the settings of optimizers for different parameters. The first that has one counts."""
    found: dict[str, Setting] = {}
    for key, setting in (pair for member in members for pair in member.items()):
        first = found.setdefault(key, setting)
        if first.value is None:
            found[key] = setting
        elif setting.value is not None and not _agree(first, setting):
            found[key] = replace(first, is_shared=False)
    return found


def _agree(one: Setting, other: Setting) -> bool:
    same_pace = one.every == other.every or not one.is_schedule
    return other.is_shared and same_pace and hashable(one._stored) == hashable(other._stored)


def map_scalars(opt: _Optimizer, change: Callable[[Setting], Any]) -> _Optimizer:
    """Return a copy of `opt` in which each scalar that is on has the value `change(setting)`."""
    return _map_settings(opt, change, lambda setting: setting.is_scalar)


def map_rates(opt: _Optimizer, change: Callable[[Any], Any]) -> _Optimizer:
    """Return a copy of `opt` with `change(lr)` for each rate in it, be that a scalar or static."""
    return _map_settings(opt, lambda x: change(x.value), lambda setting: setting.name == "lr")


def _map_settings(
    opt: _Optimizer, change: Callable[[Setting], Any], is_chosen: Callable[[Setting], bool]
) -> _Optimizer:
    def changes(member: Optimizer) -> dict[str, Any]:
        new = {}
        for key, field in member._fields.items():
            setting = Setting(field, vars(member)[key])
            if is_chosen(setting) and setting.is_on and setting.value is not None:
                value, was_signed = change(setting), type(undialed(setting._stored)) is Signed
                new[key] = Signed(value) if was_signed else value
        return new

    return map_rules(opt, changes)


def multiply(opt: _Optimizer, factors: Mapping[str, float]) -> _Optimizer:
    """Return a copy of `opt` with some scalars multiplied. It follows dials and schedules."""

    def changes(member: Optimizer) -> dict[str, Any]:
        present = (key for key in factors if factors[key] != 1 and member._is_on(key))
        return {key: _product(vars(member)[key], factors[key]) for key in present}

    return map_rules(opt, changes)


def _product(stored: Any, factor: float) -> Any:
    if factor == 0:
        return 0.0
    if type(stored) in (int, float):
        return stored * factor
    product = _Product(stored, factor)
    return Signed(product) if type(undialed(stored)) is Signed else product


@dataclass(frozen=True)
class _Product:
    stored: Any
    factor: float

    def __call__(self, step: Array) -> Any:
        value = _as_given(self.stored)
        is_schedule = callable(value) and backend_of(value) is None
        return (value(step) if is_schedule else value) * self.factor
