"""How each kind of optimizer is made and stepped, as its own framework would do it."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeAlias

import numpy as np

from xpoptim._util.annotations import signature_of
from xpoptim._util.typing import Array

Arrays: TypeAlias = dict[str, Array]


class Variable(np.ndarray[Any, Any]):
    """An array with a name, as a host's variables have."""

    name: str

    @classmethod
    def each(cls, params: Arrays) -> Iterator["Variable"]:
        for name, param in params.items():
            variable = param.view(cls)
            variable.name = name
            yield variable


class Driver:
    """An optimizer on its way, with the parameters that it steps.

    Args:
        make: Builds the optimizer. It is given the parameters if the framework's classes are.
    """

    library: ClassVar[str] = "numpy"
    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32")
    takes_none: ClassVar[bool] = False  # as a gradient
    takes_schedule: ClassVar[bool] = False  # as its rate, and then `set_rate` is not used
    has_rate: ClassVar[bool] = False  # whether its framework promises that `set_rate` works

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        self.optimizer, self.params = make(), params

    def step(self, grads: Arrays) -> Iterable[Array]:
        """Take the gradients by name, and return the new parameters in the same order."""
        raise NotImplementedError

    def set_rate(self, argument: str, rate: float) -> None:
        setattr(self.optimizer, argument, rate)


class Own(Driver):
    takes_none = takes_schedule = True

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        super().__init__(make, params)
        self.state = self.optimizer.init(params)

    def step(self, grads: Arrays) -> Iterable[Array]:
        self.params, self.state = self.optimizer.step(self.params, grads, self.state)
        return [self.params[name] for name in grads]


class Optax(Own):
    library, takes_none = "jax", False

    def step(self, grads: Arrays) -> Iterable[Array]:
        updates, self.state = self.optimizer.update(grads, self.state, self.params)
        self.params = importlib.import_module("optax").apply_updates(self.params, updates)
        return [self.params[name] for name in grads]


class Torch(Driver):
    library = "torch"
    takes_none = has_rate = True

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        self.optimizer, self.params = make([x.requires_grad_() for x in params.values()]), params
        if hasattr(self.optimizer, "train"):  # Schedule-Free refuses to step without it
            self.optimizer.train()

    def step(self, grads: Arrays) -> Iterable[Array]:
        for name, param in self.params.items():
            param.grad = grads[name]
        self.optimizer.step()
        return self.params.values()

    def set_rate(self, argument: str, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate


class Paddle(Driver):
    library, has_rate = "paddle", True

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        create = sys.modules["paddle"].create_parameter
        self.params = {name: create(x.shape, x.dtype) for name, x in params.items()}
        for name, param in self.params.items():
            param.set_value(params[name])
        self.optimizer = make(parameters=list(self.params.values()))

    def step(self, grads: Arrays) -> Iterable[Array]:
        self.optimizer.clear_grad()
        # Paddle lets no gradient be set before there is one, so a backward pass brings them.
        sys.modules["paddle"].autograd.backward(
            [(param * grads[name]).sum() for name, param in self.params.items()]
        )
        self.optimizer.step()
        return [param.detach() for param in self.params.values()]

    def set_rate(self, argument: str, rate: float) -> None:
        self.optimizer.set_lr(rate)


class Keras(Driver):
    dtypes, has_rate = ("float32",), True

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        variable = sys.modules["keras"].Variable
        super().__init__(make, {name: variable(x, name=name) for name, x in params.items()})

    def step(self, grads: Arrays) -> Iterable[Array]:
        tensors = map(sys.modules["keras"].ops.convert_to_tensor, grads.values())
        self.optimizer.apply(list(tensors), list(self.params.values()))
        return [variable.numpy() for variable in self.params.values()]

    def set_rate(self, argument: str, rate: float) -> None:
        self.optimizer.learning_rate = rate


class Pairs(Driver):
    """`apply_gradients(pairs)` writes to the variable of each pair of gradient and variable."""

    def __init__(self, make: Callable[..., Any], params: Arrays) -> None:
        super().__init__(make, dict(zip(params, self._variables(params), strict=True)))

    def _variables(self, params: Arrays) -> Iterable[Any]:
        return Variable.each(params)

    def step(self, grads: Arrays) -> Iterable[Array]:
        self.optimizer.apply_gradients(list(zip(grads.values(), self.params.values(), strict=True)))
        return self.params.values()


class TensorFlowPairs(Pairs):
    library = "tensorflow"

    def _variables(self, params: Arrays) -> Iterable[Any]:
        return [sys.modules["tensorflow"].Variable(x, name=name) for name, x in params.items()]


class Dicts(Driver):
    """`apply_gradients(grads, params)` returns the new parameters, or writes to the old ones."""

    def step(self, grads: Arrays) -> Iterable[Array]:
        self.params = self._apply(grads, self.params)
        return [self.params[name] for name in grads]

    def _apply(self, grads: Any, params: Any) -> Any:
        apply = self.optimizer.apply_gradients
        grads_are_second = "grad" in [*signature_of(apply).parameters][1]
        new = apply(params, grads) if grads_are_second else apply(grads, params)
        return params if new is None else new


class Lists(Dicts):
    def step(self, grads: Arrays) -> Iterable[Array]:
        new = self._apply(list(grads.values()), list(self.params.values()))
        self.params = dict(zip(grads, new, strict=True))
        return self.params.values()


class MlxDicts(Dicts):
    library, dtypes = "mlx", ("float32",)


class Mlx(MlxDicts):
    has_rate = True

    def set_rate(self, argument: str, rate: float) -> None:
        self.optimizer.learning_rate = rate
