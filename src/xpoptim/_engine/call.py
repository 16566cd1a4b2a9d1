"""What a plan is given, and what its runners are."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from xpoptim._backends import Backend
from xpoptim._compiler.graph import Graph
from xpoptim._engine.form import Form
from xpoptim._messages import parameter
from xpoptim._sparse import RowSparse
from xpoptim._typing import Array

Ints = npt.NDArray[np.int64]


class Outline(NamedTuple):
    """The structure of a step. The first four fields have an item per parameter that is updated."""

    names: tuple[str, ...]
    rules: tuple[int, ...]  # positions in `forms`
    slot_names: tuple[tuple[str, ...], ...]
    compensated: tuple[bool, ...]
    sparse: tuple[tuple[int, bool], ...]  # which parameters have sparse gradients, and if lazy
    forms: tuple[Form, ...]
    counted: tuple[str, ...]  # every name in the state
    inplace: bool
    additive: bool  # whether the result for a parameter is its change, in a pure step


class Held(NamedTuple):
    """What a state holds for the parameters that a step updates. See `Outline` for the fields.

    Attributes:
        arrays: All their slots, then their residuals.
    """

    slot_names: tuple[tuple[str, ...], ...]
    compensated: tuple[bool, ...]
    counted: tuple[str, ...]
    arrays: Iterable[Array]


Holder = Callable[[tuple[str, ...]], Held]
"""Looks up parameters in a state by their names."""


@dataclass(slots=True)
class Call:
    """The data of one step. A plan keeps none of it.

    Attributes:
        arrays: The parameters, then the gradients, the slots and the residuals. An empty slice of
            its values stands for a sparse gradient.
        scalars: For each form, floats and any 0-d arrays that are off the host.
        counters: The state's count of steps and its vector of counts per parameter.
        results: Where runners put each new array, under the position of the old one.
        counts: The vector of counts after this step: a NumPy array if it is on the host.
        addresses: The address of each array, or 0 where it has none.
    """

    outline: Outline
    arrays: list[Array]
    scalars: list[tuple[Any, ...]]
    counters: list[Array]
    sparse: dict[int, RowSparse]
    results: dict[int, Array] = field(default_factory=dict)
    counts: Array = None
    addresses: Ints = field(init=False)


@dataclass(frozen=True, slots=True)
class Leaf:
    """One parameter, validated.

    Attributes:
        index: Its position among the parameters, and so in `Call.arrays`.
        count: Its position in `Call.counts`.
        arrays: The positions of the parameter, its gradient, its slots and any residual.
        graph: The trace of its update, or the reason why there is none.
    """

    name: str
    index: int
    rule: int
    count: int
    backend: Backend
    slot_names: tuple[str, ...]
    arrays: tuple[int, ...]
    graph: Graph | str

    @property
    def written(self) -> tuple[int, ...]:
        return (self.arrays[0], *self.arrays[2:])

    def label(self, position: int) -> str:
        """Refer to one of its arrays in a message."""
        kinds = ["", "the gradient of ", *(f"slot {n!r} of " for n in self.slot_names)]
        kinds.append("the rounding residual of ")
        return kinds[self.arrays.index(position)] + parameter(self.name)

    def take(self, call: Call) -> list[Array]:
        return [call.arrays[position] for position in self.arrays]


Commit = Callable[[], None]


class Runner(Protocol):
    """Updates a fixed set of parameters, in two phases so that a step is all or nothing."""

    def __init__(self, leaves: Sequence[Leaf], call: Call) -> None: ...

    def prepare(self, call: Call) -> Commit:
        """Do whatever may fail, writing to no input, and return the function that finishes."""
