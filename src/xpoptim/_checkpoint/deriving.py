"""How each array is to be turned, going by the forms that it has in two models."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from xpoptim._checkpoint import images
from xpoptim._checkpoint.arguments import check_keys
from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.images import Flattened, Orders
from xpoptim._checkpoint.pairing import Unit
from xpoptim._checkpoint.turning import Turn, find_turn
from xpoptim._models.forms import Form, Kind
from xpoptim._util.messages import parameter

_TRANSPOSED: Kind = "transposed convolution"


class Side(NamedTuple):
    """The arrays of the file, or those of `like`.

    Attributes:
        is_known: Whether the forms were read from a model, and not guessed from names.
    """

    forms: Mapping[str, Form]
    is_known: bool

    def without(self, names: Container[str | None]) -> "Side":
        kept = {n: x for n, x in self.forms.items() if n not in names and x.tied_to not in names}
        return self._replace(forms=kept)


def take_third(form: Form, unit: Unit) -> Form:
    return (
        form if unit.third is None else form._replace(shape=(form.shape[0] // 3, *form.shape[1:]))
    )


class Deriver:
    """Finds the turns between two models, or refuses where their forms leave a doubt.

    Args:
        pairs: The name in the file and the name in `like` of all that match.
    """

    def __init__(
        self, saved: Side, like: Side, pairs: Sequence[tuple[str, str]], flattened: Flattened | None
    ) -> None:
        self._old, self._new = dict(saved.forms), dict(like.forms)
        if not (saved.is_known and like.is_known):
            tree, model = (self._new, self._old) if saved.is_known else (self._old, self._new)
            _read_tree(tree, model, [pair[::-1] if saved.is_known else pair for pair in pairs])
        firsts = {(self._old[a].channels_first, self._new[b].channels_first) for a, b in pairs}
        to_last, to_first = (True, False) in firsts, (False, True) in firsts
        self._moves_channels = to_last or to_first
        self._to_last = _find_orders(self._old, flattened) if to_last else {}
        self._to_first = _find_orders(self._new, flattened) if to_first and not to_last else {}

    def derive(self, a: Unit, b: Unit) -> Turn | None:
        """Return the turn of a unit, or None if the shapes rule one out."""
        old, new = take_third(self._old[a.name], a), take_third(self._new[b.name], b)
        orders = self._to_last.get(a.name, {}), self._to_first.get(b.name, {})
        kinds, long = {old.kind, new.kind}, [length for length in old.shape if length > 1]
        if kinds == {"other"}:
            is_cube = self._moves_channels and len(long) > 2 and len(set(long)) == 1
            if not is_cube:  # which would fit with its channels anywhere
                return find_turn(old, new, *orders)
        elif "other" in kinds:
            # One is a bare array. Only the lengths of a matrix can tell how that is stored.
            if len(old.shape) == 2 and old.shape[0] != old.shape[1] and not any(orders):
                return Turn.permuting(old.shape, (0, 1) if old.shape == new.shape else (1, 0))
        elif kinds == {"convolution", _TRANSPOSED}:
            raise MisfitError(
                f"does not say how {parameter(b.name)} moves: it is a transposed convolution on "
                "one side only, or the plain tree does not show whether its window is mirrored. "
                "Use a model in place of the tree"
            )
        else:
            return find_turn(old, new, *orders)
        found, expected = (x.kind.replace("other", "bare array") for x in (old, new))
        raise MisfitError(
            f"does not say how {parameter(b.name)} moves: it was a {found} of shape {old.shape}, "
            f"and is a {expected} of shape {new.shape} in like. Give its axes with "
            f"permute={{{b.name!r}: axes}}"
        )


def _read_tree(
    tree: dict[str, Form], model: Mapping[str, Form], pairs: Sequence[tuple[str, ...]]
) -> None:
    """Correct what has been guessed of a plain tree, by the model that it is matched with."""
    kernels = []
    for own, other in pairs:
        # MLX has torch's names, and a kernel of 3 × 3 on three channels has its shape too.
        is_mlx = tree[own].channels_first is False and tree[own].paths[0][-1] == "weight"
        is_alike = (own, tree[own].shape) == (other, model[other].shape)
        if is_alike and not (is_mlx and model[other].channels_first):
            tree[own] = model[other]  # so it is that model's own tree
        elif (tree[own].kind, model[other].kind) == ("convolution", _TRANSPOSED):
            is_flax_or_keras = tree[own].paths[0][-1] == "kernel"
            if is_flax_or_keras:
                kernels.append((own, other))

    # Flax has (..., in, out) and mirrors the window, or else (..., out, in) as Keras has.
    def read(form: Form, is_mirrored: bool) -> Form:
        outputs, inputs, *window = form.axes
        axes = form.axes if is_mirrored else (inputs, outputs, *window)
        return form._replace(kind=_TRANSPOSED, axes=axes, is_mirrored=is_mirrored)

    fitting = [
        is_mirrored
        for is_mirrored in (False, True)
        if all(
            read(tree[a], is_mirrored).find_lengths() == model[b].find_lengths() for a, b in kernels
        )
    ]
    if len(fitting) == 1:
        tree.update({own: read(tree[own], fitting[0]) for own, _ in kernels})


def _find_orders(forms: Mapping[str, Form], flattened: Flattened | None) -> Orders:
    given = check_keys({} if flattened is False else flattened, "flattened", " or False,")
    orders, suspects = images.find_orders(forms, given), images.find_suspects(forms)
    if unanswered := images.list_unanswered(suspects, flattened):
        listed = ", ".join(f"{key!r} ({suspects[key]} long)" for key in unanswered[:8])
        raise MisfitError(
            f"does not say whether these run over a flattened image: {listed}. One model has its "
            "channels first and the other last, so each would flatten an image in its own order. "
            f"Pass flattened={{{unanswered[0]!r}: (channels, height, width), ...}}, with None for "
            "a layer that needs no reordering, or flattened=False if none does"
        )
    return orders
