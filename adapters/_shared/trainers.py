"""Having torch's trainers evaluate, select and save the weights to ship, with no extra call."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from typing import Any

from xpoptim._compat.trainers import TRANSFORMERS, running_trainer


def _ours(optimizers: Iterable[Any]) -> list[Any]:
    """Return those of xpoptim, from inside any wrappers such as Accelerate's and ZeRO's."""
    found = []
    for optimizer in optimizers:
        while optimizer is not None and not hasattr(type(optimizer), "__xpoptim_bind__"):
            optimizer = getattr(optimizer, "optimizer", getattr(optimizer, "optim", None))
        found += [] if optimizer is None else [optimizer]
    return found


def _switch(optimizers: Iterable[Any], mode: str) -> None:
    for optimizer in _ours(optimizers):
        getattr(optimizer, mode)()


class _Made:
    """A base of the callbacks, whose classes exist only once their trainer has been imported."""

    _package: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self._package,)


class _InTransformers(_Made):
    """`Trainer` itself calls `eval` before it evaluates, but not before it saves or ends."""

    hooks: Any = ()  # on the model, which outlast only a run that is interrupted

    def on_train_end(self, *args: Any, **keywords: Any) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def on_step_begin(self, *args: Any, optimizer: Any, **keywords: Any) -> None:
        _switch([optimizer], "train")

    def on_epoch_end(self, *args: Any, optimizer: Any, **keywords: Any) -> None:
        _switch([optimizer], "eval")  # the last call before the best model may be loaded


def _save_model(trainer: Any, *args: Any, **keywords: Any) -> Any:
    _switch([trainer.optimizer], "eval")  # and so it stays, for the state that is saved next
    return type(trainer).save_model(trainer, *args, **keywords)


def _after_an_interruption(trainer: Any) -> None:
    """End the run as it would have ended, before the user saves the model or loads into it."""
    if running_trainer(TRANSFORMERS) is None:
        _switch([trainer.optimizer], "eval")


def join_trainer() -> None:
    """If transformers' `Trainer` is at work, give it the callback. No event precedes a save."""
    if (trainer := running_trainer(TRANSFORMERS)) is None:
        return
    if "save_model" not in vars(trainer):
        trainer.save_model = partial(_save_model, trainer)
    ours = [x for x in trainer.callback_handler.callbacks if isinstance(x, _InTransformers)]
    callback = ours[0] if ours else _new_callback("transformers")
    if not ours:
        trainer.add_callback(callback)
    if not callback.hooks:
        hook, model = _Hook(partial(_after_an_interruption, trainer)), trainer.model
        adders = model.register_state_dict_pre_hook, model.register_load_state_dict_pre_hook
        callback.hooks = [add(hook) for add in adders]


class _Hook:
    """A copy or a pickle of the model gets one that does nothing, and needs no xpoptim."""

    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, ("".format,)


class _InLightning(_Made):
    """Lightning loads this from an entry point. It does nothing to others' optimizers."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if _ours(trainer.optimizers):  # no hook runs before a checkpoint takes the weights
            trainer.save_checkpoint = partial(_save_checkpoint, trainer)

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        _switch(trainer.optimizers, "train")

    def on_train_end(self, trainer: Any, *args: Any) -> None:
        _switch(trainer.optimizers, "eval")

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit":  # or else the optimizers are those of an earlier run
            self.on_train_end(trainer)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.on_train_end(trainer)


def _save_checkpoint(trainer: Any, *args: Any, **keywords: Any) -> None:
    training = [x for x in _ours(trainer.optimizers) if not x._evaluating]
    _switch(training, "eval")
    try:
        type(trainer).save_checkpoint(trainer, *args, **keywords)
    finally:
        _switch(training, "train")


@cache
def _callback_class(package: str) -> type:
    module = import_module(package)
    if package == "transformers":
        bases: tuple[type, ...] = _InTransformers, module.TrainerCallback
    else:
        bases = _InLightning, module.Callback
    return type("EvaluationWeights", bases, {"_package": package})


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


for_lightning = partial(_new_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_new_callback, "pytorch_lightning")
