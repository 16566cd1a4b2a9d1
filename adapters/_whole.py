"""State for an optimizer that needs the whole model at once, and whose layout is its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpoptim import Optimizer
from xpoptim._backends import backend_of
from xpoptim._engine.checks import owner
from xpoptim._messages import parameter
from xpoptim._rule import is_per_array
from xpoptim._tree import flatten
from xpoptim._typing import Array, State, Tree
from xpoptim.adapters import _variables
from xpoptim.adapters._settings import Precision
from xpoptim.adapters._snapshots import copied
from xpoptim.adapters._store import Overrides, Store
from xpoptim.adapters._variables import Access, Variable, access_to


class _Member(NamedTuple):
    variable: Variable
    access: Access


_Model = dict[str, _Member]


def store_for(opt: Optimizer, precision: Precision) -> "Store | WholeStore":
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected an xo.Optimizer, found {opt!r}")
    return Store(precision) if is_per_array(opt) else WholeStore(precision)


class WholeStore:
    """Like `Store`, but the model is every variable seen so far, and those are kept alive."""

    def __init__(self, precision: Precision) -> None:
        self._options = {"state_dtype": precision.state_dtype, "compensate": precision.compensate}
        self._model: _Model = {}
        self._state: State = {}

    @property
    def steps(self) -> Array:
        return self._state.get("step", np.zeros((), np.int32))

    def refit(self, old: Optimizer, new: Optimizer) -> None:
        """Leave it to the optimizer's own step to refuse a state that no longer fits."""

    def apply(
        self,
        opt: Optimizer,
        variables: Sequence[Variable],
        grads: Sequence[Any],
        overrides: Overrides = None,
        values: Sequence[Array] | None = None,
    ) -> list[Array]:
        model, keys = self._including(variables, overrides)
        named_grads = dict.fromkeys(model) | {
            key: _variables.checked_gradient(grad, *model[key], parameter(key))
            for key, grad in zip(keys, grads, strict=True)
        }
        old = _read(model) | dict(zip(keys, values or (), strict=False))
        new, self._state = opt.step(dict(old), named_grads, self._grown(opt, old), inplace=True)
        self._model = model
        for key in keys if values is None else ():
            variable, access = model[key]
            if new[key] is not old[key] and (backend := owner(old[key], key)).is_mutable(old[key]):
                backend.write(old[key], new[key])
            access.write(variable, new[key])
        return [new[key] for key in keys]

    def export(self, opt: Optimizer, tree: Tree, overrides: Overrides = None) -> State:
        model, names = self._open(tree, overrides)
        state = flatten(_renamed(self._grown(opt, _read(model)), names))
        copies = [x if (b := backend_of(x)) is None else b.copy(x) for x in state.leaves]
        exported: State = state.rebuild(copies)
        return exported

    def load(self, opt: Optimizer, tree: Tree, state: State, overrides: Overrides = None) -> None:
        model, names = self._open(tree, overrides)
        fresh = flatten(_renamed(opt.init(_read(model), **self._options), names))
        saved = dict(zip(*flatten(state)[:2], strict=True))
        if odd := saved.keys() ^ set(fresh.names):
            raise ValueError(f"the state is another model's or optimizer's: see {min(odd)!r}")
        leaves = [
            saved[name] if backend_of(x) is None else copied(saved[name], x, f"the state's {name}")
            for name, x in zip(fresh.names, fresh.leaves, strict=True)
        ]
        self._state = _renamed(fresh.rebuild(leaves), {name: key for key, name in names.items()})
        self._model = model

    def _including(
        self, variables: Sequence[Variable], overrides: Overrides
    ) -> tuple[_Model, list[str]]:
        """Return the model with these variables in it, and their keys."""
        if len(set(map(id, (overrides or {}).values()))) > 1:
            raise ValueError("an optimizer of the whole model takes only one parameter group")
        if len(set(map(id, variables))) < len(variables):
            raise ValueError("a variable is listed twice")
        model = dict(self._model)
        keys = {id(member.variable): key for key, member in model.items()}
        for position, variable in enumerate(variables):
            if id(variable) not in keys:
                access = access_to(variable, f"the variable at position {position}")
                keys[id(variable)] = key = f"{access.name(variable)}#{len(model)}"
                model[key] = _Member(variable, access)
        return model, [keys[id(variable)] for variable in variables]

    def _open(self, tree: Tree, overrides: Overrides) -> tuple[_Model, dict[str, str]]:
        named = _variables.by_name(tree)
        model, keys = self._including(list(named.values()), overrides)
        if len(keys) < len(model):
            raise ValueError(f"expected all {len(model)} variables of the model, found {len(keys)}")
        return model, dict(zip(keys, named, strict=True))

    def _grown(self, opt: Optimizer, params: dict[str, Array]) -> State:
        if self._state and len(params) == len(self._model):
            return self._state
        return opt.init(params, state=self._state or None, **self._options)


def _read(model: _Model) -> dict[str, Array]:
    return {key: access.read(variable) for key, (variable, access) in model.items()}


def _renamed(node: Any, names: Mapping[str, str]) -> Any:
    """Rename the keys of each dict that is by parameter. A state is plain nested dicts."""
    if not isinstance(node, dict):
        return node
    if node.keys() <= names.keys():
        return {names[key]: child for key, child in node.items()}
    return {key: _renamed(child, names) for key, child in node.items()}
