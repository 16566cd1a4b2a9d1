"""Results as a table, as JSON and as a chart."""

import json
import math
import os
import platform
from importlib.metadata import version

HEADER = "| Work | Peer | Ours over the peer | Target |\n|---|---|---|---|"


def amount(timing, peer):
    """Spell a median, and half the distance between its quartiles as a percentage."""
    if timing.low == timing.high:
        return peer
    scale, unit = (1e6, "µs") if timing.median < 1e-3 else (1e3, "ms")
    spread = (timing.high - timing.low) / 2 / timing.median
    return f"{peer}, {timing.median * scale:,.1f} {unit} ± {spread:.0%}"


def row(result):
    """Return a line of a Markdown table. A missed target is in bold."""
    ratios = []
    for subject in result.subjects:
        ratio = result.ratio(subject)
        missed = result.bound is not None and ratio > result.bound
        ratios.append(f"{subject} **{ratio:.2f}**" if missed else f"{subject} {ratio:.2f}")
    target = "" if result.bound is None else f"≤ {result.bound:.3g}"
    peer = amount(result.timings[result.peer], result.peer)
    return f"| {result.work} | {peer} | {' · '.join(ratios)} | {target} |"


def write_json(results, path):
    packages = ("xpoptim", "numpy", "torch", "jax", "optax", "llvmlite")
    document = {
        "machine": {"architecture": platform.machine(), "cores": os.cpu_count()},
        "versions": {name: version(name) for name in packages},
        "results": [
            result._asdict()
            | {"timings": {name: timing._asdict() for name, timing in result.timings.items()}}
            | {"ratios": {subject: result.ratio(subject) for subject in result.subjects}}
            for result in results
        ],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


_PANELS = {
    ("large, AdamW", "torch fused"): "AdamW, 30M parameters",
    ("many, AdamW", "torch fused"): "AdamW, 1,000 small tensors",
    ("large, NAdam", "floor"): "NAdam, 30M parameters",
    ("large, LAMB", "optax"): "LAMB, 30M parameters",
}


def write_chart(results, path):
    """Draw the headline races that were run, if any, and say whether there were any."""
    races = {_PANELS[key]: r.timings for r in results if (key := (r.work, r.peer)) in _PANELS}
    if not races:
        return False
    from matplotlib.figure import Figure  # the environments of the hosts have no matplotlib

    columns = min(2, len(races))
    figure = Figure(figsize=(5 * columns, 2.1 * math.ceil(len(races) / 2)), layout="constrained")
    for number, (title, timings) in enumerate(races.items(), 1):
        axes = figure.add_subplot(math.ceil(len(races) / 2), columns, number)
        bars = {f"xpoptim on {way}": timings[way] for way in ("NumPy", "torch")}
        bars |= {name: t for name, t in timings.items() if name.startswith(("torch ", "optax"))}
        medians = [timing.median * 1e3 for timing in bars.values()]
        errors = [
            [(t.median - t.low) * 1e3 for t in bars.values()],
            [(t.high - t.median) * 1e3 for t in bars.values()],
        ]
        colours = ["#0077bb" if name.startswith("xpoptim") else "#bbbbbb" for name in bars]
        drawn = axes.barh(list(bars), medians, xerr=errors, color=colours, error_kw={"lw": 0.8})
        axes.bar_label(drawn, [f"{median:.1f} ms" for median in medians], padding=4, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.3 * max(medians)))
        axes.set_title(f"{title}: time per step", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
    return True
