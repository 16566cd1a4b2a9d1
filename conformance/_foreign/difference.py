"""`xpoptim diff` where a side is another library's optimizer, or a user's rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from rich.console import Console

import xpoptim as xo
from xpoptim.conformance import _diff
from xpoptim.conformance._diff import Difference, Side
from xpoptim.conformance._foreign import drivers
from xpoptim.conformance._foreign.arguments import is_number, list_places
from xpoptim.conformance._foreign.identify import Identity, identify
from xpoptim.conformance._foreign.search import TOLERANCE
from xpoptim.conformance._foreign.subject import Foreign
from xpoptim.conformance._subjects import OWN, Call

_ADAPTERS = {
    drivers.Torch: "torch",
    drivers.Keras: "keras",
    drivers.Optax: "optax",
    drivers.Mlx: "mlx",
}


@dataclass(frozen=True)
class Identified(Side):
    """A foreign optimizer that is known to be one of our rules, so it can stand as a dialect's."""

    identity: Identity

    @classmethod
    def of(cls, identity: Identity) -> "Identified":
        subject = identity.subject
        return cls(_ADAPTERS.get(subject.driver, OWN), subject.name, subject.given, identity)

    def __str__(self) -> str:
        return self.name

    @property
    def owner(self) -> str:
        return self.name

    @property
    def function(self) -> Callable[..., xo.Optimizer]:
        return lambda **given: self.identity.guess.build(self.arguments | given)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self.identity.subject.arguments | dict(self.given)

    @property
    def code(self) -> str:
        return self.identity.code

    @property
    def real(self) -> Foreign:
        return self.identity.subject


def show(first: str, second: str, console: Console) -> None:
    texts = first, second
    parsed = [Foreign.parse(x) if ":" in Call.parse(x).name else Side.parse(x) for x in texts]
    rates = (_given_rate(side) for side in parsed)
    rate = next((x for x in rates if isinstance(x, int | float)), None)
    sides: list[Side] = []
    for side in parsed:
        if isinstance(side, Foreign):
            if side.needs_rate and rate is not None:
                side = side.with_arguments({str(side.rate): rate})
            side = Identified.of(identify(side))
            is_known = side.identity.opt is not None
            report = f"{side} is {side.code}" if is_known else str(side.identity)
            console.print(f"{report}\n", soft_wrap=True)
        sides.append(side)
    difference = Difference.between(sides)
    if all(side.identity.opt is not None for side in sides if isinstance(side, Identified)):
        _diff.show(difference, console)
    else:
        _show_numbers(difference.first, difference.second, console)


def _given_rate(side: Foreign | Side) -> Any:
    if isinstance(side, Foreign) and side.needs_rate:
        return None
    places = list_places(side.arguments)
    return next((x.read(side.arguments) for x in places if x.meaning == "lr"), None)


def _show_numbers(first: Side, second: Side, console: Console) -> None:
    """Measure two optimizers of which one is no rule, so that nothing is known of its switches."""
    values = {x.meaning: x.read(first.arguments) for x in list_places(first.arguments)}
    matched = second
    for place in list_places(second.arguments):
        value = values.get(place.meaning)
        if is_number(value) and value != place.read(second.arguments):
            matched = matched.setting(place, value)
    scenarios = [("as they are", first.real, second.real)]
    if matched.given != second.given:
        real = second.real
        changed = real.with_arguments(matched.given) if isinstance(real, Foreign) else matched.opt
        scenarios.append(("with the same arguments", first.real, changed))
    console.print(_diff.tabulate_distances(scenarios))
    label, one, other = scenarios[-1]
    for scale in _diff.SCALES:
        apart = ~(_diff.gaps(one, other, scale) <= TOLERANCE)
        if apart.any():
            step = np.argmax(apart) + 1
            console.print(
                f"\n{label.capitalize()}, they part at step {step}, on gradients of {scale:g}."
            )
            break
