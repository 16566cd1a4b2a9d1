"""The arguments and the `state_dict`s of `prodigyopt`, `schedulefree` and bitsandbytes.

The torch classes read them through this module, which imports none of those packages.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import xpoptim as xo
from xpoptim import host
from xpoptim._util.typing import Array, DType

__all__ = ["AVERAGED", "read_arguments", "read_entry", "read_run", "read_storage"]

_Dict: TypeAlias = dict[str, Any]

AVERAGED = "holds_average"
"""The key of a group whose parameters were saved after the `eval` of `schedulefree`."""

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # bitsandbytes had the longer ones before 0.44
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_OTHER_RULES = {"unorm_vec", "gnorm_vec", "max1"}  # of LAMB, percentile clipping, no blocks
_PRODIGY_SUMS = ("d", "d_max", "d_numerator", "k")


# Arguments


def read_arguments(arguments: Mapping[str, Any], accepts: Callable[[str], bool]) -> _Dict:
    """Return prodigyopt's arguments as our fields. All else stays as it is.

    Our sums always span every element and every process, so two of its arguments have no use.
    """
    fields = dict(arguments)
    if accepts("d0"):
        fields.pop("fsdp_in_use", None)
        fields.pop("slice_p", None)
        if "decouple" in fields:
            mode = "decoupled" if fields.pop("decouple") else "l2"
            if fields.setdefault("decay_mode", mode) != mode:
                raise TypeError("got both decouple and another decay_mode")
    return fields


def read_storage(arguments: Mapping[str, Any], state_dtype: DType) -> tuple[_Dict, DType]:
    """Take out the arguments by which bitsandbytes stores its state, and return `state_dtype`."""
    rest = dict(arguments)
    rest.pop("min_8bit_size", None)  # small slots stay wide here too
    for key, usual in {"args": None, "is_paged": False, "percentile_clipping": 100}.items():
        if (value := rest.pop(key, usual)) != usual:
            raise ValueError(f"bitsandbytes' {key}={value!r} has no counterpart here: leave it out")
    rest.pop("block_wise", None)
    bits = rest.pop("optim_bits", None)
    if bits not in (None, 8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, found {bits!r}")
    if bits is not None and state_dtype is not None:
        raise TypeError("got both optim_bits and state_dtype")
    return rest, {8: "int8", 32: "float32"}.get(bits, state_dtype)


# Runs


def read_run(
    saved: Mapping[str, Any],
    groups: Sequence[_Dict],
    optimizer_of: Callable[[_Dict], xo.Optimizer | None],
) -> _Dict:
    """Return a `state_dict` of one of the packages as ours, and any other as it is.

    Args:
        groups: Those of the optimizer that is to load it.
        optimizer_of: Returns what steps one of those.
    """
    state, packed = dict(saved["state"]), list(saved["param_groups"])
    if [len(x["params"]) for x in packed] != [len(x["params"]) for x in groups]:
        return dict(saved)  # the loader says what is wrong
    for position, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        pairs = zip(theirs["params"], ours["params"], strict=True)
        params = {i: param for i, param in pairs if state.get(i)}
        if theirs.keys() >= {"d_numerator", "d0", "k"}:
            read = _read_prodigyopt
        elif theirs.keys() >= {"train_mode", "weight_sum", "k"}:
            read = _read_schedulefree
        elif any(state[i].keys() & {"state1", _NESTED} for i in params):
            read = _read_bitsandbytes
        else:
            continue
        entries = {i: dict(state[i]) for i in params}
        rule = None if (opt := optimizer_of(ours)) is None else [*host.walk(opt)][-1]
        packed[position] = read(dict(theirs), rule, [(entries[i], x) for i, x in params.items()])
        if "decoupled_weight_decay" in ours:  # which only bitsandbytes' runs get this far with
            packed[position]["decoupled_weight_decay"] = bool(packed[position].pop("decay_mode"))
        state |= entries
    return {**saved, "state": state, "param_groups": packed}


def _require(is_alike: bool, package: str, classes: str) -> None:
    if not is_alike:
        raise ValueError(f"this is a run of {package}, which goes on only in {classes}")


def _read_prodigyopt(group: _Dict, rule: Any, entries: list[tuple[_Dict, Array]]) -> _Dict:
    _require(isinstance(rule, xo.Prodigy), "prodigyopt", "Prodigy")
    if entries and group.get("slice_p", 1) != 1:
        raise ValueError(
            f"this run of prodigyopt has slice_p={group['slice_p']}, and so has not kept most of "
            "the first weights, which Prodigy needs"
        )
    sums = {key: float(group.pop(key)) for key in _PRODIGY_SUMS}
    for entry, param in entries:
        entry |= sums | {host.SHARED_COUNT: sums["k"], "s": entry["s"].reshape(param.shape)}
        start = entry["p0"]  # one number stands for a parameter that began at zero
        entry["p0"] = start.reshape(param.shape) if start.ndim else start.expand(param.shape)
    for key in ("d_denom", "d_hat"):
        group.pop(key, None)
    return read_arguments(group, lambda name: True)


def _read_schedulefree(group: _Dict, rule: Any, entries: list[tuple[_Dict, Array]]) -> _Dict:
    kind = xo.ScheduleFreeAdamW if "betas" in group else xo.ScheduleFreeSGD
    is_alike = isinstance(rule, kind) and "silent_sgd_phase" not in group  # as its RAdam has
    _require(is_alike, "schedulefree", "ScheduleFreeAdamW or ScheduleFreeSGD, as it began")
    counted = {"step": group.pop("k"), "lr_max": max(float(group.pop("lr_max")), 0.0)}
    counted["weight_sum"] = float(group.pop("weight_sum"))
    for entry, _ in entries:
        entry |= counted
    for key in ("scheduled_lr", "foreach"):
        group.pop(key, None)
    return group | ({AVERAGED: True} if not group.pop("train_mode") and entries else {})


def _read_bitsandbytes(group: _Dict, rule: Any, entries: list[tuple[_Dict, Array]]) -> _Dict:
    for entry, param in entries:
        entry |= entry.pop(_NESTED, {})
        is_adam = "state2" in entry and len(group["betas"]) == 2 and isinstance(rule, xo.Adam)
        is_lion = "state2" not in entry and group["betas"][1] > 0 and isinstance(rule, xo.Lion)
        is_plain = entry["state1"].shape == param.shape and not entry.keys() & _OTHER_RULES
        _require((is_adam or is_lion) and is_plain, "bitsandbytes", "AdamW or Lion, as it began")
    kept = {key: x for key, x in group.items() if key not in ("alpha", "t_alpha", "t_beta3")}
    if isinstance(rule, xo.Lion):
        kept.pop("eps", None)
    return kept | {"decay_mode": "decoupled"}  # its Adam decays the weights as its AdamW does


def read_entry(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a parameter's state with the moments of bitsandbytes as floats, under our names.

    This is apart from `read_run`, so that only one parameter's need be that wide at a time.
    """
    if "state1" not in entry:
        return entry
    read = dict(entry)
    for number, slot in _MOMENTS.items():
        if (moment := read.pop(f"state{number}", None)) is None:
            continue
        table, largest = read.pop(f"qmap{number}", None), read.pop(f"absmax{number}", None)
        if largest is not None:
            size = moment.numel()
            block = next((x for x in _BLOCKS if math.ceil(size / x) == len(largest)), None)
            if block is None:
                raise ValueError(f"bitsandbytes' state has {len(largest)} scales for {size} values")
            scales = largest.repeat_interleave(block)[:size].reshape(moment.shape)
            moment = table.to(moment.device)[moment.int()] * scales
        read[slot] = moment
    return read
