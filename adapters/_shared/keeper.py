"""What the optimizers that keep their own state have in common: TensorLayer's and MindSpore's."""

from contextlib import AbstractContextManager
from typing import Any

import xpoptim as xo
from xpoptim._util.typing import Array, State, Tree
from xpoptim.adapters._shared.attributes import Tunable
from xpoptim.adapters._shared.store import Rules, Store
from xpoptim.host import Binding, Storage, needs_whole_model


class Keeper(Tunable):
    _store: Store

    def _keep(self, opt: xo.Optimizer, storage: Storage) -> None:
        self._opt, self._store = opt, Store(storage, needs_whole_model(opt))

    def _rules(self) -> Rules:
        """Return what to step with now."""
        raise NotImplementedError

    @property
    def grad_norm(self) -> Any:
        """Under `xo.Clipped`, the gradients' norm before the last step clipped them, or None."""
        return self._store.grad_norm

    def __xpoptim_bind__(self, params: Tree) -> tuple[Binding, list[Array]]:
        own = list(vars(self).get("parameters", ()))
        return self._store.bind(self._rules(), own if params is None else params)

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which the variables hold what `eval_params` gives."""
        return self._store.evaluating(self._rules())

    def state_dict(self, variables: Tree) -> State:
        """Return a copy of the state in the core's format, named by the tree `variables`."""
        self._store.refuse_to_save()
        return self._store.export(self._rules(), variables)

    def stats(self, variables: Tree) -> dict[str, Any]:
        """Return what `xo.stats` does, with the names of the tree `variables`."""
        return self._store.stats(self._rules(), variables)

    def load_state_dict(self, variables: Tree, state: State) -> None:
        """Copy in a state in the core's format, whose names are those of the tree `variables`."""
        self._store.load(self._rules(), variables, state)
