"""The check that each adapter's `wrap` takes the same steps as the core."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from xpoptim import Clipped, Optimizer
from xpoptim._core.rule import is_per_array
from xpoptim._core.stepper import PartOfModelError
from xpoptim._util.typing import Array
from xpoptim.conformance._backends import Cell
from xpoptim.conformance._compare import compare
from xpoptim.conformance._foreign import drivers
from xpoptim.conformance._results import Finding
from xpoptim.conformance._trials import Problem, Trial, blaming, follow, not_run
from xpoptim.host import Binding

_Arrays: TypeAlias = dict[str, Array]
_Step: TypeAlias = Callable[[_Arrays], Iterable[Array]]
"""Takes the gradients by name, and returns the new parameters in the same order."""


def _tensorlayer(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    return drivers.Pairs(partial(wrap, opt), params).step


def _mindspore(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    variables = list(drivers.Variable.each(params))
    optimizer = wrap(opt, variables)

    def step(grads: _Arrays) -> Iterable[Array]:
        optimizer(tuple(grads.values()))
        return variables

    return step


def _mxnet(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    optimizer = wrap(opt, param_idx2name=dict(enumerate(params)))
    states = [optimizer.create_state(*pair) for pair in enumerate(params.values())]

    def step(grads: _Arrays) -> Iterable[Array]:
        for index, name in enumerate(params):
            optimizer.update(index, params[name], grads[name], states[index])
        return params.values()

    return step


def _tvm(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    values = tuple(params.values())
    optimizer = wrap(opt).init(values)
    function, state = optimizer.get_function(), optimizer.state

    def step(grads: _Arrays) -> Iterable[Array]:
        nonlocal values, state
        values, state = function(values, tuple(grads.values()), state)
        return list(values)

    return step


def _torch(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    return drivers.Torch(lambda _: wrap(opt, list(params.items())), params).step


def _optax(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    return drivers.Optax(partial(wrap, opt), params).step


def _keras(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    return drivers.Keras(partial(wrap, opt), params).step


def _mlx(wrap: Any, opt: Optimizer, params: _Arrays) -> _Step:
    return drivers.Mlx(partial(wrap, opt), params).step


def _keras_backend() -> str | None:
    """Find Keras's backend without importing it, which would fix the choice for the process."""
    if "keras" in sys.modules:
        return str(sys.modules["keras"].backend.backend())
    return os.environ.get("KERAS_BACKEND")


def choose_keras_backend(backends: Iterable[str]) -> None:
    """Unless the user has chosen, give Keras one of `backends`. Only the command line may."""
    for name in ("jax", "torch", "tensorflow"):
        if name in backends and importlib.util.find_spec(name):
            os.environ.setdefault("KERAS_BACKEND", name)


class Host(NamedTuple):
    """An adapter, and how its framework would drive it.

    Attributes:
        library: The library whose arrays it is given.
        needs: The package that must be installed, beside that library.
    """

    name: str
    start: Callable[[Any, Optimizer, _Arrays], _Step]
    library: str = "numpy"
    needs: str | None = None
    paths: tuple[str, ...] = ("eager",)

    def applies(self, cell: Cell) -> bool:
        library = self.library
        if self.name == "keras" and _keras_backend() in ("jax", "tensorflow", "torch"):
            library = str(_keras_backend())
        here = cell.library.name.partition(":")[0]
        return (here, cell.dtype) == (library, "float32") and cell.path in self.paths

    def check(self, trial: Trial) -> Finding:
        """Behind each framework's interface, the steps equal those of the core."""
        opt, cell, problem = trial.opt, trial.cell, trial.problem
        wrap = self._wrap()
        if self.name == "mxnet" and any(isinstance(member, Clipped) for member in opt._walk()):
            raise not_run("it updates one array at a time, so cannot clip by the global norm")
        if self.name == "tvm":
            problem = _by_position(opt, problem)
        read = _as_keras_reads(opt, problem) if self.name == "keras" and is_per_array(opt) else opt
        is_usual = problem is trial.problem and read is opt
        expected = trial.trajectory if is_usual else follow(read, cell, problem)
        try:
            step = self.start(wrap, opt, cell.put(problem.start))
        except TypeError:
            if is_per_array(opt):
                raise
            raise not_run("it takes only optimizers that are made of rules") from None
        found = {}
        for number, grads in enumerate(problem.grads, 1):
            with blaming(number):
                try:
                    found[number] = cell.get(dict(zip(grads, step(cell.put(grads)), strict=True)))
                except PartOfModelError:
                    raise not_run(
                        "it updates one array at a time, and the rule sums over all"
                    ) from None
        return compare(problem.start, found, expected, against="the core", dtype=cell.dtype)

    def _wrap(self) -> Any:
        if self.needs is not None:
            if importlib.util.find_spec(self.needs) is None:
                raise not_run("not installed")
            if self.name == "keras" and _keras_backend() is None:
                raise not_run("KERAS_BACKEND is not set")
            try:
                importlib.import_module(self.needs)
            except ImportError as error:
                raise not_run(f"{self.needs} cannot be imported: {error}") from None
        return importlib.import_module(f"xpoptim.adapters.{self.name}").wrap


def _as_keras_reads(opt: Optimizer, problem: Problem) -> Optimizer:
    """Keras has the outputs of a matrix last, and its `wrap` tells the rules that must know."""
    arrays = list(problem.start.values())
    outputs = [(1,) if x.ndim == 2 else () for x in arrays]
    told, plain = (Binding(opt, problem.start, outputs=x) for x in (outputs, None))
    is_same = [x.rule for x in told.members(arrays)] == [x.rule for x in plain.members(arrays)]
    return opt if is_same else told.to_optimizer(arrays)


def _by_position(opt: Optimizer, problem: Problem) -> Problem:
    def renamed(arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {str(position): x for position, x in enumerate(arrays.values())}

    try:
        opt.init(renamed(problem.start))
    except ValueError:
        raise not_run("it knows parameters by position, and the optimizer needs names") from None
    return Problem(renamed(problem.start), list(map(renamed, problem.grads)))


HOSTS = (
    Host("tensorlayer", _tensorlayer),
    Host("mindspore", _mindspore),
    Host("mxnet", _mxnet),
    Host("tvm", _tvm),
    Host("torch", _torch, "torch", paths=("eager", "fused")),
    Host("optax", _optax, "jax", needs="optax"),
    Host("keras", _keras, needs="keras"),
    Host("mlx", _mlx, "mlx", paths=("eager", "jit")),
)
