"""Running a rule on the pieces of one parameter, and holding their slots in whole arrays."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpoptim._compose.layout_survey import survey_rule
from xpoptim._ir.mapped import Mapped, MappedNamespace
from xpoptim._ir.pieces import Pieces, with_shape
from xpoptim._ir.sums import RUN
from xpoptim._util.typing import Array, Namespace, Shape, Slots

T = TypeVar("T")
Values: TypeAlias = dict[str, Any]
Method: TypeAlias = Callable[[Namespace, Values], Values]
"""One of a rule's methods for one piece, from arrays by name to arrays by name."""

PARAM, GRAD, RESULT = "the parameter", "its gradient", "the result"
"""The names of the values that are no slots. Each has the shape of a piece."""


class Part(NamedTuple):
    """The pieces that one entry of `split` makes, and where they lie along the axis that is cut."""

    pieces: Pieces
    span: slice


def name_for_part(slot: str, number: int) -> str:
    """Name a slot that each part has for itself. No argument of `update` has such a name."""
    return f"{slot}-{number}"


class Placement:
    """Converts between a parameter's arrays and the values of its pieces.

    Args:
        rule: As `update` is called on it.
    """

    def __init__(self, xp: Namespace, rule: Any, param: Array, parts: Sequence[Part]) -> None:
        self._xp, self._parts = xp, parts
        self._spaces = [MappedNamespace(xp, part.pieces) for part in parts]
        dtype, template = xp.dtype_name(param), rule._template
        surveys = [survey_rule(template, dtype, part.pieces.piece_shape) for part in parts]
        self._surveys, self._is_traced = list(filter(None, surveys)), all(surveys)
        self._shared = {name for _, names in template.make_blank().scopes for name in names}
        self._shapes: list[dict[str, Shape]] = []  # for each part, those of a piece's values
        for part, survey in zip(parts, surveys, strict=True):
            shape = part.pieces.piece_shape
            slots = survey.slots if survey else _find_shapes(xp, rule, shape, param)
            self._shapes.append(slots | dict.fromkeys((PARAM, GRAD, RESULT), shape))

    def make_slots(self, rule: Any, param: Array) -> Slots:
        """Return the first slots of all pieces.

        Cutting or reshaping a sharded parameter would gather it. So where its values play no part,
        a plain array stands in for it, and the slots of its shape are made like it afterwards.
        """
        xp, shape, constants = self._xp, tuple(param.shape), dict[str, float]()
        source = param
        if self._is_traced and not any(survey.needs_param for survey in self._surveys):
            source = xp.broadcast_to(xp.zeros((), dtype=param.dtype), shape)
            first, *others = (survey.constants.items() for survey in self._surveys)
            constants = dict(set(first).intersection(*others))
        slots = self.run(lambda xp, values: rule.slots(xp, values[PARAM]), {PARAM: source})
        for name, x in slots.items():
            if name in constants and tuple(x.shape) == shape:
                slots[name] = xp.full_like(param, constants[name], dtype=x.dtype)
            elif own := tuple(getattr(x, "shape", ())):  # a view could not be written
                is_like = source is param and own == shape
                blank = (
                    xp.zeros_like(param, dtype=x.dtype) if is_like else xp.zeros(own, dtype=x.dtype)
                )
                slots[name] = blank | x if xp.dtype_name(x) == "bool" else blank + x
        return slots

    def run(self, method: Method, arrays: Values, is_update: bool = False) -> Values:
        """Apply `method` to each piece of `arrays`, and return its results as whole arrays."""
        calls = [
            partial(self._run_part, number, method, arrays, is_update)
            for number in range(len(self._parts))
        ]
        results = _call_each(calls, is_update)
        whole: Values = {}
        for name in dict.fromkeys(name for values in results for name in values):
            held = {i: values[name] for i, values in enumerate(results) if name in values}
            if len(results) == 1 or name in self._shared:
                whole[name] = next(iter(held.values()))
            elif self._is_joined(name):
                whole[name] = self._xp.concat(list(held.values()), axis=self._cut_axis)
            else:
                whole |= {name_for_part(name, number): x for number, x in held.items()}
        return whole

    def _run_part(self, number: int, method: Method, arrays: Values, is_update: bool) -> Values:
        xp = self._spaces[number]
        values = dict(self._take_values(number, arrays))
        if self._is_traced:
            results = method(xp, values)
        else:
            results = _run_one_by_one(xp, method, values, self._shared, is_update)
        return {name: self._store_value(number, name, x) for name, x in results.items()}

    def _take_values(self, number: int, arrays: Values) -> Iterator[tuple[str, Any]]:
        xp, span = self._spaces[number], self._parts[number].span
        for name, shape in self._shapes[number].items():
            if (x := arrays.get(name, arrays.get(name_for_part(name, number)))) is None:
                continue
            if name in self._shared:
                yield name, x
                continue
            if len(self._parts) > 1 and name in arrays:
                x = x[(*(slice(None),) * self._cut_axis, span, ...)]
            placed = is_placed(xp.pieces, shape)
            yield name, xp.from_placed(x, shape) if placed else xp.from_stacked(x)

    def _store_value(self, number: int, name: str, x: Any) -> Array:
        xp, found = self._spaces[number], tuple(getattr(x, "shape", ()))
        if name in self._shared:  # they are equal, or else the first counts, as among parameters
            return xp.base.reshape(x.either, (-1,))[0] if isinstance(x, Mapped) else x
        shape = self._shapes[number].get(name, found)
        if name == RESULT and not found:
            x = xp.broadcast_to(xp.asarray(x), shape)
        elif found != shape:
            what = "a change" if name == RESULT else f"slot {name!r}"
            raise ValueError(f"the rule returned {what} of shape {found}, expected {shape}")
        return xp.get_placed(x) if is_placed(xp.pieces, shape) else xp.get_stacked(x)

    @property
    def _cut_axis(self) -> int:
        return self._parts[0].pieces.groups[0][0]

    def _is_joined(self, name: str) -> bool:
        """Tell whether the parts' values are one array: each has one for each of its outputs."""
        rests = set()
        for (pieces, _), shapes in zip(self._parts, self._shapes, strict=True):
            shape = shapes.get(name, ())
            if not is_placed(pieces, shape) or shape[:1] != pieces.piece_shape[:1]:
                return False
            rests.add(shape[1:])
        return len(rests) == 1


def is_placed(pieces: Pieces, shape: Shape) -> bool:
    """Tell whether a slot that has `shape` for a piece is stored in the parameter's own axes."""
    return len(shape) in (0, len(pieces.groups)) and pieces.can_place(shape)


def _find_shapes(xp: Namespace, rule: Any, shape: Shape, like: Array) -> dict[str, Shape]:
    slots: Slots = rule.slots(xp, xp.hand_over(xp.ones(shape, dtype=like.dtype)))
    return {name: tuple(getattr(x, "shape", ())) for name, x in slots.items()}


def _call_each(calls: Sequence[Callable[[], T]], is_update: bool) -> list[T]:
    run = RUN.get()
    return run.in_turn(calls) if is_update and run else [call() for call in calls]


def _run_one_by_one(
    xp: MappedNamespace, method: Method, values: Values, shared: Collection[str], is_update: bool
) -> Values:
    """For a rule that cannot be traced, which may do anything that its library can."""
    base, counts = xp.base, xp.pieces.counts
    stacks = {name: xp.get_stacked(x) for name, x in values.items() if isinstance(x, Mapped)}

    def run_piece(index: tuple[int, ...]) -> Values:
        pieces = {name: base.hand_over(x[(*index, ...)]) for name, x in stacks.items()}
        return method(base, values | pieces)

    indices = product(*map(range, counts))
    each = _call_each([partial(run_piece, index) for index in indices], is_update)
    results = dict(each[0])
    for name in results.keys() - shared:
        joined = base.stack([base.asarray(own[name]) for own in each])
        results[name] = xp.from_stacked(with_shape(base, joined, (*counts, *joined.shape[1:])))
    return results
