"""Giving each parameter of a model the optimizer that suits it."""

import glob
import numbers
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from xpoptim._compose.groups import AS_GIVEN, Groups
from xpoptim._compose.layout import Layout, is_elementwise
from xpoptim._compose.patterns import list_unmatched, matches
from xpoptim._compose.ratios import scale
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.optimizer import Optimizer, changed, require_optimizer
from xpoptim._core.rule import Rule, is_per_array
from xpoptim._models.depth import count_layers_above
from xpoptim._models.roles import read_model
from xpoptim._models.weight import Weight
from xpoptim._rules.adam import AdamW
from xpoptim._util.messages import some, suggest, type_name
from xpoptim.host._settings import map_rates

_GRADIENT_TERMS = ("maximize", "grad_scale", "clip_norm", "clip_value", "lazy")


def for_model(
    model: Any,
    opt: Optimizer,
    *,
    rest: Optimizer | None = None,
    layer_decay: float | None = None,
    stacked: str | Sequence[str] = (),
    override: Mapping[str, Optimizer | None] | None = None,
) -> Groups:
    """Return an optimizer that gives `opt` a model's hidden matrices, each with its `Layout`.

    Embeddings, heads, routers and vectors get `rest`, and vectors get no weight decay. The result
    is an ordinary value, which keeps no reference to the model. `explain` shows what it has found.

    Args:
        model: A torch, Keras, Flax NNX or MLX model, or a tree of arrays. It need have no values.
        opt: A rule, in any wrappers but `Clipped`, which belongs around the result.
        rest: The default is `opt`. For Muon it is `AdamW(1e-3)`, or under "match_rms_adamw" an
            `AdamW` with Muon's rate and decay. A bare rule goes into the wrappers of `opt`.
        layer_decay: Multiply each rate by this, once for each block between it and the head.
        stacked: Patterns for the parameters whose first axis counts layers.
        override: Patterns with their optimizers, as in `Groups`. They win, and are used as given.

    Raises:
        ValueError: If it cannot tell what a parameter is. It does not guess.

    >>> import numpy as np, xpoptim as xo
    >>> shapes = {"embed.embedding": (100, 8), "mlp.kernel": (8, 32), "head.kernel": (32, 100)}
    >>> opt = xo.for_model({name: np.ones(shape) for name, shape in shapes.items()}, xo.Muon())
    >>> opt.members["mlp.kernel"], opt.members["head.kernel"]
    (Layout(inner=Muon(), outputs=1), AdamW())
    """
    if isinstance(model, Optimizer):
        raise TypeError("for_model takes the model first, and then the optimizer")
    _check_member(opt, "opt")
    rest = _wrap_like(opt, _choose_rest(opt) if rest is None else _check_member(rest, "rest"))
    listing = read_model(model, [stacked] if isinstance(stacked, str) else stacked)
    overridden = _find_overridden(listing.weights, override)
    weights = [x for x in listing.weights if x not in overridden]
    _refuse_unread(weights, opt, rest)
    if opt != rest and not overridden and all(x.role != "hidden" for x in weights):
        raise ValueError(
            f"for_model finds no hidden matrix for {type(opt).__name__} among "
            f"{some([x.name for x in weights])}: name one in override="
        )
    above = dict.fromkeys(weights, 0)
    if layer_decay is not None and layer_decay != 1:
        _check_layer_decay(layer_decay, weights)
        above = dict(zip(listing.weights, count_layers_above(listing), strict=True))

    @cache  # equal members are then one object, which is stepped and stored once
    def make_member(role: str | None, layers: int, **axes: Any) -> Optimizer:
        member = opt if role == "hidden" else rest
        if role == "vector":
            member = changed(member, {"weight_decay": 0.0})
        if layers:
            member = _scale_rate(member, float(layer_decay or 1) ** layers)
        return Layout(member, **axes) if axes else member

    members = {AS_GIVEN: opt, **(override or {})}
    for weight in listing.weights:
        if weight in overridden:
            member = overridden[weight]
        else:
            axes = _describe_axes(weight, opt if weight.role == "hidden" else rest)
            member = make_member(weight.role, above[weight], **axes)
        for name in weight.names:
            members.setdefault(glob.escape(name), member)
    # An optimizer may be given only the trained parameters, but never one that was not read.
    return Groups(members, require_match=False)


def _check_member(opt: Any, label: str) -> Optimizer:
    if not is_per_array(require_optimizer(opt)):
        raise TypeError(f"for_model: {label} steps the whole model itself, and takes no groups")
    if any(isinstance(x, Groups) for x in opt._walk()):
        raise TypeError(f"for_model: {label} has Groups of its own. Pass its patterns as override=")
    if opt._may_clip:
        raise ValueError(
            f"for_model: Clipped or Guarded in {label} would span no whole model. Put it around "
            "the result: xo.Clipped(xo.for_model(model, opt), max_norm)"
        )
    for member in opt._walk():
        if isinstance(member, Layout) or (isinstance(member, Rule) and member._names_own_axes):
            raise ValueError(
                f"for_model finds each parameter's axes itself, but {member!r} names some: leave "
                "out Layout, row_axes, column_axes and adjust_lr_fn='transposed'"
            )
    checked: Optimizer = opt
    return checked


def _wrap_like(opt: Optimizer, rest: Optimizer) -> Optimizer:
    """Give a bare rule the wrappers of `opt`, or only part of the model would be averaged."""
    if not isinstance(opt, Wrapper) or isinstance(rest, Wrapper):
        return rest
    return opt._with({"inner": _wrap_like(opt.inner, rest)})


def _choose_rest(opt: Optimizer) -> Optimizer:
    """Return the rule inside the wrappers of `opt`, or AdamW if that takes only matrices."""
    while isinstance(opt, Wrapper):
        opt = opt.inner
    try:
        opt.init(np.ones(2))
    except ValueError:
        pass
    else:
        return opt
    kept, values = list(_GRADIENT_TERMS), vars(opt)
    kept += ["decay_mode"] * (values.get("decay_mode") == "cautious")
    kept += ["weight_decay"] * (not opt._is_on("weight_decay") and "weight_decay" in values)
    if values.get("adjust_lr_fn") == "match_rms_adamw" or values.get("update_scale") == "match_rms":
        kept += ["lr", "weight_decay", "decay_mode"]
    elif "lr" in opt._fields and opt._fields["lr"].is_schedule(values["lr"]):
        raise ValueError(
            f"for_model: {type(opt).__name__}'s rate has a schedule, which is not on AdamW's "
            "scale. Pass rest=xo.AdamW(its own schedule), or share one with "
            "adjust_lr_fn='match_rms_adamw'"
        )
    return AdamW(**{key: values[key] for key in kept if key in opt._fields})


def _find_overridden(weights: list[Weight], override: Any) -> dict[Weight, Optimizer | None]:
    """Return the optimizer of the first pattern that matches any of a weight's names."""
    if override is None:
        return {}
    if not isinstance(override, Mapping):
        raise TypeError(f"for_model: override must be a dict, found {type_name(override)}")
    patterns, members = tuple(override), list(override.values())
    Groups(override)  # which checks it
    names = tuple(name for weight in weights for name in weight.names)
    for pattern in list_unmatched(patterns, names):
        raise ValueError(f"override: {pattern!r} matches no parameter.{suggest(pattern, names)}")
    found = dict(zip(names, matches(patterns, names), strict=True))
    firsts = {x: [i for name in x.names for i in found[name]] for x in weights}
    return {weight: members[min(own)] for weight, own in firsts.items() if own}


def _refuse_unread(weights: list[Weight], opt: Optimizer, rest: Optimizer) -> None:
    """Raise for the weights of unknown role, unless every reading would give the same steps."""
    unread = [x for x in weights if x.role is None and not x.is_frozen]
    if flat := [x.name for x in unread if len(x.shape) < 2]:
        raise ValueError(
            f"for_model cannot read {some(flat)}, which have been flattened: call it before the "
            "model is sharded"
        )
    if opt == rest:
        unread = [x for x in unread if len(x.own_shape) > 2 and not is_elementwise(opt)]
    if not unread:
        return
    first, pattern = unread[0], _generalise(unread[0].name)
    shapes = [f"{x.name} {x.shape}" for x in {_generalise(x.name): x for x in unread}.values()]
    if len(first.own_shape) == 2:
        axes = "outputs=0)} if it is an (out, in) matrix, with outputs=1 for (in, out)"
    elif first.leaf.endswith("kernel"):
        axes = "stack=0, outputs=2)} if it is a stack of (in, out) matrices"
    else:
        axes = (
            "stack=0, outputs=1)} if it is a stack of (out, in) matrices, or outputs=2 of (in, out)"
        )
    layers = " If first axes count layers, name those parameters with stacked=."
    raise ValueError(
        f"for_model cannot tell what these parameters are: {'; '.join(shapes)}. Add "
        f"override={{{pattern!r}: xo.Layout(opt, {axes}, or override={{{pattern!r}: xo.AdamW()}} "
        f"if it is no hidden matrix.{layers * (len(first.own_shape) > 2)}"
    )


def _generalise(name: str) -> str:
    return ".".join("*" if label.isdigit() else glob.escape(label) for label in name.split("."))


def _describe_axes(weight: Weight, opt: Optimizer) -> dict[str, Any]:
    """Return the arguments of a weight's `Layout`, or none if it needs none."""
    if is_elementwise(opt):
        return {}
    axes: dict[str, Any] = {"stack": tuple(range(weight.stack))} if weight.stack else {}
    own = tuple(range(weight.stack, len(weight.shape)))
    if weight.role == "hidden":
        return axes | {"outputs": weight.outputs, "split": weight.split}
    if weight.role == "vector" and (len(own) > 1 or weight.split):
        return axes | {"outputs": own, "split": weight.split}
    return axes | ({"outputs": weight.outputs or own[-1]} if len(own) > 2 else {})


def _check_layer_decay(layer_decay: Any, weights: list[Weight]) -> None:
    if not isinstance(layer_decay, numbers.Real) or not 0 < float(layer_decay) <= 1:
        raise ValueError(f"for_model: layer_decay must be in (0, 1], found {layer_decay!r}")
    if scanned := [x.name for x in weights if x.stack > x.is_experts]:
        raise ValueError(
            f"for_model: layer_decay needs an array for each layer, but {some(scanned)} hold "
            "several, which can only have one rate"
        )


def _scale_rate(opt: Optimizer, factor: float) -> Optimizer:
    return map_rates(opt, lambda lr: scale(lr, factor))
