"""What a function reads from outside itself, found in its bytecode."""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_STDLIB = (sysconfig.get_path("stdlib"), "<frozen ")
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")

_STEADY = frozenset(
    {"xpoptim", "numpy", "jax", "jaxlib", "array_api_compat"}
    | {"builtins", "math", "cmath", "operator", "_operator", "functools", "_functools"}
    | {"itertools", "contextlib", "dataclasses", "typing"}
)
"""The packages whose functions give the same result for the same arguments, but for `_DRAWS`."""

_DRAWS = re.compile(r"(numpy\.)?_?random\b")
_INPUTS = frozenset({"open", "input", "globals", "eval", "exec", "__import__"})
_ONLY_WRITES = frozenset({"append", "extend", "add"})


class Path(NamedTuple):
    """A global or an enclosing function's variable, and what the code takes from it.

    Attributes:
        steps: Each is the name of an attribute, or a constant key in a tuple of one.
    """

    root: str
    is_global: bool
    steps: tuple[Any, ...]


class Unsteady(NamedTuple):
    """Stands for what may be different at each call, with no change that could be seen before."""

    name: str


def is_installed(code: FunctionType | type | ModuleType) -> bool:
    """Tell whether this belongs to Python or to an installed package."""
    if isinstance(code, FunctionType):
        return _is_installed_file(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if getattr(module, "__name__", None) in sys.builtin_module_names:
        return True
    return _is_installed_file(str(getattr(module, "__file__", None)))


@lru_cache(maxsize=1024)
def _is_installed_file(path: str) -> bool:
    return path.startswith(_STDLIB) or bool(_PACKAGES.search(path))


def package_of(code: Any) -> str:
    return module_of(code).partition(".")[0]


def module_of(code: Any) -> str:
    """Return the name of the module that a function, a class or any other object comes from."""
    if isinstance(code, ModuleType):
        return code.__name__
    return str(getattr(code, "__module__", None) or type(code).__module__)


def is_random(code: Any) -> bool:
    return bool(_DRAWS.match(module_of(code)))


def is_steady(code: Any) -> bool:
    """Tell whether an installed function, or all of a module, is known to have no hidden input."""
    return package_of(code) in _STEADY and not is_random(code)


def read_cells(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function takes from those around it."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            cells[name] = cell.cell_contents
    return cells


def read_values(function: FunctionType) -> Iterator[Any]:
    """Yield the present value of all that a function takes from its globals and its closure."""
    code, cells = function.__code__, read_cells(function)
    for path in _find_paths(code):
        if isinstance(path, Unsteady):
            yield path
        elif path.root in (scope := function.__globals__ if path.is_global else cells):
            value = _follow_steps(scope[path.root], path.steps)
            # After `lib = np`, there is no telling what is taken from the module.
            is_lost = isinstance(value, ModuleType) and not _is_steady_in(value.__name__, code)
            yield Unsteady(path.root) if is_lost else value
        elif path.root in _INPUTS:
            yield Unsteady(path.root)


def _is_steady_in(module: str, code: CodeType) -> bool:
    is_known = module.partition(".")[0] in _STEADY and not _DRAWS.match(module)
    return is_known and "random" not in code.co_names


def _follow_steps(value: Any, steps: Sequence[Any]) -> Any:
    """Return what the steps lead to, or else the last object that they reach."""
    for step in steps:
        if step in _ONLY_WRITES and isinstance(value, list | set):
            return None  # a record of the calls is no input
        is_key = type(step) is tuple
        if is_key and isinstance(value, Mapping) and step[0] not in value:
            break  # a defaultdict would add it
        try:
            value = value[step[0]] if is_key else getattr(value, step)
        except Exception:  # the code may never come there
            break
    return value


@lru_cache(maxsize=1024)
def _find_paths(code: CodeType) -> tuple[Path | Unsteady, ...]:
    found: list[Path | Unsteady] = []
    listing = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(listing):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            steps = _find_steps(listing[position + 1 :])
            if steps is not None and instruction.argval.isidentifier():  # pytest adds others
                found.append(Path(instruction.argval, instruction.opname == "LOAD_GLOBAL", steps))
        elif instruction.opname == "IMPORT_NAME" and not _is_steady_in(instruction.argval, code):
            found.append(Unsteady(instruction.argval))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += _find_paths(inner)
    return tuple(dict.fromkeys(found))


def _find_steps(listing: Sequence[dis.Instruction]) -> tuple[Any, ...] | None:
    """Return the attributes and constant keys that these first take, or None if they only store."""
    steps: list[Any] = []
    rest = iter(listing)
    for instruction in rest:
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(instruction.argval)
            continue
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            key, instruction = instruction.argval, next(rest)
            if instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]":
                steps.append((key,))
                continue
            if instruction.opname == "STORE_SUBSCR":
                return None
        elif instruction.opname == "STORE_ATTR":
            return None
        break
    return tuple(steps)
