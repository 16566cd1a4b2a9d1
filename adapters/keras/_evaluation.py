"""The weights to evaluate: swapping them in and out, and saving those that they replace."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from xpoptim._compat import keras as private
from xpoptim._compat.keras import Variable
from xpoptim._compat.tracers import unconverted
from xpoptim._util.typing import Array, State
from xpoptim.adapters._shared.variables import active_trace
from xpoptim.adapters.keras._base import Stepped

# What a file has beside Keras's numbered variables. One with neither, as from an earlier release,
# does not say which weights its layers hold, and so they are evaluated as they are.
_TAKEN_OUT = "training_weights_"  # and a position: the layers hold the weights to evaluate
_IN_TRAINING = "layers_hold_training_weights"

ADOPTED: "weakref.WeakKeyDictionary[Any, Swapping]" = weakref.WeakKeyDictionary()
"""By model, the optimizer whose run `adopt` has copied, until that model next trains."""


@dataclass
class _Mode:
    """Which weights the variables hold. Each mark is a count of calls, so any step outdates it."""

    training: dict[int, Array] | None = None  # what `eval` took out, by position
    swapped_at: int = -1
    given_at: int = -1  # when the user put weights of their own into the variables
    is_driven: bool = False  # by Keras's own loops, which swap back before they step
    resumes: bool = False  # from a state that it was given


class Swapping(Stepped):
    """An optimizer whose rule may have other weights to evaluate than to train."""

    def _state(self) -> State:
        raise NotImplementedError

    def _put_state(self, state: State) -> None:
        raise NotImplementedError

    def _start_swapping(self) -> None:
        """Call this from `__init__` if the rule has such weights. Without it, nothing swaps."""
        private.surround_model_methods(_AROUND)
        self._mode = _Mode(resumes=self._memo.start is not None)

    @property
    def _swaps(self) -> bool:
        return "_mode" in vars(self)

    def _calls(self) -> int:
        return int(private.calls(self).numpy())

    def _is_swapped(self) -> bool:
        if self._mode.training is not None and self._mode.swapped_at != self._calls():
            self._mode.training = None  # a compiled step has gone on from the variables
        return self._mode.training is not None

    def _is_given(self) -> bool:
        return self._mode.given_at == self._calls()

    def eval(self) -> None:
        """Put the weights to evaluate and ship into the variables, as `fit` does at its end."""
        if not (self._swaps and self.built) or self._is_swapped():
            return
        if self._calls() < (self.gradient_accumulation_steps or 1):
            return  # nothing has been averaged yet
        binding, params = self._bind(self._stepped(), self.learning_rate)
        binding.eval(list(map(keras.ops.stop_gradient, params)), self._state(), self._put_weights)
        self._mode.training, self._mode.swapped_at = binding.training, self._calls()

    def train(self) -> None:
        """Undo `eval` exactly, for a loop of your own. Weights that were set since stay."""
        if self._swaps:
            self._swap_back()
            self._mode.is_driven = False

    def _swap_back(self) -> None:
        if self._is_swapped():
            state = self._state()
            if (new := self._undo_swap(state, self._put_weights)) is not state:
                self._put_state(new)
        self._mode.training = None

    def _undo_swap(self, state: State, write: Callable[[int, Array], object]) -> State:
        """Give `write` the training weights by position, and return the state to go on with."""
        if not (self._swaps and self._is_swapped()):
            return state
        binding, params = self._bind(self._stepped(), self.learning_rate)
        binding.training = dict(self._mode.training or {})
        return binding.train(list(map(keras.ops.stop_gradient, params)), state, write)

    def _put_weights(self, position: int, weights: Array) -> None:
        private.trainables(self)[self._memo.stepped[position]].assign(weights)

    @unconverted
    def apply(self, grads: Sequence[Array], trainable_variables: Any = None) -> None:
        was_swapped = self._swaps and self._mode.training is not None
        if was_swapped and not private.in_stateless_scope() and active_trace() is None:
            self._swap_back()
        super().apply(grads, trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if sys.exception() is None:  # Keras comes here after a failed step too, with no values
            self.eval()
        super().finalize_variable_values(var_list)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if not (self._swaps and self.built):
            return
        if self._is_swapped():
            for position, weights in (self._mode.training or {}).items():
                store[f"{_TAKEN_OUT}{position}"] = keras.ops.convert_to_numpy(weights)
        elif not self._is_given():
            store[_IN_TRAINING] = np.ones((), "int8")

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        numbered = {key: store[key] for key in keys if key.isdigit()}
        super().load_own_variables(numbered)
        if not (self._swaps and self.built and len(numbered) == len(self.variables)):
            return
        variables, training = list(self._stepped().values()), {}
        for key in (key for key in keys if key.startswith(_TAKEN_OUT)):
            position = int(key.removeprefix(_TAKEN_OUT))
            weights = np.array(store[key])
            training[position] = keras.ops.convert_to_tensor(weights, variables[position].dtype)
        self._mode.training, self._mode.swapped_at = training or None, self._calls()
        self._mode.given_at = -1 if training or _IN_TRAINING in keys else self._calls()


# What happens around the methods of a model that has such an optimizer. Keras lets no optimizer
# add a callback, and tells it of nothing but the end of `fit`.


def _find_swapping(holder: Any) -> list[Swapping]:
    """Return those of a model's optimizers that swap, also from inside Keras's own wrappers."""
    if isinstance(holder, Swapping):
        return [holder] if holder._swaps else []
    held = [*vars(holder).values()]
    if isinstance(holder, keras.optimizers.Optimizer):
        held += getattr(holder, "optimizers", ())
    inner = (x for x in held if isinstance(x, keras.optimizers.Optimizer))
    return list({id(x): x for each in inner for x in _find_swapping(each)}.values())


def take_over(model: Any) -> list[Swapping]:
    """Return the model's optimizers. One that resumes an adopted run gets its training weights."""
    optimizers, earlier = _find_swapping(model), ADOPTED.pop(model, None)
    resumes = any(x._mode.resumes and x is not earlier for x in optimizers)
    if earlier is not None and resumes:
        private.sync(model)
        earlier.train()
    return optimizers


def _drive(model: Any, optimizers: Sequence[Swapping]) -> None:
    """Get ready for a step of one of Keras's loops."""
    for optimizer in optimizers:
        optimizer._mode.is_driven = True
        if optimizer._mode.training is not None:
            private.sync(model)
            optimizer._swap_back()


class _Epochs(keras.callbacks.Callback):  # type: ignore[misc]
    """Goes first, so that the other callbacks find the weights to evaluate between epochs."""

    def __init__(self, model: Any, optimizers: Sequence[Swapping]) -> None:
        super().__init__()
        # Not through `self.model`, which on JAX fetches all variables each time that it is read.
        self._fitted, self._optimizers = model, optimizers

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        _drive(self._fitted, self._optimizers)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        _drive(self._fitted, self._optimizers)

    def on_test_begin(self, logs: Any = None) -> None:
        private.sync(self._fitted)
        for optimizer in self._optimizers:
            optimizer.eval()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()


@contextmanager
def _fitting(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    given, optimizers = arguments.get("callbacks"), take_over(model)
    if not optimizers:
        yield
    elif isinstance(given, keras.callbacks.CallbackList):
        given.callbacks.insert(0, ours := _Epochs(model, optimizers))
        try:
            yield
        finally:
            given.callbacks.remove(ours)
    else:
        arguments["callbacks"] = [_Epochs(model, optimizers), *keras.tree.flatten(given or [])]
        yield


@contextmanager
def _training(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    _drive(model, take_over(model))
    yield


@contextmanager
def _swapped(model: Any, optimizers: Sequence[Swapping]) -> Iterator[None]:
    """Hold the weights to evaluate for a while, unless the user's own are there."""
    if optimizers:
        private.sync(model)
    due = [x for x in optimizers if not (x._is_swapped() or x._is_given())]
    try:
        for optimizer in due:
            optimizer.eval()
        yield
    finally:
        for optimizer in due:
            private.sync(model)
            optimizer._swap_back()


def _scoring(model: Any, arguments: dict[str, Any]) -> Any:
    return _swapped(model, _find_swapping(model))


def _saving(model: Any, arguments: dict[str, Any]) -> Any:
    # A loop of the user's own takes its first gradient from the loaded layers as they are.
    return _swapped(model, [x for x in _find_swapping(model) if x._mode.is_driven])


@contextmanager
def _setting(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    for optimizer in _find_swapping(model):  # first, since a file may say more about its weights
        private.sync(model)
        optimizer._mode.given_at = optimizer._calls()
    yield


_AROUND: dict[str, private.Around] = {
    "fit": _fitting,
    "train_on_batch": _training,
    **dict.fromkeys(("evaluate", "test_on_batch", "predict", "predict_on_batch"), _scoring),
    "export": _scoring,
    **dict.fromkeys(("save", "save_weights"), _saving),
    **dict.fromkeys(("set_weights", "load_weights"), _setting),
}
