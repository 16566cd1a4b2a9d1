"""The optimizers of `mindspore.experimental.optim`, called as `optimizer(grads)`.

>>> import numpy as np
>>> from xpoptim.adapters.mindspore import SGD
>>> w = np.ones(1)
>>> optimizer = SGD([w], lr=0.5)
>>> optimizer((np.ones(1),))
True
>>> optimizer.param_groups[0]["lr"] = 0.25
>>> optimizer((np.ones(1),)), w
(True, array([0.25]))
"""

import sys
from collections.abc import Iterable
from functools import cached_property
from importlib import import_module
from typing import Any

import xpoptim as xo
from xpoptim._compat.tracers import untraced
from xpoptim._util.messages import refuse, type_name
from xpoptim._util.stored import pickle_as
from xpoptim._util.typing import DType
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters._shared.keeper import Keeper
from xpoptim.adapters._shared.settings import as_rate
from xpoptim.adapters._shared.store import Rules
from xpoptim.adapters._shared.variables import Variable, access_to, refuse_traces
from xpoptim.host import Compensate, Group, Storage
from xpoptim.like import mindspore as like

__all__ = ["Optimizer", "wrap"]
__all__ += like.__all__

_Group = dict[str, Any]


def _listed(items: Any, label: str) -> list[Any]:
    # An array would iterate over its rows, and a set in an order that changes between runs.
    if isinstance(items, set | dict) or hasattr(items, "shape") or not isinstance(items, Iterable):
        raise TypeError(
            f"{label} must be a list or another ordered iterable, found {type_name(items)}"
        )
    return list(items)


def _as_setting(name: str, value: Any) -> Any:
    return as_rate(value) if name == "lr" else value


def __getattr__(name: str) -> Any:
    if name != "lr_scheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mindspore.experimental.optim.lr_scheduler")


class _Made(Keeper):
    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        """Make a `Cell` too, if MindSpore has been imported: its tools take nothing else."""
        if not sys.modules.get("mindspore"):
            return super().__new__(cls)
        return import_module("xpoptim.adapters._shared.ms_cell").blank(cls)


pickle_as(_Made.__new__, __name__, "Optimizer.__new__")  # the pickle of a cell names it


class Optimizer(_Made):
    """What `wrap` returns, and the base of the named classes.

    Attributes:
        parameters: Every group's parameters, in the order in which a call takes their gradients.
        param_groups: A dict for each group. An edit takes effect at the next call.
        defaults: The values for the keys that a new group leaves out.
    """

    defaults: _Group
    _given: _Group
    _cure = " Set it in param_groups."

    def __init__(
        self,
        opt: xo.Optimizer,
        params: Iterable[Any],
        *,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> None:
        self._keep(opt, Storage(state_dtype, compensate))
        self._start(params, {k: x for k, x in Group(opt).scalars().items() if k != "max_norm"})

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in super().__getstate__().items() if key != "_groups"}

    def _start(self, params: Iterable[Any], defaults: _Group) -> None:
        vars(self).update(defaults=defaults, _given=dict(defaults))
        self.param_groups: list[_Group] = []
        self.parameters: tuple[Variable, ...] = ()
        groups = [] if params is None else _listed(params, "params")
        if not groups:
            raise ValueError("params is empty, or an iterator that is already exhausted")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: _Group) -> None:
        """Add the parameters under the key "params", with the other keys as their settings."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, found {type_name(param_group)}")
        if "params" not in param_group:
            raise ValueError(f"a parameter group needs the key 'params', found {list(param_group)}")
        given = param_group["params"]
        params = [given] if hasattr(given, "shape") else _listed(given, "a group's params")
        seen = set(map(id, self.parameters))
        for position, param in enumerate(params, len(self.parameters)):
            access_to(param, f"the parameter at position {position}")
            if id(param) in seen:
                raise ValueError(f"the parameter at position {position} is listed twice")
            seen.add(id(param))
        group = {"params": None, **self.defaults, **param_group} | {"params": params}
        self._follow(self._new_group(), group)  # for its checks
        self.param_groups.append(group)
        self.parameters += tuple(params)

    @cached_property
    def _groups(self) -> list[Group]:
        """What follows each of `param_groups`."""
        return []

    def _new_group(self) -> Group:
        return Group(self._opt, convert=_as_setting)

    def _follow(self, group: Group, entries: _Group) -> Group:
        """Take a group's edits. Keys of the user's own are allowed, but not near misses."""
        own = entries.keys() - self._given.keys() - {"params"}
        refuse("a parameter group", max_norm="max_norm" in own)  # the norm spans all groups
        refuse("a parameter group", grad_centralization=bool(entries.get("grad_centralization")))
        has_no_decay = "weight_decay" in own and not group.accepts("weight_decay")
        refuse(type(self).__name__, weight_decay=has_no_decay and bool(entries["weight_decay"]))
        if own:
            group.refuse_typos(own)
        group.follow(entries)
        return group

    def _rules(self) -> Rules:
        listed = [id(param) for entries in self.param_groups for param in entries["params"]]
        if listed != list(map(id, self.parameters)):
            raise ValueError("the parameters in param_groups have changed: use add_param_group")
        self._groups.extend(self._new_group() for _ in self.param_groups[len(self._groups) :])
        own: dict[int, Group] = {}
        for group, entries in zip(self._groups, self.param_groups, strict=False):
            own |= dict.fromkeys(map(id, entries["params"]), self._follow(group, entries))
        return Rules(self._group, own)

    def __call__(self, gradients: Iterable[Any]) -> bool:
        """Take one step in place, with a gradient or None for each of `parameters`.

        Raises:
            TypeError, ValueError: For bad input, before anything is changed.
        """
        untraced(self._step, gradients)
        return True

    def _step(self, gradients: Iterable[Any]) -> None:
        refuse_traces()
        grads = _listed(gradients, "gradients")
        if len(grads) != len(self.parameters):
            raise ValueError(f"expected {len(self.parameters)} gradients, found {len(grads)}")
        params = [p for p, grad in zip(self.parameters, grads, strict=True) if grad is not None]
        rules = self._rules()
        rules = Rules(self._groups[0]) if len(self._groups) == 1 else rules  # which is quicker
        self._store.apply(rules, params, [grad for grad in grads if grad is not None])

    def __repr__(self) -> str:
        self._rules()
        return f"<mindspore optimizer {', '.join(repr(group.opt) for group in self._groups)}>"


def wrap(
    opt: xo.Optimizer,
    params: Iterable[Any],
    *,
    state_dtype: DType = None,
    compensate: Compensate = True,
) -> Optimizer:
    """Put `opt` behind `optimizer(grads)`. The options are those of `opt.init`.

    A group's keys are the fields of `opt`, with `beta1` and `beta2` as `betas`. `Groups` sees
    each parameter's own `name`, and "" for one that has none.
    """
    return Optimizer(opt, params, state_dtype=state_dtype, compensate=compensate)


class _Named(FromDialect, Optimizer):
    """A class made from a dialect function, whose arguments are the keys of its groups."""

    def __init__(self, params: Iterable[Any], *args: Any, **keywords: Any) -> None:
        storage = self._take_storage(keywords)
        defaults = self._given_arguments(args, keywords)
        opt = self._dialect.function(**defaults | {"lr": as_rate(defaults["lr"])})
        self._keep(opt, storage)
        self._start(params, defaults)

    def _new_group(self) -> Group:
        return Group(self._make, self._given, convert=_as_setting)

    @classmethod
    def _make(cls, lr: xo.Scalar, **arguments: Any) -> xo.Optimizer:
        # The rate goes round the dialect: MindSpore refuses 0 in the constructor, but not later.
        rule: xo.Optimizer = cls._dialect.function(lr=1.0, **arguments)
        return rule.replace(lr=lr)


class NAdam(_Named, dialect=like.NAdam): ...


class Adam(_Named, dialect=like.Adam): ...


class AdamW(_Named, dialect=like.AdamW): ...


class Adamax(_Named, dialect=like.Adamax): ...


class RAdam(_Named, dialect=like.RAdam): ...


class Adadelta(_Named, dialect=like.Adadelta): ...


class Adagrad(_Named, dialect=like.Adagrad): ...


class ASGD(_Named, dialect=like.ASGD): ...


class RMSprop(_Named, dialect=like.RMSprop): ...


class Rprop(_Named, dialect=like.Rprop): ...


class SGD(_Named, dialect=like.SGD): ...
