"""The adapters' one door: any optimizer as a `Stepper`, and what a host may ask about its rules."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpoptim._backends import backend_of, move_array, require_array, spec_of
from xpoptim._compose.groups import Groups
from xpoptim._core.complex import stepper_for, viewed
from xpoptim._core.evaluation import evaluated
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, is_made_of_rules, is_per_array
from xpoptim._core.stepper import Arrays, LossScale, RuleStepper, StateKey, Stepper, Then
from xpoptim._ir.formula import trace_formula
from xpoptim._state.layout import Record, pack, unpack
from xpoptim._state.model import Model
from xpoptim._state.records import complete_record
from xpoptim._state.schema import Schema, schema
from xpoptim._state.storage import USUAL, Storage
from xpoptim._state.tree import flatten
from xpoptim._targets import cuda
from xpoptim._targets.job import Mode
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter, some, type_name
from xpoptim._util.typing import Array, DType, State, Tree

__all__ = ["LossScale", "Mode", "RuleStepper", "Stepper", "Storage", "is_per_array"]


class Hosted(NamedTuple):
    """How a host steps some parameters. An adapter's optimizer returns it from `_hosted(params)`.

    Attributes:
        rules: As in `bind`.
    """

    opt: Optimizer
    params: Tree
    storage: Storage = USUAL
    mode: Mode = "inplace"
    rules: Sequence[Rule | None] | None = None


def require_optimizer(opt: Any) -> Optimizer:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected an xo.Optimizer (any xpoptim optimizer), found {type_name(opt)}")
    return opt


def bind(
    opt: Optimizer,
    names: Sequence[str] | None,
    params: Arrays,
    *,
    rules: Sequence[Rule | None] | None = None,
    storage: Storage = USUAL,
    aliases: Sequence[str] | None = None,
    cpu_counts: bool = False,
) -> Stepper:
    """Choose how `opt` steps these parameters: in the engine, or by a step of its own.

    Args:
        names: One for each parameter, all different. Without them, parameters go by position.
        params: Only what a selector may look at matters. One that is None gets no rule.
        rules: The rule of each parameter, in place of those that `opt` gives.
        aliases: The names by which `opt` chooses, if those are not all different.
        cpu_counts: Keep the counters in NumPy arrays, wherever the parameters are.
    """
    known = list(map(str, range(len(params)))) if names is None else names
    stepper: Stepper
    if is_per_array(opt):
        stepper = stepper_for(known, params, storage, aliases, cpu_counts)
    else:
        stepper = _OwnStepper(known, storage, as_list=names is None)
    stepper.assign(opt, params, rules)
    return stepper


def warn_of_unmatched(opt: Optimizer, names: Sequence[str], hint: str = "") -> None:
    """Warn where `init` would refuse. A host may have only a part of the model, or add to it."""
    groups = (member for member in opt._walk() if isinstance(member, Groups) and names)
    if problem := next((text for member in groups for text in member._unmatched(names)), None):
        cure = hint or f"The names are {some(names)}. If that is meant, set require_match=False."
        warnings.warn(f"{problem} {cure}", stacklevel=4)


def rules_of(opt: Optimizer, params: Mapping[str, Array]) -> dict[str, Rule] | None:
    """Return the rule of each parameter that is not frozen, or None for a whole-model method."""
    if not is_made_of_rules(opt):
        return None
    rules = opt._assign(tuple(params), list(params.values()))
    return {name: rule for name, rule in zip(params, rules, strict=True) if rule is not None}


def slots_of(rule: Rule, name: str, param: Array, step: int = 0) -> Schema:
    """Describe the slots that `rule` keeps for `param`, if possible without allocating them."""
    rule, param = viewed(rule, name, param)
    return schema(rule._template.at(step), name, param)


def has_gpu_kernel(param: Array) -> bool:
    """Tell whether a kernel can run beside `param`, and read its scalars and its count there."""
    return cuda.missing(require_array(param, "a parameter"), param) is None


def why_untraceable(rule: Rule, name: str, param: Array) -> str | None:
    """Say why no kernel can take `rule` for a parameter like this one, if none can."""
    rule, param = viewed(rule, name, param)
    wanted, backend = slots_of(rule, name, param), require_array(param, parameter(name))
    specs = (wanted.param, wanted.param, *wanted.slots.values())
    graph = trace_formula(rule._template.at(0), tuple(wanted.slots), specs, dtypes=backend)
    return graph if isinstance(graph, str) else None


def record_for(
    rule: Rule, name: str, param: Array, storage: Storage, old: Record | None = None
) -> Record:
    """Return the record that `rule` needs: what `old` has of that, and the rest new."""
    rule, param = viewed(rule, name, param)
    return complete_record(rule._template.at(0), name, param, storage, old)


def eval_weights(rule: Rule, name: str, param: Array, record: Record, step: int) -> Array:
    """Return what `eval_params` does for one parameter, after `step` steps."""
    if not rule._has_eval_weights():
        return param
    return evaluated(rule, name, param, record, np.array(step))


def routes(
    hosted: Hosted, grads: Tree = None, state: State | None = None
) -> dict[str, tuple[Rule | None, tuple[str, str] | None]]:
    """Return each parameter's rule, and the path that it would take and why. No step is taken."""
    (opt, _, storage, mode, rules), model = hosted, Model.of(hosted.params)
    assert is_made_of_rules(opt)
    stepper, arrays = stepper_for(model.names, model.params, storage), model.params
    stepper.assign(opt, arrays, rules)
    if state is None and rules is None:
        opt._check_model(model.names, arrays)
    held = stepper.init(arrays) if state is None else stepper.borrow(state)
    taken = stepper.routes(arrays, arrays if grads is None else model.gradients(grads), held, mode)
    chosen = opt._assign(model.names, arrays) if rules is None else rules
    return {name: (rule, taken.get(name)) for name, rule in zip(model.names, chosen, strict=True)}


def start(stepper: Stepper, params: Arrays, state: State | None) -> list[Array]:
    """Return the arrays of a new state, or of a copy of `state`, which must fit as a whole."""
    if state is None:
        return stepper.init(params)
    state = stepper.export(arrays := stepper.load(state, params))
    for name, residual in state.get("residuals", {}).items():
        if not stepper.storage.compensate and bool((residual != 0).any()):
            raise ValueError(
                f"the state carries rounding error for {parameter(name)}, which this "
                "optimizer cannot add back. To go on without it, delete state['residuals']."
            )
    return stepper.init(params, state, recycle=True) if isinstance(stepper, RuleStepper) else arrays


def carried(opt: Optimizer, params: Mapping[str, Array], state: State) -> State:
    """Return a copy of what `state` holds for `params`, in their library."""
    arrays = list(params.values())
    stepper = bind(opt, list(params), arrays)
    return stepper.export(stepper.load(state, arrays))


def renamed(opt: Optimizer, state: State, names: Mapping[str, str]) -> State:
    """Return the share of a state that belongs to some parameters, under their new names."""
    if is_made_of_rules(opt):
        step, records = unpack(state, wait=True)
        return pack(step, {new: records[old] for old, new in names.items() if old in records})

    def rename(node: Any) -> Any:  # any dict whose keys are all names is taken to be by parameter
        if not isinstance(node, dict):
            return node
        if node.keys() <= names.keys():
            return {names[key]: child for key, child in node.items()}
        return {key: rename(child) for key, child in node.items()}

    return dict(rename(state))


class _OwnStepper(Stepper):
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

    def _tree(self, items: Arrays) -> Any:
        return list(items) if self._as_list else dict(zip(self.names, items, strict=True))

    def init(
        self, params: Arrays, state: State | None = None, *, recycle: bool = False
    ) -> list[Array]:
        options: dict[str, DType] = {} if state is None else {"state": state}
        if self.storage.state_dtype is not None:  # a user's `init` need not take what is not asked
            options["state_dtype"] = self.storage.state_dtype
        if self.storage.compensate is not True:
            options["compensate"] = self.storage.compensate
        return self.borrow(self._opt.init(self._tree(params), **options))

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
            return list(map(_converted, names, map(saved.get, names), fresh))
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

    def step(
        self, params: Arrays, grads: Arrays, arrays: Arrays, mode: Mode, then: Then = None
    ) -> tuple[Arrays, Arrays]:
        trees = (self._tree(params), self._tree(grads), self.export(arrays))
        stepped, state = self._opt.step(*trees, inplace=mode == "inplace")
        new = list(stepped if self._as_list else map(stepped.__getitem__, self.names))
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


def _converted(name: str, x: Any, fresh: Any) -> Any:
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
