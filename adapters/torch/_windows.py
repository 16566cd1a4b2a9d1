"""A `state_dict` under `Accumulate`, whose counts of calls mean steps only with their `every`."""

import numpy as np
from torch import Tensor

from xpoptim.adapters.torch._base import ParamGroup
from xpoptim.adapters.torch._entries import Entries
from xpoptim.host import WINDOWS, Binding, Record, pack, unpack


def note_windows(groups: list[ParamGroup], binding: Binding, params: list[Tensor]) -> None:
    """Put into groups that are being saved how many calls make a step."""
    noted = binding.recount(params, pack(0, {})).get(WINDOWS)
    if noted is not None:
        for group in groups:
            group[WINDOWS] = tuple(noted.tolist())


def recount(
    groups: list[ParamGroup], saved: Entries, binding: Binding, params: list[Tensor]
) -> Entries:
    """Convert each "step" that is being loaded. Those of `groups` are changed in place."""
    noted = [group.pop(WINDOWS) for group in groups if WINDOWS in group]
    counted = {str(i): x for i, x in enumerate(params) if "step" in saved.get(x, ())}
    records = {name: Record(int(saved[x]["step"]), saved[x]) for name, x in counted.items()}
    calls = [int(group["step"]) for group in groups if "step" in group]
    step = max(calls or [record.updates for record in records.values()], default=0)
    state = pack(step, records) | ({WINDOWS: np.array(noted[0], np.int32)} if noted else {})
    step, records = unpack(binding.recount(params, state))
    for group in groups:
        if "step" in group:
            group["step"] = step
    return saved | {x: saved[x] | {"step": records[name].updates} for name, x in counted.items()}
