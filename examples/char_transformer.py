"""Train one small transformer with five optimizers, and plot loss against steps and against time.

It predicts the next character of Python's language reference, which ships with Python. Every run
has the same first weights and the same batches.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import xpoptim as xo
from xpoptim.adapters import torch as optim

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 4, 64, 16
DECAY = 0.01

GRID = (1 / 9, 1 / 3, 1, 3, 9)
"""What `--tune` tries: the rate is 0.01 times one of these. For Prodigy it is `d_coef` itself."""

TUNED = {"AdamW": 1, "Muon": 1, "SOAP": 1, "Schedule-Free": 1, "Prodigy": 3}


def optimizer_for(name, factor, steps):
    """Return one of the five. What is not set here is at its default."""
    warmup = steps // 10

    def schedule(peak):
        return xo.schedules.warmup(xo.schedules.cosine(peak, steps - warmup), warmup)

    rate = 0.01 * factor
    opt = {
        "AdamW": xo.AdamW(schedule(rate)),
        "Muon": xo.Groups(
            {"blocks.*.weight": xo.Muon(schedule(rate), adjust_lr_fn="match_rms_adamw")},
            default=xo.AdamW(schedule(rate)),
        ),
        "SOAP": xo.SOAP(schedule(rate)),
        "Schedule-Free": xo.ScheduleFreeAdamW(rate, warmup_steps=warmup),
        "Prodigy": xo.Prodigy(
            schedule(1.0), d_coef=factor, safeguard_warmup=True, use_bias_correction=True
        ),
    }[name]
    return xo.Clipped(opt.replace(weight_decay=DECAY), 1.0)


def normed(x):
    return functional.layer_norm(x, (WIDTH,))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(normed(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(normed(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Parameter(0.1 * torch.randn(128, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, windows):
        """Return the mean loss of predicting each character of `windows` from those before it."""
        x = functional.embedding(windows[:, :-1], self.characters) + self.positions
        logits = self.head(normed(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def load_text():
    """Return every window of the training text, and some of the tenth that is held out."""
    # Topics quote each other, so each paragraph is kept once.
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(found))
    held_out = paragraphs[::10]
    del paragraphs[::10]

    def windows(parts, stride):
        codes = "\n".join(parts).encode("ascii", "ignore")
        return torch.tensor(list(codes)).unfold(0, CONTEXT + 1, stride)

    return windows(paragraphs, 1), windows(held_out, 2 * CONTEXT)


class Run(NamedTuple):
    """The steps at which a model was evaluated, the seconds of training until then, its losses."""

    steps: list[int]
    seconds: list[float]
    losses: list[float]
    in_optimizer: float


def train(opt, text, steps, evaluations, seed):
    torch.manual_seed(seed)
    (training, held_out), model = text, Transformer()
    optimizer = optim.wrap(opt, model.named_parameters())
    due = {math.ceil(steps * (k + 1) / evaluations) for k in range(evaluations)}
    points, seconds, in_optimizer = [], 0.0, 0.0
    for step, rows in enumerate(torch.randint(len(training), (steps, BATCH)), 1):
        began = time.perf_counter()
        optimizer.zero_grad()
        model(training[rows]).backward()
        halfway = time.perf_counter()
        optimizer.step()
        if step > 1:  # the first compiles kernels, which a later run in this process would reuse
            seconds += time.perf_counter() - began
            in_optimizer += time.perf_counter() - halfway
        if step in due:
            optimizer.eval()  # Schedule-Free swaps its average in. The others do nothing.
            with torch.no_grad():
                points.append((step, seconds, float(model(held_out))))
            optimizer.train()
    return Run(*map(list, zip(*points, strict=True)), in_optimizer / (steps - 1))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def tune(text, steps):
    """Print the final loss at each point of the grid, and return each optimizer's best."""
    row("Factor", *(f"{factor:.2g}" for factor in GRID))
    row(*["---"] * (1 + len(GRID)))
    best = {}
    for name in TUNED:
        runs = (train(optimizer_for(name, x, steps), text, steps, 1, seed=0) for x in GRID)
        losses = torch.tensor([run.losses[-1] for run in runs])
        best[name] = GRID[losses.nan_to_num(math.inf).argmin()]
        row(name, *(f"{loss:.3f}" for loss in losses))
    print()
    return best


def report(runs, factors):
    row("Optimizer", "Tuned", "Held-out loss", "Seconds", "Optimizer step")
    row(*["---"] * 5)
    for name, run in runs.items():
        factor = factors[name]
        tuned = f"d_coef {factor:.2g}" if name == "Prodigy" else f"lr {0.01 * factor:.2g}"
        times = f"{run.seconds[-1]:.1f}", f"{run.in_optimizer * 1e3:.1f} ms"
        row(name, tuned, f"{run.losses[-1]:.3f}", *times)


def plot(runs, path):
    from matplotlib.figure import Figure  # the model is also trained where there is no matplotlib

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    colours = ("#555555", "#ee7733", "#0077bb", "#009988", "#ee3377")
    for (name, run), colour in zip(runs.items(), colours, strict=True):
        by_step.plot(run.steps, run.losses, color=colour)
        by_time.plot(run.seconds, run.losses, color=colour, label=name)
    by_step.set(xlabel="steps", ylabel="held-out loss, nats per character")
    by_time.set(xlabel="seconds of training")
    by_time.legend(frameon=False)
    for axes in (by_step, by_time):
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--tune", action="store_true", help="search the grid again first")
    parser.add_argument("--plot", type=Path, default=Path("out/char_transformer.png"))
    args = parser.parse_args(argv)
    if args.steps < 10:
        parser.error("--steps must be at least 10")

    text, steps = load_text(), args.steps
    factors = tune(text, steps) if args.tune else TUNED
    runs = {
        name: train(optimizer_for(name, factor, steps), text, steps, math.ceil(steps / 20), seed=1)
        for name, factor in factors.items()
    }
    report(runs, factors)
    plot(runs, args.plot)
    print(f"\nSaved the loss curves to {args.plot}")
    return runs


if __name__ == "__main__":
    main()
