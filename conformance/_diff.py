"""How two frameworks' optimizers differ: in words, in numbers, and how to close the gap."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

import xpoptim as xo
from xpoptim._core.rule import PerArray
from xpoptim.conformance._backends import REFERENCE, Values
from xpoptim.conformance._foreign.arguments import Place
from xpoptim.conformance._foreign.subject import Foreign
from xpoptim.conformance._subjects import OWN, Call, dialect_function, function_of
from xpoptim.conformance._trials import Problem, Verdict, follow

SCALES = (1.0, 1e-2, 1e-4, 1e-6)
STEPS = 100

Scenario: TypeAlias = tuple[str, xo.Optimizer | Foreign, xo.Optimizer | Foreign]

_SHAPES = {"weight": (5, 7)}
_ROUNDING = 1e-12
_LR = ("lr", "learning_rate")
_MODELS = {
    "torch": ", model.named_parameters()",
    "mindspore": ", net.trainable_params()",
}

# Where a rule's own documentation gives a symbol, or needs its formulas to be understood.
_TOPICS = {
    "lr": "Learning rate",
    "RMSprop.alpha": "Decay of the mean square",
    "rho": "Decay of the averages",
    "beta1": "Decay of the first moment",
    "beta2": "Decay of the second moment",
    "eps_root": "ε, added under the root",
    "momentum": "Momentum",
    "momentum_decay": "Rate at which momentum warms up",
    "weight_decay": "Weight decay",
    "decay_mode": "How weight decay acts",
    "lr_in_momentum": "Momentum holds the learning rate",
    "eps_before_debias": "ε is added before bias correction",
    "eps_outside_max": "ε is added after the maximum",
    "debiased_max": "AMSGrad's maximum is debiased",
    "dampen_first_step": "The first step is dampened",
    "initial_accumulator_value": "Where the accumulator starts",
    "initial_square_avg": "Where the mean square starts",
    "eps_mode": "How ε acts",
    "eps1": "ε of the mean square",
    "adjust_lr_fn": "How the step scales with the shape",
    "min_factored_size": "Shortest axis that is factored",
    "relative_step": "The rate is capped at 1/√t",
    "debias": "Averages are debiased",
}
_WORDS = {
    "l2": "added to the gradient",
    "decoupled": "beside the step",
    "unscaled": "beside the step, without lr",
    "shrink": "before the step",
    "trust": "inside the trust ratio",
    "floor": "as a floor",
    "add": "added",
}


@dataclass(frozen=True)
class Side:
    """A dialect's function, with the arguments that it is given."""

    dialect: str
    name: str
    given: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Side":
        call = Call.parse(text)
        side = cls(*dialect_function(call.name), {})
        try:
            bound = side.signature.bind_partial(*call.args, **call.keywords)
        except TypeError as error:
            raise ValueError(f"{side}: {error}") from None
        named = dict(zip(bound.arguments, call.args, strict=False))
        return replace(side, given=named | dict(call.keywords))

    def __str__(self) -> str:
        return f"{self.dialect}.{self.name}"

    @property
    def owner(self) -> str:
        """Whose words its arguments are in."""
        return self.dialect

    @property
    def function(self) -> Callable[..., xo.Optimizer]:
        return function_of(self.dialect, self.name)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Every named argument's value. One that is required and not given is `Parameter.empty`."""
        named = (p for p in self.signature.parameters.values() if "VAR" not in p.kind.name)
        return {parameter.name: parameter.default for parameter in named} | dict(self.given)

    @property
    def missing(self) -> list[str]:
        return [key for key, value in self.arguments.items() if value is inspect.Parameter.empty]

    @property
    def call(self) -> str:
        shown = {
            key: "xo." * isinstance(x, xo.Optimizer) + repr(x) for key, x in self.given.items()
        }
        return f"{self.name}({', '.join(map('='.join, shown.items()))})"

    @property
    def code(self) -> str:
        """The expression that makes it."""
        return f"xo.{self.call}" if self.dialect == OWN else f"xo.like.{self.dialect}.{self.call}"

    @property
    def real(self) -> xo.Optimizer | Foreign:
        """What is run, to measure it as it is."""
        return self.opt

    @cached_property
    def opt(self) -> xo.Optimizer:
        try:
            return self.function(**self.given)
        except TypeError as error:
            raise ValueError(f"{self}: {error}") from None

    @cached_property
    def rule(self) -> xo.Rule:
        """The rule that a matrix gets, where a name filter or clipping stands around it."""
        assert isinstance(self.opt, PerArray)
        (rule,) = self.opt._assign(["weight"], [np.ones(_SHAPES["weight"])])
        if rule is None:
            raise ValueError(f"{self} does not update a matrix with these arguments")
        return rule

    @property
    def may_decay(self) -> bool:
        """Whether it has a decay, or an argument for one. If not, its mode means nothing."""
        return "weight_decay" in self.places or self.value("weight_decay") is not None

    def value(self, field: str) -> Any:
        value = getattr(self.rule, field)
        return None if self.rule._fields[field].is_off(value) else value

    def setting(self, place: Place, value: Any) -> "Side":
        return replace(self, given={**self.given, **place.write(self.arguments, value)})

    @cached_property
    def places(self) -> dict[str, Place]:
        """The argument that sets each field of the rule, found by changing one at a time."""
        places: dict[str, Place] = {}
        for argument, value in self.arguments.items():
            items = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
            for index, item in items:
                place, probe = Place(argument, index), _another(item)
                with suppress(Exception):  # it takes no such value, so it is no plain number
                    for field, new in self.setting(place, probe).rule._values().items():
                        if new == probe and getattr(self.rule, field) != probe:
                            places.setdefault(field, place)
        return places

    def shown(self, field: str) -> str:
        value = self.value(field)
        if field in self.places:
            place = self.places[field]
            return f"{place}={place.read(self.arguments)!r}"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if callable(value):
            return "a schedule"
        return _WORDS.get(value, str(value)) if isinstance(value, str) else str(value or "none")


def _another(value: Any) -> Any:
    """Return a different value that an argument is likely to accept."""
    if isinstance(value, bool):
        return not value
    if not value or not isinstance(value, int | float):
        return 0.375
    return value + 1 if isinstance(value, int) else 0.99 * value


@dataclass(frozen=True)
class Difference:
    first: Side
    second: Side

    @classmethod
    def of(cls, *texts: str) -> "Difference":
        return cls.between([Side.parse(text) for text in texts])

    @classmethod
    def between(cls, sides: list[Side]) -> "Difference":
        """Give a side that has no default learning rate the other's."""
        rates = (side.arguments.get(key) for side in sides for key in _LR)
        lr = next((rate for rate in rates if isinstance(rate, int | float)), 1e-3)
        for position, side in enumerate(sides):
            for key in side.missing:
                if key not in _LR:
                    raise ValueError(f'{side} has no default {key}: write "{side}({key}=...)"')
                sides[position] = side.setting(Place(key), lr)
        return cls(*sides)

    @property
    def same_rule(self) -> bool:
        return self.first.rule._fields.keys() == self.second.rule._fields.keys()

    @cached_property
    def fields(self) -> list[str]:
        """The fields that both rules have, and in which they differ."""
        first, second = self.first, self.second
        shared = (field for field in first.rule._fields if field in second.rule._fields)
        differing = [field for field in shared if first.value(field) != second.value(field)]
        return [x for x in differing if x != "decay_mode" or (first.may_decay and second.may_decay)]

    def is_default(self, field: str) -> bool:
        """Tell whether both frameworks have an argument for a field. If not, it is a switch."""
        return field in self.first.places and field in self.second.places

    @cached_property
    def matched(self) -> Side:
        """The second side, with the values of the first in whatever arguments it has for them."""
        first, side = self.first, self.second
        for field, place in side.places.items():
            source = field
            if field in ("eps", "eps_root") and not {"eps", "eps_root"} <= side.places.keys():
                # With only one ε, anyone would copy the other's, wherever that one is added.
                source = "eps" if getattr(first.rule, "eps", None) else "eps_root"
            if source not in first.rule._fields or first.value(source) == side.value(field):
                continue
            value = first.value(source)
            if value is None and side.rule._fields[field].interval is not None:
                value = 0.0  # how every framework turns a term off
            changed = side.setting(place, value)
            with suppress(ValueError):  # the framework refuses this value
                if changed.rule != side.rule:
                    side = changed
        return side

    def scenarios(self) -> Iterator[Scenario]:
        """Yield pairs to measure. Some switches matter only once another term is on."""
        first, second = self.first, self.matched
        yield "as they are", first.real, self.second.real
        if second != self.second:
            yield "with the same arguments", first.opt, second.opt
        lr = getattr(first.rule, "lr", None)
        falling = xo.schedules.cosine(lr, STEPS) if isinstance(lr, int | float) else None
        for field, value in (("weight_decay", 0.1), ("momentum", 0.9)):
            if self.is_default(field) and not first.value(field):
                pair = [side.setting(side.places[field], value).opt for side in (first, second)]
                label = f"  and {field.replace('_', ' ')} {value}"
                if field == "momentum" and falling:
                    pair, label = [opt.replace(lr=falling) for opt in pair], f"{label}, lr falling"
                yield label, pair[0], pair[1]
        # At a constant rate, it does not show whether a momentum holds the rate.
        if falling and "momentum" in first.rule._fields and first.value("momentum"):
            yield "  and lr falling", first.opt.replace(lr=falling), second.opt.replace(lr=falling)


def gaps(first: xo.Optimizer | Foreign, second: xo.Optimizer | Foreign, scale: float) -> Values:
    """Return how far apart two optimizers are after each step, over the larger displacement."""
    problem = Problem.random(_SHAPES, "float64", STEPS, scale)
    try:
        runs = [
            x.follow(problem) if isinstance(x, Foreign) else follow(x, REFERENCE, problem)
            for x in (first, second)
        ]
    except Verdict as verdict:
        raise ValueError(f"cannot measure the drift: {verdict.finding}") from None
    moves = np.array(
        [[x["weight"] - problem.start["weight"] for x in run.values()] for run in runs]
    )
    reach = np.linalg.norm(moves, axis=(2, 3)).max(axis=0)
    shares: Values = np.linalg.norm(moves[0] - moves[1], axis=(1, 2)) / np.where(reach, reach, 1)
    return shares


def tabulate_distances(scenarios: Iterable[Scenario]) -> Group:
    numbers = _section("gradient scale", *(f"{scale:g}" for scale in SCALES), justify="right")
    for label, first, second in scenarios:
        numbers.add_row(label, *(_percent(gaps(first, second, scale)[-1]) for scale in SCALES))
    title = f"Distance after {STEPS} steps, as a share of the displacement"
    return Group(Text(title, "bold"), numbers)


def _section(title: str, *headings: str, justify: Any = "left") -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    table.add_column(title, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify=justify, overflow="fold")
    return table


def reproduction(source: Side, host: Side) -> list[str]:
    """Return the code that gives `source`'s numbers behind the interface of `host`'s framework."""
    adapter = host.dialect.removesuffix("_nn")
    opt = source.code
    if adapter == OWN:
        return ["import xpoptim as xo", f"opt = {opt}"]
    return [
        f"import xpoptim as xo; from xpoptim.adapters.{adapter} import wrap",
        f"opt = wrap({opt}{_MODELS.get(adapter, '')})",
    ]


def show(difference: Difference, console: Console) -> None:
    first, second = difference.first, difference.second
    distances = tabulate_distances(difference.scenarios())
    if not difference.same_rule:
        kinds = (type(side.rule).__name__ for side in (first, second))
        console.print("These are different rules: {} and {}.\n".format(*kinds))
    elif not difference.fields:
        same = f"{first} and {second} have the same defaults and switches.\n"
        console.print(same, soft_wrap=True)  # on one line, for a script to find
    words = _section("", str(first), str(second))
    for title, default in (("Defaults", True), ("Switches", False)):
        fields = [field for field in difference.fields if difference.is_default(field) == default]
        if fields:
            words.add_row(Text(title, "bold"))
        for field in fields:
            words.add_row(f"  {_topic(first.rule, field)}", first.shown(field), second.shown(field))
    if difference.fields:
        console.print(words, "")

    console.print(distances)

    if difference.matched != second:
        console.print(f"\nThe same arguments, in the words of {second.owner}:")
        console.print(Text(f"  {difference.matched.call}", "cyan"), soft_wrap=True)
    for source, host in ((first, second), (second, first)):
        if source.dialect != host.dialect or source.owner not in (source.dialect, host.owner):
            console.print(Text(f"\n{source}, exactly, inside {host.dialect}", "bold"))
            for line in reproduction(source, host):
                console.print(Text(f"  {line}", "cyan"), soft_wrap=True)


def _topic(rule: xo.Rule, field: str) -> str:
    """Describe a field, by the first sentence of its documentation if there are no better words."""
    if topic := _TOPICS.get(f"{type(rule).__name__}.{field}", _TOPICS.get(field)):
        return topic
    for kind in type(rule).__mro__:
        if found := re.search(rf"(?ms)^\s+{field}: (.*?)\.(\s|$)", kind.__doc__ or ""):
            return " ".join(found[1].split())
    return field


def _percent(share: float) -> str:
    if share < _ROUNDING:
        return "0"
    return "<0.01%" if share < 1e-4 else f"{float(f'{100 * share:.2g}'):g}%"
