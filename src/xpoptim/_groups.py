"""Different optimizers for different parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, ClassVar, Self

from xpoptim._gradients import Clipped, may_clip
from xpoptim._messages import parameter, suggest, type_name
from xpoptim._optimizer import Optimizer, refuse_unknown_fields
from xpoptim._rule import PerArray, Rule, is_per_array
from xpoptim._typing import Array


class _Unset:
    def __repr__(self) -> str:
        return "<no default>"

    def __reduce__(self) -> str:
        return "_UNSET"


_UNSET: Any = _Unset()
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
    default: Optimizer | None = _UNSET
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
        elif self.default is not _UNSET or self.by_ndim:
            raise TypeError("Groups takes neither default nor by_ndim beside a function")
        if not isinstance(self.by_ndim, Mapping):
            raise TypeError(f"Groups: by_ndim must be a dict, found {type_name(self.by_ndim)}")
        self.__dict__["by_ndim"] = dict(self.by_ndim)
        for ndim, member in self.by_ndim.items():
            if not isinstance(ndim, int):
                raise TypeError(f"Groups: the keys of by_ndim must be integers, found {ndim!r}")
            _check_member(member, f"the optimizer for {ndim} dimensions")
        if self.default is not _UNSET:
            _check_member(self.default, "default")

    def _choose(self, names: Sequence[str], params: Sequence[Array]) -> list[Any]:
        if not isinstance(self.members, Mapping):
            chosen = list(map(self.members, names, params))
            for name, member in zip(names, chosen, strict=True):
                if not isinstance(member, Rule) or member._steps_itself():
                    _check_member(member, f"the optimizer chosen for {parameter(name)}")
            if isinstance(self.members, _Changed) and any(chosen):
                refuse_unknown_fields("Groups", self.members.unclaimed, filter(None, chosen))
            return chosen
        options = [*self.members.values(), _UNSET if self.by_ndim else self.default]
        chosen = list(map(options.__getitem__, _first_matches(tuple(self.members), tuple(names))))
        for position, member in enumerate(chosen if options[-1] is _UNSET else ()):
            if member is _UNSET:
                chosen[position] = self.by_ndim.get(len(params[position].shape), self.default)
                if chosen[position] is _UNSET:
                    what = parameter(names[position])
                    raise ValueError(f"{what} matches no pattern, and Groups has no default")
        return chosen

    def _nested(
        self, names: Sequence[str], params: Sequence[Array], chosen: list[Any]
    ) -> Iterator[tuple[PerArray, list[int]]]:
        """Yield each member that is more than a rule, with the positions of its parameters."""
        if all(kind is type(None) or issubclass(kind, Rule) for kind in set(map(type, chosen))):
            return
        shares: dict[PerArray, list[int]] = {}
        for position, member in enumerate(chosen):
            if member is not None and not isinstance(member, Rule):
                shares.setdefault(member, []).append(position)
        for member, share in shares.items():
            if not isinstance(self.members, Mapping) or not may_clip(member):
                yield member, share
                continue
            # Two entries are two norms, even while their optimizers happen to be equal.
            matches = _first_matches(tuple(self.members), tuple(names))
            entries: dict[tuple[int, int | None], list[int]] = {}
            for position in share:
                match, ndim = matches[position], len(params[position].shape)
                by_ndim = match == len(self.members) and ndim in self.by_ndim
                entries.setdefault((match, ndim if by_ndim else None), []).append(position)
            yield from ((member, entry) for entry in entries.values())

    def _assign(self, names: Sequence[str], params: Sequence[Array]) -> list[Rule | None]:
        rules = self._choose(names, params)
        for member, share in self._nested(names, params, rules):
            inner = member._assign(_pick(names, share), _pick(params, share))
            for position, rule in zip(share, inner, strict=True):
                rules[position] = rule
        return rules

    def _condition(
        self, names: Sequence[str], params: Sequence[Array], grads: list[Array], step: Array
    ) -> list[Array]:
        grads = list(grads)
        for member, share in self._nested(names, params, self._choose(names, params)):
            inner = member._condition(
                _pick(names, share), _pick(params, share), _pick(grads, share), step
            )
            for position, grad in zip(share, inner, strict=True):
                grads[position] = grad
        return grads

    def _check_model(self, names: Sequence[str], params: Sequence[Array]) -> None:
        patterns = self.members if isinstance(self.members, Mapping) else ()
        for pattern in patterns if self.require_match else ():
            if not any(fnmatchcase(name, pattern) for name in names):
                hint = suggest(pattern, names)
                raise ValueError(f"Groups: the pattern {pattern!r} matches no parameter.{hint}")
        for member, _ in self._nested(names, params, self._choose(names, params)):
            member._check_model(names, params)

    def replace(self, **changes: Any) -> Self:
        refuse_unknown_fields(type(self).__name__, changes, [self])
        return self._replace(_Changes(changes, claimed=()))

    def _replace(self, changes: dict[str, Any]) -> Self:
        # Changes that come from above, and not through Groups, have come through Clipped.
        above = changes.claimed if isinstance(changes, _Changes) else Clipped._fields
        claimed = {*above, *(key for member in self._walk() for key in member._fields)}
        copy = super()._replace(_Changes(changes, claimed))
        select = copy.members
        inner = {key: value for key, value in changes.items() if key not in self._fields}
        if inner and not isinstance(select, Mapping):
            unclaimed = inner.keys() - claimed
            if isinstance(select, _Changed):
                inner, unclaimed = dict(select.changes) | inner, unclaimed | select.unclaimed
                select = select.select
            copy.__dict__["members"] = _Changed(select, tuple(inner.items()), frozenset(unclaimed))
        return copy

    def _takes_any_change(self) -> bool:
        return not isinstance(self.members, Mapping)


class _Changes(dict[str, Any]):
    """The arguments of `replace`, with the fields that it has already found on its way down."""

    def __init__(self, changes: Mapping[str, Any], claimed: Iterable[str]) -> None:
        super().__init__(changes)
        self.claimed = claimed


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
        return member._replace(_Changes(changes, changes.keys() - self.unclaimed))


def _check_member(member: Any, label: str) -> None:
    inner = member._walk() if isinstance(member, Optimizer) else [member]
    if member is not None and not all(isinstance(one, PerArray) for one in inner):
        raise TypeError(
            f"Groups: {label} must be a rule, Groups, Clipped or None, found {member!r}"
        )
    if member is not None and not is_per_array(member):
        raise TypeError(f"Groups: {label} defines its own step, which a group would skip")


def _pick(items: Sequence[Any], positions: list[int]) -> list[Any]:
    return [items[position] for position in positions]


@lru_cache(maxsize=64)
def _first_matches(patterns: tuple[str, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    """Return the position of each name's first pattern, or one past the last."""
    return tuple(
        next((i for i, pattern in enumerate(patterns) if fnmatchcase(name, pattern)), len(patterns))
        for name in names
    )
