"""Writing the module for a graph: two functions per pass, each given an array of `Field`s.

`prepare<n>` runs on one thread and computes each tensor's uniform values in float64.
`sweep<n>` runs on any number of threads, which claim chunks from a shared counter. Chunks are cut
without regard to the thread count and each has its own partial sums, so results never depend on it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import NamedTuple

from xpoptim._ir import integers
from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.grid import list_spanned_axes
from xpoptim._ir.integers import BLOCK, SCALES_DTYPE
from xpoptim._ir.passes import Pass
from xpoptim._ir.shapes import ALL_AXES
from xpoptim._targets.cpu import blocks, halves
from xpoptim._targets.cpu.fields import Field, Grid, JobReader, Place
from xpoptim._targets.cpu.writer import ELEMENT, Value, Writer, constant
from xpoptim._util.dtypes import FLOATS

_VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the CPU's registers
# Prefetching pays where slow arithmetic lies between loads. A loop with none, it slows by a tenth.
_AHEAD = 512  # bytes
_AHEAD_OF_LINES = 4096  # for a loop that stops at the end of each line, it always pays
_TENSORS_AHEAD, _HEAD = 4, 256  # so many bytes of a later tensor, which may be a row anywhere
_SLOW = {"divide", "sqrt", "pow", "int.index"}
_CONVERSIONS = {"bits": "bitcast", "float": "bitcast"}
_CONVERSIONS |= dict.fromkeys(("widen", "repeat", "long"), "sext")

_Spread = dict[tuple[int, str], Value]  # each uniform operand as a vector, by node and element type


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


class _Places(NamedTuple):
    reads: list[Place]
    writes: list[Place]
    totals: list[Place]


def _is_streamed(node: Node) -> bool:
    return node.op == "array" and node.axes == ALL_AXES and node.dtype != SCALES_DTYPE


class _Emitter(JobReader):
    def __init__(self, writer: Writer, graph: Graph, one: Pass, native_float16: bool) -> None:
        super().__init__(writer, graph)
        self.outputs = {column: graph.outputs[column][1] for column in one.outputs}
        self.one = one
        self.native_float16 = native_float16
        self.left = ""  # how many elements the vector in hand has, if it may be short
        self.by_blocks = any(self.nodes[index].op == "int.block_max" for index in one.varying)

    def prepare(self, name: str) -> None:
        w = self.w
        with self._function(name, ", ptr %addresses"):
            w.line(f"store ptr %addresses, ptr {w.pointer('%job', 'i64', Field.ADDRESSES.value)}")
            with w.loop("0", self._field(Field.TENSOR_COUNT), 1) as tensor:
                row = self._row(Field.UNIFORMS, "double", tensor, len(self.nodes))
                values: dict[int, Value] = {}
                for index in self.one.uniform:
                    values[index] = self._uniform(index, values, tensor, row)
                    w.store(w.resize(values[index], "double"), row, index)
                for column, index in self.outputs.items():
                    if not (array := self.arrays[self.graph.outputs[column][0]]).axes:
                        value = w.resize(values[index], ELEMENT[array.dtype])
                        w.store(value, self._target(tensor, column), 0)
            w.line("store i64 0, ptr %job")

    def _uniform(self, index: int, values: dict[int, Value], tensor: str, row: str) -> Value:
        w, node = self.w, self.nodes[index]
        if node.op == "scalar":
            holder = w.let(f"mul i64 {tensor}, {self._field(Field.OWN_SCALARS)}")
            row = self._row(Field.UNIFORMS, "double", holder, len(self.nodes))
        if node.op in ("scalar", "count", "size", "own", *REDUCTIONS):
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
        w, nodes, one = self.w, self.nodes, self.one
        lanes = _VECTOR_BYTES // (8 if any(nodes[i].dtype == "float64" for i in one.varying) else 4)
        lanes = blocks.WIDE if self.by_blocks else lanes
        inner, *outer = axes = list_spanned_axes(self.graph, one.axes)
        width = 1 + 2 * len(axes) + sum(nodes[index].axes > 0 for index in one.reductions)
        with self._function(name), self._claimed_chunk() as chunk:
            entry = self._row(Field.CHUNKS, "i64", chunk, width)
            tensor, *rest = (self._read("i64", entry, i) for i in range(width))
            box = {axis: (rest[k], rest[k + len(axes)]) for k, axis in enumerate(axes)}
            self.grid = self._row(Field.GRIDS, "i64", tensor, len(Grid) * len(nodes) + self.rank)
            row = self._row(Field.UNIFORMS, "double", tensor, len(nodes))
            places = self._places(tensor, chunk, row, iter(rest[2 * len(axes) :]))
            if not self.graph.broadcasts:
                self._prefetch_tensor(w.let(f"add i64 {tensor}, {_TENSORS_AHEAD}"))
            for total in places.totals:
                identity = constant(REDUCTIONS[nodes[total.node].op][1], "double", 1)
                with self._nest(list_spanned_axes(self.graph, nodes[total.node].axes), box) as at:
                    w.store(identity, self._move_place(total, at).base, 0)

            start, stop = box[inner]
            length = w.let(f"sub i64 {stop}, {start}")
            tail = w.let(f"sub i64 {stop}, {w.let(f'urem i64 {length}, {lanes}')}")
            tail = self._unless_roots(tail, start, row)
            spreads = {
                n: {x: self._spread(*x, row, n) for x in self._uniform_operands()}
                for n in (lanes, BLOCK if self.by_blocks else 1)
            }
            with self._nest(outer, box) as at:
                line = _Places(*([self._move_place(x, at) for x in kind] for kind in places))
                self._line(start, tail, stop, spreads, line)

    def _line(
        self, start: str, tail: str, stop: str, spreads: dict[int, _Spread], at: _Places
    ) -> None:
        """Write two loops along the fastest axis: a wide one, and a narrow one for what it leaves.

        The wide one takes each `rarely` for 0. Where that is wrong it stops before it has stored
        anything, and goes on once the narrow one has done that vector.
        """
        w, (wide, narrow) = self.w, spreads
        if "int.rarely" not in self.graph.ops:
            self._elements(start, tail, wide, spreads[wide], at, is_tail=False)
            self._elements(tail, stop, narrow, spreads[narrow], at, is_tail=True)
            return
        with w.loop(start, stop, advance := w.name()) as first:
            reached = self._elements(first, tail, wide, spreads[wide], at, is_tail=False)
            end = w.least(w.let(f"add i64 {reached}, {wide}"), stop)
            self._elements(reached, end, narrow, spreads[narrow], at, is_tail=True)
            w.line(f"{advance} = sub i64 {end}, {first}")

    def _prefetch_tensor(self, wanted: str) -> None:
        w = self.w
        tensor = w.least(wanted, w.let(f"sub i64 {self._field(Field.TENSOR_COUNT)}, 1"))
        for node in filter(_is_streamed, self.arrays):
            source = self._source(tensor, node.value)
            for line in range(0, _HEAD + 1, _VECTOR_BYTES):
                w.prefetch(source, line)

    def _places(self, tensor: str, chunk: str, row: str, layers: Iterator[str]) -> _Places:
        w, nodes, one = self.w, self.nodes, self.one
        places = _Places([], [], [])
        for index in (*one.repeated, *one.varying):
            if (node := nodes[index]).op == "array":
                source = self._source(tensor, node.value)
                places.reads.append(Place(index, ELEMENT[node.dtype], source))
            elif index == self.graph.index:  # an address that is never read moves as an index does
                first = w.convert("fptosi", w.load(row, "double", index), "i64")
                address = w.let(f"inttoptr i64 {w.let(f'bitcast {first} to i64')} to ptr")
                places.reads.append(Place(index, "i8", address))
            elif index in one.repeated:
                places.reads.append(self._in_room(Grid.KEPT, index))
            elif node.op in REDUCTIONS:
                places.reads.append(self._in_room(Grid.PARTIAL, index))
        places.writes.extend(self._in_room(Grid.KEPT, index) for index in one.kept)
        for column, index in self.outputs.items():
            if nodes[index].axes:
                target = self._target(tensor, column)
                places.writes.append(Place(index, ELEMENT[nodes[index].dtype], target))
        whole = [index for index in one.reductions if not nodes[index].axes]
        partials = self._row(Field.PARTIALS, "double", chunk, len(whole))
        for index in one.reductions:
            if index in whole:
                base = w.pointer(partials, "double", whole.index(index))
            else:
                base = self._layer(self._in_room(Grid.PARTIAL, index), next(layers))
            places.totals.append(Place(index, "double", base))
        return places

    def _is_uniform_power(self, node: Node) -> bool:
        return node.op == "pow" and not self.nodes[node.args[1]].axes

    def _unless_roots(self, tail: str, start: str, row: str) -> str:
        """Return where the last loop begins: at the start, if some power is no square root.

        Other powers are library calls, which gain nothing from vectors. Kept out of the vector
        loop, they cannot make it spill its registers.
        """
        for node in filter(self._is_uniform_power, (self.nodes[i] for i in self.one.varying)):
            is_half = self.w.is_half(self._spread(node.args[1], ELEMENT[node.dtype], row, 1))
            tail = self.w.let(f"select i1 {is_half}, i64 {tail}, i64 {start}")
        return tail

    def _elements(
        self, start: str, stop: str, lanes: int, spread: _Spread, at: _Places, is_tail: bool
    ) -> str:
        """Write the loop over `start:stop` of the fastest axis, and return where it has ended."""
        w, nodes, one = self.w, self.nodes, self.one
        fastest = one.axes & -one.axes
        values: dict[int, Value] = {}
        for place in at.reads:
            if not nodes[place.node].axes & fastest:
                values[place.node] = w.splat(self._load(place, "0", 1), lanes)
        reads = {place.node: place for place in at.reads}

        def operands(node: Node) -> list[Value]:
            kinds = ((a, self._operand_type(node, a)) for a in node.args)
            return [values.get(a) or w.resize(spread[a, kind], kind) for a, kind in kinds]

        for index in one.varying:  # what is the same throughout, such as a key for random bits
            args = nodes[index].args
            if index not in reads and all(a in values or not nodes[a].axes for a in args):
                values[index] = self._compute(nodes[index], operands(nodes[index]), is_tail)
        # The total of a line stays in registers. That of a column is in memory.
        folds = {place: REDUCTIONS[nodes[place.node].op] for place in at.totals}
        along = [place for place in at.totals if not nodes[place.node].axes & fastest]
        carried = [constant(folds[place][1], "double", lanes) for place in along]
        is_slow = any(nodes[index].op in _SLOW for index in one.varying)
        ahead = _AHEAD_OF_LINES if self.graph.broadcasts else _AHEAD * is_slow
        with w.loop(start, stop, lanes, carried) as i:
            if is_tail and lanes > 1:  # a block is encoded as a whole, even a short one
                self.left = w.least(w.let(f"sub i64 {stop}, {i}"), str(lanes))
            for index in (index for index in (*one.repeated, *one.varying) if index not in values):
                if index not in reads:
                    values[index] = self._compute(nodes[index], operands(nodes[index]), is_tail)
                    continue
                values[index] = self._load(place := reads[index], i, lanes)
                if ahead and not is_tail and _is_streamed(nodes[index]):
                    size = lanes * FLOATS.get(nodes[index].dtype, 1)
                    for line in range(ahead, ahead + size, _VECTOR_BYTES):
                        w.prefetch(w.pointer(place.base, place.element, i), line)
            if not is_tail:
                self._leave_if_rare(values)
            # Every load is above every store, so a target may be its own source.
            for place in at.writes:
                self._store(place, i, w.resize(values[place.node], place.element))
            for place, (op, _) in folds.items():
                term = w.resize(values[nodes[place.node].args[0]], "double")
                term = w.apply("multiply", term, term) if nodes[place.node].value else term
                if self.left:  # the rest of a short block is not the tensor's
                    identity = constant(folds[place][1], "double", lanes)
                    term = w.select(self._is_within(lanes), term, identity)
                if place in along:
                    carried[along.index(place)] = w.apply(op, carried[along.index(place)], term)
                else:
                    self._accumulate(place, i, term)
        self.left = ""
        for place, total in zip(along, carried, strict=True):
            self._accumulate(place, "0", w.fold(folds[place][0], total))
        return i

    def _leave_if_rare(self, values: dict[int, Value]) -> None:
        """Leave the loop unless each `rarely` of this vector is 0, as it was taken to be."""
        w, by_limit = self.w, defaultdict[int, list[Value]](list)
        for node in (self.nodes[index] for index in self.one.varying):
            if node.op == "int.rarely":
                by_limit[node.value].append(values[node.args[0]])
        if by_limit:
            largest = partial(reduce, partial(w.apply, "maximum"))
            excess = largest(w.binary("sub", largest(x), limit) for limit, x in by_limit.items())
            w.leave_loop_if(w.is_any(w.compare("sgt", excess, 0)))

    def _is_within(self, lanes: int) -> Value:
        """Tell which lanes of a short vector have elements."""
        w = self.w
        return w.compare("slt", w.count_lanes(w.let(f"sub i64 0, {self.left}"), "i16", lanes), 0)

    def _accumulate(self, place: Place, i: str, term: Value) -> None:
        w, op = self.w, REDUCTIONS[self.nodes[place.node].op][0]
        w.store(w.apply(op, w.load(place.base, "double", i, term.lanes), term), place.base, i)

    def _load(self, place: Place, i: str, lanes: int) -> Value:
        w, node = self.w, self.nodes[place.node]
        if place.node == self.graph.index:
            return w.count_lanes(
                w.let(f"ptrtoint ptr {w.pointer(place.base, 'i8', i)} to i64"), "i32", lanes
            )
        if node.dtype == SCALES_DTYPE:
            block = w.let(f"udiv i64 {i}, {BLOCK}")
            return blocks.arrange(w, w.load(place.base, "i8", block, -(-lanes // BLOCK)))
        if self.left:
            own, staged, is_short = self._stage_block(place, i)
            with w.when(is_short):
                w.copy(staged, own, place.element, self.left)
            place, i = place._replace(base=staged), "0"
        if node.op not in REDUCTIONS or place.node in self.one.repeated:
            return w.resize(w.load(place.base, place.element, i, lanes), ELEMENT[node.dtype])
        op, identity = REDUCTIONS[node.op]
        total = [constant(identity, "double", lanes)]
        with w.loop("0", self._about(Grid.LAYERS, place.node), 1, total) as layer:
            total[0] = w.apply(op, total[0], w.load(self._layer(place, layer), "double", i, lanes))
        return w.resize(total[0], ELEMENT[node.dtype])

    def _store(self, place: Place, i: str, x: Value) -> None:
        w = self.w
        if self.nodes[place.node].dtype == SCALES_DTYPE:
            w.store(blocks.collect(w, x), place.base, w.let(f"udiv i64 {i}, {BLOCK}"))
        elif self.left:
            own, staged, is_short = self._stage_block(place, i)
            w.store(x, staged, 0)
            with w.when(is_short):
                w.copy(own, staged, place.element, self.left)
        else:
            w.store(x, place.base, i)

    def _stage_block(self, place: Place, i: str) -> tuple[str, str, str]:
        """Return where a block is, where a whole vector of it fits, and whether those differ."""
        w, own = self.w, self.w.pointer(place.base, place.element, i)
        is_short = w.let(f"icmp slt i64 {self.left}, {BLOCK}")
        return own, w.let(f"select i1 {is_short}, ptr %block, ptr {own}"), is_short

    def _integer(self, node: Node, args: list[Value], is_tail: bool) -> Value:
        """What is the same throughout a block is held once for it, until it meets an element."""
        w, op, x = self.w, node.op.removeprefix(integers.PREFIX), args[0]
        if op in integers.BINARY:
            y = args[1] if node.value is None else x.constant(node.value)
            return w.apply(op, *(blocks.spread(w, z, max(x.lanes, y.lanes)) for z in (x, y)))
        if op == "rarely":
            if not is_tail:  # `_leave_if_rare` checks that
                return x.constant(0)
            return w.convert("zext", w.compare("sgt", x, node.value), x.element)
        if op != "block_max":
            x = w.binary("lshr", x, 16) if op == "bfloat16" else x
            return w.convert(_CONVERSIONS.get(op, "trunc"), x, ELEMENT[node.dtype])
        x = w.binary("or", x, w.binary("shl", args[1], 8))
        if self.left:
            x = w.select(self._is_within(x.lanes), x, x.constant(0))
        return blocks.fold(w, "bytewise_maximum", x)

    def _compute(self, node: Node, args: list[Value], is_tail: bool) -> Value:
        w = self.w
        if node.op.startswith(integers.PREFIX):
            return self._integer(node, args, is_tail)
        if self._is_uniform_power(node):
            return w.power(*args) if is_tail else w.apply("sqrt", args[0])
        if node.op in ("maximum", "minimum") and self._is_bound(node.args[1]):  # one instruction
            exceeds = w.compare("olt" if node.op == "maximum" else "ogt", *args)
            return w.select(exceeds, args[1], args[0])
        if self._is_times_zero(node):  # which is exact, so fusing it into a sum changes no bit
            return w.binary("fmul contract", *args)
        if node.op == "add" and self._is_times_zero(self.nodes[node.args[1]]):
            return w.binary("fadd contract", *args)
        if node.op != "astype":
            return w.apply(node.op, *args)
        if args[0].element == "i16":
            return halves.widen(w, args[0], self.nodes[node.args[0]].dtype, self.native_float16)
        if ELEMENT[node.dtype] == "i16":
            return halves.narrow(w, args[0], node.dtype, self.native_float16)
        return w.resize(args[0], ELEMENT[node.dtype])

    def _is_times_zero(self, node: Node) -> bool:
        factors = (self.nodes[arg] for arg in node.args)
        return node.op == "multiply" and any(x.op == "constant" and not x.value for x in factors)

    def _is_bound(self, index: int) -> bool:
        """Tell whether a node is a constant that needs no care for NaN or for the sign of zero."""
        node = self.nodes[index]
        return node.op == "own" or (node.op == "constant" and abs(node.value) > 0)

    def _operand_type(self, node: Node, arg: int) -> str:
        return ELEMENT[self.graph.operand_dtype(node, arg)]

    def _uniform_operands(self) -> list[tuple[int, str]]:
        users = (self.nodes[index] for index in self.one.varying)
        pairs = {(a, self._operand_type(node, a)) for node in users for a in node.args}
        return sorted(pair for pair in pairs if not self.nodes[pair[0]].axes)

    def _spread(self, index: int, element: str, row: str, lanes: int) -> Value:
        if self.nodes[index].op == "constant":
            return constant(self.nodes[index].value, element, lanes)
        # LLVM would keep a vector of bools in bytes, and widen it anew for each use.
        held = "float" if element == "i1" else element
        return self.w.splat(self.w.resize(self.w.load(row, "double", index), held), lanes)

    @contextmanager
    def _function(self, name: str, more: str = "") -> Iterator[None]:
        self.w.line(f"define void @{name}(ptr %job{more}) nounwind {{")
        self.w.label("entry")
        if self.by_blocks:  # a short block passes through here
            self.w.line(f"%block = alloca <{BLOCK} x double>")
            self.w.store(constant(0, "double", BLOCK), "%block", 0)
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
    def _nest(self, axes: list[int], box: dict[int, tuple[str, str]]) -> Iterator[dict[int, str]]:
        with ExitStack() as loops:
            yield {axis: loops.enter_context(self.w.loop(*box[axis], 1)) for axis in axes[::-1]}
