"""From a rule to the engine's formula: its code and static values, with a gap for each scalar."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from xpoptim._core.clock import UNTIMED, Hand
from xpoptim._core.fields import Dial, Field, undialed
from xpoptim._core.fingerprint import Survey, is_constant, is_ours
from xpoptim._core.optimizer import Optimizer
from xpoptim._ir.encoding import ENCODINGS
from xpoptim._ir.formula import Formula
from xpoptim._ir.sums import in_scope
from xpoptim._state.layout import STAMP, Record
from xpoptim._util.cache import Cache
from xpoptim._util.typing import Array, Namespace, Slots

_GAP = object()
_KEYS = Cache(1 << 16)
_VALUE, _FLOATS = attrgetter("value"), frozenset([float])
_new_tuple = tuple.__new__  # a third of the time of a named tuple's own constructor


class Template:
    """A rule's class and attributes, those of its inner rules included.

    Attributes:
        constant: Its one formula, if nothing in it can ever change. A user's code can.
        twins: Equal for rules that will have equal formulas at every step, or None if unknown.
        timing: When its wrappers act.
        calls: How many make one step of the innermost rule.
    """

    def __init__(self, rule: Optimizer) -> None:
        self._kind = type(rule)
        self._scalars: list[tuple[Field | Hand, Any, int]] = []  # with the calls in a step of each
        self.timing, self.calls = UNTIMED, 1
        self._lazy = any(getattr(member, "lazy", False) for member in rule._walk())
        self._is_frozen, self._is_ours, self._wraps = True, is_ours(self._kind), False
        self._scope = scope_of(rule)
        self._shared = _slot_names(rule, "shared_slots")
        self._scopes: dict[Hashable, tuple[str, ...]] = {self._scope: self._shared}
        self._wide = frozenset([*_slot_names(rule, "wide_slots"), *self._shared, STAMP])
        self._encodings = _read_encodings(rule)
        self._fields: dict[str, Any] = {}
        for key, field in rule._fields.items():
            value = rule.__dict__[key]
            if field.interval is None:
                self._fields[key] = self._static(value, rule._calls_per_step())
            elif field.is_off(value):
                self._fields[key] = None
            else:
                self._fields[key] = _GAP
                self._scalars.append((field, value, 1))
        for key, hand in rule._hands().items():
            self._fields[key] = _GAP
            self._scalars.append((hand, hand, 1))
        self.timing = rule._timing(self.timing)
        derived = vars(rule).keys() - self._fields.keys()
        for key in (
            sorted(derived & {"_paired", "_sum_scope"}) if self._is_ours else sorted(derived)
        ):
            if key not in rule._MEMOS:  # so `__post_init__` has derived it
                self._fields[key] = self._static(vars(rule)[key])
        self._key: Hashable = None
        self._unsteady = ""  # as `Survey` found when `key` was last read
        self.constant: Formula | None = None
        self.twins: Hashable = None
        self._dials: list[Dial] = []
        values = [value for _, value, _ in self._scalars]
        kinds = set(map(type, values))
        if self._is_frozen and kinds <= {float, int}:
            formula = self._formula(tuple(map(float, values)))
            self.constant = formula if self._is_ours else None
            self.twins = formula.key, formula.scalars
        elif self._is_frozen and self._is_ours and kinds <= {float, int, Dial, Hand}:
            # All of the formula but its numbers is known, so `at` need only collect those.
            self._dials = [
                x if type(x) is Dial else Dial(0.0 if type(x) is Hand else float(x)) for x in values
            ]
            blank = self.make_blank()
            self._head, self._tail = blank[:2], blank[3:]
        if self._is_frozen and Hand in kinds and kinds <= {float, int, Hand}:
            self.twins = self.key, tuple(values)
        self._hands = [
            (i, x, calls) for i, (_, x, calls) in enumerate(self._scalars) if type(x) is Hand
        ]

    def _static(self, value: Any, every: int = 1) -> Any:
        """Replace the rules in a static field by their templates, and take over their scalars."""
        if type(value) is tuple:
            return tuple([self._static(item, every) for item in value])
        if not isinstance(value, Optimizer):
            self._is_frozen &= is_constant(value)
            return value
        outer = self._kind.__name__
        if self._kind._is_rule and not value._is_rule:
            raise TypeError(f"{outer} can wrap only a Rule, found {type(value).__name__}")
        if value._steps_itself():
            raise TypeError(f"{outer} would skip the step of {type(value).__name__}")
        inner: Template = value._template  # type: ignore[attr-defined]
        self._scalars += [(field, x, calls * every) for field, x, calls in inner._scalars]
        self._is_frozen &= inner._is_frozen
        self._is_ours &= inner._is_ours
        self._scopes |= inner._scopes
        self._wide |= inner._wide
        self._encodings = inner._encodings + self._encodings  # the last for a slot counts
        self._wraps = True
        self.timing, self.calls = inner.timing, inner.calls * every
        return inner

    @property
    def key(self) -> Hashable:
        """The same object for all rules that differ only in the values of their scalars."""
        if self._key is None or not (self._is_frozen and self._is_ours):
            survey = Survey(self._kind)
            code: Any = self._kind
            if not is_ours(self._kind):
                code = survey.fingerprint(self._kind), *self._fields
            fields = [_identity(value, survey) for value in self._fields.values()]
            self._key = _KEYS.get((code, *fields), object)
            self._unsteady = survey.unsteady
        return self._key

    @property
    def norm_scope(self) -> Hashable:
        """The scope of a `Clipped` in it that spans the whole model, or None."""
        scopes: Any = self._scopes
        return next((scope for scope in scopes if scope[1] == ()), None)

    def at(self, step: Array) -> Formula:
        """Return the formula after `step` steps."""
        if self.constant is not None:
            return self.constant
        if self._dials:
            scalars = tuple(map(_VALUE, self._dials))
            for i, hand, calls in self._hands:
                scalars = (*scalars[:i], hand.at(hand, step, calls), *scalars[i + 1 :])
            if _FLOATS.issuperset(map(type, scalars)):
                return _new_tuple(Formula, (*self._head, scalars, *self._tail))
        return self._formula(tuple([field.at(x, step, every) for field, x, every in self._scalars]))

    def make_blank(self) -> Formula:
        """Return the formula with zeros for its scalars."""
        return self._formula((0.0,) * len(self._scalars))

    def has_wide_slots(self, record: Record) -> bool:
        """Tell whether a record has the slots that this never narrows, as those of wrappers are."""
        return self._wide - {STAMP} <= record.slots.keys()

    def reads_on_cpu(self, formula: Formula) -> bool:
        """Tell whether a scalar that can change has come out as a number, in a formula of this."""
        pairs = zip(reversed(self._scalars), reversed(formula.scalars), strict=False)
        read = (undialed(given) for (_, given, _), x in pairs if type(x) is float)
        return any(type(given) not in (int, float) for given in read)

    def _formula(self, scalars: tuple[Any, ...]) -> Formula:
        kinds = tuple(map(type, scalars))
        key = self.key if kinds.count(float) == len(kinds) else (self.key, kinds)
        fill = self._stamped if any(self._scopes.values()) else self.fill
        traits = self._lazy, self._is_ours, self._unsteady, self._wide, tuple(self._scopes.items())
        name, is_timed = self._kind.__name__, self.timing != UNTIMED
        return Formula(name, key, scalars, fill, *traits, self._encodings, is_timed=is_timed)

    def _stamped(self, scalars: Iterator[Any]) -> Any:
        """Return what `fill` does, with one more slot that tells how new the shared ones are."""
        rule = self.fill(scalars)

        def slots(xp: Namespace, param: Array) -> Slots:
            made: Slots = rule.slots(xp, param)
            for name in chain.from_iterable(self._scopes.values()):
                if name not in made or tuple(getattr(made[name], "shape", ())):
                    raise ValueError(
                        f"{self._kind.__name__}.slots must return a 0-d slot {name!r}, "
                        "since that is among the shared_slots"
                    )
            return made | {STAMP: xp.zeros(())}

        def update(xp: Namespace, param: Array, grad: Array, t: Array, /, **old: Any) -> Any:
            stamp = old.pop(STAMP)
            change, new = rule.update(xp, param, grad, t, **old)
            return change, new | {STAMP: stamp + 1}

        def eval_param(xp: Namespace, param: Array, t: Array, /, **held: Any) -> Array:
            return rule.eval_param(xp, param, t, **{k: x for k, x in held.items() if k != STAMP})

        return SimpleNamespace(slots=slots, update=update, eval_param=eval_param)

    def fill(self, scalars: Iterator[Any]) -> Any:
        """Return the rule that `update` is called on, with `scalars` in the gaps."""
        values = {key: _filled(value, scalars) for key, value in self._fields.items()}
        values["_template"] = self  # by which a wrapper can trace it anew
        methods = {"update": partial(in_scope, self._scope, _made(self._kind, values).update)}
        if self._wraps and not is_ours(self._kind):
            methods["slots"] = partial(_unmerged_slots, self._kind, values)
        return _made(self._kind, values, **methods)


def scope_of(rule: Optimizer) -> Any:
    """Return what is equal for the rules that share their sums over the model."""
    return type(rule), getattr(rule, "_sum_scope", None)


def _slot_names(rule: Optimizer, attribute: str) -> tuple[str, ...]:
    names = getattr(rule, attribute, ())
    if isinstance(names, str):
        raise TypeError(
            f"{type(rule).__name__}.{attribute} must be a tuple of names, found {names!r}"
        )
    return tuple(names)


def _read_encodings(rule: Optimizer) -> tuple[tuple[str, str], ...]:
    label, given = f"{type(rule).__name__}.slot_encodings", getattr(rule, "slot_encodings", {})
    if not isinstance(given, Mapping):
        raise TypeError(f"{label} must be a dict from slots to encodings, found {given!r}")
    for slot, name in given.items():
        if not isinstance(name, str) or name not in ENCODINGS:
            options = " or ".join(map(repr, ENCODINGS))
            raise ValueError(f"{label} must give {slot!r} {options}, found {name!r}")
    return tuple(given.items())


def _made(kind: type, values: dict[str, Any], **methods: Any) -> Any:
    rule: Any = object.__new__(kind)
    rule.__dict__.update(values, **methods)
    return rule


def _unmerged_slots(kind: type, values: dict[str, Any], xp: Namespace, param: Array) -> Slots:
    """Return a wrapper's slots, unless two of them have fallen together under one name.

    To see that, `slots` is first tried with inner rules that mark their names as their own.
    """

    def marked(x: Any) -> Any:
        if not isinstance(x, Optimizer):
            return tuple(map(marked, x)) if type(x) is tuple else x
        mark, slots = f"\0{next(numbers)}", x.slots  # type: ignore[attr-defined]
        return _made(
            type(x), vars(x), slots=lambda *args: {k + mark: v for k, v in slots(*args).items()}
        )

    numbers, names = count(), Counter[str]()
    with suppress(KeyError):  # the wrapper asks for an inner slot by name, and so knows of it
        trial = _made(kind, {key: marked(value) for key, value in values.items()})
        names.update(re.sub(r"\0\d+", "", name) for name in trial.slots(xp, param))
    for name in (name for name, times in names.items() if times > 1):
        raise ValueError(
            f"{kind.__name__} and a rule inside it both have a slot {name!r}: rename one of them"
        )
    slots: Slots = _made(kind, values).slots(xp, param)
    return slots


def _identity(value: Any, survey: Survey) -> Hashable:
    if type(value) is tuple:
        return tuple([_identity(item, survey) for item in value])
    if value is _GAP:
        return ...
    if not isinstance(value, Template):
        return survey.fingerprint(value)
    key = value.key
    survey.unsteady = survey.unsteady or value._unsteady
    return key


def _filled(value: Any, scalars: Iterator[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(item, scalars) for item in value])
    if isinstance(value, Template):
        return value.fill(scalars)
    return next(scalars) if value is _GAP else value
