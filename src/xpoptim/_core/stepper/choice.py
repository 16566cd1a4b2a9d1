"""Who gets which rule."""

from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from xpoptim._core import clock
from xpoptim._core.clips import Clip
from xpoptim._core.guard import Guard
from xpoptim._core.stepper.base import Arrays, Stepper
from xpoptim._core.template import Template
from xpoptim._state.storage import Storage
from xpoptim._targets.job import IDLE
from xpoptim._util.lists import pick


class ChoiceMethods(Stepper):
    """Parameter i has `_templates[_choices[i]]`, or `IDLE` if it is frozen.

    Args:
        aliases: The names by which the optimizer chooses, if those need not be unique.
        cpu_counts: Keep the counters in NumPy arrays, wherever the parameters are.

    Attributes:
        is_part: Whether the host steps the rest of the model apart from these parameters.
    """

    is_part = False
    _guard: Guard | None = None
    _norm_scope: Hashable = None  # that of a norm of all gradients that is taken within the step

    def __init__(
        self, names: Sequence[str], storage: Storage, aliases: Any = None, cpu_counts: bool = False
    ) -> None:
        super().__init__(names, storage)
        self._aliases = aliases or self.names
        self._cpu_counts = cpu_counts

    def assign(self, opt: Any, params: Arrays, rules: Sequence[Any] | None = None) -> None:
        self._clips: list[Clip] = []
        self._norm_scope = None
        self.is_timed, self._watcher, self._guard = False, None, opt._guard
        self._dithered: Sequence[int] = ()  # the templates that round at random with no seed
        if rules is None and opt._is_rule:
            self._templates, self._choices = [opt._template], (0,) * len(params)
            self._dithered = [0] if self._find_dithered(params) else []
            return
        if rules is None:
            rules = self._choose_rules(opt, params)
        self._templates, choices = _list_templates(rules)
        if dithered := self._find_dithered(params):
            self._set_apart(dithered, choices)
        if self._guard and self.is_part:
            raise TypeError(
                "Guarded needs all gradients at once, but this host steps one array at a time. In "
                "its place, check xo.all_finite before the updates."
            )
        present, aliases, arrays = self._present(params)
        for clip in opt._clips(aliases, arrays):
            if self.is_part:
                raise TypeError(
                    "Clipped needs all gradients at once, but this host steps one array at a "
                    "time. In its place, call xo.clip_by_global_norm before the updates."
                )
            positions = pick(present, clip.positions)
            own = self._set_apart(positions, choices) if clip.last else ()
            self._clips.append(clip._replace(positions=positions, formulas=own))
        if not self._clips:
            self._norm_scope = next(filter(None, (x.norm_scope for x in self._templates)), None)
        self._choices = tuple(choices)
        self._dithered = list({choices[i] for i in dithered} - {IDLE})
        watcher = opt._watcher() if IDLE in choices else None
        self._watcher = watcher and watcher._template
        self._timings = [x.timing for x in (*self._templates, self._watcher) if x is not None]
        self.is_timed = any(timing != clock.UNTIMED for timing in self._timings)

    def _find_dithered(self, params: Arrays) -> Sequence[int]:
        """Return the positions of the parameters whose state does not say to round at random."""
        if self.storages:
            return [i for i, x in enumerate(self.names) if self.storages[x].rounds_without_seed]
        return range(len(params)) if self.storage.rounds_without_seed else ()

    def _set_apart(self, positions: Sequence[int], choices: list[int]) -> Sequence[int]:
        """Give some parameters templates that no other has, and return where those are."""
        if len(positions) == len(choices):
            return range(len(self._templates))
        copies: dict[int, int] = {}
        for i in positions:
            shared = choices[i]
            if shared == IDLE:
                continue
            if shared not in copies:
                copies[shared] = len(self._templates)
                self._templates.append(self._templates[shared])
            choices[i] = copies[shared]
        return list(copies.values())

    def _present(self, params: Arrays) -> tuple[list[int], Sequence[str], Arrays]:
        """Return the positions, aliases and arrays of the parameters that are not None."""
        present = [i for i, param in enumerate(params) if param is not None]
        if len(present) == len(params):
            return present, self._aliases, params
        return present, pick(self._aliases, present), pick(params, present)

    def _choose_rules(self, opt: Any, params: Arrays) -> Sequence[Any]:
        present, aliases, arrays = self._present(params)
        rules: Sequence[Any] = opt._assign(aliases, arrays)
        if len(present) == len(params):
            return rules
        by_position = dict(zip(present, rules, strict=True))
        return [by_position.get(i) for i in range(len(params))]


def _list_templates(rules: Sequence[Any]) -> tuple[list[Template], list[int]]:
    """Return the template of each different rule, and where each of `rules` is in that list."""
    if rules and rules[0] is not None and all(map(is_, rules, repeat(rules[0]))):
        return [rules[0]._template], [0] * len(rules)
    templates: list[Template] = []
    by_value: dict[Hashable, int] = {}
    by_id = {id(None): IDLE}
    for rule in rules:
        if id(rule) in by_id:
            continue
        # A selector makes a new rule for every parameter; equal ones share a kernel call.
        value = rule._template.twins or id(rule)
        if value not in by_value:
            by_value[value] = len(templates)
            templates.append(rule._template)
        by_id[id(rule)] = by_value[value]
    return templates, [by_id[id(rule)] for rule in rules]
