"""A kernel's argument: what its fields hold, and the instructions that read them."""

from enum import IntEnum
from typing import NamedTuple

from xpoptim._ir.graph import Graph
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import BLOCK, SCALES_DTYPE
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cpu.writer import ELEMENT, Writer


class Field(IntEnum):
    """The fields of a kernel's argument, an array of int64. Tables are in row-major order."""

    NEXT_CHUNK = 0
    CHUNK_COUNT = 1
    TENSOR_COUNT = 2
    CHUNKS = 3  # int64, as in `tiles.Tiles`
    SOURCES = 4  # places in ADDRESSES [tensor][array]
    TARGETS = 5  # likewise [tensor][output]
    GRIDS = 6  # int64 [tensor]: each `Grid` of each node, and then the length of each axis
    UNIFORMS = 7  # float64 [tensor][node]; the caller fills in scalars and finished reductions
    PARTIALS = 8  # float64 [chunk][reduction of this pass to a uniform value]
    ROOM = 9  # float64, for values that vary along some axes
    ADDRESSES = 10  # all that changes when arrays move. `prepare` sets it to its second argument
    OWN_SCALARS = 11  # 1 if each tensor's are in its row of UNIFORMS, or 0 if all share the first


class Grid(IntEnum):
    KEPT = 0  # where in ROOM a node's values are
    PARTIAL = 1  # where a reduction's partial results are, layer after layer
    LAYERS = 2


class Place(NamedTuple):
    """The memory of a node's values, which are in row-major order."""

    node: int
    element: str
    base: str


class JobReader:
    """Writes the loads from `%job`, in a function of the kernel for `graph`."""

    def __init__(self, writer: Writer, graph: Graph) -> None:
        self.w, self.graph, self.nodes = writer, graph, graph.nodes
        self.arrays = [node for node in graph.nodes if node.op == "array"]
        self.rank = len(list_spanned_axes(graph, ALL_AXES))
        self.grid = ""  # the row of GRIDS for the chunk in hand

    def _read(self, kind: str, base: str, index: str | int) -> str:
        return self.w.let(f"load {kind}, ptr {self.w.pointer(base, 'i64', index)}")

    def _field(self, field: Field) -> str:
        return self._read("i64", "%job", field.value)

    def _row(self, table: Field, element: str, row: str, width: int) -> str:
        offset = self.w.let(f"mul i64 {row}, {width}")
        return self.w.pointer(self._read("ptr", "%job", table.value), element, offset)

    def _address(self, table: Field, tensor: str, width: int, column: int) -> str:
        place = self._read("i64", self._row(table, "i64", tensor, width), column)
        return self._read("ptr", self._read("ptr", "%job", Field.ADDRESSES.value), place)

    def _source(self, tensor: str, array: int) -> str:
        return self._address(Field.SOURCES, tensor, len(self.arrays), array)

    def _target(self, tensor: str, column: int) -> str:
        return self._address(Field.TARGETS, tensor, len(self.graph.outputs), column)

    def _about(self, what: Grid, index: int) -> str:
        return self._read("i64", self.grid, what * len(self.nodes) + index)

    def _length(self, axis: int) -> str:
        return self._read("i64", self.grid, len(Grid) * len(self.nodes) + axis)

    def _in_room(self, what: Grid, index: int) -> Place:
        dtype = "float64" if what == Grid.PARTIAL else self.nodes[index].dtype
        base = self._row(Field.ROOM, "double", self._about(what, index), 1)
        return Place(index, "float" if dtype == "bool" else ELEMENT[dtype], base)

    def _layer(self, place: Place, layer: str) -> str:
        for axis in list_spanned_axes(self.graph, self.nodes[place.node].axes):
            layer = self.w.let(f"mul i64 {layer}, {self._length(axis)}")
        return self.w.pointer(place.base, place.element, layer)

    def _move_place(self, place: Place, at: dict[int, str]) -> Place:
        """Move along some axes, to the element that `at` gives the position of."""
        w, offset = self.w, None
        for axis in reversed(list_spanned_axes(self.graph, self.nodes[place.node].axes)):
            length = self._length(axis) if offset else ""
            if offset and not axis and self.nodes[place.node].dtype == SCALES_DTYPE:
                length = w.let(f"udiv i64 {w.let(f'add i64 {length}, {BLOCK - 1}')}, {BLOCK}")
            above = w.let(f"mul i64 {offset}, {length}") if offset else 0
            offset = w.let(f"add i64 {above}, {at.get(axis, 0)}")
        return place._replace(base=w.pointer(place.base, place.element, offset or 0))
