"""TensorLayer's optimizers, driven by `apply_gradients`, for the variables of any framework.

>>> import numpy as np
>>> from xpoptim.adapters.tensorlayer import Momentum
>>> optimizer, w = Momentum(learning_rate=0.25, momentum=0.5), np.ones(1)
>>> for _ in range(2):
...     optimizer.apply_gradients([(np.ones(1), w)])
>>> w
array([0.375])
"""

import importlib
import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import xpoptim as xo
from xpoptim._compat.tracers import unconverted, untraced
from xpoptim._util.messages import refuse_unknown, type_name
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, DType
from xpoptim.adapters._shared.binder import FromDialect
from xpoptim.adapters._shared.keeper import Keeper
from xpoptim.adapters._shared.settings import as_rate, rate_of
from xpoptim.adapters._shared.store import Rules
from xpoptim.adapters._shared.variables import Variable, refuse_ms_jit, refuse_traces
from xpoptim.host import Compensate, Group, Storage
from xpoptim.like import mindspore_nn
from xpoptim.like import tensorlayer as like

__all__ = ["Optimizer", "wrap"]
__all__ += like.__all__

_Pairs = Iterable[tuple[Any, Variable]]


class _Anywhere(Keeper):
    """What differs inside TensorFlow, as it is without."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        _meet_tensorflow()
        return super().__new__(cls)

    def _current(self) -> Group:
        return self._group

    def _rules(self, **options: Any) -> Rules:
        """Return what to step with now, in a call that has these options."""
        return Rules(self._current())

    def _step(self, variables: list[Variable], grads: list[Any], options: dict[str, Any]) -> None:
        refuse_traces(*variables, *grads)
        self._store.apply(self._rules(**options), variables, grads)

    def _settings_changed(self) -> None:
        pass

    def _steps(self) -> Array:
        return int(self._store.steps)

    def _next_rate(self) -> Any:
        return rate_of(self._current()).at(self._store.steps)


def _meet_tensorflow() -> None:
    """Derive from TensorFlow's class once that is imported: a checkpoint tracks no other object."""
    if sys.modules.get("tensorflow") and len(Optimizer.__bases__) == 1:
        module = importlib.import_module("xpoptim.adapters._shared.tf_optimizer")
        Optimizer.__bases__ = (module.InTensorFlow, _Anywhere)


class Optimizer(_Anywhere):
    """What `wrap` returns, and the base of the named classes.

    State belongs to each variable object for as long as that lives, whatever the order or the
    subset in a call. It is made at the variable's first gradient.
    """

    _cure = " Only {} can be."

    def __init__(
        self, opt: xo.Optimizer, *, state_dtype: DType = None, compensate: Compensate = True
    ) -> None:
        self._keep(opt, Storage(state_dtype, compensate))

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in super().__getstate__().items() if not k.startswith("_self_")}

    def _settable(self) -> Sequence[str]:
        return ["learning_rate", *vars(self).get("_arguments", ())]

    def _set_rate(self, rate: xo.Scalar) -> None:
        self._group.update(lr=rate)

    @property
    def learning_rate(self) -> Any:
        """The rate of the next step. It can be set to a number or a schedule."""
        return self._next_rate()

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._set_rate(_as_rate(value))
        self._settings_changed()

    lr = learn_rate = learning_rate  # TensorLayerX's name, and TensorLayer 3's on MindSpore

    @property
    def iterations(self) -> Any:
        """The number of steps taken: an int, or inside `tf.function` a tensor."""
        return self._steps()

    @unconverted
    def apply_gradients(self, grads_and_vars: _Pairs) -> None:
        """Take one step, in place. A variable whose gradient is None is skipped.

        Raises:
            TypeError, ValueError: For bad input, before anything is changed.
        """
        untraced(self._in_python, grads_and_vars, {})

    @property
    def _in_python(self) -> Callable[..., None]:
        """`_apply`, unless it is MindSpore's compiler that asks, which would fail to parse it."""
        if "mindspore" in sys.modules and sys._getframe(1).f_code.co_name != "apply_gradients":
            return refuse_ms_jit
        return self._apply

    def _apply(self, pairs: _Pairs, options: dict[str, Any]) -> None:
        _meet_tensorflow()
        grads, variables = _unzipped(pairs)
        self._step(variables, grads, options)

    def gradient(
        self,
        loss: Any,
        weights: Iterable[Any],
        return_grad: bool = True,
        grad_clip: Callable[[list[Any]], Any] | None = None,
    ) -> list[Any] | None:
        """Run the backward pass of torch or Paddle, and return the gradients of `weights` alone.

        `grad_clip` is called on the weights, as TensorLayerX's clipping objects are on torch.
        """
        library = next((x for x in ("torch", "paddle") if is_a(loss, f"{x}.Tensor")), None)
        if library is None:
            raise TypeError(f"gradient needs a torch loss or a Paddle one, found {type_name(loss)}")
        if is_a(weights, tensor := f"{library}.Tensor"):  # whose rows have no gradients
            raise TypeError("weights must be a list of tensors, found one tensor")
        weights = list(weights)
        if not weights:
            raise ValueError("weights is empty, or an iterator that is already exhausted")
        for weight in weights:
            if not is_a(weight, tensor):
                raise TypeError(f"gradient needs {library} weights, found {type_name(weight)}")
            if not (weight.is_leaf or getattr(weight, "retains_grad", False)):
                raise ValueError("a weight is computed from another tensor, so it gets no gradient")
        for weight in weights:
            if library == "torch":
                weight.grad = None
            else:
                weight.clear_gradient(set_to_zero=False)
        loss.backward()
        if grad_clip is not None:
            grad_clip(weights)
        return [weight.grad for weight in weights] if return_grad else None

    def __repr__(self) -> str:
        return f"<tensorlayer optimizer {self._current().opt!r}>"


def _as_rate(value: Any) -> xo.Scalar:
    if is_a(value, "tensorflow.Tensor") and not hasattr(value, "numpy"):
        raise TypeError(
            "a learning rate cannot be set from inside tf.function: give the optimizer a "
            "tf.Variable, and assign to that"
        )
    return as_rate(mindspore_nn._rate(value))


def _unzipped(grads_and_vars: _Pairs) -> tuple[list[Any], list[Variable]]:
    if not isinstance(grads_and_vars, Iterable):
        raise TypeError(f"grads_and_vars must be iterable, found {type_name(grads_and_vars)}")
    grads, variables, pair = [], [], None
    for pair in grads_and_vars:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"expected a (gradient, variable) pair, found {reprlib.repr(pair)}")
        if pair[1] is None:
            raise ValueError("a variable is None: are the (gradient, variable) pairs swapped?")
        if pair[0] is not None:
            grads.append(pair[0])
            variables.append(pair[1])
    if pair is None:
        raise ValueError("grads_and_vars is empty, or an iterator that is already exhausted")
    return grads, variables


def wrap(
    opt: xo.Optimizer, *, state_dtype: DType = None, compensate: Compensate = True
) -> Optimizer:
    """Put `opt` behind `apply_gradients`. The options are those of `opt.init`.

    `Groups` sees each variable's own `name` (`path` in Keras), and "" for one that has none.
    """
    return Optimizer(opt, state_dtype=state_dtype, compensate=compensate)


class _Named(FromDialect, Optimizer):
    """A class made from a dialect function. Its arguments are attributes that can be set."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        storage = self._take_storage(keywords)
        keywords = like._respelled(self._dialect.function, keywords)
        self._arguments = self._given_arguments(args, keywords)
        self._rate: xo.Scalar = None  # a rate that was set later overrides the arguments
        self._keep(self._group.opt, storage)

    @cached_property
    def _group(self) -> Group:
        return self._new_group({})

    def _new_group(self, changes: dict[str, Any]) -> Group:
        return Group(self._make, self._arguments | {"lr": self._rate} | changes)

    @classmethod
    def _make(cls, lr: xo.Scalar, **arguments: Any) -> xo.Optimizer:
        if "learning_rate" in arguments:
            arguments["learning_rate"] = _as_rate(arguments["learning_rate"])
        opt: xo.Optimizer = cls._dialect.function(**arguments)
        return opt if lr is None else opt.replace(lr=lr)

    def _set_rate(self, rate: xo.Scalar) -> None:
        super()._set_rate(rate)
        self._rate = rate

    def _argument_for(self, name: str) -> str | None:
        if name.startswith("_") or hasattr(type(self), name):
            return None
        own = vars(self).get("_arguments", ())
        return next((key for key in own if name in (key, *like._SYNONYMS.get(key, ()))), None)

    def __getattr__(self, name: str) -> Any:
        if (key := self._argument_for(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self._arguments[key]

    def __setattr__(self, name: str, value: Any) -> None:
        if (key := self._argument_for(name)) is None:
            super().__setattr__(name, value)
        else:
            self._group.update(**{key: value})
            self._arguments = self._arguments | {key: value}  # a shallow copy shares the old dict
            self._settings_changed()


class Adadelta(_Named, dialect=like.Adadelta): ...


class Adagrad(_Named, dialect=like.Adagrad): ...


class Adam(_Named, dialect=like.Adam): ...


class Adamax(_Named, dialect=like.Adamax): ...


class Ftrl(_Named, dialect=like.Ftrl): ...


class Nadam(_Named, dialect=like.Nadam): ...


class RMSprop(_Named, dialect=like.RMSprop): ...


class SGD(_Named, dialect=like.SGD): ...


class Lamb(_Named, dialect=like.Lamb): ...


class Momentum(_Named, dialect=like.Momentum):
    @unconverted
    def apply_gradients(self, grads_and_vars: _Pairs, **options: Any) -> None:
        """Take one step. `use_nesterov`, `weight_decay` and `loss_scale` hold for this step."""
        refuse_unknown("apply_gradients", options, ("use_nesterov", "weight_decay", "loss_scale"))
        untraced(self._in_python, grads_and_vars, options)

    def _rules(self, **options: Any) -> Rules:
        return Rules(self._new_group(options)) if options else super()._rules()


def _described(optimizer: Any) -> xo.Optimizer:
    """Return the dialect's optimizer with the settings that one of `mindspore.nn` has."""
    name, kind = type_name(optimizer), type(optimizer).__name__
    if kind != "Momentum" or not name.startswith("mindspore.") or optimizer.is_group:
        raise TypeError(
            f"of MindSpore's own optimizers, LARS takes only nn.Momentum without groups, found "
            f"{name}: use a class of this module, or xo.like.mindspore_nn"
        )
    return mindspore_nn.Momentum(
        as_rate(optimizer.learning_rate),
        float(optimizer.momentum),
        as_rate(optimizer.weight_decay),
        optimizer.loss_scale,
        optimizer.use_nesterov,
    )


class LARS(_Named, dialect=like.LARS):
    """Scales each gradient by a trust ratio, in front of another optimizer of this module.

    It follows the settings of that optimizer and takes over its weight decay, but has its own
    state. `lars_filter` gets an object with a variable's `name`, `shape` and `ndim`. Those that
    it refuses get neither scaling nor decay: by default, names with `LayerNorm` or `bias` in them.
    """

    @classmethod
    def _make(cls, lr: xo.Scalar, **arguments: Any) -> xo.Optimizer:
        inner = arguments["optimizer"]
        around = inner._current().opt if isinstance(inner, Optimizer) else inner
        around = _described(inner) if is_a(inner, "mindspore.nn.Optimizer") else around
        return super()._make(lr, **arguments | {"optimizer": around})

    def _current(self) -> Group:
        if isinstance(inner := self._arguments["optimizer"], Optimizer):
            self._group.update(optimizer=inner._current().opt)
        return self._group

    def _set_rate(self, rate: xo.Scalar) -> None:
        if isinstance(inner := self._arguments["optimizer"], Optimizer):
            inner._set_rate(rate)
        else:
            super()._set_rate(rate)
