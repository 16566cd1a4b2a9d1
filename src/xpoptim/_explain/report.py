"""The table of what each parameter of a model gets."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from xpoptim._backends import backend_of
from xpoptim._models.roles import read_model
from xpoptim._models.walk import is_module, list_weights
from xpoptim._util.dtypes import make_blank
from xpoptim._util.typing import Array
from xpoptim.host import Binding, Group, Member, Storage
from xpoptim.host._explain import name_rule

_COLUMNS = ("Name", "Shape", "Role", "Rule", "Rate", "Decay", "State", "Path")


def make_report(model: Any, binding: Binding, arrays: Sequence[Array]) -> str:
    """Describe a model, given a binding of its trained parameters.

    Only one parameter's state ever exists, which is needed to find its path.
    """
    members = {x.name: (i, x) for i, x in enumerate(binding.members(arrays))}
    # `for_model` may have read the module that a tree came from, and so have found other roles.
    has_roles = is_module(model)
    rows, paths = list[tuple[str, ...]]([_COLUMNS]), dict[Any, str]()
    counts, sizes = Counter[str](), Counter[str]()
    for weight in (read_model if has_roles else list_weights)(model).weights:
        i, member = members.get(weight.name, (0, Member(weight.name, None, None)))
        shape = "×".join(map(str, weight.shape)) or "()"
        start = (weight.name or "(array)", shape, weight.role or "?")
        if member.rule is None:
            rows.append((*start, "-", "-", "-", "0", "frozen"))
            counts["frozen"] += math.prod(weight.shape)
            continue
        has_values = backend_of(member.param) and not getattr(member.param, "is_meta", False)
        dtype = str(member.param.dtype).rpartition(".")[2]
        stand_in = make_blank(weight.shape, dtype)
        storage = binding.storage_of(i)
        size = (member if has_values else member._replace(param=stand_in)).count_bytes(storage)
        kind = (member.rule, weight.shape, dtype, storage)
        if kind not in paths:
            paths[kind] = _find_path(member, storage, binding) if has_values else "has no device"
        rates = (_show_setting(member.rule, key) for key in ("lr", "weight_decay"))
        rows.append((*start, name_rule(member.rule), *rates, f"{size:,}", paths[kind]))
        rule = type(list(member.rule._walk())[-1]).__name__
        counts[rule] += math.prod(weight.shape)
        sizes[rule] += size
    if not has_roles:
        rows = [(*row[:2], *row[3:]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(_pad, rows[0], row, widths)).rstrip() for row in rows]
    counts["In all"], sizes["In all"] = counts.total(), sizes.total()
    totals = [f"{x}: {n:,} parameters, {sizes[x]:,} bytes of state" for x, n in counts.items()]
    return "\n".join([*lines, "", *totals])


def _pad(column: str, text: str, width: int) -> str:
    return text.rjust(width) if column == "State" else text.ljust(width)


def _find_path(member: Member, storage: Storage, binding: Binding) -> str:
    alone = Binding(member.rule, {member.name: member.param}, storage=storage, mode=binding.mode)
    route = alone.find_routes([member.param])[member.name][1]
    assert route is not None
    return route[0] if route[0] in ("fused", "staged", "jit") else ": ".join(route)


def _show_setting(rule: Any, key: str) -> str:
    setting = Group(rule).settings.get(key)
    if setting is None or not setting.is_on:
        return "0" if setting else "-"
    if not setting.is_schedule:
        return f"{float(setting.value):.3g}"
    factor = getattr(setting.value, "schedules", [None])[-1]  # as `layer_decay` adds
    return f"schedule×{factor:.3g}" if isinstance(factor, float) else "schedule"
