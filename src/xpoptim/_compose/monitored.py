"""Statistics of each step, taken while it is written."""

from collections.abc import Sequence
from typing import Any, ClassVar

from xpoptim._backends import require_array
from xpoptim._compose.wrapper import Wrapper
from xpoptim._core.clips import Clip
from xpoptim._core.guard import SKIPPED
from xpoptim._core.optimizer import Optimizer, require_optimizer
from xpoptim._ir.feed import FEED
from xpoptim._rules.shared import Update, norm
from xpoptim._state.layout import find_keeper, unpack
from xpoptim._util.typing import Array, Namespace, Slots, State

NORMS = ("grad_norm", "update_norm", "param_norm")


class Monitored(Wrapper):
    """Keeps three 2-norms of each parameter from its last step, which `stats` returns.

    They are those of its gradient before any `Clipped` inside this, of the change that `inner`
    made, decay included, and of the weight after it.

    >>> import numpy as np, xpoptim as xo
    >>> opt, params = xo.Monitored(xo.SGD(0.5)), {"w": np.array([4.0])}
    >>> _, state = opt.step(params, {"w": np.array([2.0])}, opt.init(params))
    >>> xo.stats(opt, state)
    {'grad_norm': {'w': 2.0}, 'update_norm': {'w': 1.0}, 'param_norm': {'w': 3.0}}
    """

    late_slots: ClassVar[tuple[str, ...]] = NORMS

    def _check(self) -> None:
        super()._check()
        if any(isinstance(member, Monitored) for member in self.inner._walk()):
            raise ValueError("Monitored has another inside it, which keeps the same norms")

    @property
    def wide_slots(self) -> tuple[str, ...]:
        return NORMS

    def _clips(self, names: Sequence[str], params: Sequence[Array]) -> list[Clip]:
        return [clip._replace(is_watched=True) for clip in super()._clips(names, params)]

    def slots(self, xp: Namespace, param: Array) -> Slots:
        slots = super().slots(xp, param)
        for name in slots.keys() & set(NORMS):
            raise ValueError(f"{type(self.inner).__name__} has a slot {name!r}, as Monitored has")
        return slots | {name: xp.zeros((), dtype=param.dtype) for name in NORMS}

    def update(self, xp: Namespace, param: Array, grad: Array, t: Array, **slots: Any) -> Update:
        clipped_by = FEED.get().clipped_by
        change, slots = self.inner.update(xp, param, grad, t, **_without_norms(slots))
        change = change if change.shape == param.shape else xp.zeros_like(param) + change
        norms = norm(xp, grad) / clipped_by, norm(xp, change), norm(xp, param + change)
        return change, slots | dict(zip(NORMS, norms, strict=True))

    def eval_param(self, xp: Namespace, param: Array, t: Array, **slots: Any) -> Array:
        return self.inner.eval_param(xp, param, t, **_without_norms(slots))


def _without_norms(slots: Slots) -> Slots:
    return {name: x for name, x in slots.items() if name not in NORMS}


def stats(opt: Optimizer, state: State) -> dict[str, Any]:
    """Return what the `Guarded` and the `Monitored` in `opt` have kept, as Python numbers.

    "skipped" counts the steps that were skipped. "grad_norm", "update_norm" and "param_norm" each
    have a number for every parameter that has been stepped. This waits for the device, and under
    `jax.jit` it gives 0-d arrays.
    """
    members = list(require_optimizer(opt)._walk())
    records, found = unpack(state)[1] if state else {}, dict[str, Any]()
    if opt._guard is not None:
        keeper = find_keeper(records)
        (skipped,) = [0.0] if keeper is None else _read([records[keeper].slots[SKIPPED]])
        found["skipped"] = int(skipped) if type(skipped) is float else skipped
    stepped = {
        name: record.slots
        for name, record in records.items()
        if NORMS[0] in record.slots and (type(record.updates) is not int or record.updates)
    }
    if stepped or any(isinstance(member, Monitored) for member in members):
        values = iter(_read([slots[key] for key in NORMS for slots in stepped.values()]))
        found |= {key: dict(zip(stepped, values, strict=False)) for key in NORMS}
    return found


def _read(arrays: Sequence[Array]) -> list[Any]:
    """Fetch 0-d arrays with one wait, unless they are traced."""
    if not arrays:
        return []
    backend = require_array(arrays[0], "a statistic")
    if backend.fetch_refusal(arrays[0]) is not None:
        return list(arrays)
    if backend.numpy_view(arrays[0]) is not None:
        return list(map(float, arrays))
    wide = backend.widest_float(arrays[0])
    beside = [backend.astype(backend.beside(x, arrays[0]), wide) for x in arrays]
    return list(map(float, backend.fetch(backend.xp.stack(beside))))
