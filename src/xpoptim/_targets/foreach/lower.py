"""The lowering for torch on any device: a pass becomes a short program over lists of tensors.

Each instruction is a sweep over memory, so there should be few. Products and scalings fold into
the addition that uses them, and an instruction overwrites an operand that is not needed again.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

from xpoptim._ir.graph import REDUCTIONS, Graph, Node
from xpoptim._ir.passes import Pass, Stage, stages

_COMMUTING = {"add": "add", "multiply": "mul", "maximum": "maximum", "minimum": "minimum"}
_ORDERED = {"subtract": "sub", "divide": "div", "pow": "pow"}
_UNARY = {"abs", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh"}
_UNARY |= {"floor", "ceil", "trunc", "round"}


class Uniform(NamedTuple):
    """The value of a uniform node, as an operand."""

    node: int
    dtype: str
    negated: bool = False


Operand = int | float | Uniform
"""An int names a list of tensors: an array by its node, or the result of an instruction."""

Kind = Literal["foreach", "stacked", "convert", "reduce"]


class Instruction(NamedTuple):
    """One operation on every tensor of a batch.

    Attributes:
        kind: "foreach" is `torch._foreach_<op>`. "stacked" is the standard's function `op`, which
            has no such form. "convert" makes new tensors of `dtype` from its operand. "reduce"
            gives a 0-d tensor for each: its `op` is a graph's reduction, or "sum_of_squares".
        factor: What `add`, `addcmul` or `addcdiv` scales its addend by.
        overwrites: Whether the result takes the memory of the first operand.
        last_uses: The operands that nothing needs afterwards.
    """

    kind: Kind
    op: str
    operands: tuple[Operand, ...]
    result: int
    dtype: str
    factor: Uniform | float | None = None
    overwrites: bool = False
    last_uses: tuple[int, ...] = ()


class Program(NamedTuple):
    """A pass.

    Attributes:
        inputs: The name and the position of each array that is read.
        totals: The name of each reduction's result.
        copies: The position of each array that was not updated in place, and its new value's name.
    """

    inputs: tuple[tuple[int, int], ...]
    instructions: tuple[Instruction, ...]
    totals: tuple[int, ...]
    copies: tuple[tuple[int, int], ...]


def conditions(graph: Graph) -> tuple[int, ...]:
    """List the values on the CPU that choose between whole arrays."""
    found = {node.args[0] for node in graph.nodes if node.op == "where" and node.axes}
    return tuple(i for i, stage in enumerate(stages(graph)) if i in found and stage <= Stage.COUNT)


@lru_cache(maxsize=256)
def program_for(graph: Graph, work: Pass, outcomes: tuple[bool, ...]) -> Program:
    """Return the program of a pass for one outcome of each of `conditions(graph)`."""
    known = dict(zip(conditions(graph), outcomes, strict=True))

    def decide_branch(node: Node) -> Node:
        if node.op != "where" or not node.axes or node.args[0] not in known:
            return node
        return node._replace(op="astype", args=(node.args[1 if known[node.args[0]] else 2],))

    graph = replace(graph, nodes=tuple(map(decide_branch, graph.nodes)))
    return _Selector(graph, work).program()


class _Term(NamedTuple):
    """± factor · x, x·y or x/y, held back in case an addition can take it whole."""

    op: Literal["add", "addcmul", "addcdiv"]
    values: tuple[int, ...]
    dtype: str
    factor: Uniform | None = None
    negated: bool = False

    @property
    def scale(self) -> Uniform | float | None:
        if self.factor is None:
            return -1.0 if self.negated else None
        return self.factor._replace(negated=self.negated)

    @property
    def cost(self) -> int:
        return (self.op != "add") + (self.scale is not None)


class _Selector:
    """Chooses the instructions for a pass."""

    def __init__(self, graph: Graph, work: Pass) -> None:
        self.graph, self.nodes, self.reductions = graph, graph.nodes, work.reductions
        self.on_device = {i for i, stage in enumerate(stages(graph)) if stage == Stage.TENSOR}
        self.products = {node.args for node in graph.nodes if node.op == "multiply"}
        self.arrays = dict(enumerate(graph.arrays))
        outputs = () if work.reductions else graph.outputs
        self.outputs = [
            (a, self._skip_rounding(node)) for a, node in outputs if graph.nodes[node].axes
        ]
        self.terms: dict[int, _Term] = {}
        self.sums: dict[int, tuple[_Term, _Term]] = {}
        self.code: list[Instruction] = []

    def _skip_rounding(self, index: int) -> int:
        """Leave an output's rounding to 16 bits to the copy that stores it."""
        node = self.nodes[index]
        rounds = node.op == "astype" and node.dtype in ("float16", "bfloat16")
        return (
            node.args[0]
            if rounds
            and self.nodes[node.args[0]].dtype == "float32"
            and self.nodes[node.args[0]].axes
            else index
        )

    def program(self) -> Program:
        nodes = self.nodes
        roots = [*(nodes[i].args[0] for i in self.reductions), *(n for _, n in self.outputs)]
        needed = self.graph.needed_for(roots, lambda i: nodes[i].op in REDUCTIONS)
        needed = [index for index in needed if nodes[index].axes]
        uses = Counter([*roots, *(arg for index in needed for arg in nodes[index].args)])
        # A change of two terms goes onto the parameter a term at a time, with no temporary.
        new = next((nodes[node] for array, node in self.outputs if array == 0), None)
        is_sum = new is not None and new.op == "add" and self._is_sum(new)
        change = new.args[1] if new is not None and is_sum and uses[new.args[1]] == 1 else None
        for index in needed:
            if index == change and self._is_sum(nodes[index]):
                self.sums[index] = self._addends(nodes[index])
                continue
            term = self._term(index, nodes[index])
            self.terms[index] = self._settle_term(term) if uses[index] > 1 else term
        totals = tuple(self._total(nodes[index]) for index in self.reductions)
        results = {array: self._output(array, node) for array, node in self.outputs}
        code, written = _allocate_values(self.code, self.arrays, totals, results)
        return Program(
            tuple((index, array) for array, index in self.arrays.items() if index in self.terms),
            code,
            totals,
            tuple(item for item in results.items() if item[0] not in written),
        )

    def _emit(
        self,
        kind: Kind,
        op: str,
        dtype: str,
        *operands: Operand,
        factor: Uniform | float | None = None,
    ) -> int:
        result = len(self.nodes) + len(self.code)
        self.code.append(Instruction(kind, op, operands, result, dtype, factor))
        return result

    def _settle_term(self, term: _Term) -> _Term:
        value = term.values[0]
        if term.op != "add":
            op = "mul" if term.op == "addcmul" else "div"
            value = self._emit("foreach", op, term.dtype, *term.values)
        if term.scale is not None:
            value = self._emit("foreach", "mul", term.dtype, value, term.scale)
        return _Term("add", (value,), term.dtype)

    def _value(self, index: int) -> int:
        self.terms[index] = self._settle_term(self.terms[index])
        return self.terms[index].values[0]

    def _operand(self, node: Node, arg: int) -> int | Uniform:
        if self.nodes[arg].axes:
            return self._value(arg)
        return Uniform(arg, self.graph.operand_dtype(node, arg))

    def _term(self, index: int, node: Node) -> _Term:
        op, full = node.op, [arg for arg in node.args if self.nodes[arg].axes]
        if op == "astype" and full and self.nodes[full[0]].dtype == node.dtype:
            return self.terms[full[0]]
        if op == "negative":
            return self._negate_term(self.terms[full[0]])
        if op == "multiply" and len(full) == 1 and self.on_device.isdisjoint(node.args):
            term = self.terms[full[0]]
            term = term if term.factor is None else self._settle_term(term)
            return term._replace(factor=Uniform(sum(node.args) - full[0], node.dtype))
        if op in ("multiply", "divide") and len(full) == 2:
            term = self.terms[full[0]]
            term = term if term.op == "add" else self._settle_term(term)
            values = (*term.values, self._value(full[1]))
            return term._replace(op="addcmul" if op == "multiply" else "addcdiv", values=values)
        return _Term("add", (index if op == "array" else self._compute(node),), node.dtype)

    def _negate_term(self, term: _Term) -> _Term:
        return term._replace(negated=not term.negated)

    def _compute(self, node: Node) -> int:
        op, dtype = node.op, node.dtype
        if self._is_sum(node) and node.args[1] in self.sums:
            total = self._settle_term(self.terms[node.args[0]])
            for term in sorted(self.sums[node.args[1]], key=lambda x: x.values != total.values):
                named = (*total.values, *term.values)
                total = _Term(
                    "add",
                    (self._emit("foreach", term.op, dtype, *named, factor=term.scale),),
                    dtype,
                )
            return total.values[0]
        if mix := self._find_mix(node):
            start, end, weight = mix
            ends = self._value(start), self._value(end)
            return self._emit("foreach", "lerp", dtype, *ends, Uniform(weight, dtype))
        if self._is_sum(node):
            return self._sum(*self._addends(node))
        operands = [self._operand(node, arg) for arg in node.args]
        if op == "astype":
            return self._emit("convert", op, dtype, *operands)
        if op == "sign":
            # torch's sign turns NaN into 0. min(x, −1) is NaN, or else no greater than the sign.
            floor = self._emit("foreach", "minimum", dtype, operands[0], -1.0)
            sign = self._emit("foreach", "sign", dtype, operands[0])
            return self._emit("foreach", "maximum", dtype, sign, floor)
        if op in _UNARY:
            return self._emit("foreach", op, dtype, *operands)
        if op in _COMMUTING:
            operands.sort(key=lambda operand: isinstance(operand, Uniform))
            return self._emit("foreach", _COMMUTING[op], dtype, *operands)
        if op in _ORDERED:
            if isinstance(operands[0], Uniform):
                operands[0] = self._emit("convert", "astype", dtype, operands[0])
            return self._emit("foreach", _ORDERED[op], dtype, *operands)
        return self._emit("stacked", op, dtype, *operands)

    def _is_sum(self, node: Node) -> bool:
        return node.op in ("add", "subtract") and all(self.nodes[arg].axes for arg in node.args)

    def _find_mix(self, node: Node) -> tuple[int, int, int] | None:
        """Return x, y and 1 − β, if a node is βx + (1 − β)y, which `lerp` does in one sweep.

        That takes y − x. It cannot overflow where the square of y does not, so y must have one.
        """
        nodes, parts = self.nodes, [self.nodes[arg] for arg in node.args]
        if node.op != "add" or any(part.op != "multiply" for part in parts):
            return None
        (beta, x), (weight, y) = (part.args for part in parts)
        if nodes[beta].axes or not nodes[x].axes or weight in self.on_device:
            return None
        if nodes[weight].op != "subtract" or (y, y) not in self.products:
            return None
        one, taken = nodes[weight].args
        is_rest = taken == beta and (nodes[one].op, nodes[one].value) == ("constant", 1)
        return (x, y, weight) if is_rest and nodes[y].axes else None

    def _addends(self, node: Node) -> tuple[_Term, _Term]:
        x, y = (self.terms[arg] for arg in node.args)
        return x, y if node.op == "add" else self._negate_term(y)

    def _sum(self, *terms: _Term) -> int:
        # The base has to be computed, and may then be overwritten, which a gradient never is.
        gradient = self.graph.inputs["grad"]
        base, addend = sorted(terms, key=lambda term: (term.cost, term.values[0] == gradient))
        operands = (*self._settle_term(base).values, *addend.values)
        return self._emit("foreach", addend.op, base.dtype, *operands, factor=addend.scale)

    def _total(self, node: Node) -> int:
        if node.value:
            return self._emit("reduce", "sum_of_squares", node.dtype, self._value(node.args[0]))
        term = self.terms[node.args[0]]
        is_square = term.op == "addcmul" and term.values[0] == term.values[1]
        if node.op == "sum" and is_square and term.scale is None:
            return self._emit("reduce", "sum_of_squares", node.dtype, term.values[0])
        return self._emit("reduce", node.op, node.dtype, self._value(node.args[0]))

    def _output(self, array: int, node: int) -> int:
        value = self._value(node)
        if value < len(self.nodes) and value not in (self.arrays[array], self.graph.inputs["grad"]):
            # The old value of another array, which may be overwritten before this one is.
            return self._emit("foreach", "mul", self.nodes[node].dtype, value, 1.0)
        return value


def _allocate_values(
    code: list[Instruction],
    arrays: dict[int, int],
    totals: tuple[int, ...],
    results: dict[int, int],
) -> tuple[tuple[Instruction, ...], set[int]]:
    """Decide which instructions work in place. Also return the arrays that this updates.

    An array is overwritten only by a chain of instructions that ends in its own new value.
    """
    live = {*totals, *results.values()}
    bound_for = {value: arrays[array] for array, value in results.items()}
    allocated = []
    for instruction in reversed(code):
        named = [operand for operand in instruction.operands if type(operand) is int]
        last_uses = tuple(set(named) - live)
        live.update(named)
        overwrites = instruction.kind == "foreach" and named[0] in last_uses
        if overwrites:
            goal = bound_for.get(instruction.result)
            overwrites = named[0] == goal or named[0] not in arrays.values()
            if overwrites and goal is not None:
                bound_for[named[0]] = goal
        allocated.append(instruction._replace(overwrites=overwrites, last_uses=last_uses))
    written = {array for array in results if bound_for.get(arrays[array]) == arrays[array]}
    return tuple(reversed(allocated)), written
