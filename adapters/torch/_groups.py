"""From torch's parameter groups to the host's, and back for the values of schedules."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from xpoptim.adapters.torch._base import ParamGroup, as_number, names_in, params_in
from xpoptim.adapters.torch._sharding import Divisible
from xpoptim.host import Binding, Group, Member, Mode, Model


def name_uniquely(groups: list[ParamGroup]) -> dict[str, Tensor]:
    """Return the parameters by name. Two models in one optimizer may both have a "weight"."""
    named: dict[str, Tensor] = {}
    for name, param in zip(names_in(groups), params_in(groups), strict=True):
        named[f"{name} (number {len(named)})" if name in named else name] = param
    return named


class Grouped(Divisible):
    """Binds the parameters of any list of groups, with the values that those have now."""

    _scheduled: bool  # whether the groups show the values of schedules
    _tied: dict[Tensor, str]  # the name by which patterns know a weight that has several

    def _new_group(self, entries: ParamGroup) -> Group | None:
        """Return a group that has yet to follow `entries`, or None if they are frozen."""
        return Group(self._source, signed=True, convert=as_number)

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict) and (keys := param_group.keys() - {"params"}):
            self._default_group().refuse_typos(keys, given=keys)
        super().add_param_group(param_group)

    def _default_group(self) -> Group:
        """Return one that takes every key which any group may set."""
        return Group(self._source)

    def _optimizer_of(self, entries: ParamGroup) -> Any:
        return (group := self._new_group(entries)) and group.opt

    def _follow(self, group: Group | None, entries: ParamGroup) -> bool:
        """Do as `Group.follow` does, and refuse a key that would have no effect."""
        if group is None or not group.follow(entries, entries.get("step", 0)):
            return False
        # Trainers put this key into the groups of whatever optimizer they are given.
        decay = entries.get("weight_decay")
        if decay and not group.accepts("weight_decay") and "weight_decay" not in self.defaults:
            name = type(group.opt).__name__
            raise ValueError(f"a group has weight_decay={decay}, but {name} has none")
        return True

    def _bind(self, groups: list[ParamGroup], named: Mapping[str, Tensor] | None = None) -> Binding:
        own = list(map(self._new_group, groups))
        for group, entries in zip(own, groups, strict=True):
            self._follow(group, entries)
        return self._bind_to(own, groups, named)

    def _bind_to(self, own: Any, groups: list[ParamGroup], named: Any = None) -> Binding:
        """Bind the parameters of `groups`, or those that are `named`, to the host's groups."""
        pairs = zip(own, groups, strict=True)
        group_of = {id(x): group for group, entries in pairs for x in entries["params"]}
        aliases = list(named or self._aliases(groups))
        named = named or name_uniquely(groups)
        each = [group_of.get(id(param)) for param in named.values()]
        mode: Mode = "pure" if self.defaults.get("differentiable") else "inplace"
        peers = self._division.peers(self._source, params_in(groups))
        options: Any = {"storage": self._storage, "mode": mode, "aliases": aliases, "peers": peers}
        return Binding(
            self._source, named, groups=each, replicas=self._division.replicas, **options
        )

    def _aliases(self, groups: list[ParamGroup]) -> list[str]:
        return list(map(self._tied.get, params_in(groups), names_in(groups)))

    def __xpoptim_bind__(self, params: Any) -> tuple[Binding, list[Tensor]]:
        named = {} if params is None else Model.of(params).by_name()
        tensors = list(named.values()) or params_in(self.param_groups)
        return self._bind(self.param_groups, named), tensors

    def _has_eval_weights(self) -> bool:
        groups = filter(None, map(self._new_group, self.param_groups))
        return Group(self._source).has_eval_weights and any(x.has_eval_weights for x in groups)

    def _calls(self) -> int | None:
        """Return the number of completed steps, if the groups keep it."""
        if not self._scheduled:
            return None
        return max((int(group.get("step", 0)) for group in self.param_groups), default=0)

    def _show(self, groups: list[ParamGroup], calls: int, own: Any = ()) -> None:
        """Set the count of steps, and the value that each schedule gives the next one."""
        for group, entries in zip(own or map(self._new_group, groups), groups, strict=True):
            entries["step"] = calls
            if group is not None:
                group.show(entries, calls)

    def _members(self, groups: list[ParamGroup]) -> list[Member]:
        return self._bind(groups).members(params_in(groups))
