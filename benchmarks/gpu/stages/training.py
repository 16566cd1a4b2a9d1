"""The transformer of examples/char_transformer.py, trained by xpoptim and by torch."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

import xpoptim as xo
from benchmarks.gpu import checks
from benchmarks.gpu.rows import Figures, Row, Setting, require
from benchmarks.quality import from_scratch
from benchmarks.workloads import MODES
from xpoptim.adapters import torch as optim

_TOLERANCE = 0.01  # on a CPU, narrow storage ends within 0.2%
_LEARNT = math.log(128) - 1  # a guess among the 128 characters costs log 128

_Params = Iterable[tuple[str, torch.Tensor]]
_Make = Callable[..., list[torch.optim.Optimizer]]


def _adamw(library: ModuleType, params: _Params, **options: Any) -> list[torch.optim.Optimizer]:
    return [library.AdamW(params, **options)]


def _muon(
    library: ModuleType, params: _Params, is_default: bool = False, **options: Any
) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices, and AdamW the rest.

    Args:
        is_default: Take `xo.Muon`, which a GPU iterates in float16, and not the drop-in class.
    """
    checks.require_muon()
    hidden, others = [], []
    for name, param in params:
        is_hidden = name.startswith("blocks") and param.ndim == 2
        (hidden if is_hidden else others).append(param)
    kind = optim.as_class(xo.Muon()) if is_default else library.Muon
    muon = kind(hidden, adjust_lr_fn="match_rms_adamw", **options)
    return [muon, library.AdamW(others, **options)]


RUNS: dict[str, tuple[_Make, str, dict[str, Any]]] = {
    "AdamW": (_adamw, "float32", {}),
    "AdamW bfloat16 8-bit": (_adamw, *MODES["int8, stochastic"]),
    "Muon": (_muon, "float32", {}),
    "xo.Muon": (_muon, "float32", {"is_default": True}),
    "AdamW bfloat16": (_adamw, *MODES["bfloat16, stochastic"]),
    "AdamW 8-bit": (_adamw, *MODES["int8"]),
}
"""The optimizers, the dtype of our weights, and our storage. torch's run is in float32."""


class _Together:
    """Several optimizers as one."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.param_groups = [group for one in optimizers for group in one.param_groups]

    def zero_grad(self) -> None:
        for one in self.optimizers:
            one.zero_grad()

    def step(self) -> None:
        for one in self.optimizers:
            one.step()


def _train(make: _Make, dtype: str, setting: Setting) -> tuple[float, list[torch.optim.Optimizer]]:
    """Return the held-out loss, and the optimizers that reached it."""
    made: list[torch.optim.Optimizer] = []

    def together(params: _Params, **options: Any) -> _Together:
        made.extend(make(params, **options))
        return _Together(made)

    steps = 20 if setting.is_small else 400
    return from_scratch(dtype, together, seed=0, steps=steps, device=setting.device), made


@cache
def _loss_by_torch(make: _Make, setting: Setting) -> float:
    return _train(partial(make, torch.optim), "float32", setting)[0]


def _run(make: _Make, dtype: str, storage: dict[str, Any], setting: Setting) -> Iterator[Figures]:
    theirs = _loss_by_torch(make, setting)
    ours, optimizers = _train(partial(make, optim, **storage), dtype, setting)
    gap = ours / theirs - 1
    yield {"loss": (ours, theirs), "difference %": 100 * gap, "allowed %": 100 * _TOLERANCE}
    require(ours < _LEARNT, f"the model did not learn: its loss is {ours:.3f}")
    require(abs(gap) <= _TOLERANCE, f"the loss differs from torch's by {gap:+.1%}")
    for optimizer in optimizers:
        checks.require_kernels(xo.explain(optimizer), setting)


def rows(setting: Setting) -> list[Row]:
    return [Row(name, partial(_run, *run)) for name, run in RUNS.items()]
