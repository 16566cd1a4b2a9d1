"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import re
from graphlib import TopologicalSorter

import pytest
from test_packaging import SOURCES

import xpoptim as xo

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
    "_models",
    "_checkpoint _minimize",
    "host",
    "_explain _for_model",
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


# Adapters get by with what any host has.

PUBLIC = {"xpoptim", "xpoptim.host", "xpoptim.host.arrays", "xpoptim.schedules"}
ALLOWED = ("xpoptim.adapters", "xpoptim.like", "xpoptim._util", "xpoptim._compat")
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}


def private_attributes(tree, context):
    nodes = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
    if context is ast.Load:
        nodes = [x for x in nodes if ast.unparse(x.value) != "self"]
    return {x.attr for x in nodes if re.match("_[a-zA-Z]", x.attr) and isinstance(x.ctx, context)}


def private_definitions(tree):
    found = private_attributes(tree, ast.Store)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
    return found


OWN = {"_asdict", "_replace", "_getframe"}.union(  # Python's, of named tuples and of `sys`
    *(private_definitions(tree) for name, tree in TREES.items() if name.startswith(ALLOWED))
) - {x for x in dir(xo.Groups) if x.startswith("_")}  # which a dialect's optimizers may override


def trespasses(text):
    """Return the private modules that some source imports, and others' private attributes."""
    modules = {x for x in imports(text) - PUBLIC if not x.startswith(ALLOWED)}
    return modules | private_attributes(ast.parse(text), ast.Load) - OWN


def test_adapters_use_only_public_names_small_utilities_and_their_own_code():
    adapters = {name: path for name, path in MODULES.items() if part(name) == "adapters"}
    assert len(adapters) > 40
    found = {name: trespasses(path.read_text()) for name, path in adapters.items()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    "text",
    [
        "from xpoptim._core.rule import Rule",
        "from xpoptim.host._group import Group",
        "def f():\n    from xpoptim import _backends",
        "rules = opt._assign(names, params)",
        "key = rule._template.key",
    ],
)
def test_a_planted_trespass_is_caught(text):
    assert len(trespasses(text)) == 1


def test_few_modules_lie_flat():
    flat = [x for x in MODULES if x.count(".") == 1 and MODULES[x].name != "__init__.py"]
    assert 0 < len(flat) <= 10
