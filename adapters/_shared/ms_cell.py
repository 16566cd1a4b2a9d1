"""The MindSpore adapter's optimizers as cells, for MindSpore's schedulers and checkpoints."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.experimental import optim

import xpoptim.adapters
from xpoptim._compat.mindspore import skip_in_bytecode_capture
from xpoptim._util.typing import Array, State
from xpoptim.adapters._shared.store import Rules
from xpoptim.adapters._shared.variables import refuse_ms_jit
from xpoptim.host import arrays, flatten, is_made_of_rules, unpack

_PREFIX = "xpoptim."  # so that a checkpoint of MindSpore's own optimizer is not loaded in part

skip_in_bytecode_capture([*xpoptim.__path__, *xpoptim.adapters.__path__])


def blank(kind: type) -> Any:
    """Return an instance of `kind` that is also a cell, and has yet to be initialised."""
    made = ms.nn.Cell.__new__(_joined(kind))
    ms.nn.Cell.__init__(made, auto_prefix=False)
    vars(made).update(_shown=_Shown(made._params))
    vars(made)["_of_cell"] = {*vars(made), "_of_cell"}
    return made


@lru_cache(maxsize=64)
def _joined(kind: type) -> type:
    names = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_kind": kind}
    return type(optim.Optimizer)(kind.__name__, (_AsCell, kind, optim.Optimizer), names)  # type: ignore[no-any-return]


class _Shown:
    """Arrays as a cell's parameters. They share memory where MindSpore allows it."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._last: dict[str, tuple[Array, int, Any]] = {}

    def show(self, name: str, x: Array) -> Any:
        """Let the parameter `name` hold `x`, and return it."""
        values = arrays.to_numpy(x)
        is_shared = values.ndim and values.flags.carray and values.dtype.name != "bfloat16"
        if not (is_shared and name in self._last and self._last[name][0] is x):
            tensor = (
                ms.Tensor.from_numpy(values) if is_shared else arrays.copy(values, ms.Tensor(0.0))
            )
            if name not in self._parameters:
                self._parameters[name] = ms.Parameter(0.0, name, requires_grad=False)
            self._parameters[name].assign_value(tensor)
            # The tensor is kept so that no other gets its address.
            self._last[name] = x, self._parameters[name].data_ptr(), tensor
        return self._parameters[name]

    def is_loaded(self, name: str) -> bool:
        """Tell whether someone else has given it a value since, as `load_param_into_net` does."""
        return name in self._last and self._parameters[name].data_ptr() != self._last[name][1]

    def read(self, name: str) -> Array:
        return arrays.to_numpy(self._parameters[name])


class _AsCell:
    """Goes before an optimizer of the adapter, which goes before MindSpore's base class."""

    _store: Any
    _opt: Any
    _group: Any
    _kind: Any
    _params: dict[str, Any]
    _shown: _Shown
    _of_cell: set[str]
    parameters: tuple[Any, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "parameters":  # a cell would refuse or rename those whose names are not unique
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._take_loaded()
        own = {
            key: x for key, x in self._kind.__getstate__(self).items() if key not in self._of_cell
        }
        return self._kind.__new__, (self._kind,), own

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._show_anew()

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Keep the names. The weights are the network's, whichever cell holds their optimizer."""

    def construct(self, gradients: Any) -> None:
        """Only MindSpore's compiler comes here: a call goes straight to the step."""
        refuse_ms_jit()

    # Learning rates

    @property
    def param_groups(self) -> Any:
        # A scheduler keeps each group's "lr" to assign to, and gives no other sign of itself.
        if sys._getframe(1).f_globals["__name__"] == optim.lr_scheduler.__name__:
            self.lrs  # noqa: B018
        return vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        vars(self)["param_groups"] = groups

    @property
    def lrs(self) -> list[Any]:
        """Each group's rate as a `Parameter`, which the group holds from now on."""
        self._take_loaded()
        for index, group in enumerate(groups := self.param_groups):
            if callable(rate := group.get("lr")) or rate is None:
                raise TypeError(f"a scheduler needs a number for each group's lr, found {rate!r}")
            if not isinstance(rate, ms.Parameter):
                group["lr"] = self._shown.show(_rate_name(index), np.array(float(rate)))
        return [group["lr"] for group in groups]

    # State

    def _named(self) -> dict[str, Any]:
        names = [getattr(param, "name", None) for param in self.parameters]
        is_unique = None not in names and len(set(names)) == len(names)
        keys = names if is_unique else range(len(names))
        return dict(zip(map(str, keys), self.parameters, strict=True))

    def _show(self, state: State) -> None:
        for name, x in flatten(state).by_name().items():
            if arrays.library(x) is not None:
                self._shown.show(_PREFIX + name, x)
        for index, group in enumerate(self.param_groups):
            if type(rate := group.get("lr")) in (int, float):
                self._shown.show(_rate_name(index), np.array(float(rate)))

    def _show_present(self) -> None:
        names = {id(param): name for name, param in self._named().items()}
        if self._skeleton and (state := self._store.borrow(Rules(self._group), names)) is not None:
            self._show(self._with_all_counts(state))

    def _with_all_counts(self, state: State) -> State:
        """Give a count also to each parameter that has had no gradient, and so has no state yet."""
        if not is_made_of_rules(self._opt):
            return state
        records = unpack(state)[1]
        order = sorted(self._skeleton["slots"])
        counts = [records[name].updates if name in records else 0 for name in order]
        return state | {"counts": np.array(counts, "int32")}

    def _show_anew(self) -> None:
        """Show the state of all the parameters, unless some are another library's."""
        named, state = self._named(), {}
        if all(isinstance(x, ms.Parameter) for x in named.values()):
            self._params.update(named)
            state = self._store.export(super()._rules(), named)  # type: ignore[misc]
        tree = flatten(state)
        self._skeleton = tree.rebuild([None if arrays.library(x) else x for x in tree.leaves])
        self._show(state)

    def _take_loaded(self) -> None:
        shown, tree = self._shown, flatten(self._skeleton)
        for index, group in enumerate(self.param_groups):
            if shown.is_loaded(name := _rate_name(index)) and type(group["lr"]) in (int, float):
                group["lr"] = float(shown.read(name))
        held = [name for name, x in tree.by_name().items() if x is None]
        if any(shown.is_loaded(_PREFIX + name) for name in held):
            state = tree.updated({name: shown.read(_PREFIX + name) for name in held})
            self._store.load(super()._rules(), self._named(), state)  # type: ignore[misc]
            self._show_anew()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "_skeleton" in vars(self):
            self._take_loaded()
        super().add_param_group(param_group)  # type: ignore[misc]
        if "_skeleton" in vars(self):  # so the constructor has finished
            self._show_anew()

    def _start(self, *args: Any) -> None:
        super()._start(*args)  # type: ignore[misc]
        self._show_anew()

    def _rules(self) -> Any:
        """Whatever reads or steps the state asks for these first."""
        self._take_loaded()
        return super()._rules()  # type: ignore[misc]

    def _step(self, gradients: Iterable[Any]) -> None:
        super()._step(gradients)  # type: ignore[misc]
        self._show_present()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # `save_checkpoint` calls no method of a cell that is inside another, but it asks each
        # parameter for `cache_enable`, which loading does not.
        def veto(_: Any) -> bool:
            self._take_loaded()
            self._store.refuse_to_save()
            return False

        own = [x for name, x in self._params.items() if name.startswith(_PREFIX)][:1]
        with super().evaluating(), ExitStack() as stack:  # type: ignore[misc]
            for param in own:
                kind: Any = type(param)
                members = {"cache_enable": property(veto)}
                param.__class__ = type(kind)(kind.__name__, (kind,), members)
                stack.callback(setattr, param, "__class__", kind)
            yield

    def state_dict(self, *variables: Any, **options: Any) -> Any:
        """Without variables it is the cell's, as a cell that holds this one asks for it."""
        if not variables and "variables" not in options:
            self._store.refuse_to_save()
            return ms.nn.Cell.state_dict(self, **options)
        return super().state_dict(*variables, **options)  # type: ignore[misc]

    def load_state_dict(self, variables: Any, state: State) -> None:
        super().load_state_dict(variables, state)  # type: ignore[misc]
        self._show_present()


def _rate_name(group: int) -> str:
    return f"learning_rate_group_{group}"
