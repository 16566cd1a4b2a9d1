"""Where each array of a file goes, by the arguments of `load` and the forms of two models."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpoptim._checkpoint.pairing import Unit, pair_units
from xpoptim._checkpoint.turning import Turn, find_turn
from xpoptim._models.forms import Form, spell_loosely, split_name
from xpoptim._util.messages import parameter, some, suggest, type_name
from xpoptim._util.typing import Shape

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]
Permute: TypeAlias = Mapping[str, Sequence[int]]


class MisfitError(Exception):
    """The run cannot go on in the new model. The message follows the name of the file."""


class Link(NamedTuple):
    old: str
    new: str
    turn: Turn


Move: TypeAlias = tuple[Link, ...]
"""One link, or three that cut an array into thirds along its first axis, or join them so."""


def joins(move: Move) -> bool:
    return move[0].old != move[-1].old


class Side(NamedTuple):
    """The arrays of the file, or those of `like`.

    Attributes:
        is_known: Whether the forms were read from a model, and not guessed from names.
    """

    forms: Mapping[str, Form]
    is_known: bool


def find_new_names(saved: Sequence[str], rename: Rename | None) -> dict[str, str]:
    """Return the new name of every saved one."""
    if callable(rename):
        rename = {old: new for old in saved if (new := rename(old)) is not None}
    given, known = _check_keys(rename, "rename", " or a function,"), set(saved)
    for old, new in given.items():
        if old not in known:
            hint = suggest(old, saved)
            raise ValueError(f"rename has {old!r}, but the file has no such parameter.{hint}")
        if not isinstance(new, str):
            raise TypeError(f"rename must give {old!r} a string, found {type_name(new)}")
    sources: dict[str, str] = {}
    for old in saved:
        new = given.get(old, old)
        if sources.setdefault(new, old) != old:
            raise ValueError(f"rename gives both {sources[new]!r} and {old!r} the name {new!r}")
    return {old: new for new, old in sources.items()}


def _check_keys(mapping: Any, argument: str, other: str = "") -> Mapping[str, Any]:
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
        raise TypeError(
            f"{argument} must be a dict with names as its keys,{other} found {mapping!r}"
        )
    return mapping


def match(
    saved: Side,
    like: Side | None,
    names: Mapping[str, str],
    permute: Permute | None,
    flattened: bool | None,
) -> list[Move]:
    """Return the moves that fill `like`, in the order of the file, or raise.

    Args:
        names: What `rename` makes of each saved name.
    """
    old: Mapping[str, Form] = {
        names[name]: _rename_form(saved, name, names) for name in saved.forms
    }
    new = old if like is None else like.forms
    is_derived = like is not None and (saved.is_known or like.is_known)
    if is_derived:
        chosen = [x for name, x in names.items() if x != name and x in old and x in new]
        pairs = _join_thirds(pair_units(old, new, chosen))
    else:
        pairs = [(Unit(name), Unit(name)) for name in old if name in new and not old[name].tied_to]
    if like is not None:
        _refuse_unpaired(old, new, pairs, is_derived)
        old, new = _keep_flat_axes(old, new, flattened) if is_derived else (old, new)
    orders = _check_orders(
        permute, {b.name: old[a.name].shape for a, b in pairs if a.third is None}
    )

    sources = {new: old for old, new in names.items()}
    moves: dict[tuple[str, str], list[Link]] = {}
    places = {name: place for place, name in enumerate(old)}
    for a, b in sorted(pairs, key=lambda pair: pair[0].third or pair[1].third or 0):
        before, after = _take_third(old[a.name], a), _take_third(new[b.name], b)
        # A plain tree that has a model's own name and shape for an array has its layout too.
        is_same = (sources[a.name], before.shape) == (b.name, after.shape)
        is_same = is_same and not (like and like.is_known and saved.is_known)
        if b.name in orders or is_same or not is_derived:
            turn: Turn | None = Turn.permuting(before.shape, orders.get(b.name))
        else:
            turn = _derive_turn(before, after, b.name, bool(flattened))
        if turn is None or (like is not None and turn.new != after.shape):
            raise _make_shape_error(b.name, turn.new if turn else before.shape, after.shape)
        key = (a.name, "") if a.third is not None else ("", b.name)
        moves.setdefault(key, []).append(Link(sources[a.name], b.name, turn))
    return sorted(map(tuple, moves.values()), key=lambda move: places[names[move[0].old]])


def _rename_form(saved: Side, name: str, names: Mapping[str, str]) -> Form:
    form, path = saved.forms[name], split_name(names[name])
    if form.tied_to is not None:
        form = form._replace(tied_to=names[form.tied_to])
    if names[name] == name:
        return form
    return form._replace(paths=(path,) if saved.is_known else spell_loosely(path))


def _join_thirds(pairs: list[tuple[Unit, Unit]]) -> list[tuple[Unit, Unit]]:
    """Where both models have Q, K and V in one array, that moves whole."""
    joined = (
        (Unit(a.name), Unit(b.name)) if None not in (a.third, b.third) else (a, b) for a, b in pairs
    )
    return list(dict.fromkeys(joined))


def _take_third(form: Form, unit: Unit) -> Form:
    return (
        form if unit.third is None else form._replace(shape=(form.shape[0] // 3, *form.shape[1:]))
    )


def _refuse_unpaired(
    old: Mapping[str, Form],
    new: Mapping[str, Form],
    pairs: list[tuple[Unit, Unit]],
    is_derived: bool,
) -> None:
    for side, where in enumerate(("the file", "like")):
        for unit, count in Counter(pair[side] for pair in pairs).items():
            if count > 1:
                others = [pair[1 - side].name for pair in pairs if pair[side] == unit]
                raise MisfitError(
                    f"does not fit like: {some(others)} are one tied weight in {where} alone"
                )
    unwanted = _list_unpaired(old, [a for a, _ in pairs])
    absent = _list_unpaired(new, [b for _, b in pairs])
    if not (absent or unwanted):
        return
    parts = [f"only like has {some(absent)}"] if absent else []
    parts += [f"only the file has {some(unwanted)}"] if unwanted else []
    cure = ""
    if absent and unwanted:
        cure = f"{suggest(absent[0], unwanted)} rename={{saved: new}} maps one name to another."
        cure += " With a model as like, layers are matched by their paths." * (not is_derived)
    elif unwanted and all(old[name].use == "fixed" for name in unwanted):
        cure = " These are buffers: pass the model itself as like."
    elif absent and all(new[name].use == "fixed" for name in absent):
        cure = " These are buffers: save the model itself, in place of its parameters."
    raise MisfitError(f"does not fit like: {', and '.join(parts)}.{cure}")


def _list_unpaired(forms: Mapping[str, Form], units: list[Unit]) -> list[str]:
    thirds: Counter[str] = Counter()
    for unit in units:
        thirds[unit.name] += 3 if unit.third is None else 1
    needed = (n for n, x in forms.items() if x.use in ("trained", "fixed") and x.tied_to is None)
    return [name for name in needed if thirds[name] != 3]


def _keep_flat_axes(
    old: Mapping[str, Form], new: Mapping[str, Form], flattened: bool | None
) -> list[Mapping[str, Form]]:
    """Keep `flat` only in a model with its channels first, and only if the other has them last."""
    firsts = [{x.channels_first for x in side.values()} - {None} for side in (old, new)]
    sides: list[Mapping[str, Form]] = []
    for side, own, other in zip((old, new), firsts, reversed(firsts), strict=True):
        counts = True in own and False in other
        sides.append(side if counts else {name: x._replace(flat=()) for name, x in side.items()})
    suspects = [name for side in sides for name, form in side.items() if form.flat]
    if suspects and flattened is None:
        raise MisfitError(
            f"does not say how {some(suspects)} move. They seem to run over a flattened image, "
            "which has its channels first in one model and last in the other. Pass flattened=True "
            "if each model flattens its image as it is. Pass flattened=False if both have the same "
            "order there, or if it is no image"
        )
    if flattened and not suspects and firsts[0] != firsts[1]:
        raise MisfitError(
            "has no layer that is seen to read a flattened image, so flattened=True would do "
            "nothing. It must be defined after the convolution that makes the image"
        )
    return sides


def _derive_turn(old: Form, new: Form, name: str, reorders_flat: bool) -> Turn | None:
    kinds = {old.kind, new.kind}
    if "other" in kinds and len(kinds) > 1:
        # One is a bare array. Only the lengths of a matrix can tell how that is stored.
        if len(old.shape) == 2 and old.shape[0] != old.shape[1] and not (old.flat or new.flat):
            return Turn.permuting(old.shape, (0, 1) if old.shape == new.shape else (1, 0))
    elif not kinds >= {"convolution", "transposed convolution"}:
        return find_turn(old, new, reorders_flat)
    found, expected = (x.kind.replace("other", "bare array") for x in (old, new))
    raise MisfitError(
        f"does not say how {parameter(name)} moves: it was a {found} of shape {old.shape}, and is "
        f"a {expected} of shape {new.shape} in like. Give its axes with permute={{{name!r}: axes}}"
    )


def _make_shape_error(name: str, found: Shape, expected: Shape) -> MisfitError:
    cure = ". permute={name: axes} reorders axes" if sorted(found) == sorted(expected) else ""
    return MisfitError(
        f"does not fit like: {parameter(name)} has shape {found}, expected {expected}{cure}"
    )


def _check_orders(permute: Permute | None, shapes: Mapping[str, Shape]) -> dict[str, list[int]]:
    orders = {}
    for name, given in _check_keys(permute, "permute").items():
        if name not in shapes:
            raise ValueError(
                f"permute has {name!r}, but no parameter has that name after rename."
                + suggest(name, shapes)
            )
        rank = len(shapes[name])
        try:
            orders[name] = [axis + rank * (axis < 0) for axis in map(operator.index, given)]
        except TypeError:
            raise TypeError(f"permute must give {name!r} a tuple of axes: {given!r}") from None
        if sorted(orders[name]) != list(range(rank)):
            raise ValueError(
                f"permute gives {name!r} the axes {given}, expected an order of its {rank}"
            )
    return orders
