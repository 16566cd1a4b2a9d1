"""An optimizer bound to a model: the object through which every host steps."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter, is_
from typing import Any, TypeAlias, get_args

import numpy as np

from xpoptim._backends import backend_of
from xpoptim._compose.by_name import assign_by_name
from xpoptim._compose.groups import find_as_given
from xpoptim._compose.layout import lay_out
from xpoptim._compose.ratios import follow_members
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.complex import stepper_for
from xpoptim._core.evaluation import evaluated
from xpoptim._core.optimizer import Optimizer, hashable
from xpoptim._core.rule import is_made_of_rules, is_per_array, refuse_kernels
from xpoptim._core.stepper import Arrays, LossScale, RuleStepper, StateKey, Stepper, Then
from xpoptim._core.whole import WholeStepper
from xpoptim._core.windows import WINDOWS, note_plain_run, record_windows
from xpoptim._engine.peers import Peers
from xpoptim._state.layout import Record, pack, unpack
from xpoptim._state.model import Model
from xpoptim._state.storage import USUAL, Storage
from xpoptim._targets.job import Mode
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter, refuse_unknown, type_name
from xpoptim._util.typing import Array, State
from xpoptim.host import _edits, _explain, arrays
from xpoptim.host._divided import DividedStepper, sums_over_model
from xpoptim.host._group import Group
from xpoptim.host._member import Member
from xpoptim.host._nests import check_patterns
from xpoptim.host._settings import multiply

Write: TypeAlias = Callable[[int, Array], object] | None

_USUAL_FACTORS = {"lr", "weight_decay"}  # a framework has them, whether a rule does or not
_COUNTERS = ("step", "counts")
_LIVE, _PLAIN = attrgetter("_live"), attrgetter("opt")


class Binding:
    """Steps a model with any optimizer. The host owns the parameters and the state.

    Parameters and gradients are lists in the order of `names`. A gradient of None skips its
    parameter, which may then be None too unless the optimizer `Group.keeps_time`.

    Args:
        opt: The optimizer, in a `Group` if its hyperparameters will change.
        params: The arrays by name, or in a list to go by position. They are not kept.
        groups: For each parameter, the group that gives it its rule, or None to freeze it. Of
            `opt`, only what spans the model then counts, which is the norm of `Clipped`.
        factors: For each parameter, what to multiply some scalars by, as in `{"lr": 0.1}`.
        outputs: For each parameter, the axes that count its outputs, or none if that is unknown.
            A rule that must know them, and has not been told, then gets that `Layout`.
        storage: How new state is stored.
        mode: "inplace" overwrites what it can and donates the rest, "pure" returns new
            parameters, and "delta" returns what to add to them.
        aliases: The names by which `Groups` chooses, if those are not all different.
        cpu_counts: Keep the counts in NumPy arrays, wherever the parameters are.
        is_part: The host steps the rest of the model apart from these parameters. A rule that
            ties all together then raises `PartOfModelError`.
        peers: The processes that step the rest of the model at the same time. Norms and sums over
            the model then span them all.
        replicas: A torch process group whose members all take the same steps on the same values.
            Each matrix's products are then computed by only one of them.

    Attributes:
        is_whole: Whether the optimizer has a step of its own, and so a state of any layout.
        training: Between `eval` and `train`, the weights that were taken out, by position.

    >>> import numpy as np, xpoptim as xo
    >>> group, w = Group(xo.SGD(0.5)), np.ones(1)
    >>> binding = Binding(group, {"w": w})
    >>> state = binding.init([w])
    >>> group.update(lr=0.25)
    >>> binding.step([w], [np.ones(1)], state)[0]
    [array([0.75])]
    """

    def __init__(
        self,
        opt: Optimizer | Group,
        params: Mapping[str, Array] | Arrays,
        *,
        groups: Sequence[Group | None] | None = None,
        factors: Sequence[Mapping[str, float]] | None = None,
        outputs: Sequence[tuple[int, ...]] | None = None,
        storage: Storage = USUAL,
        mode: Mode = "inplace",
        aliases: Sequence[str] | None = None,
        cpu_counts: bool = False,
        is_part: bool = False,
        peers: Peers | None = None,
        replicas: Any = None,
    ) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, found {mode!r}")
        if not isinstance(storage, Storage):
            raise TypeError(f"storage must be a host.Storage, found {type_name(storage)}")
        if isinstance(params, Mapping):
            self.names, values = tuple(params), list(params.values())
        else:
            self.names, values = tuple(map(str, range(len(params)))), list(params)
        self.storage, self.mode = storage, mode
        self.training: dict[int, Array] | None = None
        self._aliases, self._factors, self._outputs = aliases or self.names, factors, outputs
        group = opt if isinstance(opt, Group) else Group(opt)
        self.is_whole = not is_per_array(group._live)
        self._stepper: Stepper
        if self.is_whole and peers is not None:
            raise ValueError(f"{type(group.opt).__name__} needs the whole model in one process")
        if self.is_whole:
            self._stepper = WholeStepper(self.names, storage, not isinstance(params, Mapping))
        elif peers is not None:
            self._stepper = DividedStepper(peers, self.names, storage, aliases, cpu_counts)
        else:
            self._stepper = stepper_for(self.names, values, storage, aliases, cpu_counts)
            self._stepper.is_part = is_part
        self._stepper.replicas, self.is_part = replicas, is_part
        self._evaluated_by: list[Any] = []
        self._lacks_slots = False
        self._structures: list[Hashable] | None = None
        self.assign(group, groups)

    # Who gets which rule

    def assign(self, opt: Group, groups: Sequence[Group | None] | None = None) -> None:
        """Step with these from now on."""
        for label, each in (("groups", groups), ("factors", self._factors)):
            if each is not None and len(each) != len(self.names):
                raise ValueError(
                    f"{label} has {len(each)} entries for {len(self.names)} parameters"
                )
        distinct = [opt, *filter(None, dict.fromkeys(groups or ()))]
        for stranger in (group for group in distinct if not isinstance(group, Group)):
            raise TypeError(f"expected a host.Group or None, found {type_name(stranger)}")
        for key in {key for factors in self._factors or () for key in factors} - _USUAL_FACTORS:
            refuse_unknown("factors", [key], [name for x in distinct for name in x.settings])
        if self.is_whole and (len(distinct) > 2 or None in (groups or ())):
            raise ValueError("an optimizer of the whole model takes only one parameter group")
        if self.is_whole and any(x != self._factors[0] for x in self._factors or ()):  # type: ignore[index]
            name = type(opt.opt).__name__
            raise ValueError(f"{name} cannot exclude some parameters from its rate or its decay")
        self._group, self._groups, self._distinct = opt, groups, distinct
        self._assigned: list[Optimizer | None] = [None]  # what the stepper has of each group

    def refresh(self, params: Arrays) -> bool:
        """Catch up with the groups, as `step` does. Return whether they may need other slots."""
        if not self.is_whole and all(map(is_, map(_LIVE, self._distinct), self._assigned)):
            return False
        if isinstance(params, Mapping):
            raise TypeError("after the constructor, params is a list in the order of names")
        if not self.is_whole and self._groups is not None:
            self._refuse_own_norms()
        self._stepper.storage = self.storage_of(0) if self.names else self.storage
        self._stepper.storages = self._own_storages()
        if self.is_whole:
            opt = self._distinct[-1].opt
            self._stepper.assign(multiply(opt, self._factors[0]) if self._factors else opt, params)
        else:
            is_simple = self._groups is None and self._factors is None and self._outputs is None
            rules = None if is_simple else self._rules(params, _LIVE)
            self._stepper.assign(self._group._live, params, rules)
        self._assigned = list(map(_LIVE, self._distinct))
        before, self._structures = self._structures, [group.structure for group in self._distinct]
        is_other = before not in (None, self._structures)
        self._lacks_slots |= is_other
        return is_other

    def _refuse_own_norms(self) -> None:
        """Raise if a group has changed the limit of a norm that spans all groups."""
        if (limit := self._group.settings.get("max_norm")) is None:
            return
        for group in self._distinct[1:]:
            own = group.settings.get("max_norm")
            if own is not None and hashable(own.value) != hashable(limit.value):
                raise ValueError(
                    "max_norm applies to all gradients together: a group cannot set it"
                )

    def _rules(self, params: Arrays, opt_of: Callable[[Group], Any]) -> list[Any]:
        """Return each parameter's rule, from the optimizer that `opt_of` takes from its group."""
        present = [i for i, param in enumerate(params) if param is not None]
        shares: dict[Group | None, list[int]] = {}
        for i in present:
            shares.setdefault(self._group if self._groups is None else self._groups[i], []).append(
                i
            )
        rules: list[Any] = [None] * len(params)
        for group, share in shares.items():
            if group is None:
                continue
            opt = opt_of(group)
            asked = share if _has_one_rule(opt) else present  # a mask is for the whole model
            chosen = opt._assign(pick(self._aliases, asked), pick(params, asked))
            by_position = dict(zip(asked, chosen, strict=True))
            for i in share:
                rules[i] = by_position[i]
        for i in present if self._outputs else ():
            rules[i] = lay_out(rules[i], tuple(params[i].shape), self._outputs[i])  # type: ignore[index]
        return rules if self._factors is None else list(map(_multiplied, rules, self._factors))

    def members(self, params: Arrays) -> list[Member]:
        """Return each parameter with its rule as it is now. It must be made of rules."""
        return list(map(Member, self.names, params, self._rules(params, _PLAIN)))

    def storage_of(self, position: int) -> Storage:
        """Return how a parameter's new state is stored, which its group may have a say in."""
        group = self._group if self._groups is None else self._groups[position]
        return self.storage._replace(**group.storage) if group and group.storage else self.storage

    def _own_storages(self) -> dict[str, Storage]:
        if not any(group.storage for group in self._distinct):
            return {}
        return {name: self.storage_of(i) for i, name in enumerate(self.names)}

    def to_optimizer(self, params: Arrays) -> Optimizer:
        """Return an optimizer that needs no groups or factors to give each parameter its rule."""
        if self.is_whole:
            return self._distinct[-1].opt
        source: Any = self._group.opt
        rules = self._rules(params, _PLAIN)
        if tuple(self._aliases) == self.names and source._assign(self.names, params) == rules:
            return self._group.opt
        if (first := find_as_given(source)) is not None:
            first = follow_members(first, source._assign(self._aliases, params), rules)
        opt = assign_by_name(source, dict(zip(self.names, rules, strict=True)), first)
        if opt is None:
            raise ValueError(
                "no one optimizer describes clipping within Groups or a wrapper once the groups "
                "have been changed, or some parameters excluded from the decay: make it outermost"
            )
        return opt

    def part(self, positions: Sequence[int], params: Arrays, is_part: bool = True) -> "Binding":
        """Return a binding of some parameters, with the same groups, to step apart from the rest.

        Args:
            is_part: As in the constructor: one that has no gradient here takes its turn later.
        """
        groups, factors, outputs, aliases = (
            each and pick(each, positions)
            for each in (self._groups, self._factors, self._outputs, self._aliases)
        )
        named = {self.names[i]: params[i] for i in positions}
        options: Any = {"storage": self.storage, "mode": self.mode, "is_part": is_part}
        options |= {"groups": groups, "factors": factors, "outputs": outputs, "aliases": aliases}
        return Binding(self._group, named, replicas=self._stepper.replicas, **options)

    def find_tie(self, params: Arrays) -> str | None:
        """Name what makes one parameter's step depend on the others' gradients, if anything."""
        if self.is_whole:
            return type(self._group.opt).__name__
        opt: Any = self._group.opt
        if opt._guard is not None or opt._clips(self._aliases, params):
            return "Clipped" if opt._guard is None else "Guarded"
        kinds = {(x.rule, len(x.param.shape)) for x in self.members(params) if x.rule is not None}
        return next((repr(rule) for rule, rank in kinds if sums_over_model(rule, rank)), None)

    # State

    def init(self, params: Arrays, start: State | None = None) -> State:
        """Return a new state, or a copy of `start`, from any backend, that goes on from there."""
        self.refresh(params)
        if not self.is_part:
            check_patterns(self._group.opt, self._aliases)
        stepper = self._stepper
        if start is None:
            if not self.is_whole:
                refuse_kernels(self._aliases, params, self._rules(params, _PLAIN))
            return stepper.hand_out(stepper.init(params))
        state = self.copy(params, start)
        for name, residual in state.get("residuals", {}).items():
            if not self.storage.compensate and bool((residual != 0).any()):
                raise ValueError(
                    f"the state carries rounding error for {parameter(name)}, which this "
                    "optimizer cannot add back. To go on without it, delete state['residuals']."
                )
        return (
            state if self.is_whole else stepper.hand_out(stepper.init(params, state, recycle=True))
        )

    def complete(self, params: Arrays, state: State | None) -> State:
        """Return `state` with its very arrays, and whatever it lacks for these parameters."""
        self.refresh(params)
        return self.export(self._stepper.init(params, state))

    def admit(
        self, params: Arrays, state: State, may_keep: Callable[[str], bool] | None = None
    ) -> State:
        """Do as `complete` does, after `Member.check`. Unlike `init`, it works in a trace."""
        self.refresh(params)
        records = unpack(state)[1]
        for member in self.members(params):
            if member.rule is not None and member.name in records:
                # A count that is traced cannot say that its parameter has yet to move.
                member.check(records[member.name]._replace(updates=1), may_keep)
        return self._stepper.hand_out(self._stepper.init(params, note_plain_run(state)))

    def copy(self, params: Arrays, state: State) -> State:
        """Return a copy of these parameters' share of `state`, beside them and stored as it is."""
        self.refresh(params)
        return self._stepper.hand_out(self._stepper.load(state, params))

    def load(self, params: Arrays, state: State) -> State:
        """Return a copy of a state for just these parameters, stored as `storage` says."""
        self.refresh(params)
        return self.export(self._stepper.load(state, params, convert=True))

    def complete_records(self, params: Arrays, records: dict[str, Record]) -> None:
        """Add what the run as a whole keeps, to records that `Member.complete` has made."""
        self.refresh(params)
        assert isinstance(self._stepper, RuleStepper)
        self._stepper.place_history(records, params)

    def find_device_for_counts(self, params: Arrays) -> Array:
        """Return a parameter beside which to keep the counts, so that `Guarded` need not wait."""
        self.refresh(params)
        return None if self.is_whole else self._stepper.find_device_for_counts(params)  # type: ignore[attr-defined]

    def recount(self, params: Arrays, state: State) -> State:
        """Return `state` with the counters and the `WINDOWS` that `Accumulate` now needs."""
        self.refresh(params)
        stepper = self._stepper
        assert isinstance(stepper, RuleStepper)
        if WINDOWS in (state := note_plain_run(state)):
            return stepper.convert_counters(state)
        return record_windows(state, stepper.calls_per_step)

    # Stepping

    def step(self, params: Arrays, grads: Arrays, state: State) -> tuple[Arrays, State]:
        """Take one step and return `(params, state)`, or raise and change nothing."""
        if not len(params) == len(grads) == len(self.names):
            found = f"{len(params)} parameters and {len(grads)} gradients"
            raise ValueError(f"expected {len(self.names)} of each, found {found}")
        if self.training is not None:
            raise RuntimeError("cannot step with the weights to evaluate: call train() first")
        self.refresh(params)
        if self._lacks_slots and not self.is_whole:
            state = self.complete(params, state)
        stepped = self._stepper.step_state(params, grads, state, self.mode)
        self._lacks_slots = False  # only now does the host have the completed state
        return stepped

    @property
    def is_timed(self) -> bool:
        """After `refresh`, whether a step may move a parameter whose gradient is None."""
        return self._stepper.is_timed

    @property
    def grad_norm(self) -> Any:
        """Under `Clipped`, the gradients' norm before the last step clipped them, or None."""
        return self._stepper.grad_norm

    # Stepping with the state as a flat list, which a small model's step has no time to take apart

    def borrow(self, state: State) -> list[Array]:
        """Return the very arrays of `state`, and take on their layout."""
        return self._stepper.borrow(state)

    @property
    def keys(self) -> list[StateKey]:
        """Where each of those arrays is in the state, as in `("slots", "fc.bias", "exp_avg")`."""
        return self._stepper.keys

    def export(self, held: Arrays) -> State:
        """Return the state that holds these very arrays."""
        return self._stepper.export(held)

    def step_flat(
        self,
        params: Arrays,
        grads: Arrays,
        held: Arrays,
        then: Then = None,
        scaler: LossScale | None = None,
    ) -> tuple[Arrays, Arrays]:
        """Do as `step` does with what `borrow` returned. It is for the host to call `refresh`.

        Args:
            then: Gets the results first, so that the host's own writes are part of the step: no
                signal handler sees the one without the other.
            scaler: What a loss scaler has found. It needs a GPU kernel and counts on the device.
        """
        if scaler is None:
            return self._stepper.step(params, grads, held, self.mode, then)
        assert isinstance(self._stepper, RuleStepper)
        return self._stepper.step(params, grads, held, self.mode, then, scaler)

    # The weights to evaluate

    def eval_params(self, params: Arrays, state: State) -> list[Array]:
        """Return the weights to evaluate and ship: the parameter itself, where it has no others."""
        return list(self._each_evaluated(self._present_members(params), params, state))

    def _present_members(self, params: Arrays) -> list[Member]:
        self.refresh(params)
        return [] if self.is_whole else self.members(params)

    def _each_evaluated(
        self, members: list[Member], params: Arrays, state: State
    ) -> Iterator[Array]:
        """Yield them one by one, so that a swap needs room for only one more."""
        if isinstance(self._stepper, WholeStepper):
            yield from self._stepper.eval_params(params, state)
            return
        records, step = unpack(state)[1], state["step"]
        step = np.array(step) if backend_of(step) is None else step
        for (name, _, rule), param in zip(members, params, strict=True):
            has_others = rule is not None and rule._has_eval_weights() and name in records
            yield evaluated(rule, name, param, records[name], step) if has_others else param

    def eval(self, params: Arrays, state: State, write: Write = None) -> None:
        """Put the weights to evaluate in place of the parameters, unless they are there already.

        Args:
            write: Takes a parameter's position and its new value. By default, that overwrites it.
        """
        if self.training is not None:
            return
        write = write or partial(_overwrite, params)
        members, training = self._present_members(params), {}
        try:
            for i, weights in enumerate(self._each_evaluated(members, params, state)):
                if weights is not params[i]:
                    training[i] = arrays.copy(params[i])
                    write(i, weights)
        except BaseException:
            for i, weights in training.items():
                write(i, weights)
            raise
        # A scheduler may change a rule before `train` works out again what was written here.
        self.training, self._evaluated_by = training, [member.rule for member in members]

    def train(self, params: Arrays, state: State, write: Write = None) -> State:
        """Undo `eval`, bit for bit, and return the state. At any other time this does nothing.

        Weights that have been loaded or edited since stay, and the state's copies of them start
        again from there. Those copies are overwritten if they can be, and else replaced.
        """
        training, self.training = self.training, None
        rules, self._evaluated_by = self._evaluated_by, []
        if not training:
            return state
        write = write or partial(_overwrite, params)
        members = list(map(Member, self.names, params, rules)) or self._present_members(params)
        before = [training.get(i, param) for i, param in enumerate(params)]
        edits = {}
        for i, written in enumerate(self._each_evaluated(members, before, state)):
            if written is before[i]:  # nothing was swapped, or by the optimizer of a checkpoint
                continue
            if (is_edited := _edits.find_edits(params[i], written, before[i])) is not None:
                before[i], edits[i] = _edits.merge(is_edited, params[i], before[i]), is_edited
        if edits and not self.is_whole:
            step, records = unpack(state)
            for i, is_edited in edits.items():
                name = self.names[i]
                records[name] = _edits.restart_copies(members[i], records[name], is_edited)
            state = state | {k: x for k, x in pack(step, records).items() if k not in _COUNTERS}
        for i in training:
            write(i, before[i])
        return state

    # Explaining

    def explain(
        self, params: Arrays, grads: Arrays | None = None, state: State | None = None
    ) -> str:
        """Return the text of `xo.explain`. No step is taken."""
        opt = self._distinct[-1].opt if self.is_whole else self._group.opt
        if not is_made_of_rules(opt):
            return f"{type(opt).__name__} takes the whole model through a step of its own"
        return _explain.table(self.find_routes(params, grads, state))

    def __xpoptim_bind__(self, params: Any) -> tuple["Binding", list[Array]]:
        return self, Model.of(params).params

    def find_routes(
        self, params: Arrays, grads: Arrays | None = None, state: State | None = None
    ) -> _explain.Routes:
        """Return what `explain` prints: each parameter's rule, and its path with the reason."""
        stepper = stepper_for(self.names, params, self.storage, self._aliases)
        rules = self._rules(params, _PLAIN)
        stepper.storages = self._own_storages()
        stepper.assign(self._group.opt, params, rules)
        held = stepper.init(params) if state is None else stepper.borrow(state)
        taken = stepper.routes(params, params if grads is None else grads, held, self.mode)
        return {name: (rule, taken.get(name)) for name, rule in zip(self.names, rules, strict=True)}


def _has_one_rule(opt: Optimizer) -> bool:
    return opt._is_rule or (isinstance(opt, Wrapper) and _has_one_rule(opt.inner))


def _multiplied(rule: Any, factors: Mapping[str, float]) -> Any:
    if rule is None or all(factor == 1 for factor in factors.values()):
        return rule
    return rule._made.get(tuple(factors.items()), lambda: multiply(rule, factors))


def _overwrite(params: Arrays, position: int, value: Array) -> None:
    if not arrays.is_mutable(params[position]):
        raise TypeError("these parameters cannot be overwritten: pass write= to eval and train")
    arrays.write(params[position], value)
