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

import difflib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import xpoptim as xo
from xpoptim._compat.tracers import untraced
from xpoptim._core.optimizer import hashable
from xpoptim._host import Hosted, Storage
from xpoptim._state.storage import Compensate
from xpoptim._util.messages import type_name
from xpoptim._util.typing import DType, State, Tree
from xpoptim.adapters._shared.attributes import refuse_idle
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters._shared.settings import as_rate, rules_in, shared_scalars
from xpoptim.adapters._shared.store import Overrides, Store
from xpoptim.adapters._shared.variables import Variable, access_to, refuse_traces
from xpoptim.like import mindspore as like
from xpoptim.like._options import halves, refuse

__all__ = ["Optimizer", "wrap"]
__all__ += like.__all__

_Group = dict[str, Any]
_RESPELLED = {"learning_rate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas"}


def _listed(items: Any, label: str) -> list[Any]:
    # An array would iterate over its rows, and a set in an order that changes between runs.
    if isinstance(items, set | dict) or hasattr(items, "shape") or not isinstance(items, Iterable):
        raise TypeError(
            f"{label} must be a list or another ordered iterable, found {type_name(items)}"
        )
    return list(items)


def _settings(group: _Group) -> dict[str, Any]:
    """Return what tells whether a group has been edited."""
    return {key: (type(value), hashable(value)) for key, value in group.items() if key != "params"}


def __getattr__(name: str) -> Any:
    if name != "lr_scheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mindspore.experimental.optim.lr_scheduler")


class _Made:
    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        """Make a `Cell` too, if MindSpore has been imported: its tools take nothing else."""
        if not sys.modules.get("mindspore"):
            return super().__new__(cls)
        return import_module("xpoptim.adapters._shared.ms_cell").blank(cls)


class Optimizer(_Made):
    """What `wrap` returns, and the base of the named classes.

    Attributes:
        parameters: Every group's parameters, in the order in which a call takes their gradients.
        param_groups: A dict for each group. An edit takes effect at the next call.
        defaults: The values for the keys that a new group leaves out.
    """

    def __init__(
        self,
        opt: xo.Optimizer,
        params: Iterable[Any],
        *,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> None:
        self._store = Store(opt, Storage(state_dtype, compensate))
        defaults = shared_scalars(opt)
        if {"beta1", "beta2"} <= defaults.keys():
            defaults["betas"] = (defaults.pop("beta1"), defaults.pop("beta2"))
        self._start(opt, params, defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_idle(self, name, vars(self).get("_opt"), (), " Set it in param_groups.")
        super().__setattr__(name, value)

    def _start(self, opt: xo.Optimizer, params: Iterable[Any], defaults: _Group) -> None:
        self.defaults = defaults
        self.param_groups: list[_Group] = []
        self.parameters: tuple[Variable, ...] = ()
        self._opt, self._given = opt, dict(defaults)
        self._built: list[tuple[dict[str, Any], xo.Optimizer]] = []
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
        self._built.append((_settings(group), self._checked(group)))
        self.param_groups.append(group)
        self.parameters += tuple(params)

    def _known(self) -> set[str]:
        return {"betas", "max_norm"} | {
            key for rule in rules_in(self._opt) for key in rule._effective()
        }

    def _build(self, options: dict[str, Any]) -> xo.Optimizer:
        given = _settings(self._given)
        changes = {k: options[k] for k, v in _settings(options).items() if v != given.get(k)}
        refuse("a parameter group", max_norm="max_norm" in changes)  # the norm spans all groups
        if "betas" in changes:
            changes |= halves("a parameter group", "betas", changes.pop("betas"))
        if "lr" in changes:
            changes["lr"] = as_rate(changes["lr"])
        return self._opt.replace(**changes)

    def _checked(self, group: _Group) -> xo.Optimizer:
        """Return a group's optimizer. Keys of the user's own are allowed, but not near misses."""
        known = self._known() | {"lr", "weight_decay"}
        refuse("a parameter group", grad_centralization=bool(group.get("grad_centralization")))
        for key in group.keys() - known:
            if near := difflib.get_close_matches(_RESPELLED.get(key, str(key)), known, 1, 0.85):
                raise TypeError(f"a parameter group has the key {key!r}. Did you mean {near[0]!r}?")
        return self._build({key: group[key] for key in group if key in known})

    def _overrides(self) -> dict[int, xo.Optimizer]:
        """Read the groups afresh, and return each parameter's optimizer."""
        listed = [id(param) for group in self.param_groups for param in group["params"]]
        if listed != list(map(id, self.parameters)) or len(self._built) != len(self.param_groups):
            raise ValueError("the parameters in param_groups have changed: use add_param_group")
        overrides: dict[int, xo.Optimizer] = {}
        for index, group in enumerate(self.param_groups):
            settings, (old, opt) = _settings(group), self._built[index]
            if settings != old:
                before, opt = opt, self._checked(group)
                self._built[index] = (settings, opt)
                self._store.refit(before, opt)
            overrides |= dict.fromkeys(map(id, group["params"]), opt)
        return overrides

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
        overrides: Overrides = self._overrides()
        opt = self._opt
        if len(self._built) == 1:
            opt, overrides = self._built[0][1], None
        self._store.apply(opt, params, [grad for grad in grads if grad is not None], overrides)

    @property
    def grad_norm(self) -> Any:
        """Under `xo.Clipped`, the gradients' norm before the last step clipped them, or None."""
        return self._store.grad_norm

    def _hosted(self, params: Tree) -> Hosted:
        variables = list(self.parameters) if params is None else params
        return self._store.hosted(self._opt, variables, self._overrides())

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which the variables hold what `eval_params` gives."""
        return self._store.evaluating(self._opt, self._overrides())

    def state_dict(self, variables: Tree) -> State:
        """Return a copy of the state in the core's format, named by the tree `variables`."""
        return self._store.export(self._opt, variables, self._overrides())

    def load_state_dict(self, variables: Tree, state: State) -> None:
        """Copy in a state in the core's format, whose names are those of the tree `variables`."""
        self._store.load(self._opt, variables, state, self._overrides())

    def __repr__(self) -> str:
        self._overrides()
        return f"<mindspore optimizer {', '.join(repr(opt) for _, opt in self._built)}>"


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

    def __init__(
        self,
        params: Iterable[Any],
        *args: Any,
        state_dtype: DType = None,
        compensate: Compensate = False,
        **keywords: Any,
    ) -> None:
        defaults = self._given_arguments(args, keywords)
        opt = self._dialect.function(**defaults | {"lr": as_rate(defaults["lr"])})
        self._store = Store(opt, Storage(state_dtype, compensate, narrow=True))
        self._start(opt, params, defaults)

    def _known(self) -> set[str]:
        return set(self._given)

    def _build(self, options: dict[str, Any]) -> xo.Optimizer:
        # The rate goes round the dialect: MindSpore refuses 0 in the constructor, but not later.
        options = self._given | options
        if "weight_decay" not in self._given:
            refuse(type(self).__name__, weight_decay=bool(options.pop("weight_decay", 0)))
        rule: xo.Optimizer = self._dialect.function(**options | {"lr": 1.0})
        return rule.replace(lr=as_rate(options["lr"]))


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
