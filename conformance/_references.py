"""Reads the calls that were recorded from packages which have no dialect, such as `prodigyopt`."""

from typing import Any

import xpoptim as xo

_RULES: dict[str, Any] = {
    "AdamWLegacy": xo.AdamW,
    "AdamWScheduleFree": xo.ScheduleFreeAdamW,
    "SGDScheduleFree": xo.ScheduleFreeSGD,
    "ScalableShampoo": xo.Shampoo,
}
_THEIR_WAYS: dict[str, dict[str, Any]] = {
    "NorMuon": {"any_rank": True, "ns_dtype": None},
    "SOAP": {"any_rank": True, "blocks": False, "bounded": False},
    "ScalableShampoo": {
        "any_rank": True,
        "max_precondition_dim": 8192,
        "precondition_frequency": 1000,
        "refresh_at_start": False,
    },
}
"""The switches for what those packages do, and our rules by default do not."""

_FIELDS = {
    "correct_bias": "debias",
    "diagonal_eps": "graft_eps",
    "max_precond_dim": "max_precondition_dim",
    "no_preconditioning_for_layers_with_dim_gt": "max_precondition_dim",
    "preconditioning_compute_steps": "precondition_frequency",
    "shape_interpretation": "merge_dims",
    "start_preconditioning_step": "start_step",
}
_CHOICES: dict[str, tuple[str, Any]] = {
    "cautious_weight_decay": ("decay_mode", ("decoupled", "cautious")),
    "decouple": ("decay_mode", ("l2", "decoupled")),
    "decoupled_weight_decay": ("decay_mode", ("decoupled", "shrink")),
    "graft_type": ("graft", ("none", "sgd", "adagrad", "rmsprop", "sign")),
    "use_adjusted_lr": ("adjust_lr_fn", (None, "match_rms_adamw")),
    "weight_decouple": ("decay_mode", ("l2", "decoupled")),
}


def translated(name: str, /, caution: bool = False, **arguments: Any) -> xo.Optimizer:
    """Make a call on our rule. What it leaves out takes the rule's default, which is so checked."""
    fields = dict(_THEIR_WAYS.get(name, {}))
    for key, value in arguments.items():
        if key == "betas":
            fields |= {f"beta{i}": beta for i, beta in enumerate(value, 1)}
        elif key in _CHOICES:
            field, choices = _CHOICES[key]
            fields[field] = choices[value]
        else:
            fields[_FIELDS.get(key, key)] = value
    rule: xo.Rule = (_RULES.get(name) or getattr(xo, name))(**fields)
    return xo.Cautious(rule) if caution else rule
