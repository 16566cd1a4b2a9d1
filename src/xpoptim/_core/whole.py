"""The stepper for a method that takes the whole model through a step of its own."""

from collections.abc import Sequence
from typing import Any

from xpoptim._backends import backend_of, move_array, require_array, spec_of
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import is_made_of_rules
from xpoptim._core.stepper import Arrays, StateKey, Stepper, Then
from xpoptim._state.storage import Storage
from xpoptim._state.tree import flatten
from xpoptim._targets.job import Mode
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, DType, State


class WholeStepper(Stepper):
    """Calls an optimizer's own `init` and `step`. Its state is any tree."""

    def __init__(self, names: Sequence[str], storage: Storage, as_list: bool) -> None:
        super().__init__(names, storage)
        self._as_list = as_list
        self._skeleton = flatten({})

    @property
    def keys(self) -> list[StateKey]:
        return [(name,) for name in self._skeleton.names]

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        self._opt: Optimizer = opt

    def _as_tree(self, items: Arrays) -> Any:
        return list(items) if self._as_list else dict(zip(self.names, items, strict=True))

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        options: dict[str, DType] = {} if state is None else {"state": state}
        if self.storage.state_dtype is not None:  # a user's `init` need not take what is not asked
            options["state_dtype"] = self.storage.state_dtype
        if self.storage.compensate is not True:
            options["compensate"] = self.storage.compensate
        return self.borrow(self._opt.init(self._as_tree(params), **options))

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        if is_made_of_rules(self._opt):
            by_rules = self._opt._stepper(self.names, params, self.storage)
            return self.borrow(by_rules.export(by_rules.load(state, params, convert=convert)))
        if convert:
            fresh = self.init(params)
            saved = flatten(state).by_name()
            if odd := saved.keys() ^ set(self._skeleton.names):
                raise ValueError(f"the state is another model's or optimizer's: see {min(odd)!r}")
            names = self._skeleton.names
            return list(map(_convert_leaf, names, map(saved.get, names), fresh))
        pairs = zip(self.borrow(state), self._skeleton.names, strict=True)
        return [
            x if backend_of(x) is None else move_array(x, params[0], f"state {name!r}")
            for x, name in pairs
        ]

    def borrow(self, state: State) -> list[Array]:
        tree = flatten(state)
        self._skeleton = flatten(tree.rebuild([None] * len(tree.leaves)))
        return tree.leaves

    def export(self, arrays: Arrays) -> State:
        state: State = self._skeleton.rebuild(arrays)
        return state

    def eval_params(self, params: Arrays, state: State) -> list[Array]:
        return self._as_flat(self._opt.eval_params(self._as_tree(params), state))

    def _as_flat(self, tree: Any) -> list[Array]:
        return list(tree if self._as_list else map(tree.__getitem__, self.names))

    def step(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode, then: Then = None
    ) -> tuple[Arrays, Arrays]:
        trees = (self._as_tree(params), self._as_tree(grads), self.export(arrays))
        stepped, state = self._opt.step(*trees, inplace=mode == "inplace")
        new = self._as_flat(stepped)
        for i, old in enumerate(params):
            if mode == "delta":
                new[i] = new[i] - old
            elif mode == "inplace" and new[i] is not old:
                backend = require_array(new[i], parameter(self.names[i]))  # `old` may be donated
                if backend.is_mutable(old):
                    backend.write(old, new[i])
                    new[i] = old
        leaves = flatten(state).by_name()
        if leaves.keys() != set(self._skeleton.names):
            self.borrow(state)
        arrays = list(map(leaves.__getitem__, self._skeleton.names))  # in the order as before
        if then is not None:
            then(new, arrays)
        return new, arrays


def _convert_leaf(name: str, x: Any, fresh: Any) -> Any:
    """Return a saved leaf of a state as a new one is stored, but with all its digits."""
    if backend_of(fresh) is None:
        return x
    label = f"the state's {name}"
    (found, shape), (dtype, expected) = spec_of(x, label), spec_of(fresh)
    if shape != expected or (found in FLOATS) != (dtype in FLOATS):
        raise ValueError(
            f"{label} is {found} of shape {shape}, expected {dtype} of shape {expected}. "
            "Is this the state of another model?"
        )
    return move_array(
        x, fresh, label, "float32" if FLOATS.get(dtype) == 2 and found != dtype else dtype
    )
