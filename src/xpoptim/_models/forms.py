"""How a model stores an array, in terms that every framework shares."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from xpoptim._models.axes import is_of_kind, read_axes
from xpoptim._models.weight import Weight
from xpoptim._rules.matrices import Axes, count_elements
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Shape

Path: TypeAlias = tuple[str, ...]
Kind: TypeAlias = Literal["matrix", "convolution", "transposed convolution", "other"]
Use: TypeAlias = Literal["trained", "frozen", "fixed", "count", "random"]


class Form(NamedTuple):
    """One array of a model. A checkpoint stores these fields.

    Attributes:
        paths: The labels that lead to it, in each way in which its framework spells them.
        axes: Its axes that together make each of these, in order: any that count layers, the
            outputs, the inputs, and those of a convolution's window. Otherwise its own, one by one.
        use: What is "frozen" may train again, and a buffer is "fixed". A "count" of batches and
            "random" state have no like in other frameworks.
        tied_to: The first name of the same array.
        is_mirrored: Whether a window is stored backwards.
        channels_first: For a convolution, whether its images have their channels before the rest.
    """

    shape: Shape
    paths: tuple[Path, ...]
    axes: tuple[Axes, ...]
    kind: Kind = "other"
    use: Use = "trained"
    tied_to: str | None = None
    is_mirrored: bool = False
    channels_first: bool | None = None

    @classmethod
    def plain(cls, shape: Shape, path: Path, use: Use = "trained") -> "Form":
        return cls(shape, (path,), tuple((axis,) for axis in range(len(shape))), use=use)

    def find_lengths(self) -> Shape:
        """Return the length of each of `axes`."""
        return tuple(count_elements(self.shape, group) for group in self.axes)


def split_name(name: str) -> Path:
    return tuple(re.split(r"[./]", name))


def spell_loosely(path: Path) -> tuple[Path, Path]:
    """The first label may be only a collection, as "params" is, or the name of a Keras model."""
    return path, path[1:]


def read_forms(weights: Sequence[Weight]) -> dict[str, Form]:
    """Return the form of each weight, under its first name."""
    read_axes(weights)
    layers = {x.path[:-1] for x in weights if x.role == "hidden"}
    return {x.name: _read_form(x, is_in_layer=x.path[:-1] in layers) for x in weights}


def _read_form(weight: Weight, is_in_layer: bool) -> Form:
    form = Form.plain(weight.shape, weight.path)
    if weight.is_frozen:  # Keras and MLX have no other mark for a buffer
        is_statistic = weight.leaf.startswith(("running_", "moving_"))
        form = form._replace(use="fixed" if is_statistic else "frozen")
    stack, own = form.axes[: weight.stack], range(weight.stack, len(weight.shape))
    if is_in_layer and weight.leaf == "bias":  # attention has one for each head and feature
        return form._replace(axes=(*stack, tuple(own)))
    if weight.role != "hidden":
        return form
    rest = tuple(axis for axis in own if axis not in weight.outputs)
    if weight.is_dense:
        return form._replace(kind="matrix", axes=(*stack, weight.outputs, rest))

    owner = weight.owner
    is_mlx = type(weight.array).__module__.startswith("mlx.")
    is_kernel = weight.leaf != "weight" and weight.outputs[0] > weight.stack
    has_window_first = is_mlx or is_kernel  # before the inputs
    inputs, window = (rest[-1:], rest[:-1]) if has_window_first else (rest[:1], rest[1:])
    if len(weight.outputs) > 1:  # Keras's depthwise kernel, whose filters each read one channel
        inputs, window = (), rest
    is_transposed = is_of_kind(owner, ".*Transpose.*")
    # Flax and Equinox dilate the image and convolve, where the others take a gradient.
    is_mirrored = is_a(owner, "equinox.Module") or not getattr(owner, "transpose_kernel", True)
    return form._replace(
        kind="transposed convolution" if is_transposed else "convolution",
        axes=(*stack, weight.outputs, inputs, *((axis,) for axis in window)),
        is_mirrored=is_transposed and is_mirrored,
        channels_first=_has_channels_first(owner, has_window_first),
    )


def _has_channels_first(owner: Any, has_window_first: bool) -> bool:
    given = getattr(owner, "data_format", None)
    return not has_window_first if given is None else bool(given == "channels_first")
