"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import TopologicalSorter

import pytest
from test_packaging import SOURCES

LAYERS = [
    "_util",
    "stored",
    "_compat",
    "_ir",
    "_backends",
    "_state",
    "_targets",
    "_engine",
    "_core",
    "_rules schedules",
    "_compose",
    "_host",
    "_checkpoint _explain _minimize",
    "xpoptim like",
    "adapters",
    "conformance",
    "_cli __main__",
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {name.removesuffix(".__init__"): path for name, path in SOURCES.items()}


def imports(text):
    """Return the modules of this package that some source imports."""
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in named}
    return found & MODULES.keys()


def part(module):
    return module.split(".")[:2][-1]


def wrong_way(module, text):
    own = part(module)
    closed = ("_engine", "_targets", "_ir") if own in ("adapters", "conformance", "like") else ()
    return sorted(x for x in imports(text) if RANKS[part(x)] > RANKS[own] or part(x) in closed)


def test_no_import_points_the_wrong_way():
    found = {name: wrong_way(name, path.read_text()) for name, path in MODULES.items()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_there_is_no_circle():
    graph = {name: imports(path.read_text()) - {name} for name, path in MODULES.items()}
    # A dialect uses the public names, and is imported only once `xpoptim.like.<name>` is asked for.
    graph["xpoptim.like"] = set()
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("xpoptim._engine.plan", "if TYPE_CHECKING:\n    from xpoptim._core.rule import Rule"),
        ("xpoptim._ir.graph", "def f():\n    import xpoptim._backends.torch"),
        ("xpoptim._targets.cpu", "from xpoptim import Optimizer"),
        ("xpoptim.adapters.tvm", "from xpoptim import _engine"),
        ("xpoptim.adapters.torch", "from xpoptim._ir.graph import Graph"),
    ],
)
def test_a_planted_import_is_caught(module, text):
    assert len(wrong_way(module, text)) == 1
