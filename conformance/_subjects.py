"""The optimizers under test, and the names that select them."""

import ast
import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import xpoptim as xo
from xpoptim._util.messages import suggest

RULES: dict[str, type[xo.Rule]] = {
    name: kind
    for name, kind in sorted(vars(xo).items(), key=lambda item: item[0].lower())
    if isinstance(kind, type) and issubclass(kind, xo.Rule) and kind not in (xo.Rule, xo.Descent)
}

# Steps as large as the weights, so that float32's rounding of a weight hides nothing, with the
# optional terms on. The recordings cover the defaults and the switches.
_USUAL: dict[str, Any] = {"lr": 0.05, "weight_decay": 0.1}
_SETTINGS: dict[str, dict[str, Any]] = {
    "Adadelta": {"lr": 10.0},
    "Adafactor": {"lr": 0.3},
    "Adam": {"amsgrad": True},
    "ASGD": {"t0": 3},
    "FTRL": {"l1": 0.05, "l2": 0.01},
    "LAMB": {"lr": 0.3},
    "LARS": {"lr": 1.0, "trust_coefficient": 0.1},
    # In float16, which they take on a GPU, these would be a thousand times further off.
    "Muon": {"ns_dtype": None},
    "NorMuon": {"ns_dtype": None},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Shampoo": {"start_step": 3, "precondition_frequency": 2, "block_size": 4, "matrix_eps": 0.01},
    # With a tiny eps, Adam turns the rounding in a gradient's null space into whole steps.
    "SOAP": {"eps": 0.1, "precondition_frequency": 8},
}

_FOREIGN = " For another library's, say which it should equal, as in --like torch.Adam."

OWN = "xo"
"""In place of a dialect: one of the rules themselves."""

# The dialect of each module in which a framework keeps optimizers.
_MODULES = {
    "keras.optimizers": "keras",
    "mindspore.experimental.optim": "mindspore",
    "mindspore.nn": "mindspore_nn",
    "mindspore.nn.optim": "mindspore_nn",
    "mlx.optimizers": "mlx",
    "mxnet.optimizer": "mxnet",
    "optax.contrib": "optax",
    "tensorflow.keras.optimizers": "keras",
    "tensorlayer.optimizers": "tensorlayer",
    "tf.keras": "keras",
    "tf.keras.optimizers": "keras",
    "torch.optim": "torch",
    "tvm.relax.training.optimizer": "tvm",
}


class Subject(NamedTuple):
    """An optimizer to test.

    Attributes:
        spec: What `--optimizer` takes to select it, or None if nothing does.
        recorded: Whether the recordings of the rules in it apply.
    """

    name: str
    opt: xo.Optimizer
    spec: str | None
    recorded: bool = True


def built_in() -> dict[str, Subject]:
    """Return every rule, and `Groups` and `Clipped` around a scheduled one."""
    subjects = {}
    for name, kind in RULES.items():
        usual = {key: value for key, value in _USUAL.items() if key in kind._fields}
        subjects[name] = Subject(name, kind(**usual | _SETTINGS.get(name, {})), name)
    scheduled = xo.AdamW(xo.schedules.cosine(0.05, 12))
    groups = xo.Groups({"bias": xo.SGD(0.05), "frozen": None}, default=scheduled)
    for opt in (groups, xo.Clipped(scheduled, 7.5)):
        name = type(opt).__name__
        subjects[name] = Subject(name, opt, name, recorded=False)
    return subjects


def select_all(specs: Iterable[str]) -> list[Subject]:
    """Resolve each spec once. Optimizers that share a name go by their specs instead."""
    subjects = {subject.spec: subject for subject in map(select, specs)}
    names = Counter(subject.name for subject in subjects.values())
    return [s._replace(name=str(s.spec)) if names[s.name] > 1 else s for s in subjects.values()]


def select(spec: str) -> Subject:
    """Resolve `Adam`, `keras.RMSprop` or `module:Class`, any of them with literal arguments."""
    call = Call.parse(spec)
    if ":" in call.name:
        target = imported(call.name)
        name = spec.partition(":")[2]
    elif "." in call.name:
        dialect, function = dialect_function(call.name)
        target, name = function_of(dialect, function), f"{dialect}.{function}"
    else:
        subjects = built_in()
        hint = " For your own, write module:Class."
        name = match(call.name, subjects, "optimizer", hint)
        if not call.called:
            return subjects[name]
        target = type(subjects[name].opt)
    if call.called and ":" not in call.name:
        name += spec[spec.index("(") :]
    try:
        opt = target(*call.args, **call.keywords) if callable(target) else target
    except Exception as error:
        hint = "" if call.called else f'. Arguments go in brackets: "{spec}(...)"'
        is_foreign = isinstance(target, type) and not issubclass(target, xo.Optimizer)
        hint = f".{_FOREIGN}" if is_foreign else hint
        raise ValueError(f"cannot build {spec}: {error}{hint}") from error
    if not isinstance(opt, xo.Optimizer):
        found = type(opt).__name__
        raise ValueError(f"{spec} gives a {found}, expected an xpoptim optimizer.{_FOREIGN}")
    return Subject(name, opt, spec)


def describe(opt: xo.Optimizer) -> Subject:
    """Make a subject of an instance, with the spec that rebuilds it if there is one."""
    kind = type(opt)
    spec = repr(opt) if kind in RULES.values() else f"{kind.__module__}:{opt!r}"
    try:
        rebuilds = kind.__module__ != "__main__" and select(spec).opt == opt
    except ValueError:
        rebuilds = False
    return Subject(kind.__name__, opt, spec if rebuilds else None)


class Call(NamedTuple):
    """A name from the command line, with the arguments in brackets that may follow it."""

    name: str
    called: bool
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Call":
        name, bracket, rest = text.partition("(")
        if not bracket:
            return cls(name.strip(), False, (), {})
        try:
            node = ast.parse(f"f({rest}", mode="eval").body
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
                raise ValueError(text)
            keywords = {str(item.arg): _literal(item.value) for item in node.keywords}
            args = tuple(map(_literal, node.args))
        except (SyntaxError, TypeError, ValueError):
            raise ValueError(
                f"cannot read the arguments in {text!r}: expected literals, as in (lr=0.1)"
            ) from None
        keywords = {key: _built(value) for key, value in keywords.items()}
        return cls(name.strip(), True, tuple(map(_built, args)), keywords)


def _literal(node: ast.expr) -> Any:
    is_optimizer = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node if is_optimizer else ast.literal_eval(node)


def _built(value: Any) -> Any:
    """Make the optimizer that an argument calls for, if it does."""
    return select(ast.unparse(value)).opt if isinstance(value, ast.Call) else value


def match(word: str, choices: Iterable[str], what: str, hint: str = "") -> str:
    """Return the choice that is `word` in any letter case, or raise with the nearest."""
    choices = list(choices)
    found = [word] if word in choices else [c for c in choices if c.lower() == word.lower()]
    if not found:
        near = suggest(word, choices) or f" Choose from {', '.join(choices)}."
        raise ValueError(f"there is no {what} {word!r}.{near}{hint}")
    return found[0]


def dialect_function(name: str) -> tuple[str, str]:
    """Return the dialect and the function meant by "Keras.rmsprop" or "torch.optim.SGD"."""
    path, dot, function = name.rpartition(".")
    if not dot:
        raise ValueError(
            f"expected framework.Optimizer, as in keras.RMSprop or xo.RMSprop, found {name!r}"
        )
    if path.lower() in (OWN, "xpoptim"):
        return OWN, match(function, RULES, "rule")
    package = path.lower().removesuffix(f".{function.lower()}")  # as in torch.optim.sgd.SGD
    dialect = _MODULES.get(package) or _MODULES.get(name.lower())
    if dialect is None and "." in path:
        known = ", ".join([*xo.like.__all__, *_MODULES])
        raise ValueError(f"no dialect has {name!r}. The modules that are known are {known}.")
    dialect = dialect or match(path, xo.like.__all__, "framework")
    module = getattr(xo.like, dialect)
    functions = [key for key in module.__all__ if inspect.isfunction(getattr(module, key))]
    return dialect, match(function, functions, f"{dialect} optimizer")


def function_of(dialect: str, name: str) -> Callable[..., xo.Optimizer]:
    module = xo if dialect == OWN else getattr(xo.like, dialect)
    function: Callable[..., xo.Optimizer] = getattr(module, name)
    return function


def imported(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
    except Exception as error:  # importing runs the user's code
        raise ValueError(f"cannot import {module!r}: {type(error).__name__}: {error}") from error
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise ValueError(f"{module} has no {attribute!r}.{suggest(attribute, dir(found))}")
        found = getattr(found, attribute)
    return found
