"""Classes with torch's signatures, whose group keys are the arguments of a dialect function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from xpoptim._messages import suggest
from xpoptim._rule import Rule
from xpoptim.adapters._torch_optimizer import ByGroup, Group, names_in, unboxed
from xpoptim.adapters._torch_state import Storage

_UNSUPPORTED = {
    "capturable": "steps are counted on the host",
    "differentiable": "use the pure `step` of the optimizer from xo.like.torch",
}


class Named(ByGroup):
    """A subclass names its dialect function, and gets that function's arguments after `params`."""

    _dialect: ClassVar[Callable[..., Rule]]
    _arguments: ClassVar[inspect.Signature]
    _counted: ClassVar[bool] = True

    def __init_subclass__(cls, dialect: Callable[..., Rule] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if dialect is None:  # a user's subclass
            return
        cls._dialect, cls._arguments = staticmethod(dialect), inspect.signature(dialect)

        # Each class needs a function of its own to carry its signature, which hosts inspect.
        def __init__(self: Named, params: ParamsT, *args: Any, **kwargs: Any) -> None:
            Named.__init__(self, params, *args, **kwargs)

        own = list(inspect.signature(Named.__init__).parameters.values())
        parameters = [*own[:2], *cls._arguments.parameters.values(), *own[3:-1]]
        vars(__init__)["__signature__"] = inspect.Signature(parameters)
        cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        state_dtype: Any = None,
        compensate: bool = False,
        **kwargs: Any,
    ) -> None:
        name, known = type(self).__name__, self._arguments.parameters
        for key in kwargs.keys() - known.keys():
            raise TypeError(f"{name} has no argument {key!r}.{suggest(key, known)}")
        arguments = self._arguments.bind(*args, **kwargs)
        arguments.apply_defaults()
        defaults = dict(arguments.arguments)
        type(self)._dialect(**{key: unboxed(value) for key, value in defaults.items()})
        storage = Storage(state_dtype, compensate, frugal=True, counted=self._counted)
        super().__init__(params, defaults | self._implied(), storage)

    def _implied(self) -> Group:
        """Return the group keys that torch's class has beside its arguments."""
        return {}

    def _merged(self, saved: list[Group]) -> tuple[list[Group], dict[Any, Tensor]]:
        return super()._merged([group | self._implied() for group in saved])

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check(param_group, names_in(self.param_groups)[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _check(self, group: Group, names: Sequence[str]) -> None:
        self._rule_of(group, names)

    def _rule_of(self, group: Group, names: Sequence[str]) -> Rule:
        name = type(self).__name__
        for option, reason in _UNSUPPORTED.items():
            if group.get(option):
                raise ValueError(f"{name}: {option}=True is not supported: {reason}")
        arguments = {key: unboxed(group[key]) for key in self._arguments.parameters}
        for key, value in arguments.items():
            if callable(value) or (type(value) is tuple and any(map(callable, value))):
                raise TypeError(
                    f"{name}: {key} must be a number, found {value!r}. "
                    "Use one of torch's schedulers, or give an optimizer with a schedule to wrap"
                )
        return type(self)._dialect(**arguments)
