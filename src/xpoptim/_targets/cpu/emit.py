"""Writing the module for a graph: two functions per pass, each given an array of `Field`s.

`prepare<n>` runs on one thread and computes each tensor's uniform values in float64.
`sweep<n>` runs on any number of threads, which claim chunks from a shared counter. Chunks are cut
without regard to the thread count and each has its own partial sums, so results never depend on it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Pass
from xpoptim._targets.cpu import halves
from xpoptim._targets.cpu.writer import ELEMENT, Value, Writer, constant

_VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the CPU's registers
# Prefetching pays where slow arithmetic lies between loads. A loop with none, it slows by a tenth.
_AHEAD = 512  # bytes
_SLOW = {"divide", "sqrt", "pow"}


class Field(IntEnum):
    """The fields of a kernel's argument, an array of int64. Tables are in row-major order."""

    NEXT_CHUNK = 0
    CHUNK_COUNT = 1
    TENSOR_COUNT = 2
    CHUNKS = 3  # int64 [chunk][tensor, start, stop]
    SOURCES = 4  # places in ADDRESSES [tensor][array]
    TARGETS = 5  # likewise [tensor][output]
    UNIFORMS = 6  # float64 [tensor][node]; the caller fills in scalars and finished reductions
    PARTIALS = 7  # float64 [chunk][reduction of this pass]
    ADDRESSES = 8  # all that changes when the arrays move. `prepare` sets it to its second argument


class Compiled(NamedTuple):
    """The functions of one pass, as machine code."""

    work: Pass
    prepare: Callable[[int, bytes], None]
    sweep: Callable[[int], None]
    sweep_address: int
    code: object  # the machine code is freed with this


def emit(graph: Graph, passes: tuple[Pass, ...], native_float16: bool) -> str:
    """Return the text of the module."""
    writer = Writer()
    for number, one in enumerate(passes):
        _Emitter(writer, graph, one, native_float16).prepare(f"prepare{number}")
        _Emitter(writer, graph, one, native_float16).sweep(f"sweep{number}")
    return writer.text()


class _Emitter:
    def __init__(self, writer: Writer, graph: Graph, one: Pass, native_float16: bool) -> None:
        self.w = writer
        self.graph, self.nodes = graph, graph.nodes
        self.outputs = () if one.reductions else graph.outputs
        self.one = one
        self.native_float16 = native_float16
        self.arrays = [node for node in graph.nodes if node.op == "array"]

    def prepare(self, name: str) -> None:
        w = self.w
        with self._function(name, ", ptr %addresses"):
            w.line(f"store ptr %addresses, ptr {w.pointer('%job', 'i64', Field.ADDRESSES.value)}")
            with self._loop("0", self._field(Field.TENSOR_COUNT), 1) as tensor:
                row = self._row(Field.UNIFORMS, "double", tensor, len(self.nodes))
                values: dict[int, Value] = {}
                for index in self.one.uniform:
                    values[index] = self._uniform(index, values, tensor, row)
                    w.store(w.resize(values[index], "double"), row, index)
                for column, (array, index) in enumerate(self.outputs):
                    if not self.arrays[array].axes:
                        value = w.resize(values[index], ELEMENT[self.arrays[array].dtype])
                        w.store(value, self._target(tensor, column), 0)
            w.line("store i64 0, ptr %job")

    def _uniform(self, index: int, values: dict[int, Value], tensor: str, row: str) -> Value:
        w, node = self.w, self.nodes[index]
        if node.op in ("scalar", "count", "size", *REDUCTIONS):
            return w.load(row, "double", index)
        if node.op == "constant":
            return constant(node.value, "i1" if node.dtype == "bool" else "double", 1)
        if node.op == "array":
            stored = w.load(self._source(tensor, node.value), ELEMENT[node.dtype], 0)
            return w.resize(stored, "double")
        if node.op == "astype":
            return w.resize(values[node.args[0]], "double")
        return w.apply(node.op, *(values[arg] for arg in node.args))

    def sweep(self, name: str) -> None:
        w = self.w
        widest = 8 if any(self.nodes[i].dtype == "float64" for i in self.one.varying) else 4
        lanes = _VECTOR_BYTES // widest
        with self._function(name), self._claimed_chunk() as chunk:
            entry = self._row(Field.CHUNKS, "i64", chunk, 3)
            tensor, start, stop = (self._read("i64", entry, i) for i in range(3))
            row = self._row(Field.UNIFORMS, "double", tensor, len(self.nodes))
            sources = [self._source(tensor, array) for array in range(len(self.arrays))]
            targets = [self._target(tensor, column) for column in range(len(self.outputs))]
            length = w.let(f"sub i64 {stop}, {start}")
            tail = w.let(f"sub i64 {stop}, {w.let(f'urem i64 {length}, {lanes}')}")
            tail = self._unless_roots(tail, start, row)
            totals = [
                self._elements(first, last, width, row, sources, targets)
                for first, last, width in ((start, tail, lanes), (tail, stop, 1))
            ]
            partials = self._row(Field.PARTIALS, "double", chunk, len(self.one.reductions))
            for column, index in enumerate(self.one.reductions):
                vector, total = totals[0][column], totals[1][column]
                for lane in range(lanes):
                    total = w.apply(
                        REDUCTIONS[self.nodes[index].op][0], total, w.lane(vector, lane)
                    )
                w.store(total, partials, column)

    def _is_uniform_power(self, node: Node) -> bool:
        return node.op == "pow" and not self.nodes[node.args[1]].axes

    def _unless_roots(self, tail: str, start: str, row: str) -> str:
        """Return where the scalar loop begins: at the start, if some power is no square root.

        Other powers are library calls, which gain nothing from vectors. Kept out of the vector
        loop, they cannot make it spill its registers.
        """
        for node in filter(self._is_uniform_power, (self.nodes[i] for i in self.one.varying)):
            is_half = self.w.is_half(self._spread(node.args[1], ELEMENT[node.dtype], row, 1))
            tail = self.w.let(f"select i1 {is_half}, i64 {tail}, i64 {start}")
        return tail

    def _elements(
        self, start: str, stop: str, lanes: int, row: str, sources: list[str], targets: list[str]
    ) -> list[Value]:
        """Write the loop over `start:stop`, and return its accumulators."""
        w, nodes = self.w, self.nodes
        spread = {key: self._spread(*key, row, lanes) for key in self._uniform_operands()}
        folds = [REDUCTIONS[nodes[index].op] for index in self.one.reductions]
        carried = [constant(identity, "double", lanes) for _, identity in folds]
        prefetches = lanes > 1 and any(nodes[index].op in _SLOW for index in self.one.varying)
        with self._loop(start, stop, lanes, carried) as i:
            values: dict[int, Value] = {}
            for index in self.one.varying:
                node = nodes[index]
                if node.op == "array":
                    values[index] = w.load(sources[node.value], ELEMENT[node.dtype], i, lanes)
                    if prefetches:
                        w.prefetch(w.pointer(sources[node.value], ELEMENT[node.dtype], i), _AHEAD)
                    continue
                args = [values.get(a) or spread[a, self._operand_type(node, a)] for a in node.args]
                values[index] = self._compute(node, args)
            # Every load is above every store, so a target may be its own source.
            for target, (array, index) in zip(targets, self.outputs, strict=True):
                if self.arrays[array].axes:
                    w.store(values[index], target, i)
            for column, index in enumerate(self.one.reductions):
                term = w.resize(values[nodes[index].args[0]], "double")
                term = w.apply("multiply", term, term) if nodes[index].value else term
                carried[column] = w.apply(folds[column][0], carried[column], term)
        return carried

    def _compute(self, node: Node, args: list[Value]) -> Value:
        w = self.w
        if self._is_uniform_power(node):
            return w.power(*args) if args[0].lanes == 1 else w.apply("sqrt", args[0])
        if node.op in ("maximum", "minimum") and self._is_bound(node.args[1]):  # one instruction
            exceeds = w.compare("olt" if node.op == "maximum" else "ogt", *args)
            return w.select(exceeds, args[1], args[0])
        if node.op != "astype":
            return w.apply(node.op, *args)
        if args[0].element == "i16":
            return halves.widen(w, args[0], self.nodes[node.args[0]].dtype, self.native_float16)
        if ELEMENT[node.dtype] == "i16":
            return halves.narrow(w, args[0], node.dtype, self.native_float16)
        return w.resize(args[0], ELEMENT[node.dtype])

    def _is_bound(self, index: int) -> bool:
        """Tell whether a node is a constant that needs no care for NaN or for the sign of zero."""
        return self.nodes[index].op == "constant" and abs(self.nodes[index].value) > 0

    def _operand_type(self, node: Node, arg: int) -> str:
        return ELEMENT[self.graph.operand_dtype(node, arg)]

    def _uniform_operands(self) -> list[tuple[int, str]]:
        users = (self.nodes[index] for index in self.one.varying)
        pairs = {(a, self._operand_type(node, a)) for node in users for a in node.args}
        return sorted(pair for pair in pairs if not self.nodes[pair[0]].axes)

    def _spread(self, index: int, element: str, row: str, lanes: int) -> Value:
        if self.nodes[index].op == "constant":
            return constant(self.nodes[index].value, element, lanes)
        return self.w.splat(self.w.resize(self.w.load(row, "double", index), element), lanes)

    # Reading the job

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
        return self._address(Field.TARGETS, tensor, len(self.outputs), column)

    # Control flow

    @contextmanager
    def _function(self, name: str, more: str = "") -> Iterator[None]:
        self.w.line(f"define void @{name}(ptr %job{more}) nounwind {{")
        self.w.label("entry")
        yield
        self.w.line("ret void\n}")

    @contextmanager
    def _claimed_chunk(self) -> Iterator[str]:
        w = self.w
        count = self._field(Field.CHUNK_COUNT)
        w.line("br label %claim")
        w.label("claim")
        chunk = w.let("atomicrmw add ptr %job, i64 1 monotonic")
        w.line(f"br i1 {w.let(f'icmp slt i64 {chunk}, {count}')}, label %work, label %finish")
        w.label("work")
        yield chunk
        w.line("br label %claim")
        w.label("finish")

    @contextmanager
    def _loop(
        self, start: str, stop: str, stride: int, carried: list[Value] | None = None
    ) -> Iterator[str]:
        """Yield the index. The body replaces items of `carried`; they end as the final values."""
        w, before = self.w, self.w.block
        carried = [] if carried is None else carried
        head, body, latch, done = (w.name("loop") for _ in range(4))
        w.line(f"br label %{head}")
        w.label(head)
        following = w.name()
        index = w.let(f"phi i64 [{start}, %{before}], [{following}, %{latch}]")
        updated = [w.name() for _ in carried]
        current = [
            x._replace(text=w.let(f"phi {x.type} [{x.text}, %{before}], [{new}, %{latch}]"))
            for x, new in zip(carried, updated, strict=True)
        ]
        w.line(f"br i1 {w.let(f'icmp slt i64 {index}, {stop}')}, label %{body}, label %{done}")
        w.label(body)
        carried[:] = current
        yield index
        w.line(f"br label %{latch}")
        w.label(latch)
        for x, new in zip(carried, updated, strict=True):
            w.line(f"{new} = bitcast {x} to {x.type}")
        w.line(f"{following} = add i64 {index}, {stride}")
        w.line(f"br label %{head}")
        w.label(done)
        carried[:] = current
