"""TVM's optimizers: a pure function, and a tuple of state that the caller carries.

Given Relax variables, the function is a Relax function. Given arrays, it is a Python one.

>>> import numpy as np
>>> from xpoptim.adapters.tvm import MomentumSGD
>>> params = (np.ones(1),)
>>> optimizer = MomentumSGD(lr=0.25, momentum=0.5).init(params)
>>> optimizer.get_function()(params, (np.ones(1),), optimizer.state)
((array([0.75]),), (array(1), array([1.])))
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self, TypeAlias

import numpy as np

import xpoptim as xo
from xpoptim import host
from xpoptim._util.dtypes import FLOATS, working
from xpoptim._util.messages import type_name
from xpoptim._util.objects import is_a
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array, DType, State, Tree
from xpoptim.adapters._shared.attributes import Watchful
from xpoptim.adapters._shared.binder import FromDialect, refuse_residual
from xpoptim.host import WINDOWS, Binding, Compensate, Group, Storage, flatten
from xpoptim.host.arrays import cast, holds, library, namespace, spec
from xpoptim.like import tvm as like

__all__ = ["SGD", "Adam", "MomentumSGD", "Optimizer", "wrap"]

_Tuple: TypeAlias = tuple[Array, ...]
_RELAX = "xpoptim.adapters._shared.relax"
_NO_ROOM = "TVM's layout of the state has no room for"


@stored("TVMLeaves")
@dataclass(frozen=True)
class _Leaves:
    """The binding's own list of arrays.

    Attributes:
        skeleton: The state but for its step, with None for each array.
    """

    skeleton: Tree

    def for_binding(self, state: _Tuple) -> Sequence[Array]:
        return state

    def for_caller(self, arrays: Sequence[Array], old: _Tuple) -> _Tuple:
        return tuple(arrays)


@stored("TVMSlots")
@dataclass(frozen=True)
class _BySlot:
    """TVM's own: `num_steps`, the running products of the betas, then each slot for all parameters.

    The rule corrects its bias from `num_steps`. The products are kept for those who read them.
    """

    rule: xo.Optimizer
    size: int
    slots: tuple[str, ...]
    betas: tuple[str, ...]

    @property
    def skeleton(self) -> Tree:
        return {
            "slots": {str(i): dict.fromkeys(self.slots) for i in range(self.size)},
            "counts": None,
        }

    def for_binding(self, state: _Tuple) -> Sequence[Array]:
        columns = state[1 + len(self.betas) :]
        counts = namespace(state[0]).broadcast_to(state[0], (self.size,))
        return [state[0], *(x for i in range(self.size) for x in columns[i :: self.size]), counts]

    def for_caller(self, arrays: Sequence[Array], old: _Tuple) -> _Tuple:
        products = []
        for key, product in zip(self.betas, old[1:], strict=False):
            dtype, beta = spec(product)[0], Group(self.rule).settings[key].at(old[0])
            products.append(cast(cast(product, working(dtype)) * beta, dtype))
        return (arrays[0], *products, *self.columns(arrays))

    def columns(self, arrays: Sequence[Array]) -> list[Array]:
        width = len(self.slots)
        return [x for slot in range(width) for x in arrays[1 + slot : -1 : width]]


_Layout: TypeAlias = _Leaves | _BySlot


@stored("TVMFunction")
@dataclass(frozen=True, eq=False)
class _Function:
    opt: xo.Optimizer
    layout: _Layout
    shapes: tuple[tuple[int, ...], ...]
    state_size: int
    compensate: Compensate = False  # None rounds at random with no seed in the state

    def __call__(self, params: Any, gradients: Any, optim_states: _Tuple) -> tuple[Any, _Tuple]:
        weights, old = self._list_arrays(params, optim_states)
        grads = _sized(gradients, "gradients", len(self.shapes))
        for position, (weight, shape) in enumerate(zip(weights, self.shapes, strict=True)):
            if tuple(weight.shape) != shape:
                raise ValueError(f"params[{position}] has shape {weight.shape}, expected {shape}")
        if isinstance(self.layout, _BySlot) and any(grad is None for grad in grads):
            raise TypeError("a gradient is None, but TVM's state has one count for all parameters")
        stepped, arrays = self.bind(weights).step_flat(weights, grads, self.layout.for_binding(old))
        return _as_given(params, stepped), self.layout.for_caller(arrays, old)

    def eval_params(self, params: Any, optim_states: Any) -> Any:
        weights, old = self._list_arrays(params, optim_states)
        state = self.bind(weights).export(self.layout.for_binding(old))
        return _as_given(params, self.opt.eval_params(weights, state))

    def _list_arrays(self, params: Any, optim_states: Any) -> tuple[list[Array], _Tuple]:
        weights = _arrays(params, "params", len(self.shapes))
        return weights, tuple(_arrays(optim_states, "optim_states", self.state_size))

    def bind(self, weights: list[Array]) -> Binding:
        binding = Binding(self.opt, weights, storage=Storage(None, self.compensate), mode="pure")
        binding.refresh(weights)
        binding.borrow({"step": None, **self.layout.skeleton})
        return binding


def _as_given(params: Any, arrays: Sequence[Array]) -> Any:
    kind = list if isinstance(params, list) else tuple
    return kind(arrays) if isinstance(params, list | tuple) else arrays[0]


def _sized(items: Any, label: str, size: int | None) -> list[Any]:
    listed = list(items) if isinstance(items, list | tuple) else [items]
    if size is not None and len(listed) != size:
        raise ValueError(f"{label} must hold {size} arrays, found {len(listed)}")
    return listed


def _arrays(items: Any, label: str, size: int | None = None) -> list[Array]:
    listed = _sized(items, label, size)
    for item in listed:
        if library(item) is None:
            hint = ": np.from_dlpack views a TVM tensor as one" * type_name(item).startswith("tvm")
            raise TypeError(
                f"{label} must be an array or a list of them, found {type_name(item)}{hint}"
            )
    return listed


class Optimizer(Watchful):
    """What `wrap` returns, and the base of the named classes.

    Attributes:
        state: The initial state, whose first item is `num_steps`. None before `init`.
        param_list: The Relax variables that `init` was given, or None.
        dtype: That of the first of them, or None.
    """

    param_list: list[Any] | None = None
    dtype: Any = None
    _cure = " Make a new optimizer, whose function goes on with the same state."

    def __init__(
        self, opt: xo.Optimizer, *, state_dtype: DType = None, compensate: Compensate = True
    ) -> None:
        self._opt = Group(opt).opt
        self._precision = Storage(state_dtype, compensate)
        self._function: _Function | None = None
        self.state: _Tuple | None = None

    def __getattr__(self, name: str) -> Any:
        """Read a hyperparameter."""
        setting = None if name.startswith("_") else Group(self._opt).settings.get(name)
        if setting is None or not setting.is_shared:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return setting.value

    def __xpoptim_bind__(self, params: Tree) -> tuple[Binding, list[Array]]:
        model = host.Model.of(params)
        return Binding(
            self._opt, model.by_name(), storage=self._precision, mode="pure"
        ), model.params

    @property
    def name(self) -> str:
        """The name of the Relax function."""
        return type(self if isinstance(self, _Named) else self._opt).__name__

    def init(self, params: Array | Sequence[Array]) -> Self:
        """Set `state` for an array or a Relax variable, or a list of them. Return `self`."""
        listed = _sized(params, "params", None)
        if not any(is_a(x, "tvm.relax.Var") for x in listed):
            self._init(_arrays(listed, "params"))
            self.param_list = self.dtype = None
            return self
        relax = import_module(_RELAX)
        ones, zeros = (self._init(relax.filled(listed, value)) for value in (1, 0))
        if self._function.compensate is None:  # type: ignore[union-attr]
            # Relax cannot take a float's bits for an integer.
            self._function = replace(self._function, compensate=False)  # type: ignore[type-var]
        self._from_weights = [i for i, x in enumerate(zeros) if not np.array_equal(x, ones[i])]
        self.state, self.param_list, self.dtype = relax.tensors(zeros), listed, listed[0].ty.dtype
        return self

    def _init(self, arrays: list[Array]) -> _Tuple:
        if not arrays:
            raise ValueError("params is empty")
        if len(set(map(id, arrays))) < len(arrays):
            raise ValueError("params lists one array twice")
        specs = list(map(spec, arrays))
        for position, (dtype, _) in enumerate(specs):
            if dtype not in FLOATS:
                raise ValueError(f"params[{position}] is {dtype}, expected a floating dtype")
        state = self._new_state(arrays)
        layout, rest = self._lay_out(arrays, state)
        step = state["step"]  # TVM's is int64, which some libraries lack
        self.state = (cast(step, "int64") if holds(step, "float64") else step, *rest)
        shapes = tuple(shape for _, shape in specs)
        compensate = self._precision.compensate
        self._function = _Function(self._opt, layout, shapes, len(self.state), compensate)
        return self.state

    def _new_state(self, params: list[Array]) -> State:
        state_dtype, compensate, _ = self._precision.resolve(params[0])
        # With None, the function rounds at random, and the state gets no seed.
        return self._opt.init(params, state_dtype=state_dtype, compensate=compensate or False)

    def _lay_out(self, params: list[Array], state: State) -> tuple[_Layout, Sequence[Array]]:
        tree = flatten({key: value for key, value in state.items() if key not in ("step", WINDOWS)})
        return _Leaves(tree.rebuild([None] * len(tree.leaves))), tree.leaves

    def eval_params(self, params: Any, optim_states: _Tuple) -> Any:
        """Return the weights to evaluate and ship, as `xo.Optimizer.eval_params` does."""
        if (function := self._function) is None:
            raise RuntimeError("call init(params) before eval_params()")
        if self.param_list is not None:  # so these are TVM's tensors
            arrays = ([x.numpy() for x in items] for items in (params, optim_states))
            return import_module(_RELAX).tensors(function.eval_params(*arrays))
        return function.eval_params(params, optim_states)

    def get_function(self) -> Callable[[Any, Any, Any], tuple[Any, _Tuple]]:
        """Return the pure function `(params, gradients, state) -> (params, state)`."""
        if self._function is None:
            raise RuntimeError("call init(params) before get_function()")
        if self.param_list is None:
            return self._function
        return import_module(_RELAX).function(self.name, self._traced, self.param_list, self.state)  # type: ignore[no-any-return]

    def _traced(self, params: list[Array], grads: list[Array], state: list[Array]) -> Any:
        """Take a step. The first fills the slots that start from weights that `init` never saw."""
        assert self._function is not None
        if self._from_weights:
            fresh = self._lay_out(params, self._new_state(params))[1]
            where = namespace(state[0]).where
            for i in self._from_weights:
                state[i] = where(state[0] == 0, fresh[i - 1], state[i])
        return self._function(params, grads, tuple(state))


def wrap(
    opt: xo.Optimizer, *, state_dtype: DType = None, compensate: Compensate = True
) -> Optimizer:
    """Put `opt` behind `init` and `get_function`. The options are those of `opt.init`.

    `Groups` sees the names "0", "1" and so on. After `num_steps`, the state's layout is private.
    """
    return Optimizer(opt, state_dtype=state_dtype, compensate=compensate)


class _Named(FromDialect, Optimizer):
    """A class made from a dialect function, with TVM's layout of the state."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        storage = self._take_storage(keywords)
        refuse_residual(storage.compensate, f"{_NO_ROOM} a residual or a seed. Use wrap")
        super().__init__(self._dialect.function(**self._given_arguments(args, keywords)))
        self._precision = storage

    def _lay_out(self, params: list[Array], state: State) -> tuple[_Layout, Sequence[Array]]:
        if self._precision.resolve(params[0]).state_dtype == "int8":
            raise ValueError(f"{_NO_ROOM} 8-bit slots: use wrap")
        if len(dtypes := {spec(param)[0] for param in params}) > 1:
            raise ValueError(f"params must all have one dtype, found {sorted(dtypes)}")
        betas = tuple(key for key in ("beta1", "beta2") if key in Group(self._opt).settings)
        layout = _BySlot(self._opt, len(params), tuple(state["slots"]["0"]), betas)
        columns = layout.columns(flatten(state).leaves)
        xp = namespace(params[0])
        ones = [xp.ones_like(xp.sum(columns[0]), dtype=columns[0].dtype) for _ in betas]
        return layout, [*ones, *columns]


class SGD(_Named, dialect=like.SGD): ...


class MomentumSGD(_Named, dialect=like.MomentumSGD): ...


class Adam(_Named, dialect=like.Adam): ...
