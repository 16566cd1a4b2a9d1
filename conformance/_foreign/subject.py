"""Any optimizer behind one interface: arguments and a problem go in, and a trajectory comes out."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import xpoptim as xo
from xpoptim._util.annotations import signature_of
from xpoptim._util.messages import suggest, type_name
from xpoptim._util.typing import Shape
from xpoptim.conformance import _backends
from xpoptim.conformance._backends import Cell
from xpoptim.conformance._compare import Trajectory
from xpoptim.conformance._foreign import drivers
from xpoptim.conformance._foreign.arguments import REQUIRED, Place, is_number, read_defaults, spell
from xpoptim.conformance._foreign.drivers import Driver
from xpoptim.conformance._subjects import Call, dialect_function, function_of, imported
from xpoptim.conformance._trials import Problem, Verdict, blaming, not_run

_KINDS = (
    "a torch, Keras, MLX or Paddle optimizer class, an optax factory, a class with "
    "apply_gradients, or an xpoptim optimizer"
)
_PARAMETERS = ("params", "parameters")
_BY_GROUP = ("lr", "weight_decay", "betas", "momentum")  # what groups and schedulers set
_RATE = 1e-3  # for a subject that has no default


@dataclass(frozen=True)
class Foreign:
    """An optimizer that is known only by what it does.

    Attributes:
        defaults: Of each argument that it names, but for the parameters.
        given: The user's arguments.
        spec: What the command line takes to select it, or None if nothing does.
    """

    name: str
    make: Callable[..., Any]
    defaults: Mapping[str, Any]
    given: Mapping[str, Any]
    driver: type[Driver] = Driver
    dtype: str = "float64"
    spec: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Foreign":
        """Resolve `module:Class` or a dialect's `keras.RMSprop`, with any literal arguments."""
        call = Call.parse(text)
        if ":" in call.name:
            target = imported(call.name)
        elif call.name.count(".") == 1:
            target = function_of(*dialect_function(call.name))
        else:
            module, _, name = call.name.rpartition(".")
            example = f"{module or 'my_module'}:{name}"
            raise ValueError(f"expected module:Class, as in {example}, found {text!r}")
        try:
            names = [key for key in _read_subject(target)[1] if key not in _PARAMETERS]
            if len(call.args) > len(names):
                raise TypeError(f"{call.name} takes at most {len(names)} arguments")
            subject = cls.of(target, dict(zip(names, call.args, strict=False)) | {**call.keywords})
        except TypeError as error:
            raise ValueError(str(error)) from None
        return replace(subject, name=call.name, spec=text)

    @classmethod
    def of(cls, target: Any, given: Mapping[str, Any]) -> "Foreign":
        """Find out how to drive `target`, or raise with the reason why it takes no step."""
        make, defaults = _read_subject(target)
        inner = target.func if isinstance(target, partial) else target
        name = getattr(inner, "__name__", type(inner).__name__)
        driver = _takes_parameters(inner, defaults)
        if driver is drivers.Torch and next(iter(defaults.values()), None) is REQUIRED:
            del defaults[next(iter(defaults))]
        defaults = {key: x for key, x in defaults.items() if key not in _PARAMETERS}
        subject = cls(name, make, defaults, given)
        if subject.rate and "required" in repr(defaults.get(subject.rate)):
            defaults[subject.rate] = REQUIRED  # torch has a mark of its own for that
        for key, value in subject.arguments.items():
            if value is REQUIRED:
                raise ValueError(f"{name} has no default {key}: write {name}({key}=...)")
        try:
            choices = [driver] if driver else _drivers_of(make(**subject._keywords({})))
        except Exception as error:
            raise subject._unusable(f"{type(error).__name__}: {error}") from error
        if not choices:
            raise TypeError(f"{name} is no optimizer: expected {_KINDS}")
        return subject._with_first_that_steps(choices)

    def _with_first_that_steps(self, choices: Sequence[type[Driver]]) -> "Foreign":
        reasons = []
        for driver in choices:
            for dtype in driver.dtypes:
                subject = replace(self, driver=driver, dtype=dtype)
                try:
                    subject.follow(Problem.random({"weight": (4, 3)}, dtype, 2))
                except Verdict as verdict:
                    reasons.append(verdict.finding.message)
                else:
                    return subject
        raise self._unusable(reasons[0])

    def _unusable(self, reason: str) -> ValueError:
        unknown = (key for key in self.given if key not in self.defaults)
        hint = "".join(suggest(key, self.defaults) for key in unknown)
        return ValueError(f"{self} takes no step: {reason.rstrip('.')}.{hint}")

    def __str__(self) -> str:
        return f"{self.name}({spell(self._keywords({}))})"

    @cached_property
    def rate(self) -> str | None:
        """The name of its learning rate."""
        names = {**self.defaults, **self.given}
        return next((key for key in names if Place(key).meaning == "lr"), None)

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.defaults, **self._keywords({})}

    @property
    def needs_rate(self) -> bool:
        """Whether neither a default nor the user gives it a learning rate."""
        return self.rate not in self.given and self.defaults.get(str(self.rate)) is REQUIRED

    def _keywords(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return ({str(self.rate): _RATE} if self.needs_rate else {}) | {**self.given, **changes}

    def with_arguments(self, changes: Mapping[str, Any]) -> "Foreign":
        return replace(self, given={**self.given, **changes})

    def require_backends(self, names: Iterable[str]) -> None:
        """Raise if it is asked to run on another library than its own."""
        if others := {*map(_backends.canonical, names)} - {self.driver.library}:
            raise ValueError(
                f"recordings are replayed through {self.name} on {self.driver.library}, "
                f"not on {', '.join(sorted(others))}: leave the backend out"
            )

    def takes(self, shape: Shape) -> bool:
        """Tell whether it steps such a parameter. Muon takes only matrices."""
        try:
            self.follow(Problem.random({"weight": shape}, self.dtype, 1))
        except Verdict:
            return False
        return True

    @cached_property
    def can_change_rate(self) -> bool:
        """Whether there is a way to give it a new rate in the middle of a run."""
        if self.rate is None or not is_number(rate := self.arguments[self.rate]):
            return False
        if self.driver.has_rate:
            return True
        problem = Problem.random({"weight": (4, 3)}, self.dtype, 2)
        try:
            changed = self.follow(problem, rates=[rate / 2] * 2)[2]["weight"]
            made = self.follow(problem, {self.rate: rate / 2})[2]["weight"]
        except Verdict:
            return False
        start = problem.start["weight"]
        return np.allclose(changed - start, made - start, rtol=1e-3, atol=0)

    @cached_property
    def takes_groups(self) -> bool:
        """Whether it is torch's, and takes a list of dicts for its parameters."""
        if self.driver is not drivers.Torch:
            return False
        grouped = replace(self, make=lambda params, **x: self.make([{"params": params}], **x))
        return grouped.takes((4, 3))

    def _make_with_groups(self, changes: Mapping[str, Any], params: list[Any]) -> Any:
        known = self.make([{"params": params}], **self._keywords(changes)).param_groups[0]
        own = {k: x for k, x in changes.items() if k in _BY_GROUP and known.get(k) == x}
        rest = {key: value for key, value in changes.items() if key not in own}
        return self.make([{"params": [x], **own} for x in params], **self._keywords(rest))

    def follow(
        self,
        problem: Problem,
        changes: Mapping[str, Any] | None = None,
        rates: Sequence[float] | None = None,
        by_groups: bool = False,
    ) -> Trajectory:
        """Take every step of `problem`.

        Args:
            changes: To its arguments.
            rates: The learning rate of each step.
            by_groups: If it `takes_groups`, give each parameter one. The changes that a group
                usually has then go there, and not to the constructor.

        Raises:
            Verdict: "not run" if it refuses the arguments, and "failed" if a step raises.
        """
        keywords = self._keywords(changes or {})
        if rates is not None and self.driver.takes_schedule:
            keywords[str(self.rate)], rates = as_schedule(rates), None
        make = partial(self.make, **keywords)
        if by_groups and self.takes_groups:
            make = partial(self._make_with_groups, changes or {})
        cell, visited = Cell(_backends.load(self.driver.library), "eager", self.dtype), {}
        with _running(cell):
            try:
                run = self.driver(make, cell.put(problem.start))
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                raise not_run(f"{type(error).__name__}: {first_line}") from error
            for step, grads in enumerate(problem.grads, 1):
                with blaming(step):
                    if rates is not None:
                        run.set_rate(str(self.rate), rates[step - 1])
                    params = dict(zip(grads, run.step(cell.put(grads)), strict=True))
                    visited[step] = {
                        name: np.asarray(x, "float64").reshape(problem.start[name].shape)
                        for name, x in cell.get(params).items()
                    }
        return visited


def as_schedule(rates: Sequence[float]) -> Any:
    changes = [step for step in range(1, len(rates)) if rates[step] != rates[step - 1]]
    return xo.schedules.piecewise([rates[step] for step in (0, *changes)], changes)


@contextmanager
def _running(cell: Cell) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(cell.active())
        # Odd gradients and settings are ours, and so is what they make a library complain of.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        if cell.library.name == "jax":  # or optax compiles each of its loops at every step
            stack.enter_context(sys.modules["jax"].disable_jit())
        yield


def _read_subject(target: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return what makes the optimizer, and the defaults of that."""
    if isinstance(target, xo.Optimizer):
        return target.replace, {k: x for one in target._walk() for k, x in one._values().items()}
    if _is_transformation(target):
        return lambda: target, {}
    if not (inspect.isroutine(target) or isinstance(target, type | partial)):
        hint = ": pass its class" if _drivers_of(target) or hasattr(target, "step") else ""
        raise TypeError(f"expected {_KINDS}, found {type_name(target)}{hint}")
    if isinstance(target, partial):
        free = list(read_defaults(target.func).items())[len(target.args) :]
        return target, dict(free) | target.keywords
    return target, read_defaults(target)


def _is_transformation(x: Any) -> bool:
    return not isinstance(x, type) and hasattr(x, "init") and hasattr(x, "update")


def _derives(kind: Any, module: str) -> bool:
    """Tell whether a class is one of a framework's optimizers, without importing the framework."""
    base = getattr(sys.modules.get(module), "Optimizer", None)
    return base is not None and isinstance(kind, type) and issubclass(kind, base)


def _takes_parameters(target: Any, defaults: Mapping[str, Any]) -> type[Driver] | None:
    """Return the driver of an optimizer that cannot be made without its parameters."""
    if _derives(target, "torch.optim"):
        return drivers.Torch
    if _derives(target, "paddle.optimizer") or (
        "parameters" in defaults and "paddle" in sys.modules
    ):
        return drivers.Paddle
    return drivers.Torch if next(iter(defaults), None) in _PARAMETERS else None


def _drivers_of(optimizer: Any) -> list[type[Driver]]:
    """Return the drivers that may suit an optimizer, the likeliest first."""
    if isinstance(optimizer, xo.Optimizer):
        return [drivers.Own]
    if _derives(type(optimizer), "keras.optimizers"):
        return [drivers.Keras]
    if _derives(type(optimizer), "mlx.optimizers"):
        return [drivers.Mlx]
    if not hasattr(optimizer, "apply_gradients"):
        return [drivers.Optax] if _is_transformation(optimizer) else []
    parameters = signature_of(optimizer.apply_gradients).parameters.values()
    required = [x for x in parameters if x.default is REQUIRED and "VAR" not in x.kind.name]
    choices: list[type[Driver]] = [drivers.Dicts, drivers.Lists, drivers.MlxDicts]
    if len(required) < 2:
        choices = [drivers.Pairs, drivers.TensorFlowPairs]
    return [driver for driver in choices if driver.library in sys.modules]
