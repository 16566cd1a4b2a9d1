"""Having a rule take the same steps on a parameter that has moved.

The rule gets the `Layout` that shows it the very pieces that it saw before. So a slot that has the
parameter's axes moves as the parameter does, and any other stays as it is, whatever the rule.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.matching import Link, Move, joins
from xpoptim._compose.layout import Layout, cut_parts, is_elementwise, take_apart
from xpoptim._compose.layout_parts import Part, is_placed
from xpoptim._core.rule import Rule, needs_layout, slots_of
from xpoptim._ir.pieces import Pieces
from xpoptim._util.dtypes import make_blank
from xpoptim._util.messages import parameter, some
from xpoptim._util.typing import Shape

_CURE = "A run that begins with xo.for_model(model, opt) steps each layer alike in every framework"


class Course(NamedTuple):
    """How the run goes on for the arrays of one move.

    Attributes:
        rules: By new name. A frozen parameter has None.
        unplaced: The slots that do not have the parameter's axes, whatever their shapes.
    """

    rules: dict[str, Rule | None]
    unplaced: frozenset[str] = frozenset()


def find_course(
    move: Move, saved: Mapping[str, Rule], given: Mapping[str, Rule] | None, is_derived: bool
) -> Course:
    """Return the rules under which the parameters of a move take the steps that they would have.

    Args:
        saved: Each parameter's rule by its old name, as far as the file can say.
        given: By new name, the rules that the user has passed to go on with.
        is_derived: Whether the new model's framework may read axes in a way of its own.
    """
    is_joined = joins(move)
    followed, unplaced = [], set[str]()
    for link in move:
        rule = saved.get(link.old) if given is None else given.get(link.new)
        # A host reads the axes of a "kernel" in its own way, unless they are named.
        is_unclear = is_derived and link.old != link.new and needs_layout(rule, link.turn.new)
        is_idle = len(move) == 1 and link.turn.is_idle and not is_unclear
        if rule is None or is_idle or (given is not None and _is_plain(rule, move, link)):
            followed.append(rule)
        elif is_elementwise(take_apart(rule)[2]):
            followed.append(_lay_out(rule, None))
        else:
            parts = _find_old_parts(move, link, saved.get(link.old))
            shapes = _find_slot_shapes(rule, link.new, parts)
            unplaced |= {slot for slot, pieces, shape in shapes if not is_placed(pieces, shape)}
            if link.turn.orders and unplaced:
                raise MisfitError(
                    f"cannot move {parameter(link.new)}, whose elements change places along an "
                    f"axis: its slot {min(unplaced)!r} belongs to their old order"
                )
            followed.append(_follow(rule, link, parts, is_joined))
    if is_joined and any(rule != followed[0] for rule in followed):
        raise MisfitError(
            f"cannot join {some([link.old for link in move])} in {move[0].new!r}: they have "
            "different optimizers"
        )
    return Course(
        {x.new: rule for x, rule in zip(move, followed, strict=True)}, frozenset(unplaced)
    )


def _is_plain(rule: Rule, move: Move, link: Link) -> bool:
    """Tell whether a rule's slots mean the same under any layout."""
    shape = (3 * link.turn.new[0], *link.turn.new[1:]) if joins(move) else link.turn.new
    try:
        shapes = _find_slot_shapes(rule, link.new, cut_parts(take_apart(rule)[1], shape))
    except ValueError:  # it needs a layout, or has one for the old axes
        return False
    return all(
        own == pieces.piece_shape or (not own and len(move) == 1) for _, pieces, own in shapes
    )


def _find_old_parts(move: Move, link: Link, rule: Rule | None) -> list[Part]:
    """Return the parts that the saved rule has stepped of what a link moves."""
    layouts, shape = take_apart(rule)[1], link.turn.old
    if len(move) == 1 or joins(move):
        return cut_parts(layouts, shape)
    parts = cut_parts(layouts, (3 * shape[0], *shape[1:]))
    if [part.pieces.shape for part in parts] != [shape] * 3:
        raise MisfitError(
            f"cannot cut {link.old!r} into Q, K and V, since {_name(rule)} has stepped it as one "
            f"array. {_CURE}"
        )
    return parts[:1]


def _find_slot_shapes(rule: Rule, name: str, parts: list[Part]) -> list[tuple[str, Pieces, Shape]]:
    inner = take_apart(rule)[2]
    return [
        (slot, pieces, shape)
        for pieces, _ in parts
        for slot, (_, shape) in slots_of(inner, name, make_blank(pieces.piece_shape)).slots.items()
    ]


def _follow(rule: Rule, link: Link, parts: list[Part], is_joined: bool) -> Rule:
    turn, pieces = link.turn, parts[0].pieces
    stack, *groups = found = [turn.follow(axes) for axes in (pieces.stack, *pieces.groups)]
    if None in found or (is_joined and (len(parts) > 1 or groups[:1] != [(0,)])):
        raise MisfitError(
            f"cannot move {link.old!r} to {link.new!r}, since {_name(rule)} has stepped it with "
            f"the axes {turn.old}, which the shape {turn.new} cannot show it. {_CURE}"
        )
    axes = [group or () for group in groups]
    if axes:  # the new axes of length 1 can go anywhere
        axes[-1] += tuple(axis for old, new in turn.pairs if not old for axis in new)
    sizes = tuple(part.pieces.piece_shape[0] for part in parts if len(parts) > 1)
    layout = {"stack": stack, "split": turn.new[:1] * 3 if is_joined else sizes or None}
    inner = take_apart(rule)[2]
    names_axes = any(getattr(member, "_names_own_axes", False) for member in inner._walk())
    if len(axes) in (1, 2) and all(axes) and not names_axes:
        has_inputs_in_order = all(list(group) == sorted(group) for group in axes[1:])
        if has_inputs_in_order:
            return _lay_out(rule, layout | {"outputs": axes[0]})
    return _lay_out(rule, layout | {"axes": axes})


def _lay_out(rule: Rule, fields: Mapping[str, Any] | None) -> Rule:
    """Return a rule with another `Layout` in the place of its own, or with none."""
    around, _, new = take_apart(rule)
    if fields is not None:
        new = Layout(new, **fields)._around(new)
    for wrapper in reversed(around):
        new = wrapper._around(new)
    laid_out: Rule = new
    return laid_out


def _name(rule: Rule | None) -> str:
    inner = take_apart(rule)[2]
    name = "the saved rule" if rule is None else type(inner).__name__
    return name + " with clip_norm" * bool(getattr(inner, "clip_norm", None))
