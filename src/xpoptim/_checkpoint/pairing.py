"""Which array of a file is which of a model, going by the paths of their layers."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from xpoptim._models.forms import Form, Path

_PROJECTIONS = ("query", "key", "value")
_SPELLINGS = {
    "weight": "weight|kernel|w|embeddings?|scale|gamma",
    "bias": "bias|b|beta|offset",
    "mean": "(running_|moving_)?mean",
    "variance": "(running_|moving_)?var(iance)?",
}
_LAYER_SPELLINGS = {
    **{name: rf"_?(to_|w_?)?({name}|{name[0]})(_proj|_dense)?" for name in _PROJECTIONS},
    "out": r"_?(attention_|w_?)?(o|out|output)(_proj|_dense)?",
}


class Unit(NamedTuple):
    """An array, or one third of the one in which torch's attention has Q, K and V."""

    name: str
    third: int | None = None


def pair_units(
    old: Mapping[str, Form], new: Mapping[str, Form], named: Collection[str]
) -> list[tuple[Unit, Unit]]:
    """Return the units that match. A tied array goes by its first name.

    Args:
        named: The names that both have, and that the user has made so.
    """
    if old.keys() == new.keys():
        named = old.keys()
    pairs = [(Unit(name), Unit(name)) for name in named]
    before, after = ({n: x for n, x in side.items() if n not in named} for side in (old, new))

    # One way to spell paths serves the whole model, or numbered names could match by chance.
    options = [
        [(keys[key], others[key]) for key in keys if key in others]
        for keys, others in product(_index_units(before), _index_units(after))
    ]
    options.sort(key=len, reverse=True)
    pairs += options[0] if options else []
    taken, given = ({pair[side].name for pair in pairs} for side in (0, 1))
    pairs += [
        (Unit(n), Unit(n)) for n in before if n in after and n not in taken and n not in given
    ]

    def untie(unit: Unit, forms: Mapping[str, Form]) -> Unit:
        return unit._replace(name=forms[unit.name].tied_to or unit.name)

    return list(dict.fromkeys((untie(a, old), untie(b, new)) for a, b in pairs))


def _index_units(forms: Mapping[str, Form]) -> list[dict[Path, Unit]]:
    """For each spelling, return the units by their keys. Those that share a key are left out."""
    indexes = []
    for spelling in range(max((len(form.paths) for form in forms.values()), default=0)):
        found = [
            (key, Unit(name, third))
            for name, form in forms.items()
            for key, third in _make_keys(form.paths[min(spelling, len(form.paths) - 1)])
        ]
        counts = Counter(key for key, _ in found)
        indexes.append({key: unit for key, unit in found if counts[key] == 1})
    return indexes + list(map(_renumber, indexes))


def _renumber(index: dict[Path, Unit]) -> dict[Path, Unit]:
    """Count only the layers that have weights: an activation is a layer in only some frameworks."""
    numbers: dict[Path, set[int]] = {}
    for key in index:
        for place in (place for place, word in enumerate(key) if word.isdecimal()):
            numbers.setdefault(key[:place], set()).add(int(key[place]))
    ranks = {head: {n: rank for rank, n in enumerate(sorted(own))} for head, own in numbers.items()}

    def renumber(key: Path) -> Path:
        # With a mark, so that such a key matches only another of its kind.
        return tuple(
            f"#{ranks[key[:place]][int(word)]}" if word.isdecimal() else word
            for place, word in enumerate(key)
        )

    return {renumber(key): unit for key, unit in index.items()}


def _make_keys(path: Path) -> Iterator[tuple[Path, int | None]]:
    if not path:
        return
    *layers, leaf = path
    if fused := re.fullmatch("in_proj_(weight|bias)", leaf):
        yield from ((_spell([*layers, x], fused[1]), i) for i, x in enumerate(_PROJECTIONS))
    elif apart := re.fullmatch("([qkv])_proj_weight", leaf):
        yield _spell([*layers, apart[1]], "weight"), None
    else:
        yield _spell(layers, leaf), None


def _spell(layers: list[str], leaf: str) -> Path:
    """Return a path in words that do not depend on the framework, or on how they are joined."""
    layers = [*layers[:-1], *(_choose(_LAYER_SPELLINGS, x) for x in layers[-1:])]
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", " ".join(layers).lower()))
    # A Sequential has its items in `layers` in Flax and MLX, and in itself in torch.
    return *re.sub(r"\blayers (?=\d)", "", words).split(), _choose(_SPELLINGS, leaf)


def _choose(spellings: Mapping[str, str], label: str) -> str:
    return next((word for word, known in spellings.items() if re.fullmatch(known, label)), label)
