"""Run `identify` on the optimizers of some packages, and rewrite their parts of docs/formulas.md.

No environment holds all the packages, so the arguments name those to do.
"""

import importlib
import inspect
import re
import sys
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from xpoptim.conformance import identify
from xpoptim.conformance._foreign.arguments import spell
from xpoptim.conformance._foreign.identify import Identity
from xpoptim.conformance._foreign.search import TOLERANCE
from xpoptim.conformance._results import short
from xpoptim.conformance._subjects import RULES

PAGE = Path(__file__).resolve().parent.parent / "docs/formulas.md"

# By distribution: the module of its optimizers, and that of their base class.
PACKAGES = {
    "timm": ("timm.optim", "torch.optim"),
    "pytorch-optimizer": ("pytorch_optimizer", "torch.optim"),
    "bitsandbytes": ("bitsandbytes.optim", "torch.optim"),
    "mlx": ("mlx.optimizers", "mlx.optimizers"),
    "paddlepaddle": ("paddle.optimizer", "paddle.optimizer"),
}

# The names of our rules with the usual affixes, and a few other names for them.
COUNTERPARTS = (
    rf"(Paged|Nv|Pytorch|Scalable)?({'|'.join(RULES)})W?(\d+bit|Legacy|TF|BigVision)?"
    "|Momentum|SignSGD|Tiger"
)

# The calls to make, where the defaults are refused or leave the usual formula out.
CALLS: dict[str, list[dict[str, Any]]] = {
    r"timm:AdaBelief": [{}, {"rectify": False}],
    r"timm:Lamb": [{}, {"weight_decay": 0.0}],
    r"timm:Lars": [{}, {"momentum": 0.9, "weight_decay": 0.01}],
    r"timm:Muon": [{}, {"ns_coefficients": "original"}],
    r"bitsandbytes:(SGD|LARS|PytorchLARS).*": [{"momentum": 0.9}],
    r"mlx:AdamW?": [{}, {"bias_correction": True}],
}


def list_classes(package: str) -> dict[str, type]:
    module, home = map(importlib.import_module, PACKAGES[package])
    root = module.__name__.partition(".")[0]
    return {
        name: kind
        for name, kind in sorted(vars(module).items(), key=lambda item: item[0].lower())
        if isinstance(kind, type) and issubclass(kind, home.Optimizer)
        if kind is not home.Optimizer and kind.__module__.startswith(root)
    }


def with_muon_groups(kind: type) -> Any:
    """pytorch-optimizer's Muons want to be told, in a group, that its parameters are matrices."""
    if "use_muon" not in (kind.__doc__ or ""):
        return kind

    def make(params: Any, **arguments: Any) -> Any:
        return kind([{"params": params, "use_muon": True}], **arguments)

    make.__name__, make.__signature__ = kind.__name__, inspect.signature(kind)
    return make


def describe(found: Identity) -> str:
    differences, notes = found.differences, []
    if not differences:
        notes.append("**same**")
    elif all(outcome.experiment.changes for outcome in differences):
        notes.append("differs once its arguments change or decay is on")
    else:
        experiment, error, step, _ = differences[0]
        notes.append(f"differs by {short(error)} from step {step}, on {experiment.design.label}")
    if found.skipped:
        notes.append("for matrices")
    if found.tolerance > TOLERANCE and not differences:
        notes.append("to bfloat16's rounding")
    return ", ".join(notes)


def write_section(package: str) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    others, unusable = [], []
    for name, kind in list_classes(package).items():
        if not re.fullmatch(COUNTERPARTS, name, re.IGNORECASE):
            others.append(name)
            continue
        matches = partial(re.fullmatch, string=f"{package}:{name}")
        for arguments in next((x for key, x in CALLS.items() if matches(key)), [{}]):
            call = f"`{name}({spell(arguments)})`" if arguments else f"`{name}`"
            try:
                found = identify(with_muon_groups(kind), **arguments)
            except (TypeError, ValueError) as error:
                print(call, error, file=sys.stderr)
                unusable.append(call)
                continue
            print(call, found.code, describe(found), file=sys.stderr)
            rows.setdefault((found.code, describe(found)), []).append(call)
    lines = [f"## {package} {metadata.version(package)}", ""]
    lines += ["| Optimizer | Rule | Verdict |", "|---|---|---|"]
    lines += [f"| {', '.join(calls)} | `{code}` | {text} |" for (code, text), calls in rows.items()]
    if others:
        lines += ["", f"Not run, since no rule here has their names: {', '.join(others)}."]
    if unusable:
        lines += ["", f"These took no step on a CPU: {', '.join(unusable)}."]
    return "\n".join(lines) + "\n"


def main(packages: list[str]) -> None:
    sections = {package: write_section(package) for package in packages}
    head, *old = re.split(r"\n(?=## )", PAGE.read_text(encoding="utf-8"))
    sections = {section.split()[1]: section for section in old} | sections
    parts = [head, *(sections[package] for package in PACKAGES if package in sections)]
    PAGE.write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
