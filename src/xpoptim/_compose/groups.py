"""Different optimizers for different parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar

from xpoptim._compose.patterns import first_matches, list_unmatched
from xpoptim._compose.ratios import KEPT_IN_RATIO, change_in_ratio
from xpoptim._core.clips import Clip
from xpoptim._core.optimizer import Optimizer, changed, refuse_unknown_fields
from xpoptim._core.rule import PerArray, Rule, is_made_of_rules, is_per_array
from xpoptim._util.lists import pick
from xpoptim._util.messages import parameter, suggest, type_name
from xpoptim._util.stored import stored
from xpoptim._util.typing import Array


@stored("NoDefault")
class _Unset:
    def __repr__(self) -> str:
        return "<no default>"

    def __new__(cls) -> Any:
        return globals().get("UNSET") or super().__new__(cls)  # so a copy is the same object


UNSET: Any = _Unset()
# The first entry of what `for_model` makes. No parameter gets it: the others' rates follow its own.
AS_GIVEN = "(as given)"
_Selector = Callable[[str, Array], Optimizer | None]


class Groups(PerArray):
    """Chooses an optimizer for each parameter by its name. `None` freezes a parameter.

    Args:
        members: A dict from glob patterns to optimizers, in which the first match wins, or a
            function `(name, param) -> optimizer`. Only the dict can be saved in a checkpoint.
        by_ndim: For a name that matches no pattern, optimizers by number of dimensions.
        default: The optimizer for what is left. Without it, anything left is an error.
        require_match: Whether `init` refuses a pattern that matches nothing, as a likely typo.

    A `Clipped` member takes one norm for each entry that it stands in. Under a function, the
    parameters that get equal members share a norm.

    >>> import numpy as np, xpoptim as xo
    >>> opt = xo.Groups({"*.bias": xo.SGD(1.0), "embed.*": None}, default=xo.SGD(0.25))
    >>> params = {name: np.ones(()) for name in ("fc.weight", "fc.bias", "embed.weight")}
    >>> [float(p) for p in opt.step(params, params, opt.init(params))[0].values()]
    [0.75, 0.0, 1.0]
    """

    members: Mapping[str, Optimizer | None] | _Selector = field(default_factory=dict)
    by_ndim: Mapping[int, Optimizer | None] = field(default_factory=dict)
    default: Optimizer | None = UNSET
    require_match: bool = True

    _positional: ClassVar[tuple[str, ...]] = ("members",)

    def __post_init__(self) -> None:
        if isinstance(self.members, Mapping):
            self.__dict__["members"] = dict(self.members)
            for pattern, member in self.members.items():
                if not isinstance(pattern, str):
                    raise TypeError(f"Groups: a pattern must be a string, found {pattern!r}")
                _check_member(member, f"the optimizer for {pattern!r}")
        elif not callable(self.members) or isinstance(self.members, type):
            raise TypeError(f"Groups needs a dict or a function, found {type_name(self.members)}")
        elif self.default is not UNSET or self.by_ndim:
            raise TypeError("Groups takes neither default nor by_ndim beside a function")
        if not isinstance(self.by_ndim, Mapping):
            raise TypeError(f"Groups: by_ndim must be a dict, found {type_name(self.by_ndim)}")
        self.__dict__["by_ndim"] = dict(self.by_ndim)
        for ndim, member in self.by_ndim.items():
            if not isinstance(ndim, int):
                raise TypeError(f"Groups: the keys of by_ndim must be integers, found {ndim!r}")
            _check_member(member, f"the optimizer for {ndim} dimensions")
        if self.default is not UNSET:
            _check_member(self.default, "default")

    def _choose(
        self, names: Sequence[str], params: Sequence[Array]
    ) -> tuple[list[Any], Sequence[int]]:
        """Return the entries, and the position of each parameter's among them."""
        if not isinstance(self.members, Mapping):
            return _selected(self.members, names, params)
        entries = [*self.members.values(), self.default, *self.by_ndim.values()]
        picks, unmatched = first_matches(tuple(self.members), tuple(names)), len(self.members)
        if self.by_ndim:
            by_ndim = {ndim: unmatched + 1 + i for i, ndim in enumerate(self.by_ndim)}
            pairs = zip(picks, params, strict=True)
            picks = tuple([i if i < unmatched else by_ndim.get(len(x.shape), i) for i, x in pairs])
        if self.default is UNSET and unmatched in picks:
            what = parameter(names[picks.index(unmatched)])
            hint = (
                ". Give the parameters with their names" * names[picks.index(unmatched)].isdigit()
            )
            raise ValueError(f"{what} matches no pattern, and Groups has no default{hint}")
        return entries, picks

    def _assign(
        self, names: Sequence[str], params: Sequence[Array], clipping: bool = False
    ) -> list[Rule | None]:
        entries, picks = self._choose(names, params)
        rules = list(map(entries.__getitem__, picks))
        for member, share in _nested(entries, picks):
            inner = member._assign(pick(names, share), pick(params, share), clipping)
            if member._may_clip:
                inner = self._scoped(inner, self._label(member, picks[share[0]]))
            for position, rule in zip(share, inner, strict=True):
                rules[position] = rule
        return rules

    def _label(self, member: PerArray, entry: int) -> int | str:
        """Tell norms apart. A function's entries are numbered anew for each part of a model."""
        return entry if isinstance(self.members, Mapping) else repr(member)

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        if not self._may_clip:
            return []
        entries, picks = self._choose(names, params)
        return [
            clip._replace(
                positions=pick(share, clip.positions),
                scope=(self._label(member, picks[share[0]]), *clip.scope),
            )
            for member, share in _nested(entries, picks)
            for clip in member._clips(pick(names, share), pick(params, share))
        ]

    def _unmatched(self, names: Sequence[str]) -> Iterator[str]:
        """Yield a message for each pattern that must match one of `names`, and does not."""
        if isinstance(self.members, Mapping) and self.require_match:
            for pattern in list_unmatched(tuple(self.members), tuple(names)):
                hint = suggest(pattern, names)
                yield f"Groups: the pattern {pattern!r} matches no parameter.{hint}"

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        for problem in self._unmatched(names):
            raise ValueError(problem)
        nested = _nested(*self._choose(names, params))
        for member in {id(member): member for member, _ in nested}.values():
            member._check_model(names, params)

    def _own(self, changes: Mapping[str, Any], unclaimed: Set[str]) -> dict[str, Any]:
        own = super()._own(changes, unclaimed)
        select = own.get("members", self.members)
        inner = {key: value for key, value in changes.items() if key not in own}
        is_for_model = isinstance(select, Mapping) and select.get(AS_GIVEN) is not None
        if is_for_model and not inner.keys().isdisjoint(KEPT_IN_RATIO):
            distinct, first = {id(x): x for x in select.values() if x}, select[AS_GIVEN]
            new = {key: change_in_ratio(x, first, inner, unclaimed) for key, x in distinct.items()}
            own["members"] = {pattern: new.get(id(x)) for pattern, x in select.items()}
        if inner and callable(select):
            if isinstance(select, _Changed):
                inner, unclaimed = dict(select.changes) | inner, {*unclaimed, *select.unclaimed}
                select = select.select
            own["members"] = _Changed(select, tuple(inner.items()), frozenset(unclaimed))
        return own

    def _takes_any_change(self) -> bool:
        return not isinstance(self.members, Mapping)


def find_as_given(opt: Optimizer) -> Optimizer | None:
    """Return the optimizer that `for_model` was given, if its result is in `opt`."""
    tables = (x.members for x in opt._walk() if isinstance(x, Groups))
    return next((x[AS_GIVEN] for x in tables if isinstance(x, Mapping) and AS_GIVEN in x), None)


def _selected(
    select: _Selector, names: Sequence[str], params: Sequence[Array]
) -> tuple[list[Any], list[int]]:
    """Do as `Groups._choose` does for a function. Equal members that are no rules are one entry."""
    chosen = list(map(select, names, params))
    entries: list[Any] = []
    by_id: dict[int, int] = {}
    by_value: dict[Optimizer, int] = {}
    for name, member in zip(names, chosen, strict=True):
        if id(member) not in by_id:
            is_plain = isinstance(member, Rule) and not member._steps_itself()
            if not is_plain:
                _check_member(member, f"the optimizer chosen for {parameter(name)}")
            position = len(entries)
            by_id[id(member)] = (
                position if is_plain or not member else by_value.setdefault(member, position)
            )
            entries.append(member)
    if isinstance(select, _Changed) and select.unclaimed and any(entries):
        refuse_unknown_fields("Groups", select.unclaimed, filter(None, entries))
    return entries, list(map(by_id.__getitem__, map(id, chosen)))


def _nested(entries: list[Any], picks: Sequence[int]) -> Iterator[tuple[PerArray, list[int]]]:
    """Yield each member that is more than a rule, with the positions of its parameters."""
    if not any(
        issubclass(k, PerArray) and not issubclass(k, Rule) for k in set(map(type, entries))
    ):
        return
    by_entry: dict[int, list[int]] = {}
    for position, entry in enumerate(picks):
        by_entry.setdefault(entry, []).append(position)
    shares: dict[tuple[int, int | None], tuple[PerArray, list[int]]] = {}
    for entry, share in by_entry.items():
        if (member := entries[entry]) is not None and not isinstance(member, Rule):
            # Two entries are two norms, even where they have the same optimizer.
            key = (id(member), entry if member._may_clip else None)
            shares.setdefault(key, (member, []))[1].extend(share)
    yield from ((member, sorted(share)) for member, share in shares.values())


@stored("ChangedSelector")
@dataclass(frozen=True)
class _Changed:
    """A selector function after `replace`. Its optimizers are not known until it is called.

    Attributes:
        unclaimed: The changes for which no other optimizer had a field, so that these must.
    """

    select: _Selector
    changes: tuple[tuple[str, Any], ...]
    unclaimed: frozenset[str]

    def __call__(self, name: str, param: Array) -> Optimizer | None:
        member, changes = self.select(name, param), dict(self.changes)
        if not isinstance(member, Optimizer):
            return member
        known = {key for one in member._walk() for key in one._fields} if self.unclaimed else ()
        return changed(member, changes, self.unclaimed.difference(known))


def _check_member(member: Any, label: str) -> None:
    if member is not None and not (isinstance(member, Optimizer) and is_made_of_rules(member)):
        raise TypeError(
            f"Groups: {label} must be a rule, Groups, Clipped, a wrapper or None, found {member!r}"
        )
    if member is not None and not is_per_array(member):
        raise TypeError(f"Groups: {label} defines its own step, which a group would skip")
    if member is not None and member._guard is not None:
        raise ValueError(f"Groups: {label} is Guarded, which skips whole steps: put it outside")
