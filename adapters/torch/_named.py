"""Classes with torch's signatures, whose group keys are the arguments of a dialect function."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

import xpoptim as xo
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters.torch._base import ParamGroup, as_number, as_setting
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.host import Group
from xpoptim.like import packages


class Named(FromDialect, ByGroup):
    """A subclass names its dialect function, and gets that function's arguments after `params`."""

    _implied: tuple[str, ...] = ()  # the keys that torch's class sets to True, with no argument

    def __init__(
        self, params: ParamsT, *args: Any, in_backward: bool = False, **kwargs: Any
    ) -> None:
        storage = self._take_storage(kwargs)
        kwargs, state_dtype = packages.read_storage(kwargs, storage.state_dtype)
        defaults = self._given_arguments(args, kwargs)
        self._call_dialect({key: as_setting(key, x) for key, x in defaults.items()})
        defaults |= dict.fromkeys(self._implied, True)
        super().__init__(params, defaults, storage._replace(state_dtype=state_dtype), in_backward)

    def _merged(self, saved: list[ParamGroup]) -> tuple[list[ParamGroup], dict[Any, Tensor]]:
        return super()._merged([group | dict.fromkeys(self._implied, True) for group in saved])

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            self._check_last_group()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _check_last_group(self) -> None:
        self._new_group(self.param_groups[-1])

    @classmethod
    def _make_rule(cls, **arguments: Any) -> xo.Optimizer:
        return cls._call_dialect(arguments)

    @classmethod
    def _call_dialect(cls, arguments: ParamGroup) -> xo.Optimizer:
        """As torch does, take any value for a flag, and False for 0."""
        for key, known in cls._dialect.signature.parameters.items():
            if isinstance(known.default, bool):
                arguments[key] = bool(arguments[key])
            elif isinstance(arguments[key], bool) and known.default is not None:
                arguments[key] = int(arguments[key])
        rule: xo.Optimizer = cls._dialect.function(**arguments)
        return rule

    def _new_group(self, entries: ParamGroup) -> Group:
        given = self._arguments_in(entries)
        arguments = {key: given[key] for key in self._dialect.signature.parameters}
        return Group(self._make_rule, arguments, signed=True, convert=as_number)

    def _default_group(self) -> Group:
        return self._new_group(self.defaults)

    def _follow(self, group: Any, entries: ParamGroup) -> bool:
        return bool(group.follow(self._arguments_in(entries)))

    def _arguments_in(self, entries: ParamGroup) -> ParamGroup:
        return entries
