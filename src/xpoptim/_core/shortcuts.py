"""Letting a rule's run skip the stepper while nothing changes, where its target has a shortcut.

A shortcut refuses nothing itself. It declines whatever is not as at the step that made it, before
anything is written, and the stepper then validates that as usual.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple
from weakref import ref

from xpoptim._compat.environment import read_fuse
from xpoptim._core.stepper import RuleStepper
from xpoptim._core.template import Template
from xpoptim._state.layout import StateLayout
from xpoptim._state.model import Model
from xpoptim._targets.job import Shortcut
from xpoptim._util.typing import Array, State, Tree


class _Way(NamedTuple):
    """A shortcut, with the key of its formula and all else that it takes for granted."""

    shortcut: Shortcut
    key: Hashable
    setting: tuple[object, ...]
    layout: StateLayout


_RUNS: dict[int, tuple[ref[Array], ref[Array], _Way | None]] = {}
"""The two counters that a step has returned, by the id of the first, and any way on from there.

Only these may take a shortcut. Others might be negative, and reading them waits for the last step.
"""


def _read_setting(model: Model, inplace: bool) -> tuple[object, ...]:
    return model.names, model.tree.names, inplace, read_fuse()


def _note_run(state: State, way: _Way | None) -> None:
    key = id(state["step"])
    forget = partial(_RUNS.pop, key)  # a callback's argument serves as the default
    _RUNS[key] = ref(state["step"], forget), ref(state["counts"]), way


def take_shortcut(
    template: Template, model: Model, grads: Tree, state: State, inplace: bool
) -> tuple[Tree, State] | None:
    """Return the parameters and the state after a step, or None if the stepper must take it."""
    if type(state) is not dict or (run := _RUNS.get(id(state.get("step")))) is None:
        return None
    _, counts, way = run
    if way is None or state.get("counts") is not counts():
        return None
    if way.setting != _read_setting(model, inplace):
        return None
    if (arrays := way.shortcut.list_arrays(model.params, (grads, state), inplace)) is None:
        return None
    formula = template.constant or template.at(state["step"])
    if formula.key != way.key:
        return None
    new, size = way.shortcut.run(arrays, formula), len(model.names)
    state = way.layout.filled(new[size:])
    _note_run(state, way)
    return model.rebuild(new[:size]), state


def find_shortcut(
    stepper: RuleStepper, model: Model, grads: Tree, before: State, after: State, inplace: bool
) -> None:
    """Keep for the next step any shortcut to the one that `stepper` has just taken."""
    if (call := stepper.find_sole_call()) is None or before.keys() != after.keys():
        return
    (runner, key), way = call, None
    if id(before["step"]) in _RUNS:  # a caller who remakes each state would never take one
        layout, held = StateLayout.of(before)
        arrays = [*model.params, *model.gradients(grads), *held]
        if (shortcut := runner.make_shortcut(arrays, (grads, before))) is not None:
            way = _Way(shortcut, key, _read_setting(model, inplace), layout)
    _note_run(after, way)
