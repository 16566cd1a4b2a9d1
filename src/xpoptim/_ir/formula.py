"""A rule as the engine sees it, and one parameter's update: the same code traced and run."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from xpoptim._ir import integers
from xpoptim._ir.encoding import CODES, SCALES, EncodedArrays
from xpoptim._ir.feed import FEED, Feed, feeding
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.sums import RUN, Key, running
from xpoptim._ir.symbol import ImpureRuleError, UntraceableError
from xpoptim._ir.trace import Dtypes, Tracer
from xpoptim._util.cache import Cache
from xpoptim._util.dtypes import working
from xpoptim._util.lists import pick
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Namespace, Shape, Slots, Spec

_TRACES = Cache(1 << 16)


class Formula(NamedTuple):
    """A rule at one step.

    Attributes:
        key: Equal for formulas that differ only in the values of their scalars. It holds no array,
            so caches keep this and not the formula.
        scalars: Floats, and any 0-d arrays that are traced or on a device.
        fill: Returns the object with `slots` and `update`, given stand-ins for the scalars.
        lazy: Whether a sparse gradient leaves the rows that it does not list alone.
        is_pure: Whether it is known, even without a trace, to write to no argument.
        unsteady: Names what it uses that a trace would freeze, such as random numbers, or is "".
        wide: The slots that must keep all their digits.
        scopes: Whose sums over the model it could ask for, each with the slots that it shares.
        encodings: The slots that name their encoding in 8 bits, each with that name.
        terms: If it is a measurement, how many of its last slots are all that it writes.
        is_timed: Whether it has a wrapper that keeps the run's time, and so heeds a `Feed`.
        is_counted: Whether it advances its parameter's count.
        dithers: Whether arrays of 16 bits are rounded at random, even if the state has no seed.
    """

    name: str
    key: Hashable
    scalars: tuple[Any, ...]
    fill: Callable[[Iterator[Any]], Any]
    lazy: bool = False
    is_pure: bool = False
    unsteady: str = ""
    wide: frozenset[str] = frozenset()
    scopes: tuple[tuple[Hashable, tuple[str, ...]], ...] = ()
    encodings: tuple[tuple[str, str], ...] = ()
    terms: int = 0
    is_timed: bool = False
    is_counted: bool = True
    dithers: bool = False  # the last, for `with_dither`

    def with_dither(self) -> "Formula":
        # Every step of a drop-in class comes here, and `_replace` takes four times as long.
        return tuple.__new__(Formula, (self[0], ("dithers", self[1]), *self[2:-1], True))

    def scaled(self, factor: Any, is_watched: bool = False) -> "Formula":
        """Return the formula that multiplies its gradient first, so that no copy need be stored.

        Args:
            is_watched: Let its wrappers know the factor.
        """

        def fill(scalars: Iterator[Any]) -> Any:
            scale, rule = next(scalars), self.fill(scalars)

            def update(xp: Namespace, param: Any, grad: Any, t: Any, /, **slots: Any) -> Any:
                feed = FEED.get()
                with feeding(feed._replace(clipped_by=scale) if is_watched else feed):
                    return rule.update(xp, param, grad * scale, t, **slots)

            return SimpleNamespace(slots=rule.slots, update=update)

        key: Any = ("scaled", type(factor), is_watched, self.key)
        return Formula(self.name, key, (factor, *self.scalars), fill, *self[4:])

    def unless(self, skip: Any) -> "Formula":
        """Return the formula that changes nothing where a scalar is not 0, and needs no branch."""

        def fill(scalars: Iterator[Any]) -> Any:
            skips = next(scalars)
            return self._mask_rule(self.fill(scalars), lambda xp, x: skips != 0)

        return Formula(self.name, ("unless", self.key), (skip, *self.scalars), fill, *self[4:])

    def only(self, rows: Any, shape: Shape) -> "Formula":
        """Return the formula that leaves arrays of `shape` alone but where a mask is true."""

        def kept(xp: Namespace, x: Any) -> Any:
            return xp.logical_not(rows) if tuple(x.shape) == shape else None

        def fill(scalars: Iterator[Any]) -> Any:
            rule = self.fill(scalars)
            if not self.is_timed:
                return self._mask_rule(rule, kept)
            # Its wrappers reach every row, and mask only the rule inside them.
            return SimpleNamespace(slots=rule.slots, update=feeding(Feed(rows=rows))(rule.update))

        return self._replace(fill=fill)

    def _mask_rule(self, rule: Any, kept: Callable[[Namespace, Any], Any]) -> Any:
        """Return the rule that does not change an array where `kept` gives a mask that is true."""

        def update(xp: Namespace, param: Any, grad: Any, t: Any, /, **old: Any) -> Any:
            change, new = _check_result(self, rule.update(xp, param, grad, t, **old), old)
            masks = {name: kept(xp, x) for name, x in old.items()}
            slots = {k: xp.where(x, old[k], new[k]) for k, x in masks.items() if x is not None}
            return xp.where(kept(xp, param), -0.0, change), new | slots

        return SimpleNamespace(slots=rule.slots, update=update)

    def given(self, shared: Mapping[str, Any], sums: Mapping[Key, Any]) -> "Formula":
        """Return the formula that has these scalars for some slots, and for sums over the model."""
        names, keys, inner = tuple(shared), tuple(sums), self.fill  # a plan may keep `fill`

        def fill(scalars: Iterator[Any]) -> Any:
            slots = {name: next(scalars) for name in names}
            known = {key: next(scalars) for key in keys}
            rule = inner(scalars)

            def update(xp: Namespace, param: Any, grad: Any, t: Any, /, **old: Any) -> Any:
                run: Any = RUN.get()
                run.known = known
                return rule.update(xp, param, grad, t, **old | slots)

            return SimpleNamespace(slots=rule.slots, update=update)

        own = (*shared.values(), *sums.values())
        key = (names, keys, tuple(map(type, own)), self.key)
        return Formula(self.name, key, (*own, *self.scalars), fill, *self[4:])

    def measure_sums(self, wanted: tuple[Key, ...]) -> "Formula":
        """Return the formula that puts its terms of some sums in slots, as `term_slots` names."""
        names, inner = term_slots(len(wanted)), self.fill
        own = {key: None for key in wanted if key[0] in dict(self.scopes)}

        def fill(scalars: Iterator[Any]) -> Any:
            rule = inner(scalars)

            def slots(xp: Namespace, param: Any) -> Any:
                return rule.slots(xp, param) | {name: xp.zeros(()) for name in names}

            def update(xp: Namespace, param: Any, grad: Any, t: Any, /, **old: Any) -> Any:
                run: Any = RUN.get()
                held = {name: x for name, x in old.items() if name not in names}
                found = run.measure(tuple(own), lambda: rule.update(xp, param, grad, t, **held))
                terms = dict(zip(own, found, strict=True))
                return [terms.get(key, 0.0) for key in wanted]

            return SimpleNamespace(slots=slots, update=update)

        return self._replace(key=(wanted, self.key), fill=fill, terms=len(wanted))

    def outputs(self, slots: int, arrays: int) -> tuple[int, ...]:
        """Say which of the arrays that `advance` is given it returns anew."""
        if self.terms:
            return tuple(range(2 + slots - self.terms, 2 + slots))
        return (0, *range(2, arrays))


def term_slots(count: int) -> tuple[str, ...]:
    return tuple(f"term {number}" for number in range(count))


def advance(
    formula: Formula,
    xp: Namespace,
    scalars: Sequence[Any],
    t: Any,
    slot_names: Sequence[str],
    arrays: Sequence[Any],
    delta: bool,
) -> list[Any]:
    """Return the new parameter, slots and residual.

    Args:
        scalars: The formula's, as values of `xp`.
        arrays: The parameter, its gradient, its slots, and its residual if it has one.
        delta: Return the change in place of the new parameter.
    """
    param, grad, *held = arrays
    encoded = EncodedArrays(xp, param, t, slot_names, held, formula.dithers)
    weight, old = encoded.weight(), encoded.slots()
    grad = xp.hand_over(xp.astype(grad, xp.working))
    with running():
        result = formula.fill(iter(scalars)).update(xp, xp.hand_over(weight), grad, t, **old)
    if formula.terms:
        return [xp.astype(term, held[len(slot_names) - 1].dtype) for term in result]
    change, slots = _check_result(formula, result, old)
    if tuple(getattr(change, "shape", ())) not in (tuple(param.shape), ()):
        raise _make_shape_error(formula, "a change", change, param)
    for name, x in old.items():
        if tuple(getattr(slots[name], "shape", ())) != tuple(x.shape):
            raise _make_shape_error(formula, f"slot {name!r}", slots[name], x)
    return encoded.encode_arrays(weight, change, grad, slots, delta)


def _check_result(formula: Formula, result: Any, given: Slots) -> tuple[Any, Slots]:
    method = f"{formula.name}.update"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{method} must return (change, dict of slots), found {type_name(result)}")
    if result[1].keys() != given.keys():
        raise ValueError(f"{method} returned the slots {list(result[1])}, expected {list(given)}")
    return result


def _make_shape_error(formula: Formula, what: str, found: Any, expected: Any) -> ValueError:
    shapes = f"{tuple(getattr(found, 'shape', ()))}, expected {tuple(expected.shape)}"
    return ValueError(f"{formula.name}.update returned {what} of shape {shapes}")


def explain_unsteady(formula: Formula) -> str:
    return f"{formula.name} uses {formula.unsteady}, which may give something else at each step"


class TracedSlots(NamedTuple):
    """A rule's first slots.

    Attributes:
        fills: The constant or the scalar of each slot that has one value throughout.
    """

    specs: dict[str, Spec]
    fills: dict[str, Node]


def traced_slots(formula: Formula, param: Spec, dtypes: Dtypes) -> TracedSlots | str:
    """Find the slots of a rule without allocating them, or say why that cannot be done."""

    def trace() -> TracedSlots | str:
        if formula.unsteady:
            return explain_unsteady(formula)
        xp = Tracer(param[1], working(param[0]), len(formula.scalars), dtypes)
        try:
            rule = formula.fill(iter(xp.scalars))
            slots = rule.slots(xp, xp.array("param", xp.working, xp.shape))
            specs = {name: (slot.node.dtype, slot.shape) for name, slot in slots.items()}
        except Exception as error:  # running it for real either works or raises what helps
            return repr(error)
        cast = {
            name: xp.nodes[x.node.args[0]] for name, x in slots.items() if x.node.op == "astype"
        }
        return TracedSlots(specs, {k: x for k, x in cast.items() if x.op in ("constant", "scalar")})

    return _TRACES.get((formula.key, param, dtypes), trace)


def trace_formula(
    formula: Formula,
    slot_names: tuple[str, ...],
    specs: tuple[Spec, ...],
    delta: bool = False,
    dtypes: Dtypes | None = None,
    wide: bool = True,
    prefers_float16: bool = False,
) -> Graph | str:
    """Return the graph of `advance` for arrays like `specs`, or the reason why there is none."""

    def trace() -> Graph | str:
        if formula.unsteady:
            return explain_unsteady(formula)
        dtype, shape = specs[0]
        xp = Tracer(shape, working(dtype), len(formula.scalars), dtypes, wide, prefers_float16)
        names = ["param", "grad", *(f"slots.{name}" for name in slot_names), "residual"]
        try:
            arrays = [
                _declare_array(xp, name, *spec) for name, spec in zip(names, specs, strict=False)
            ]
            results = advance(formula, xp, xp.scalars, xp.t, slot_names, arrays, delta)
            written = pick(arrays, formula.outputs(len(slot_names), len(arrays)))
            return xp.graph(zip(written, results, strict=True))
        except ImpureRuleError as error:
            # A rule that is more than elementwise may write to its arguments: it gets copies.
            seen = xp.so_far()
            if not seen.is_plain or seen.broadcasts or not seen.ops.isdisjoint(REDUCTIONS):
                return f"{formula.name} modifies an argument"
            raise ImpureRuleError(f"{formula.name}.{error}") from None
        except UntraceableError as error:
            return f"{formula.name} {error}"
        except Exception as error:
            return f"tracing {formula.name} raised {error!r}"

    return _TRACES.get(
        (formula.key, slot_names, specs, delta, dtypes, wide, prefers_float16), trace
    )


def _declare_array(xp: Tracer, name: str, dtype: str, shape: Shape) -> Any:
    if name.endswith(SCALES):
        return xp.array(name, integers.SCALES_DTYPE, shape, encoded=True)
    return xp.array(name, dtype, shape, encoded=name.endswith(CODES) or name == "residual")
