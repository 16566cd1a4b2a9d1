"""Layers that read or make a flattened image, whose order depends on where its channels are.

Only a model's code says which those are, so the user must. This finds the layers to ask about.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from xpoptim._compose.patterns import list_unmatched, matches
from xpoptim._models.forms import Form
from xpoptim._util.messages import suggest
from xpoptim._util.typing import NumPyArray

Flattened: TypeAlias = Mapping[str, Sequence[int] | None] | Literal[False]
Orders: TypeAlias = dict[str, dict[int, NumPyArray]]
"""By array and axis, the channels-first index of each element of the channels-last order."""

_OUT = ":out"


def list_places(forms: Mapping[str, Form]) -> dict[str, list[tuple[str, int]]]:
    """Return, by its key in `flattened`, the arrays and axes that each side of a layer has."""
    layers: dict[str, list[str]] = {}
    for name, form in forms.items():
        if form.tied_to is None and (len(form.shape) == 1 or _is_matrix(form)):
            layers.setdefault(name.rpartition(".")[0], []).append(name)
    places = {}
    for layer, names in layers.items():
        vectors = [(name, 0) for name in names if len(forms[name].shape) == 1]
        places[layer] = vectors
        for matrix in (name for name in names if _is_matrix(forms[name])):
            (outputs,), (inputs,) = forms[matrix].axes
            places[layer], places[layer + _OUT] = [(matrix, inputs)], [(matrix, outputs), *vectors]
    return places


def _is_matrix(form: Form) -> bool:
    return form.kind == "matrix" and len(form.shape) == 2


def find_suspects(forms: Mapping[str, Form]) -> dict[str, int]:
    """Return the keys that may need an entry in `flattened`, each with its length."""
    layers = {
        name.rpartition(".")[0]: form
        for name, form in forms.items()
        if form.channels_first is not None or _is_matrix(form)
    }
    suspects = dict(_find_readers(layers, forms))
    suspects |= dict(_find_makers(layers, set(suspects.values())))
    lengths = set(suspects.values())
    for layer, places in list_places(forms).items():  # the norms of such a vector
        is_norm = places and layer.removesuffix(_OUT) not in layers
        if is_norm and (length := forms[places[0][0]].shape[0]) in lengths:
            suspects[layer] = length
    return suspects


def _count_sides(form: Form) -> tuple[int, int]:
    """Return the outputs and the inputs of a matrix, or the channels of a convolution."""
    outputs, inputs, *_ = form.find_lengths()
    return outputs, inputs


def _find_readers(
    layers: Mapping[str, Form], forms: Mapping[str, Form]
) -> Iterator[tuple[str, int]]:
    """Yield each matrix whose inputs are not just those that the layers before it have made."""
    channels = [_count_sides(x)[0] for x in layers.values() if x.channels_first is not None]
    least = min((count for count in channels if count > 1), default=math.inf)
    widths = {x.shape[-1] for x in forms.values() if x.kind == "other" and len(x.shape) == 2}
    made: set[int] = set()  # by the last convolution, and by the matrices since
    has_convolved = False
    for layer, form in layers.items():
        outputs, inputs = _count_sides(form)
        if form.channels_first is not None:
            made, has_convolved = set(), True
        elif inputs not in made | widths and inputs >= 2 * least:
            # A matrix that is defined before all convolutions more likely reads other features.
            is_multiple = any(count > 1 and inputs % count == 0 for count in channels)
            if has_convolved or is_multiple:
                yield layer, inputs
        made.add(outputs)


def _find_makers(layers: Mapping[str, Form], read: set[int]) -> Iterator[tuple[str, int]]:
    """Yield each matrix whose outputs could be the image that some convolution takes."""
    order = list(layers.values())
    convolutions = [x for x in order if x.channels_first is not None]
    taken = {_count_sides(x)[1] for x in convolutions} - {1}
    has_decoder = any(x.kind == "transposed convolution" for x in convolutions)
    for position, (layer, form) in enumerate(layers.items()):
        outputs, later = _count_sides(form)[0], order[position + 1 :]
        if _is_matrix(form) and any(outputs > n and outputs % n == 0 for n in taken):
            following = later[0] if later and later[0].channels_first is not None else None
            is_taken = any(_is_matrix(x) and _count_sides(x)[1] == outputs for x in later)
            if following is not None and outputs % _count_sides(following)[1] == 0:
                is_suspect = outputs > _count_sides(following)[1]
            else:
                is_suspect = (
                    has_decoder or outputs in read or following is not None
                ) and not is_taken
            if is_suspect:
                yield layer + _OUT, outputs


def find_orders(forms: Mapping[str, Form], flattened: Mapping[str, Sequence[int] | None]) -> Orders:
    """Return what `flattened` does to the arrays of the model that has its channels first."""
    places, orders = list_places(forms), Orders()
    patterns, keys = tuple(flattened), tuple(places)
    for pattern in list_unmatched(patterns, keys):
        raise ValueError(
            f"flattened has {pattern!r}, which is no linear layer or norm of the model that has "
            f"its channels first.{suggest(pattern, places)}"
        )
    for (key, arrays), found in zip(places.items(), matches(patterns, keys), strict=True):
        image = flattened[patterns[found[0]]] if found else None
        for name, axis in arrays if image is not None else ():
            orders.setdefault(name, {})[axis] = _order_pixels(key, image, forms[name].shape[axis])
    return orders


def list_unanswered(suspects: Mapping[str, int], flattened: Flattened | None) -> list[str]:
    found = matches(("*",) if flattened is False else tuple(flattened or ()), tuple(suspects))
    return [key for key, own in zip(suspects, found, strict=True) if not own]


def _order_pixels(key: str, image: object, length: int) -> NumPyArray:
    try:
        channels, *sides = map(operator.index, image)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        channels, sides = 0, []
    if not sides or min(channels, *sides) < 1 or (size := channels * math.prod(sides)) > length:
        raise ValueError(
            f"flattened must give {key!r} an image's (channels, height, width), with at most its "
            f"{length} elements, or None, found {image!r}"
        )
    order = np.arange(length)
    order[:size] = order[:size].reshape(channels, -1).T.ravel()
    return order
