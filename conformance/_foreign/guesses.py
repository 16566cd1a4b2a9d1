"""A rule as a function of a foreign optimizer's arguments, and the guesses that are next to it.

All that is known of a rule here is what its fields declare.
"""

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations, islice
from typing import Any, Literal, NamedTuple

import xpoptim as xo
from xpoptim._core.fields import Field
from xpoptim.conformance._foreign.arguments import Place, is_number, list_places

# Two wrappers that other libraries build into their optimizers count as fields of every rule.
_CLIPPED, _CAUTIOUS = "max_norm", "cautious"
_WRAPPERS = {
    _CLIPPED: xo.Descent._fields["clip_norm"],
    _CAUTIOUS: xo.Descent._fields["maximize"],
}
# No experiment has sparse or complex gradients, and the third only repeats a `decay_mode`.
_UNSEEN = ("lazy", "complex_mode", "decoupled_weight_decay")
_RARE = (_CLIPPED, _CAUTIOUS, "maximize", "grad_scale", "clip_norm", "clip_value")
_COMBINATIONS = 400
_CONSTANTS = (1e-6, 1e-3, 0.1, 0.9, 1.0, 10.0)  # a fit goes on from the best of them
_EPSILONS = tuple(float(f"1e-{digits}") for digits in range(3, 17))
_ALIKE = 0.7

COARSE = "bfloat16"
"""The choice by which a rule computes a part of its step in 16 bits."""


class Link(NamedTuple):
    """A field's value, as one of the subject's arguments gives it."""

    place: Place
    form: Literal["{}", "1 - {}", "-{}", "1 / {}", "{} + 1"] = "{}"

    def __str__(self) -> str:
        return self.form.format(self.place)

    def read(self, arguments: Mapping[str, Any]) -> Any:
        value = self.place.read(arguments)
        if self.form == "{}":
            return value
        if self.form == "{} + 1":
            return value + 1
        if self.form == "1 - {}":
            return round(1 - value, 15)
        return -value if self.form == "-{}" else 1 / value if value else math.inf


@dataclass(frozen=True)
class Guess:
    """A rule, with a constant or a `Link` for each field that is not left at its default."""

    kind: type[xo.Rule]
    settings: frozenset[tuple[str, Any]] = frozenset()

    @cached_property
    def values(self) -> dict[str, Any]:
        settings = dict(self.settings)
        return {key: settings[key] for key in self.fields if key in settings}

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {k: x for k, x in self.kind._fields.items() if k not in _UNSEEN} | _WRAPPERS

    @property
    def links(self) -> dict[str, Link]:
        return {key: x for key, x in self.values.items() if isinstance(x, Link)}

    def value(self, key: str) -> Any:
        return self.values.get(key, self.fields[key].default())

    def setting(self, changes: Mapping[str, Any]) -> "Guess":
        fields, values = self.fields, self.values | dict(changes)
        kept = (pair for pair in values.items() if pair[1] != fields[pair[0]].default())
        return Guess(self.kind, frozenset(kept))

    def surprise(self, first: "Guess") -> int:
        """Weigh how far it has strayed from the first guess. Unlikely changes are often traps."""
        total = 0
        for key in {key for key, _ in self.settings ^ first.settings}:
            was, now = first.value(key), self.value(key)
            was_named = isinstance(was, Link) and was.place.meaning == Place(key).meaning
            if (was_named and key != "eps") or key in _RARE:
                total += 8
            else:
                total += 1 if self.fields[key].choices or not now or isinstance(now, Link) else 2
        return total

    def build(self, arguments: Mapping[str, Any]) -> xo.Optimizer:
        values = self.values | {key: link.read(arguments) for key, link in self.links.items()}
        for key in self.links:
            if values[key] is None and not self.fields[key].optional:
                del values[key]
        max_norm, is_cautious = values.pop(_CLIPPED, None), values.pop(_CAUTIOUS, False)
        rule = self.kind(**values)
        opt = xo.Cautious(rule) if is_cautious else rule
        return xo.Clipped(opt, max_norm) if max_norm else opt


def first_guess(kind: type[xo.Rule], arguments: Mapping[str, Any], is_coarse: bool) -> Guess:
    """Pair fields with the arguments that have like names or values, the most alike first."""
    blank, places = Guess(kind), list(list_places(arguments))
    scores = {
        (key, place): _likeness(key, field, place, place.read(arguments))
        for key, field in blank.fields.items()
        for place in places
    }
    values: dict[str, Any] = {}
    taken = set()
    for key, place in sorted(scores, key=scores.__getitem__, reverse=True):
        if scores[key, place] >= _ALIKE and key not in values and place not in taken:
            values[key] = place.read(arguments) if blank.fields[key].choices else Link(place)
            taken.add(place)
    if "weight_decay" in blank.fields:
        values.setdefault("weight_decay", 0.0)
    if is_coarse:
        values |= {key: COARSE for key, field in blank.fields.items() if COARSE in field.choices}
    return blank.setting(values)


def _likeness(key: str, field: Field, place: Place, value: Any) -> float:
    name = Place(key).meaning
    if name == place.meaning and (_fits(field, value) or (value is None and field.optional)):
        return 3.0
    # A wrong pairing with a term that is off would not show, and neither would a wrong switch.
    if (
        not (value and _fits(field, value))
        or field.choices
        or place.meaning in ("lr", "weightdecay")
    ):
        return 0.0
    ours, theirs = ({word[:4] for word in x.split("_")} for x in (key, place.argument))
    shared_words = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    likeness = max(shared_words, SequenceMatcher(None, name, place.meaning).ratio())
    if not (is_number(default := field.default()) and default):
        return likeness
    is_near = default == value or (0.5 <= default < 1 and 0.5 <= value < 1)
    return likeness + (_ALIKE if is_near else 0.0)


def _fits(field: Field, value: Any) -> bool:
    if field.choices:
        return any(type(value) is type(x) and value == x for x in field.choices)
    if field.interval is None:
        return type(value) is int and "int" in str(field.spec.type)
    if callable(value):
        return field.spec.name == "lr"
    return is_number(value) and field.interval.lowest <= value <= field.interval.highest


def _switch_changes(guess: Guess) -> Iterator[dict[str, Any]]:
    """Yield each other choice of a switch, and each other place for ε."""
    for key, field in guess.fields.items():
        yield from ({key: choice} for choice in field.choices if choice != guess.value(key))
        if (
            key.startswith("eps_")
            and field.interval
            and "eps" in guess.fields
            and guess.value("eps")
        ):
            yield {key: guess.value("eps"), "eps": 0.0}


def flip_one(guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
    """Yield the guess with one switch changed, one term off, or one field at its default."""
    yield from map(guess.setting, _switch_changes(guess))
    if guess.value(_CLIPPED) and "clip_norm" in guess.fields:  # it may clip each array apart
        yield guess.setting({"clip_norm": guess.value(_CLIPPED), _CLIPPED: None})
    for key, field in guess.fields.items():
        if key in guess.values and not field.choices:
            yield guess.setting({key: field.default()})
        if key in guess.links and is_number(value := guess.links[key].read(arguments)):
            yield guess.setting({key: value})  # the argument had this value by chance
            if field.interval is None:  # a limit that does not include itself
                yield guess.setting({key: guess.links[key]._replace(form="{} + 1")})
        if key != "lr" and guess.value(key) and (field.optional or _fits(field, 0.0)):
            yield guess.setting({key: None if field.optional else 0.0})


def flip_several(guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
    """Change several of a rule's own switches, since some help only when they go together."""
    own = [x for x in _switch_changes(guess) if not x.keys() & {*_RARE, "decay_mode"}]
    groups = (group for size in range(2, 6) for group in combinations(own, size))
    apart = (x for x in groups if len(ChainMap(*x)) == sum(map(len, x)))
    return (guess.setting(ChainMap(*group)) for group in islice(apart, _COMBINATIONS))


def turn_on(guess: Guess, among: Container[str]) -> Iterator[Guess]:
    """Yield the guess with one more term, at a value from which it can be fitted."""
    for key, field in guess.fields.items():
        if key in among and not guess.value(key) and _fits(field, 0.5):
            yield guess.setting({key: 0.5})


def relink(guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
    """Yield the guess with one field taken from another argument."""
    links = guess.links
    holders = {link.place: key for key, link in links.items()}
    for place in list_places(arguments):
        value, holder = place.read(arguments), holders.get(place)
        if not (is_number(value) and value):
            continue
        for key, field in guess.fields.items():
            forms = [Link(place)]
            if holder in (None, key):
                forms += [Link(place, "-{}"), Link(place, "1 - {}" if value < 1 else "1 / {}")]
            if key == "lr" and isinstance(value, int):  # such as a size
                continue
            for link in (link for link in forms if _fits(field, link.read(arguments))):
                yield guess.setting({key: link})
                if holder is not None and holder not in (key, "lr"):
                    # The argument moves here, or the two fields change places.
                    yield guess.setting({key: link, holder: links.get(key, 0.0)})


def try_constants(guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
    """Yield the guess with a number in one field, for a subject that has one in its code."""
    for key, field in guess.fields.items():
        if key in guess.links:
            continue
        is_eps = key.startswith("eps")
        numbers = range(1, 13) if field.interval is None else _EPSILONS if is_eps else _CONSTANTS
        for value in (x for x in numbers if _fits(field, x)):
            yield guess.setting({key: value})
            if is_eps and key != "eps" and "eps" in guess.fields.keys() - guess.links:
                yield guess.setting({key: value, "eps": 0.0})  # ε is seldom in both places


def change_anything(guess: Guess, arguments: Mapping[str, Any]) -> Iterator[Guess]:
    for moves in (flip_one, relink, try_constants):
        yield from moves(guess, arguments)
