"""What a trace tells a `Layout` of its rule: the slots of a piece, and whether pieces matter."""

from typing import NamedTuple

from xpoptim._core.template import Template
from xpoptim._ir.graph import REDUCTIONS, Graph
from xpoptim._ir.sums import running
from xpoptim._ir.trace import Tracer
from xpoptim._util.cache import Cache
from xpoptim._util.typing import Shape

_SURVEYS = Cache(1 << 12)


class Survey(NamedTuple):
    """A rule on an array of one shape.

    Attributes:
        slots: The shape of each.
        constants: The first value of each slot that has one number throughout.
        needs_param: Whether another slot is made from the array's values, or has its shape.
        elementwise: All that it computes, unless an element depends on others of its array.
    """

    slots: dict[str, Shape]
    constants: dict[str, float]
    needs_param: bool
    elementwise: Graph | None


def survey_rule(template: Template, dtype: str, shape: Shape) -> Survey | None:
    """Trace `slots`, `update` and `eval_param`. Return None if one of them cannot be traced."""
    formula = template.make_blank()

    def trace() -> Survey | None:
        xp = Tracer(shape, dtype, len(formula.scalars))
        try:
            rule = template.fill(iter(xp.scalars))
            param, grad = (xp.array(name, dtype, shape) for name in ("param", "grad"))
            first = rule.slots(xp, param)
            old = {k: xp.array(f"slots.{k}", x.node.dtype, x.shape) for k, x in first.items()}
            with running():
                change, new = rule.update(xp, param, grad, xp.t, **old)
            weights = rule.eval_param(xp, param, xp.t, **old)
            results = map(xp.number, (*first.values(), change, *new.values(), weights))
            outputs = tuple(enumerate(x.index for x in results))
        except Exception:  # running it for real either works or raises what helps
            return None
        graph = Graph(tuple(xp.nodes), xp.so_far().inputs, outputs).prune_nodes()
        shapes = {name: x.shape for name, x in first.items()}
        is_plain = set(shapes.values()) <= {shape, ()} and _is_elementwise(graph)
        cast = {k: xp.nodes[x.node.args[0]] for k, x in first.items() if x.node.op == "astype"}
        constants = {name: node.value for name, node in cast.items() if node.op == "constant"}
        others = [x for name, x in first.items() if name not in constants]
        sources = xp.so_far().needed_for([x.index for x in others], lambda _: False)
        needs_param = param.index in sources or any(x.shape == shape for x in others)
        return Survey(shapes, constants, needs_param, graph if is_plain else None)

    return None if formula.unsteady else _SURVEYS.get((formula.key, dtype, shape), trace)


def _is_elementwise(graph: Graph) -> bool:
    """A sum over the whole model is the same however its arrays are cut, so that may be there."""
    used = {arg for node in graph.nodes if node.op != "model" for arg in node.args}
    used.update(node for _, node in graph.outputs)
    has_totals = any(graph.nodes[index].op in REDUCTIONS for index in used)
    terms = (graph.nodes[node.args[0]] for node in graph.nodes if node.op == "model")
    counts_arrays = any(term.op != "sum" for term in terms)
    return not (has_totals or counts_arrays or graph.broadcasts or "call" in graph.ops)
