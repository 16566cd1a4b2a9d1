"""Where each array of a file goes, by the arguments of `load` and the forms of two models."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from xpoptim._checkpoint.arguments import Permute, check_orders
from xpoptim._checkpoint.deriving import Deriver, Side, take_third
from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.images import Flattened
from xpoptim._checkpoint.pairing import Unit, pair_units
from xpoptim._checkpoint.turning import Turn
from xpoptim._models.forms import Form, spell_loosely, split_name
from xpoptim._util.messages import parameter, some, suggest
from xpoptim._util.typing import Shape


class Link(NamedTuple):
    old: str
    new: str
    turn: Turn


Move: TypeAlias = tuple[Link, ...]
"""One link, or three that cut an array into thirds along its first axis, or join them so."""


def joins(move: Move) -> bool:
    return move[0].old != move[-1].old


def match(
    saved: Side,
    like: Side | None,
    names: Mapping[str, str],
    permute: Permute | None,
    flattened: Flattened | None,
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
    orders = check_orders(permute, {b.name: old[a.name].shape for a, b in pairs if a.third is None})
    sources = {new: old for old, new in names.items()}
    pairs.sort(key=lambda pair: pair[0].third or pair[1].third or 0)
    deriver = None
    if like is not None and is_derived:
        units = [(sources[a.name], b.name) for a, b in pairs]
        deriver = Deriver(saved, like, units, flattened)
    elif flattened:
        raise ValueError("flattened needs a model as like, or a file that was saved from one")

    moves: dict[tuple[str, str], list[Link]] = {}
    for a, b in pairs:
        source, after = sources[a.name], take_third(new[b.name], b).shape
        before = take_third(old[a.name], a).shape
        turn: Turn | None = Turn.permuting(before, orders.get(b.name))
        if deriver is not None and b.name not in orders:
            turn = deriver.derive(a._replace(name=source), b)
        if turn is None or (like is not None and turn.new != after):
            raise _make_shape_error(b.name, turn.new if turn else before, after)
        key = (a.name, "") if a.third is not None else ("", b.name)
        moves.setdefault(key, []).append(Link(source, b.name, turn))
    places = {name: place for place, name in enumerate(saved.forms)}
    return sorted(map(tuple, moves.values()), key=lambda move: places[move[0].old])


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
    elif unwanted and all(old[name].use != "trained" for name in unwanted):
        cure = " These are buffers: pass a model that has them as like, or name them in skip=."
    elif absent and all(new[name].use != "trained" for name in absent):
        cure = " These are buffers: save them with the parameters, or name them in skip=."
    raise MisfitError(f"does not fit like: {', and '.join(parts)}.{cure}")


def _list_unpaired(forms: Mapping[str, Form], units: list[Unit]) -> list[str]:
    thirds: Counter[str] = Counter()
    for unit in units:
        thirds[unit.name] += 3 if unit.third is None else 1
    needed = (n for n, x in forms.items() if x.use not in ("count", "random") and x.tied_to is None)
    return [name for name in needed if thirds[name] != 3]


def _make_shape_error(name: str, found: Shape, expected: Shape) -> MisfitError:
    cure = ". permute={name: axes} reorders axes" if sorted(found) == sorted(expected) else ""
    return MisfitError(
        f"does not fit like: {parameter(name)} has shape {found}, expected {expected}{cure}"
    )
