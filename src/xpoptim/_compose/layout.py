"""Telling a rule what the axes of its parameters mean."""

import math
import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, ClassVar, cast

from xpoptim._compose.groups import Groups
from xpoptim._compose.layout_parts import (
    GRAD,
    PARAM,
    RESULT,
    Part,
    Placement,
    Values,
    name_for_part,
)
from xpoptim._compose.layout_survey import survey_rule
from xpoptim._compose.wrapper import Wrapper
from xpoptim._compose.wrappers import Cautious
from xpoptim._core.clips import Clip
from xpoptim._core.rule import Rule, needs_layout
from xpoptim._ir.pieces import Pieces
from xpoptim._rules.matrices import Axes, as_axes
from xpoptim._rules.shared import Update
from xpoptim._state.shapes import ShapeError
from xpoptim._util.typing import Array, Namespace, Shape, Slots


class Layout(Wrapper):
    """Has `inner` step each piece of a parameter as it would a separate (out, in) matrix.

    Args:
        inner: Any optimizer that is made of rules. Its `Groups` see the shape of a piece.
        outputs: The axes that together make the outputs. All others, but for `stack`, make the
            inputs, and a piece with no others is a vector. With `None`, a piece keeps its axes.
        stack: The axes that count pieces, such as layers or experts.
        split: The number of outputs of each piece, where several are joined, as Q, K and V are.
        axes: In place of `outputs`, the axis or axes that make each axis of a piece, in order.
            `load` uses it to show a rule a moved parameter as it was before.

    A slot that has a piece's axes, each whole or of length 1, has the parameter's axes in the same
    way: a moment has the parameter's shape, and a 0-d slot one element for each piece. Any other
    slot has the axes of `stack`, in the order given, and then those that it has for one piece.
    Under `split`, a slot that does not run along the outputs is there once for each entry, as
    "name-0", "name-1" and so on. An elementwise rule keeps the slots that it has with no layout.

    >>> import numpy as np, xpoptim as xo
    >>> opt = xo.Layout(xo.Adafactor(), stack=0, outputs=-1)  # 12 layers of (in, out)
    >>> slots = opt.init(np.ones((12, 64, 256)))["slots"][""]
    >>> {name: slot.shape for name, slot in slots.items()}
    {'row_var': (12, 1, 256), 'col_var': (12, 64, 1)}
    """

    outputs: int | Axes | None = None
    stack: int | Axes | None = None
    split: tuple[int, ...] | None = None
    axes: tuple[int | Axes, ...] | None = None

    _names_axes: ClassVar[bool] = True
    _paired: ClassVar[bool] = False  # whether a complex parameter has given it one more axis

    def _check(self) -> None:
        super()._check()
        for key in ("outputs", "stack"):
            given = vars(self)[key]
            axes = as_axes(f"Layout: {key}", given)
            if isinstance(given, bool) or (key == "outputs" and axes == ()):
                raise ValueError(f"Layout: {key} must be an axis or several, found {given!r}")
            # One form for one meaning, so that equal layouts compare equal.
            vars(self)[key] = axes[0] if axes and len(axes) == 1 else axes or None
        if self.split is not None:
            vars(self)["split"] = _as_sizes(self.split)
        if self.axes is not None:
            if self.outputs is not None or not isinstance(self.axes, Iterable):
                raise ValueError(
                    "Layout: axes takes the place of outputs, and has an entry for each axis of a "
                    f"piece, as in (3, (2, 0, 1)), found {self.axes!r}"
                )
            groups = [as_axes("Layout: axes", entry) or () for entry in self.axes]
            vars(self)["axes"] = tuple(x[0] if len(x) == 1 else x for x in groups)

    # Around any optimizer

    def _around(self, rule: Any) -> Rule:
        # The other wrappers do the same whatever the pieces, and need the parameter as it is.
        if _stays_outside(rule):
            return cast(Rule, rule._around(self._around(rule.inner)))
        if isinstance(rule, Layout) and (self.outputs, self.split, self.axes) != (None,) * 3:
            raise ValueError(
                "a Layout with outputs or split has another Layout inside it, and only one can say "
                "what a parameter's outputs are: put the two side by side, in Groups"
            )
        if self.outputs is not None:
            for member in (x for x in rule._walk() if isinstance(x, Rule) and x._names_own_axes):
                raise ValueError(
                    f"{member!r} says which axes are its outputs, and so does its Layout, which "
                    "shows it (out, in) matrices: leave out row_axes, column_axes and "
                    "adjust_lr_fn='transposed'"
                )
        return super()._around(rule)

    def _show_pieces(self, params: Sequence[Array]) -> Sequence[Array]:
        """Return what the `Groups` inside are to choose by."""
        if self._made.get("groups", lambda: any(isinstance(x, Groups) for x in self._walk())):
            return [_Piece(param, self._find_piece_shape(tuple(param.shape))) for param in params]
        return params

    def _find_piece_shape(self, shape: Shape) -> Shape:
        try:
            return cut_parts([self], shape)[0].pieces.piece_shape
        except ShapeError:  # it may be frozen, or else `slots` raises this with its name
            return shape

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        return super()._assign(names, self._show_pieces(params), clipping)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return super()._clips(names, self._show_pieces(params))

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        super()._check_model(names, self._show_pieces(params))

    # Around one rule

    def _name_for_parts(self, attribute: str) -> tuple[str, ...]:
        names = [name for x in self.inner._walk() for name in getattr(x, attribute, ())]
        numbers = range(len(self.split or ()))
        return (*names, *(name_for_part(name, number) for name in names for number in numbers))

    @property
    def wide_slots(self) -> tuple[str, ...]:
        return self._name_for_parts("wide_slots")

    @property
    def late_slots(self) -> tuple[str, ...]:
        return self._name_for_parts("late_slots")

    def _place(self, xp: Namespace, param: Array) -> tuple[Any, Placement | None]:
        """Return the rule inside, and its pieces. There are none where they would do nothing."""
        (_, layouts, rule), shape = take_apart(self), tuple(param.shape)
        parts = cut_parts(layouts, shape, self._paired)
        if len(parts) == 1 and parts[0].pieces.is_whole:
            return rule, None

        def find_graph(shape: Shape) -> Any:
            survey = survey_rule(rule._template, xp.dtype_name(param), shape)
            return survey and survey.elementwise

        graphs = {find_graph(part.pieces.piece_shape) for part in parts}
        if None not in graphs and graphs == {find_graph(shape)}:
            return rule, None
        return rule, Placement(xp, rule, param, parts)

    def slots(self, xp: Namespace, param: Array) -> Slots:
        rule, placement = self._place(xp, param)
        return cast(
            Slots, placement.make_slots(rule, param) if placement else rule.slots(xp, param)
        )

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        rule, placement = self._place(xp, param)
        if placement is None:
            return cast(Update, rule.update(xp, param, grad, t, **slots))

        def update_piece(xp: Namespace, values: Values) -> Values:
            change, new = rule.update(xp, values.pop(PARAM), values.pop(GRAD), t, **values)
            return {RESULT: change, **new}

        new = placement.run(update_piece, {PARAM: param, GRAD: grad, **slots}, is_update=True)
        return new.pop(RESULT), new

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        if not self.inner._has_eval_weights():
            return param
        rule, placement = self._place(xp, param)
        if placement is None:
            return rule.eval_param(xp, param, t, **slots)

        def evaluate_piece(xp: Namespace, values: Values) -> Values:
            return {RESULT: rule.eval_param(xp, values.pop(PARAM), t, **values)}

        return placement.run(evaluate_piece, {PARAM: param, **slots})[RESULT]


def _stays_outside(rule: Any) -> bool:
    return isinstance(rule, Wrapper) and not isinstance(rule, Cautious | Layout)


def take_apart(rule: Any) -> tuple[list[Wrapper], list[Layout], Any]:
    """Return the wrappers outside a rule's layouts, those, and what sees the pieces."""
    around, layouts = [], []
    while _stays_outside(rule):
        around.append(rule)
        rule = rule.inner
    while isinstance(rule, Layout):
        layouts.append(rule)
        rule = rule.inner
    return around, layouts, rule


def is_elementwise(opt: Any) -> bool:
    """Tell whether a rule, in any wrappers, takes the same steps under every `Layout`."""

    def survey_all() -> bool:
        rules = (x for x in opt._walk() if isinstance(x, Rule | Cautious))
        found = (survey_rule(x._template, "float32", (256, 384)) for x in rules)
        return all(survey and survey.elementwise for survey in found)

    return bool(opt._made.get("is elementwise", survey_all))


def lay_out(rule: Any, shape: Shape, outputs: Axes) -> Any:
    """Return `rule` with a `Layout`, if it would otherwise have to guess at such an array."""
    if not (outputs and needs_layout(rule, shape)):
        return rule
    return rule._made.get(
        ("laid out", outputs), lambda: Layout(rule, outputs=outputs)._around(rule)
    )


class _Piece:
    """A parameter with the shape of its first piece."""

    def __init__(self, param: Array, shape: Shape) -> None:
        self._param, self.shape, self.ndim = param, shape, len(shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._param, name)


def _as_sizes(given: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, Iterable) else ()))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 1:
        raise ValueError(
            f"Layout: split must be the number of outputs of each piece, as in (512, 128, 128), "
            f"found {given!r}"
        )
    return sizes


def cut_parts(layouts: Sequence[Layout], shape: Shape, is_paired: bool = False) -> list[Part]:
    """Apply nested layouts to a shape, the outermost first. All but the last only stack."""
    if not layouts:
        return [Part(Pieces(shape, (), tuple((axis,) for axis in range(len(shape)))), slice(None))]
    rank, last = len(shape) - is_paired, layouts[-1]
    left, stack = list(range(rank)), list[int]()
    for layout in layouts:
        seen = list(left)
        stack += _take_axes(layout.stack, "stack", seen, left)
    groups: list[Axes] = [(axis,) for axis in left]
    if last.axes is not None:
        groups = [_take_axes(entry, "axes", seen, left) for entry in last.axes]
        if left:
            raise ShapeError(f"has an axis {left[0]}, which is not in its Layout's {last.axes}")
    # A scalar has no axes to name, and so goes with the vectors and matrices of any framework.
    elif left and (outputs := _take_axes(last.outputs, "outputs", seen, left)):
        groups = [outputs, tuple(left)] if left else [outputs]
    pair = [(rank,)] if is_paired else []
    whole = Pieces(shape, tuple(stack), (*groups, *pair))
    if last.split is None:
        return [Part(whole, slice(None))]

    count = whole.piece_shape[0] if groups else 0
    if sum(last.split) != count:
        raise ShapeError(f"has {count} outputs, but split={last.split} makes {sum(last.split)}")
    axis, *others = groups[0]
    unit = math.prod(shape[other] for other in others)
    if any(size % unit for size in last.split):
        raise ShapeError(
            f"can be split only along axis {axis}, so each of split={last.split} must be a "
            f"multiple of {unit}"
        )
    lengths = [size // unit for size in last.split]
    return [
        Part(whole._replace(shape=(*shape[:axis], n, *shape[axis + 1 :])), slice(end - n, end))
        for n, end in zip(lengths, accumulate(lengths), strict=True)
    ]


def _take_axes(given: Any, key: str, seen: list[int], left: list[int]) -> Axes:
    """Return the axes that a field names among those `seen`, and remove them from those `left`."""
    taken = []
    for axis in as_axes(key, given) or ():
        if not -len(seen) <= axis < len(seen):
            raise ShapeError(f"has no axis {axis}, which its Layout names in {key}={given}")
        if seen[axis] not in left:
            raise ShapeError(f"has its axis {seen[axis]} named twice by its Layout")
        left.remove(seen[axis])
        taken.append(seen[axis])
    return tuple(taken)
