"""An optimizer that needs the whole model at once, behind torch's interface."""

from typing import Any

import torch

import xpoptim as xo
from xpoptim._util.stored import stored
from xpoptim._util.typing import State
from xpoptim.adapters.torch._base import ParamGroup, names_in, untie
from xpoptim.adapters.torch._copies import copied
from xpoptim.adapters.torch._entries import Entries
from xpoptim.adapters.torch._optimizer import ByGroup
from xpoptim.host import Binding, Group, Storage


@stored("TorchWholeModel")
class WholeModel(ByGroup):
    """As with `torch.optim.LBFGS`, there is one group, and the first parameter has the state."""

    _pickled = ("_source", "_storage")

    def __init__(
        self,
        opt: xo.Optimizer,
        params: Any,
        storage: Storage,
        flags: ParamGroup,
        in_backward: bool = False,
    ) -> None:
        self._source, self._scheduled = opt, True  # so the group counts the steps
        defaults = Group(opt).scalars(0) | flags | {"step": 0}
        super().__init__(untie(params)[0], defaults, storage, in_backward)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_scheduled": True})

    def _recode(self, binding: Binding, params: Any, source: Any) -> None:
        raise ValueError(f"{type(self._source).__name__} cannot change how its state is stored")

    def add_param_group(self, param_group: ParamGroup) -> None:
        name = type(self._source).__name__
        if self.param_groups:
            raise ValueError(f"{name} works on the whole model, so it takes one parameter group")
        super().add_param_group(param_group)
        if not param_group["params"]:
            raise ValueError("optimizer got an empty parameter list")
        if len(set(names := names_in(self.param_groups))) < len(names):
            raise ValueError("the optimizer goes by name, but two parameters have the same one")

    def _core_state(self, binding: Binding) -> State:
        params = self.param_groups[0]["params"]
        return entry["state"] if (entry := self.state.get(params[0])) else binding.init(params)

    def _update(self, params: Any = None, grads: Any = None) -> None:
        self._check_division()
        binding = self._catch_up()
        grads = [param.grad for param in self._params] if grads is None else grads
        with torch.no_grad():
            state = binding.step(params or self._params, grads, self._core_state(binding))[1]
        self._keep(state, self.param_groups[0]["step"] + 1)

    def _keep(self, state: State, calls: int) -> None:
        self.state[self.param_groups[0]["params"][0]]["state"] = state
        self._show(self.param_groups, calls)

    def _admit(self, groups: list[ParamGroup], saved: Entries, lazily: bool) -> Entries:
        if any(entry.keys() != {"state"} for entry in saved.values()):
            raise ValueError(f"the loaded state is not that of {type(self._source).__name__}")
        copies = copied(list(saved.values()), lazily=lazily)
        return dict(zip(groups[0]["params"], copies, strict=False))

    def resume(self, state: State) -> None:
        """Take a copy of a state that the optimizer made."""
        self._keep(copied(state), int(state.get("step", 0)))
