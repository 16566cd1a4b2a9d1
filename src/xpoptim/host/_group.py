"""Hyperparameters that change between steps, most often without anything being built again.

An optimizer is frozen, and all that a step needs is worked out from it once. So when a scalar first
changes, a group makes one more copy, with a `Dial` in that field. Later values go into the dial.
"""

import difflib
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from xpoptim._backends import backend_of
from xpoptim._core.fields import Dial, Field, signed_rates, undialed
from xpoptim._core.optimizer import Optimizer, hashable, map_rules, require_optimizer
from xpoptim._core.rule import Rule, is_per_array
from xpoptim._util.pairs import PAIRS, halves
from xpoptim._util.typing import Array
from xpoptim.host._nests import is_for_model
from xpoptim.host._settings import Setting, settings_of

_ABSENT = object()
_BETAS = PAIRS["betas"]
_RESPELLED = {"learningrate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas"}
_STORAGE = ("state_dtype", "compensate")
_PROBE = 0.390625  # in the range of almost every scalar, and nobody's default


def _unchanged(name: str, value: Any) -> Any:
    return value


class _Knob(NamedTuple):
    """A dial, with the floats that can go into it unchecked."""

    dial: Dial
    field: Field
    lowest: float
    highest: float


class Group:
    """An optimizer whose hyperparameters can be set.

    A name is one of its fields, or a pair such as `betas`. A scalar's new value is only written
    down. The optimizer is built again for a switch, a schedule, or a term that goes on or off.

    Args:
        source: An optimizer, or a function that makes one from `arguments`, such as a dialect's.
            The names are then those of the arguments.
        signed: Let `lr` go below zero, as the schedulers of some frameworks drive it.
        convert: Takes a name and a value of the framework's own, and returns what a rule takes.

    Attributes:
        storage: The `state_dtype` and `compensate` that `follow` has found. For this group's
            parameters, they overrule the binding's.

    >>> import xpoptim as xo
    >>> group = Group(xo.Adam(0.1))
    >>> group.update(lr=0.05, betas=(0.8, 0.9))
    >>> group.opt
    Adam(lr=0.05, beta1=0.8, beta2=0.9)
    """

    def __init__(
        self,
        source: Optimizer | Callable[..., Optimizer],
        arguments: Mapping[str, Any] | None = None,
        *,
        signed: bool = False,
        convert: Callable[[str, Any], Any] = _unchanged,
    ) -> None:
        self._source = source if arguments is not None else require_optimizer(source)
        self._arguments, self._signed, self._convert = arguments, signed, convert
        self._values: dict[str, Any] = {}  # all that has been set, with pairs taken apart
        self._knobs: dict[str, _Knob] = {}
        self._undialable: set[str] = set()
        self._seen: dict[str, Any] = {}  # the entries as `follow` last took them
        self.storage: dict[str, Any] = {}
        self._plain: Optimizer | None = self._make({})
        self._live = self._plain
        if arguments is not None:
            self._values = self._unpaired(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._source, self._arguments, self._signed, self._convert, self._values
        return object.__new__, (type(self),), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        source, arguments, signed, convert, values = state
        Group.__init__(self, source, arguments, signed=signed, convert=convert)
        self._build(values, moving=set())

    def __repr__(self) -> str:
        return f"Group({self.opt!r})"

    # Reading

    @property
    def opt(self) -> Optimizer:
        """The optimizer with its present values, which later changes leave alone."""
        if self._plain is None:
            self._plain = map_rules(self._live, _undialed_fields)
        return self._plain

    @cached_property
    def settings(self) -> Mapping[str, Setting]:
        """Each field of the optimizer, and of those inside it."""
        return settings_of(self._live)

    @cached_property
    def structure(self) -> Any:
        """What is equal for groups that differ only in scalars, and so have the same slots."""
        if self.has_selector:
            return object()
        members: Iterator[Any] = self._live._walk()
        return tuple([x._template.key if isinstance(x, Rule) else type(x) for x in members])

    @cached_property
    def has_selector(self) -> bool:
        """Whether a function chooses its rules, which are then unknown until it is called."""
        return any(member._takes_any_change() for member in self._live._walk())

    @property
    def has_schedule(self) -> bool:
        return bool(self._live._schedules())

    @property
    def keeps_time(self) -> bool:
        """Whether a step may need the parameters that have no gradient, as `EMA` does."""
        return self._live._may_keep_time

    @property
    def is_guarded(self) -> bool:
        """Whether a `Guarded` may skip a step, which the state then does not count."""
        return self._live._guard is not None

    @property
    def has_eval_weights(self) -> bool:
        """Whether the weights to evaluate may be other than those that are trained."""
        return self._live._has_eval_weights()

    def scalars(self, step: Array = None, also: Container[str] = ()) -> dict[str, Any]:
        """Return the shared scalars that are not None, with `betas` as a pair.

        Args:
            step: Give a schedule's value after so many steps, and not the schedule.
            also: More fields to list, if there are such.
        """
        found = {
            name: setting.at(step) if step is not None and setting.is_schedule else setting.value
            for name, setting in self.settings.items()
            if name in also
            or (_is_listed(setting) and setting.is_shared and setting.value is not None)
        }
        if all(name in found for name in _BETAS):
            found["betas"] = tuple(map(found.pop, _BETAS))
        return found

    def accepts(self, name: str) -> bool:
        """Tell whether `name` is known to be one that can be set."""
        if self._arguments is not None:
            return name in self._arguments
        is_usual = name in ("lr", "weight_decay") and self.has_selector
        return name in self.settings or name in self._pairs or is_usual

    def refuse_typos(self, keys: Iterable[str], given: Iterable[str] = ()) -> None:
        """Raise for a key that `follow` would ignore, and that surely stands for one that it takes.

        Args:
            given: Names that the user has set too. A key that is like one of these is their own.
        """
        known = {*filter(self.accepts, (*self.settings, *self._pairs, *(self._arguments or ())))}
        known |= {"lr", "weight_decay", *_STORAGE}
        for key in set(keys) - known:
            for name in (name for name in sorted(known - set(given)) if _is_slip(str(key), name)):
                raise TypeError(f"a parameter group has the key {key!r}. Did you mean {name!r}?")

    # Setting

    def update(self, **values: Any) -> None:
        """Set some hyperparameters, or raise and set none."""
        changes = self._unpaired(values)
        for name in values.keys() & self._pairs.keys():
            if twice := values.keys() & set(PAIRS[name]):
                raise TypeError(f"{self._name} got both {name} and {min(twice)}")
        self._set(changes, moves=True)

    def follow(self, entries: Mapping[str, Any], step: int | None = None) -> bool:
        """Take what has changed in a framework's dict for a group. Other keys are ignored.

        Args:
            step: The dict holds no schedule, but its value after so many steps, as `show` writes
                it. Any other value there is an error.

        Returns:
            False if the dict is as at the last call, but for numbers that were only written down.
        """
        seen = self._seen
        before = map(seen.get, entries, repeat(_ABSENT))
        changed = {}
        for key in compress(entries, map(is_not, entries.values(), before)):
            if self._turn(key, entries[key]):  # what a scheduler does
                seen[key] = entries[key]
            else:
                changed[key] = entries[key]
        if not changed:
            return False
        own = {key: value for key, value in changed.items() if self.accepts(key)}
        changes = self._unpaired(own)
        if self._arguments is None:
            changes = {k: x for k, x in changes.items() if self._differs(k, x, step)}
        self._set(changes, moves=bool(seen))
        storage = {key: entries[key] for key in _STORAGE if key in entries}
        if storage != self.storage:  # a binding looks again only at a new optimizer
            self.storage, self._live = storage, self._live._with({})
        # A list of betas can change without being replaced, so it never counts as seen.
        seen.update({key: x for key, x in changed.items() if key not in own or type(x) is not list})
        return True

    def show(self, entries: MutableMapping[str, Any], step: int) -> None:
        """Write into a framework's dict the value that each schedule has after `step` steps."""
        due = {name: x.at(step) for name, x in self.settings.items() if x.is_schedule}
        if "betas" in entries and not due.keys().isdisjoint(_BETAS):
            due["betas"] = tuple(map(due.pop, _BETAS, entries["betas"]))
        entries.update(due)
        if self._seen:
            self._seen.update(due)

    def _differs(self, name: str, value: Any, step: int | None) -> bool:
        """Tell whether a followed value is a change to an optimizer that was given as such."""
        setting = self.settings.get(name)
        if setting is None or not setting.is_shared:
            return True
        if step is not None and setting.is_schedule:
            if value != (due := setting.at(step)):
                raise ValueError(
                    f"{self._name}: {name} follows its own schedule, which gives {due}, but its "
                    f"group has {value}. Use either that schedule or the framework's scheduler"
                )
            return False
        is_new_array = backend_of(value) is not None and value is not setting.value
        return is_new_array or hashable(value) != hashable(setting.value)

    def _set(self, values: Mapping[str, Any], moves: bool) -> None:
        """Set fields or arguments. With `moves`, more such changes are likely to come."""
        changes = {k: x for k, x in values.items() if x is not self._values.get(k, _ABSENT)}
        stored = [self._for_dial(name, value) for name, value in changes.items()]
        if any(value is _ABSENT for value in stored):
            self._build(self._values | changes, {*self._knobs, *(changes if moves else ())})
            return
        for (name, value), new in zip(changes.items(), stored, strict=True):
            self._knobs[name].dial.value, self._values[name], self._plain = new, value, None

    def _turn(self, name: str, value: Any) -> bool:
        """Write a float that needs no further check into its dial, if it has one."""
        knob = self._knobs.get(name)
        if knob is None or type(value) is not float or not knob.lowest <= value <= knob.highest:
            return False
        knob.dial.value = self._values[name] = value
        self._plain = None
        return True

    def _for_dial(self, name: str, value: Any) -> Any:
        """Return a value as its dial would hold it, or `_ABSENT` if it needs a new optimizer."""
        if (knob := self._knobs.get(name)) is None:
            return _ABSENT
        if type(value) is float and knob.lowest <= value <= knob.highest:
            return value
        try:
            with self._signs():
                stored = knob.field.accept(self._convert(name, value))
        except (TypeError, ValueError):  # building says what is wrong, in the source's own words
            return _ABSENT
        return _ABSENT if knob.field.is_off(stored) or knob.field.is_schedule(stored) else stored

    # Building

    def _build(self, values: dict[str, Any], moving: set[str]) -> None:
        """Make the optimizer anew, with a dial for each of the `moving` names that can have one."""
        plain = live = self._make(values)
        knobs = {}
        for name in moving - self._undialable:
            if (knob := self._new_knob(plain, values, name)) is not None:
                knobs[name], live = knob, live.replace(**{name: knob.dial})
        self._values, self._knobs, self._plain, self._live = values, knobs, plain, live
        for derived in ("has_selector", "settings", "structure"):
            vars(self).pop(derived, None)

    def _new_knob(self, plain: Optimizer, values: dict[str, Any], name: str) -> _Knob | None:
        setting, members = settings_of(plain).get(name), list(plain._walk())
        if setting is None or not (setting.is_scalar and setting.is_on) or setting.is_schedule:
            return None
        field, holders = setting._field, [member for member in members if name in member._fields]
        if not is_per_array(plain) or any(member._takes_any_change() for member in members):
            return None
        if not all(x._takes_dial(name) and x._fields[name][2:] == field[2:] for x in holders):
            return None
        may_scale = self._arguments is not None or is_for_model(plain)
        if may_scale and not self._forwards(plain, values, name):
            self._undialable.add(name)
            return None
        assert field.interval is not None
        lowest = field.interval.lowest
        if field.optional and lowest <= 0:  # 0 would switch the term off
            lowest = 5e-324
        return _Knob(Dial(setting._stored), field, lowest, field.interval.highest)

    def _forwards(self, plain: Optimizer, values: dict[str, Any], name: str) -> bool:
        """Tell whether a value goes into every field of its name as it is, and nowhere else."""
        try:
            made = self._make(values | {name: _PROBE})
            return settings_of(made)[name].is_shared and made == plain.replace(**{name: _PROBE})
        except (TypeError, ValueError):
            return False

    def _make(self, values: Mapping[str, Any]) -> Optimizer:
        given = {name: self._convert(name, value) for name, value in values.items()}
        source: Any = self._source
        with self._signs():
            if self._arguments is None:
                return require_optimizer(source.replace(**given) if given else source)
            arguments = {name: self._convert(name, x) for name, x in self._arguments.items()}
            for pair, names in self._pairs.items():
                if not given.keys().isdisjoint(names):
                    arguments[pair] = tuple(map(given.pop, names, arguments[pair]))
            return require_optimizer(source(**arguments | given))

    def _signs(self) -> AbstractContextManager[None]:
        return signed_rates() if self._signed else nullcontext()

    @property
    def _name(self) -> str:
        return type(self._live).__name__

    @cached_property
    def _pairs(self) -> dict[str, tuple[str, str]]:
        """The names that stand for two fields here."""
        if (arguments := self._arguments) is not None:
            return {k: x for k, x in PAIRS.items() if type(arguments.get(k)) in (tuple, list)}
        known = self.settings.keys()
        pairs = {k: x for k, x in PAIRS.items() if k not in known and known >= set(x)}
        return pairs | {"betas": _BETAS} if self.has_selector else pairs

    def _unpaired(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Take pairs apart. A half that is also given under its own name has that value."""
        fields = {}
        for name in values.keys() & self._pairs.keys():
            pair = values[name]
            if name == "betas" and self.accepts("beta3") and type(pair) is tuple and len(pair) == 3:
                *pair, fields["beta3"] = pair
            if name != "eps" or type(pair) in (tuple, list):  # or else it is another rule's
                fields |= halves(self._name, name, pair)
        return fields | {name: x for name, x in values.items() if name not in self._pairs}


def _is_listed(setting: Setting) -> bool:
    """Schedulers need a rate, even if a rule has it as a static number."""
    return setting.is_scalar or (setting.name == "lr" and type(setting.value) in (int, float))


def _is_slip(key: str, name: str) -> bool:
    """Tell whether `key` is `name` as another framework spells it, or with one wrong letter."""
    key, name = (re.sub(r"[\W_]", "", word.lower()) for word in (key, name))
    if name in (key, _RESPELLED.get(key)):
        return True
    # A short name is a letter away from many words, and a user's own key often extends a name.
    if len(name) < 8 or name in key:
        return False
    blocks = difflib.SequenceMatcher(None, key, name).get_matching_blocks()
    return max(len(key), len(name)) - sum(block.size for block in blocks) == 1


def _undialed_fields(member: Optimizer) -> dict[str, Any]:
    return {key: undialed(x) for key, x in member._values().items() if type(x) is Dial}
