"""Optimizers that treat each array on its own."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import KW_ONLY
from functools import cached_property
from operator import is_
from typing import Any, ClassVar, TypeGuard

import numpy as np

from xpoptim._compat.tracers import untraced
from xpoptim._core.clips import Clip
from xpoptim._core.complex import stepper_for, viewed
from xpoptim._core.evaluation import evaluated
from xpoptim._core.fingerprint import is_ours
from xpoptim._core.optimizer import Optimizer, changed, map_rules
from xpoptim._core.shortcuts import find_shortcut, take_shortcut
from xpoptim._core.stepper import Arrays, RuleStepper
from xpoptim._core.template import Template
from xpoptim._ir.encoding import rule_slots
from xpoptim._state.layout import Record, pack, unpack
from xpoptim._state.meanings import would_misread
from xpoptim._state.model import Model
from xpoptim._state.schema import Schema, schema
from xpoptim._state.storage import USUAL, Compensate, Storage
from xpoptim._util.cache import Cache
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, DType, Namespace, Shape, Slots, State, Tree

_TERMS = frozenset({"weight_decay", "maximize", "grad_scale", "clip_norm", "clip_value"})


class PerArray(Optimizer):
    """An optimizer that comes down to one rule per parameter, which the engine then runs."""

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list["Rule | None"]:
        """Return each parameter's rule, or None where it is frozen.

        Args:
            clipping: Have the rules themselves do what `_clips` would.
        """
        raise NotImplementedError

    @cached_property
    def _made(self) -> Cache:
        return Cache()

    def _derived(
        self, rules: Sequence["Rule | None"], make: Callable[..., "Rule"], *args: Hashable
    ) -> list["Rule | None"]:
        """Return `make(rule, *args)` for each rule: the same object as at the last step."""

        def derive(rule: Rule) -> Rule:  # the cache holds the rule, so that its id stays its own
            return self._made.get((id(rule), *args), lambda: (rule, make(rule, *args)))[1]

        distinct = dict(zip(map(id, rules), rules, strict=True))
        new = {key: None if rule is None else derive(rule) for key, rule in distinct.items()}
        return list(map(new.__getitem__, map(id, rules)))

    def _scoped(self, rules: Sequence["Rule | None"], label: Hashable) -> list["Rule | None"]:
        """Keep the norms that these rules take apart from those of rules with another label."""
        return self._derived(rules, _in_scope, label)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        """Return the norms by which gradients are clipped together, the outermost first."""
        return []

    @cached_property
    def _may_clip(self) -> bool:
        """Whether its steps may depend on which parameters it is given together."""
        return any(x._clips_together or x._takes_any_change() for x in self._walk())

    def _shown(self, norm: Any, params: Tree) -> State:
        """Return what a step that clipped by this norm adds to the state."""
        return {}

    def _watcher(self) -> "Rule | None":
        """Return what keeps the time of its wrappers for a frozen parameter, and never moves it."""
        return None

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        """Raise if this optimizer was evidently written for another whole model."""

    def _steps_itself(self) -> bool:
        return type(self).step is not PerArray.step

    def _has_eval_weights(self) -> bool:
        return self._takes_any_change() or any(x._has_eval_weights() for x in self._inner())

    def _stepper(self, names: Sequence[str], params: Arrays, storage: Storage) -> RuleStepper:
        stepper = stepper_for(names, params, storage)
        stepper.assign(self, params)
        return stepper

    def init(
        self,
        params: Tree,
        *,
        state: State | None = None,
        state_dtype: DType = None,
        compensate: Compensate = True,
    ) -> State:
        model = Model.of(params)
        self._check_model(model.names, model.params)
        storage = Storage(state_dtype, compensate).in_state(model.params)
        stepper = self._stepper(model.names, model.params, storage)
        rules = self._assign(model.names, model.params)
        if state is None:
            refuse_kernels(model.names, model.params, rules)
        else:
            state = _restart_records(state, model, rules)
        return self._with_norm(
            stepper.hand_out(stepper.init(model.params, state, recycle=True)), params
        )

    def _with_norm(self, state: State, params: Tree) -> State:
        """Give a new state the place for a norm that is to be kept, or raise if none can be."""
        shown = self._shown(0.0, params)
        if not shown and self._in_engine and any(map(_keeps_norm, self._walk())):
            raise ValueError(
                "keep_norm needs the one norm of all gradients, so its Clipped cannot be inside "
                "Groups or another Clipped. xo.Monitored keeps the norm of each parameter"
            )
        return state | shown

    def step(
        self, params: Tree, grads: Tree, state: State, *, inplace: bool = False
    ) -> tuple[Tree, State]:
        return untraced(_step, self, params, grads, state, inplace)

    def eval_params(self, params: Tree, state: State) -> Tree:
        model = Model.of(params)
        rules, (step, records) = self._assign(model.names, model.params), unpack(state)
        step = state["step"] if type(state["step"]) is not int else np.array(step)
        if (watcher := self._watcher()) is not None:
            kept = (
                name in records and watcher._template.has_wide_slots(records[name])
                for name in model.names
            )
            rules = [
                watcher if rule is None and is_kept else rule
                for rule, is_kept in zip(rules, kept, strict=True)
            ]
        new = [
            evaluated(rule, name, param, records.get(name), step)
            if rule is not None and rule._has_eval_weights()
            else param
            for name, param, rule in zip(model.names, model.params, rules, strict=True)
        ]
        return params if all(map(is_, new, model.params)) else model.rebuild(new)


def _restart_records(state: State, model: Model, rules: Sequence["Rule | None"]) -> State:
    """Return `state` with no slots and no count wherever a rule lacks a moment, or misreads it.

    A parameter has one count, by which a rule corrects all its moments for starting at zero. So
    they can only start together. A wrapper's slots and the `late_slots` may start at any count.
    """
    step, records = unpack(state)
    restarted = {}
    for name, param, rule in zip(model.names, model.params, rules, strict=True):
        if rule is None or name not in records:
            continue
        wanted = slots_of(rule, name, param).slots.keys()
        built_in = (x for x in innermost_rules(rule) if is_ours(type(x)))
        if any(would_misread(x, records[name].slots, wanted) for x in built_in):
            restarted[name] = Record(0, {}, records[name].residual)
        lacking = wanted - rule_slots(records[name].slots)
        for inner in _innermost_with_layouts(rule) if lacking else ():
            if (lacking - set(inner.late_slots)) & slots_of(inner, name, param).slots.keys():
                restarted[name] = Record(0, {}, records[name].residual)
    return {**state, **pack(step, records | restarted)} if restarted else state


def needs_layout(rule: Any, shape: Shape) -> bool:
    """Tell whether a rule, or one inside it, has yet to be told what such an array's axes count."""
    if rule is None or getattr(rule, "_names_axes", False):
        return False
    is_own = isinstance(rule, Rule) and rule._needs_layout(shape)
    return is_own or any(needs_layout(inner, shape) for inner in rule._inner())


def refuse_kernels(names: Sequence[str], params: Sequence[Array], rules: Sequence[Any]) -> None:
    """Raise where a rule would take for (out, in) what is, by its name, stored as (in, out)."""
    for name, param, rule in zip(names, params, rules, strict=True):
        shape = tuple(getattr(param, "shape", ()))
        if name.endswith("kernel") and len(shape) == 2 and needs_layout(rule, shape):
            raise ValueError(
                f"{parameter(name)} is named like a matrix of (in, out), but {rule!r} takes it for "
                "(out, in). Use xo.for_model(params, opt), or say which it is with "
                "xo.Layout(opt, outputs=-1) or xo.Layout(opt, outputs=0)"
            )


def innermost_rules(rule: "Rule") -> list["Rule"]:
    """Return the rules in `rule` that wrap no other, which may be itself."""
    return [x for x in rule._walk() if isinstance(x, Rule) and not any(x._inner())]


def _innermost_with_layouts(rule: Any) -> list["Rule"]:
    """Do the same, but leave each in its `Layout`, without which it would have other slots."""
    for layout in (x for x in rule._walk() if getattr(x, "_names_axes", False)):
        inside = _innermost_with_layouts(layout.inner)
        return [layout._with({"inner": inner}) for inner in inside]
    return innermost_rules(rule)


def _in_scope(rule: "Rule", label: Hashable) -> "Rule":
    def relabelled(member: Any, changes: Mapping[str, Any]) -> Any:
        copy = member._with(changes)
        return copy._within((label, *copy._sum_scope)) if _is_scoped(copy) else copy

    if not any(map(_is_scoped, rule._walk())):
        return rule
    return map_rules(rule, lambda _: {}, relabelled)


def _keeps_norm(member: Optimizer) -> bool:
    return member._clips_together and member._is_on("keep_norm")


def _is_scoped(member: Optimizer) -> bool:
    return "_sum_scope" in vars(member)


def _step(
    opt: PerArray, params: Tree, grads: Tree, state: State, inplace: bool
) -> tuple[Tree, State]:
    model = Model.of(params)
    if isinstance(opt, Rule):
        done = take_shortcut(opt._template, model, grads, state, inplace)
        if done is not None:
            return done
    stepper, mode = opt._stepper(model.names, model.params, USUAL), "inplace" if inplace else "pure"
    new, after = stepper.step_state(model.params, model.gradients(grads), state, mode)  # type: ignore[arg-type]
    if after is not state:
        if isinstance(opt, Rule):
            find_shortcut(stepper, model, grads, state, after, inplace)
        params, state = model.rebuild(new), {**state, **after}
    if shown := opt._shown(stepper.grad_norm, params):
        state = state if inplace else dict(state)
        state.update(shown)
    return params, state


def is_made_of_rules(opt: Optimizer) -> TypeGuard[PerArray]:
    """Tell whether each parameter has a rule, and the state the usual layout."""
    return all(isinstance(member, PerArray) for member in opt._walk())


def is_per_array(opt: Optimizer) -> TypeGuard[PerArray]:
    """Tell whether the engine can run all of `opt`. If not, only its `init` and `step` can."""
    return opt._in_engine


def rules_of(opt: Optimizer, params: Mapping[str, Array]) -> dict[str, "Rule"] | None:
    """Return the rule of each parameter that is not frozen, or None for a whole-model method."""
    if not is_made_of_rules(opt):
        return None
    rules = opt._assign(tuple(params), list(params.values()))
    return {name: rule for name, rule in zip(params, rules, strict=True) if rule is not None}


def slots_of(rule: "Rule", name: str, param: Array, step: int = 0) -> Schema:
    """Describe the slots that `rule` keeps for `param`, if possible without allocating them."""
    rule, param = viewed(rule, name, param)
    return schema(rule._template.at(step), name, param)


class Rule(PerArray):
    """An optimizer written for one array, against the Array API standard.

    Declare the hyperparameters, `slots` and `update`. Backends, fused kernels, schedules, groups
    and adapters follow from those. Fields annotated `Scalar` are run-time inputs; others are
    static, and a rule may branch on them, on `is None` and on shapes.

    Args:
        lazy: With a `RowSparse` gradient, leave the rows that it does not list alone.

    >>> import numpy as np, xpoptim as xo
    >>> class SignMomentum(xo.Rule):
    ...     lr: xo.Scalar = 1e-3
    ...     beta: xo.Scalar = 0.9
    ...
    ...     def slots(self, xp, param):
    ...         return {"m": xp.zeros_like(param)}
    ...
    ...     def update(self, xp, param, grad, t, m):
    ...         m = self.beta * m + (1 - self.beta) * grad
    ...         return -self.lr * xp.sign(m), {"m": m}
    >>> opt, w = SignMomentum(0.5), np.ones(2)
    >>> opt.step(w, np.array([3.0, -0.1]), opt.init(w))[0]
    array([0.5, 1.5])
    """

    _: KW_ONLY
    lazy: bool = False

    shared_slots: ClassVar[tuple[str, ...]] = ()
    """The 0-d slots that all parameters with a rule of this class have in common."""

    wide_slots: ClassVar[tuple[str, ...]] = ()
    """The slots that `state_dtype` must not narrow, such as those that hold weights."""

    slot_encodings: ClassVar[Mapping[str, str]] = {}
    """The encoding of some slots in 8 bits: "float", which the others get, or "linear"."""

    late_slots: ClassVar[tuple[str, ...]] = ()
    """The slots that may start in the middle of a run, since `t` corrects no bias of theirs."""

    _is_rule: ClassVar[bool] = True
    _is_resolved: ClassVar[bool] = True  # `update` sees numbers in place of schedules
    _complex_modes: ClassVar[tuple[str, ...]] = ("pairs",)  # those that mean something for it

    def slots(self, xp: Namespace, param: Array) -> Slots:
        """Return the initial state of one parameter, by name. The default is no state."""
        return {}

    def update(
        self, xp: Namespace, param: Array, grad: Array, t: Array, *args: Any, **slots: Any
    ) -> tuple[Array, Slots]:
        """Return the change to add to `param`, and the new slots. Modify no argument.

        Args:
            xp: The Array API namespace to compute with.
            param: The parameter, in float32 or float64. A complex one has a last axis of 2.
            grad: Its gradient, of the same shape and dtype.
            t: This parameter's count of updates, from 1, as a 0-d floating value.
            **slots: What `slots` or the last update returned.
        """
        raise TypeError(f"{type(self).__name__} does not define update")

    def eval_param(self, xp: Namespace, param: Array, t: Array, *args: Any, **slots: Any) -> Array:
        """Return the weights to evaluate after `t` updates, which may be 0.

        The default is `param` itself, or what an inner rule makes of it with its own slots.
        """
        inner: list[Any] = list(self._inner())
        if not any(rule._has_eval_weights() for rule in inner):
            return param
        names = inner[0].slots(xp, param).keys()
        if len(inner) > 1 or not names <= slots.keys():
            raise TypeError(
                f"{type(self).__name__} holds a rule that has weights of its own to evaluate, "
                "but not just one rule with its slots under their own names: define eval_param"
            )
        return inner[0].eval_param(xp, param, t, **{name: slots[name] for name in names})

    @property
    def _names_own_axes(self) -> bool:
        """Whether its fields say which axes are the outputs, as a `Layout` would."""
        return False

    def _needs_layout(self, shape: Shape) -> bool:
        """Tell whether it must be told what such an array's axes count, to step it rightly."""
        return False

    def _has_eval_weights(self) -> bool:
        return type(self).eval_param is not Rule.eval_param or super()._has_eval_weights()

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list["Rule | None"]:
        return [self] * len(names)

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        """A term goes where it is on already, or else to the wrapper, so that it acts once."""
        own = super()._own(changes, unclaimed)
        if _TERMS.isdisjoint(own) or len(members := list(self._walk())) == 1:
            return own
        inward = dict(changes)
        for key in _TERMS.intersection(own):
            if not any(member._is_on(key) for member in members[1:]):
                del inward[key]
            elif not self._is_on(key):
                del own[key]
        return changed(self._values(), inward, unclaimed) | own

    @cached_property
    def _template(self) -> Template:
        return Template(self)


def bias_correction(xp: Namespace, beta: Array, t: Array) -> Array:
    """Return 1 − βᵗ, accurately even for β near 1 on a backend that has only float32.

    Rounding β to float32 first would cost 1% at β = 0.999999. Inside `update`, the logarithm of
    a concrete β is taken in float64 on the host, and survives the rounding.

    >>> import numpy as np
    >>> round(float(bias_correction(np, 0.9, 2.0)), 12)
    0.19
    """
    if isinstance(beta, int | float):
        log_beta = math.log(beta) if beta else -math.inf
        exponent = t * log_beta
        return -(math.expm1 if isinstance(exponent, float) else xp.expm1)(exponent)
    return -xp.expm1(t * xp.log(beta))
