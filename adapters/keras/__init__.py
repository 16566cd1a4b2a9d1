"""Any optimizer as a Keras 3 optimizer, and Keras's own under their usual names.

They run on JAX, TensorFlow and torch. Import this module before loading a model that uses one.
"""

from types import EllipsisType
from typing import Any

import keras

import xpoptim as xo
from xpoptim import host
from xpoptim._compat import keras as private
from xpoptim._compat import versions
from xpoptim._compat.module_names import name_variables
from xpoptim._util.messages import refuse, type_name
from xpoptim._util.typing import Array, DType, State
from xpoptim.adapters._shared.stand_in import stand_in
from xpoptim.adapters.keras._base import Stepped, decay_factors
from xpoptim.adapters.keras._evaluation import ADOPTED, Swapping
from xpoptim.adapters.keras._named import (
    LOOP_OPTIONS,
    Link,
    Named,
    describe,
    kind_of,
    links,
    state_of,
)
from xpoptim.adapters.keras._wrap import Wrapped
from xpoptim.host import Compensate, arrays
from xpoptim.like import keras as _dialect

__all__ = ["adopt", "wrap"]
__all__ += _dialect.__all__


def wrap(
    opt: xo.Optimizer,
    *,
    state: State | None = None,
    state_dtype: DType = None,
    compensate: Compensate | EllipsisType = ...,
    **options: Any,
) -> keras.optimizers.Optimizer:
    """Return `opt` as an optimizer for `model.compile`.

    A parameter's name is its variable's path, with dots for slashes.

    Args:
        opt: Any optimizer.
        state: A state of `opt` from any backend, to go on from.
        state_dtype, compensate: As in `Optimizer.init`. By default, a `state` keeps its own.
        **options: What every Keras optimizer takes, such as `clipnorm` or `use_ema`. The learning
            rate and the weight decay belong in `opt`.
    """
    for key in options.keys() - set(LOOP_OPTIONS):
        raise TypeError(f"wrap has no argument {key!r}: it takes {', '.join(LOOP_OPTIONS)}")
    state_dtype, compensate, _ = host.choose_storage(state, state_dtype, compensate)
    return Wrapped(opt, state, state_dtype, compensate, **options)


def adopt(model: Any) -> tuple[xo.Optimizer, dict[str, Array], State]:
    """Return a copy of a compiled model's run as `(opt, params, state)`, to step or to save.

    `params` holds the training weights, by their variables' paths with dots for slashes, and
    `xo.save` writes the model's other weights with it. `opt` expects gradients without loss
    scaling.

    Raises:
        ValueError: If the core cannot go on with the run exactly.
    """
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if optimizer is None:
        raise ValueError(
            f"adopt needs a compiled model, found {type_name(model)} with no optimizer"
        )
    kind = type(optimizer)
    # A subclass from elsewhere may compute anything.
    is_known = kind.__module__.startswith(("keras.", "xpoptim.")) and kind_of(optimizer) is not None
    if not (is_known or kind is Wrapped):
        raise ValueError(f"adopt has no rule for {kind.__module__}.{kind.__name__}")
    if not optimizer.built:
        if not model.trainable_variables:  # an optimizer is built only once
            raise ValueError("adopt found no trainable variables: build the model first")
        optimizer.build(model.trainable_variables)
    trained = private.trainables(optimizer)
    variables = dict(zip(name_variables(trained), trained, strict=True))
    refuse(
        "adopt",
        use_ema=optimizer.use_ema,
        gradient_accumulation_steps=optimizer.gradient_accumulation_steps,
        constraint=any(v.constraint is not None for v in variables.values()),
        overwrite_with_gradient=any(map(private.is_overwritten, trained)),
    )
    if kind is Wrapped:
        opt, state = optimizer.current()
    else:
        rate = private.given_rate(optimizer)
        opt = describe(optimizer, float(rate.numpy()) if private.is_variable(rate) else rate)
        state = state_of(optimizer, links(optimizer, {n: i for i, n in enumerate(variables)}))
    if isinstance(optimizer, Stepped):
        undecayed = optimizer._memo.undecayed
    else:
        undecayed = frozenset(n for n, v in variables.items() if not private.decays(optimizer, v))
    params = {name: arrays.copy(x.value, label=x.path) for name, x in variables.items()}
    described = optimizer._describe(params) if kind is Wrapped else {}
    factors = decay_factors(params, undecayed) if undecayed else None
    binding = host.Binding(opt, params, factors=factors, **described)
    opt = binding.to_optimizer(list(params.values()))
    opt = _clipped(opt, optimizer)
    tree = host.flatten(state)
    if kind is not Wrapped:  # Keras's own float16 slots would underflow from here on too
        state = tree.rebuild(list(map(arrays.widen_float16, tree.leaves)))
    state, names = host.Binding(opt, params).copy(list(params.values()), state), list(params)
    if isinstance(optimizer, Swapping):  # the run goes on from its training weights
        state = optimizer._undo_swap(state, lambda i, x: params.update({names[i]: arrays.copy(x)}))
        if optimizer._swaps:
            ADOPTED[model] = optimizer
    return opt, host.with_model(params, model), state


def _clipped(opt: xo.Optimizer, optimizer: Any) -> xo.Optimizer:
    """Put in `opt` the clipping that Keras's base class does before it."""
    if (optimizer.global_clipnorm or 0) > 0:
        return xo.Clipped(opt, optimizer.global_clipnorm)
    for field, limit in (("clip_norm", optimizer.clipnorm), ("clip_value", optimizer.clipvalue)):
        if (limit or 0) > 0:
            if isinstance(optimizer, Wrapped):
                raise ValueError(f"adopt cannot add Keras's clipping to {opt!r}: set its {field}")
            return opt.replace(**{field: limit})
    return opt


class SGD(Named, keras.optimizers.SGD): ...  # type: ignore[misc]


class Adadelta(Named, keras.optimizers.Adadelta): ...  # type: ignore[misc]


class Adafactor(Named, keras.optimizers.Adafactor): ...  # type: ignore[misc]


class Adagrad(Named, keras.optimizers.Adagrad): ...  # type: ignore[misc]


class Adam(Named, keras.optimizers.Adam): ...  # type: ignore[misc]


class AdamW(Named, keras.optimizers.AdamW): ...  # type: ignore[misc]


class Adamax(Named, keras.optimizers.Adamax): ...  # type: ignore[misc]


class Ftrl(Named, keras.optimizers.Ftrl): ...  # type: ignore[misc]


class Lamb(Named, keras.optimizers.Lamb): ...  # type: ignore[misc]


class Lion(Named, keras.optimizers.Lion): ...  # type: ignore[misc]


class Nadam(Named, keras.optimizers.Nadam): ...  # type: ignore[misc]


class RMSprop(Named, keras.optimizers.RMSprop): ...  # type: ignore[misc]


# The oldest releases lack these, and only this one's variables have been compared with ours.
if versions.release(keras.__version__) >= (3, 16):

    class Muon(Named, keras.optimizers.Muon): ...  # type: ignore[misc]

    class ScheduleFreeAdamW(Named, Swapping, keras.optimizers.ScheduleFreeAdamW):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._start_swapping()

        def _links(self) -> dict[str, dict[str, Link]]:
            return links(self, dict(zip(self._stepped(), self._memo.stepped, strict=True)))

        def _state(self) -> State:
            return state_of(self, self._links())

        def _put_state(self, state: State) -> None:
            for name, held in self._links().items():
                held["z"].write(state["slots"][name]["z"])

else:
    __all__ = [name for name in __all__ if name in globals()]


stand_in(__name__, keras.optimizers)
