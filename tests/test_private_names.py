"""A framework's private names are used only in `_compat/`, where a new release is dealt with."""

import ast
import re

import pytest
from test_packaging import SOURCES

FRAMEWORKS = "autograd|cupy|dask|flax|jax|keras|mindspore|mlx|mxnet|ndonnx|optax|paddle"
FRAMEWORKS += "|tensorflow|tensorlayerx|torch|tvm"
PRIVATE_PATH = re.compile(
    rf"({FRAMEWORKS})(\.\w+)*?\.(_(?!_)\w+|__internal__)"
    r"|(jax\.interpreters|keras\.src|paddle\.base|tensorflow\.(python|compiler))\b"
)
PYTHONS = {"_asdict", "_field_defaults", "_fields", "_getframe", "_make", "_replace"}
ACCESSORS = {"attrgetter", "delattr", "getattr", "hasattr", "methodcaller", "setattr"}

# A recorder runs a real framework to make fixtures, and is no part of a step.
TREES = {
    name: ast.parse(path.read_text()) for name, path in SOURCES.items() if ".recorders." not in name
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def find_definitions(tree):
    """Yield the names that a module gives to its own things."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Subscript(slice=ast.Constant(value=str(name)), ctx=ast.Store()):
                yield name  # as in `vars(self)["_name"] = value`


def find_attributes(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                yield name
            case ast.Call(func=ast.Name(id=function), args=args) if function in ACCESSORS:
                texts = (x for arg in args for x in ast.walk(arg) if isinstance(x, ast.Constant))
                yield from (x.value for x in texts if isinstance(x.value, str))


def find_paths(tree):
    """Yield each dotted name that is imported, reached from an import, or spelled as a string."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name] = prefix + alias.name
                yield prefix + alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            yield f"{imported.get(root, root)}.{rest}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield str(node.value)


def find_methods(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (x.name for x in node.body if isinstance(x, ast.FunctionDef))


def find_indirect_uses(tree):
    """Yield the methods that a class may give a second name, or look up as `f"_{kind}"`."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name):
                yield name
            case ast.Constant(value=str(kind)):
                yield f"_{kind}"


DEFINED = PYTHONS.union(*map(find_definitions, TREES.values()))
USED = set().union(*map(find_attributes, TREES.values()), *map(find_indirect_uses, TREES.values()))


def find_private_names(tree):
    """Return private paths, attributes that this package lacks, and methods that it never calls.

    Only a framework can be the caller of such a method, which therefore overrides a private one.
    """
    paths = {found[0] for found in map(PRIVATE_PATH.match, find_paths(tree)) if found}
    attributes = set(find_attributes(tree))
    foreign = attributes - DEFINED - set(find_definitions(tree))
    overrides = set(find_methods(tree)) - USED - attributes - set(find_indirect_uses(tree))
    last_parts = {path.rpartition(".")[2] for path in paths}
    return paths | set(filter(is_private, foreign | overrides)) - last_parts


def test_private_names_are_used_only_in_compat():
    outside = (name for name in TREES if not name.startswith("xpoptim._compat."))
    found = {name.removeprefix("xpoptim."): find_private_names(TREES[name]) for name in outside}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize("module", [name for name in TREES if name.startswith("xpoptim._compat.")])
def test_a_file_of_compat_imports_only_the_framework_that_it_is_named_for(module):
    imported = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {path.partition(".")[0] for path in find_paths(node)}
    assert imported.intersection(FRAMEWORKS.split("|")) <= {module.rpartition(".")[2]}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("import torch\ntorch._foreach_add(a, b)", "torch._foreach_add"),
        ("import tensorflow as tf\ntf.__internal__.f()", "tensorflow.__internal__"),
        ("from jax._src.core import f", "jax._src"),
        ("def f():\n    from torch.optim import _functional", "torch.optim._functional"),
        ("from keras import src", "keras.src"),
        ("is_a(x, 'paddle.base.framework.Variable')", "paddle.base"),
        ("def f(x):\n    return x._local_tensor", "_local_tensor"),
        ("def f(x):\n    x._backward_hooks = None", "_backward_hooks"),
        ("getattr(x, '_cdata', None)", "_cdata"),
        ("getattr(torch, f'_foreach_{op}')", "_foreach_"),
        ("class A(Base):\n    def _resource_apply_dense(self): ...", "_resource_apply_dense"),
    ],
)
def test_a_planted_name_is_caught(text, name):
    assert find_private_names(ast.parse(text)) == {name}
