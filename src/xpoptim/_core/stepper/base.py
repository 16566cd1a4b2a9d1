"""What every stepper can do, whether or not the engine runs its optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpoptim._state.storage import Storage
from xpoptim._targets.job import Mode
from xpoptim._util.typing import Array, State

Arrays: TypeAlias = Sequence[Array]
Then: TypeAlias = Callable[[Arrays, Arrays], object] | None
StateKey: TypeAlias = tuple[str, ...]
"""The path to an array of a state, as in ("slots", "fc.weight", "exp_avg")."""


class PartOfModelError(ValueError):
    """A host steps parameters one by one, and their rule ties them together."""


class LossScale(NamedTuple):
    """What a loss scaler has found, as 0-d arrays on the device of the counts.

    Attributes:
        scale: What the gradients are too large by, or None.
        found_inf: Where it is not 0, the step changes nothing and is not counted.
    """

    scale: Array
    found_inf: Array


class Stepper:
    """It holds no array. A host owns the state as a flat list, and passes it to every step.

    Parameters and gradients are lists in the order of `names`. A gradient of None skips its
    parameter's rule. Only a wrapper that keeps the run's time then looks at its arrays.

    Attributes:
        grad_norm: The norm by which the last step clipped all gradients, if it did: a float or 0-d.
        is_timed: Whether a step may change a parameter, or its state, that has no gradient.
        replicas: As a `Job` has them.
    """

    grad_norm: Any = None
    is_timed = False
    replicas: Any = None

    def __init__(self, names: Sequence[str], storage: Storage) -> None:
        self.names, self.storage = tuple(names), storage
        self.storages: dict[str, Storage] = {}  # by name, where that is not `storage`

    @property
    def keys(self) -> list[StateKey]:
        """What each array of the flat list is."""
        raise NotImplementedError

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        """Step with `opt` from now on. `rules`, one for each parameter, overrule its own."""
        raise NotImplementedError

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        """Return the arrays of `state` with whatever it lacks added, and take on their layout.

        Args:
            recycle: Do as `Optimizer.init` does: drop what does not fit, and convert the rest.
        """
        raise NotImplementedError

    def load(self, state: State, params: Arrays, *, convert: bool = False) -> list[Array]:
        """Return a copy of a state from any backend, or raise if it fits only in part.

        Args:
            convert: The state is for these parameters alone, and is to be stored as a new one is.
        """
        raise NotImplementedError

    def borrow(self, state: State) -> list[Array]:
        """Return the very arrays of `state`, and take on their layout."""
        raise NotImplementedError

    def export(self, arrays: Arrays) -> State:
        """Return the state that holds these very arrays."""
        raise NotImplementedError

    def step(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode, then: Then = None
    ) -> tuple[Arrays, Arrays]:
        """Return the parameters and the state's arrays: the given lists, if nothing is new.

        Args:
            then: Gets the same first, so that a host's own writes are part of the step: no signal
                handler sees the one without the other.
        """
        raise NotImplementedError

    def step_state(
        self, params: Arrays, grads: Arrays, state: State, mode: Mode
    ) -> tuple[Arrays, State]:
        """Take a step for a caller that keeps the state as a dict."""
        old = self.borrow(state)
        params, new = self.step(params, grads, old, mode)
        return params, state if new is old else self.export(new)

    def hand_out(self, arrays: Arrays) -> State:
        """Do as `export` does, and note what another optimizer needs to go on from that state."""
        return self.export(arrays)
