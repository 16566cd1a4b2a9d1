"""Classes with torch's signatures, whose group keys are the arguments of a dialect function."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from xpoptim._core.fields import host_rates
from xpoptim._core.rule import Rule
from xpoptim._host import Storage
from xpoptim._state.storage import Compensate
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters.torch._base import Group, names_in
from xpoptim.adapters.torch._optimizer import ByGroup, unboxed


class Named(FromDialect, ByGroup):
    """A subclass names its dialect function, and gets that function's arguments after `params`."""

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        state_dtype: Any = None,
        compensate: Compensate = False,
        **kwargs: Any,
    ) -> None:
        defaults = self._given_arguments(args, kwargs)
        self._dialect.function(**{key: unboxed(value) for key, value in defaults.items()})
        storage = Storage(state_dtype, compensate, narrow=True)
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
        arguments = {key: unboxed(group[key]) for key in self._dialect.signature.parameters}
        for key, value in arguments.items():
            if callable(value) or (type(value) is tuple and any(map(callable, value))):
                raise TypeError(
                    f"{name}: {key} must be a number, found {value!r}. "
                    "Use one of torch's schedulers, or give an optimizer with a schedule to wrap"
                )
        with host_rates():
            rule: Rule = self._dialect.function(**arguments)
        return rule
