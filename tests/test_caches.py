"""No cache grows without a limit. Use `Cache`, `lru_cache` with a size, or weak references."""

import ast
import gc
import re
import weakref

import numpy as np
import pytest
from test_packaging import SOURCES

import xpoptim as xo
from xpoptim._backends import backend_of

LIMITED = {
    "adapters.torch._backward:_hooks": "one for each parameter",
    "adapters.torch._backward:_in_pieces": "at most every parameter",
    "adapters.torch._backward:_parts": "one for each large parameter, and one for the small",
    "adapters.torch._backward:_ready": "lasts for one step",
    "adapters.torch._resizing:state": "one entry for each parameter",
    "adapters.torch._sharding:_peers": "the process groups of one optimizer",
    "adapters._shared.ms_cell:_last": "the arrays of one state",
    "adapters._shared.ms_cell:_parameters": "the arrays of one state",
    "adapters._shared.tf_optimizer:__dict__": "one attribute",
    "adapters._shared.tf_optimizer:_scalars": "one for each way in which a graph calls the step",
    "adapters._shared.tf_store:_by_id": "dropped with its variable",
    "adapters._shared.trainers:_callback_class": "one for each trainer",
    "adapters._shared.variables:_private": "one for each framework",
    "adapters.keras._named:_own_arguments": "one for each of Keras's classes",
    "adapters.mxnet:_updates": "one count for each weight",
    "adapters.optax._state:scalars": "a default that is never filled",
    "adapters.optax._state:trees": "a default that is never filled",
    "_backends:BACKENDS": "emptied at _MAX_TYPES",
    "_backends:_standard": "one for each array library",
    "_checkpoint.saving:tensors": "lasts for one save",
    "_compat.tracers:_disabled": "one function",
    "_core.fingerprint:_seen": "one look at a rule",
    "_core.optimizer:_fields": "the fields of one class",
    "_core.rule:slot_encodings": "a default that is never filled",
    "_core.shortcuts:_RUNS": "dropped with its count of steps",
    "_engine.counters:_CAPTURED": "one for each choice of parameters that a CUDA graph captured",
    "_engine.coupling:_tried": "lasts for one step",
    "_engine.norms:_graph": "three for each dtype",
    "_engine.norms:_made": "three",
    "_engine.plan:_routes": "pruned at twice the number of parameters",
    "_engine.plan:_seen_choices": "emptied at _MAX_SEEN",
    "_ir.sums:_asked": "lasts for one update",
    "_ir.sums:terms": "lasts for one update",
    "_ir.trace:_seen": "lasts for one trace",
    "_targets.cpu.rows:_batches": "one for each power of two",
    "_targets.cuda.driver:_opened": "one for each GPU",
    "_targets.cuda:_builder": "one for each GPU",
    "_targets.cuda:_missing_on": "one for each GPU",
    "_targets.foreach.lower:terms": "the nodes of one graph",
    "_targets.foreach:_items": "lasts for one step",
    "_targets.jax.tape:_in_table": "the nodes of one graph",
    "_targets.jax.tape:_in_vector": "the nodes of one graph",
    "_targets.staged.runner:_batches": "one for each piece of a graph and each height of a stack",
    "_util.cache:_young": "its budget",
    "_util.stored:CLASSES": "the names in xpoptim.stored",
}
"""What has no size of its own, and what limits it."""

EMPTY = re.compile(r"\{\}|\[\]|(\w+\.)?(dict|list|set|deque|Counter|OrderedDict)(\[.*\])?\(\)")
DEFAULT_DICT = re.compile(r"(\w+\.)?defaultdict\b.*")
UNLIMITED = re.compile(r"(functools\.)?(cache|lru_cache\((maxsize=)?None\b.*)")


def find_decorated(scope):
    """Yield the functions whose results are all kept, unless they have just one or are local."""
    for node in scope.body:
        match node:
            case ast.ClassDef():
                yield from find_decorated(node)
            case ast.FunctionDef(name=name, args=args, decorator_list=decorators):
                if ast.unparse(args) and any(map(is_unlimited, decorators)):
                    yield name


def find_wrapped(tree):
    """Yield the names of the same, where they are made by a call."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[target], value=ast.Call(func=function)):
                if is_unlimited(function):
                    yield ast.unparse(target)


def is_unlimited(decorator):
    return UNLIMITED.fullmatch(ast.unparse(decorator)) is not None


def find_globals(scope):
    """Yield the containers of a module or a class that start empty, and so are filled later."""
    for node in scope.body:
        match node:
            case ast.ClassDef():
                yield from find_globals(node)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target, value=value):
                text = ast.unparse(value) if value else ""
                if EMPTY.fullmatch(text) or DEFAULT_DICT.fullmatch(text):
                    yield ast.unparse(target)


def find_memos(tree):
    """Yield the attributes in which one method both looks for a key and stores it."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            text = ast.unparse(function)
            for name in set(re.findall(r"\bself\.(\w+)", text)):
                own = rf"self\.{name}"
                looks = re.search(rf"in {own}\b(?![.\[])|{own}\.get\(|except KeyError", text)
                stores = re.search(rf"{own}\[[^\n=]*\] = |{own}\.add\(", text)
                if (looks and stores) or re.search(rf"{own}\.setdefault\(", text):
                    yield name


def find_caches(text):
    tree = ast.parse(text)
    return {*find_decorated(tree), *find_wrapped(tree), *find_globals(tree), *find_memos(tree)}


def test_every_cache_has_a_limit():
    found = {
        f"{module.removeprefix('xpoptim.').removesuffix('.__init__')}:{name}"
        for module, path in SOURCES.items()
        if not module.startswith("xpoptim.conformance")  # which runs a fixed list of cases
        for name in find_caches(path.read_text())
    }
    assert found == LIMITED.keys()


@pytest.mark.parametrize(
    "text",
    [
        "@cache\ndef x(shape): ...",
        "@functools.lru_cache(maxsize=None)\ndef x(*key): ...",
        "class A:\n    @lru_cache(None)\n    def x(self): ...",
        "x = cache(f)",
        "x = {}",
        "x: list[int] = []",
        "x = dict[int, str]()",
        "class A:\n    x = collections.defaultdict(list)",
        "def f(self, key):\n    if key not in self.x:\n        self.x[key] = 1",
        "def f(self, key):\n    return self.x.setdefault(key, 1)",
    ],
)
def test_a_planted_cache_is_caught(text):
    assert find_caches(text) == {"x"}


def test_array_types_that_come_and_go_are_not_all_kept():
    opt, w = xo.SGD(1.0), np.zeros(2)
    state, kinds = opt.init(w), weakref.WeakSet()
    for _ in range(1000):
        kinds.add(kind := type("Passing", (np.ndarray,), {}))
        assert backend_of(w.view(kind)).name == "NumPy"
        opt.step(w, np.ones(2), state, inplace=True)
    gc.collect()
    assert len(kinds) <= 256
    assert w.tolist() == [-1000] * 2
