"""One parameter of a model, and what has been found out about it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from xpoptim._util.typing import Array, Shape
from xpoptim._util.words import split_words

Role: TypeAlias = Literal["hidden", "embedding", "head", "router", "vector"]


@dataclass(eq=False)
class Weight:
    """A parameter.

    Attributes:
        names: All by which an optimizer may meet it. A tied weight has several.
        path: The labels of the modules around it, from the outermost, and then its own.
        owners: The module that holds it, for each name. A plain tree has none.
        parent: The module that holds the first of those.
        stack: How many of its first axes count layers or experts.
        outputs: The axes that count its outputs, if it is known to multiply. Others are inputs.
        split: The outputs of each of the matrices that are joined in it.
        role: None where it is not known.
        is_dense: Whether it is the matrix of a linear layer, and not a convolution's kernel.
        is_experts: Whether the last of the axes in `stack` counts experts.
    """

    names: list[str]
    array: Array
    path: tuple[str, ...]
    owners: list[Any] = field(default_factory=list)
    parent: Any = None
    is_frozen: bool = False
    stack: int = 0
    outputs: tuple[int, ...] = ()
    split: tuple[int, ...] | None = None
    role: Role | None = None
    is_dense: bool = True
    is_experts: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def owner(self) -> Any:
        return self.owners[0] if self.owners else None

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def own_shape(self) -> Shape:
        """That of one layer or expert."""
        return self.shape[self.stack :]

    @property
    def leaf(self) -> str:
        return self.path[-1]

    @cached_property
    def layer(self) -> tuple[str, ...]:
        """The path to what it stands for: its module, unless it has a name of its own."""
        is_anonymous = self.leaf in ("weight", "kernel", "w", "bias", "b") and len(self.path) > 1
        return self.path[:-1] if is_anonymous else self.path

    @cached_property
    def words(self) -> set[str]:
        return split_words(*self.path)

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[axis] for axis in self.outputs)

    @property
    def fan_in(self) -> int:
        return math.prod(self.own_shape) // max(self.fan_out, 1)
