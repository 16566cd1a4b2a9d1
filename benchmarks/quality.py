"""Train with each way of storing a run, and compare the final loss with that of float32 state.

Every run has the same first weights, which bfloat16 can hold, and the same batches. The passes
compute in float32 from the weights as they are stored, so that only storage differs.
"""

import argparse
import statistics
from functools import partial
from pydoc_data.topics import topics

import torch
from torch.func import functional_call

import xpoptim as xo
from benchmarks.workloads import MODES
from examples.char_transformer import BATCH, Transformer, load_text, row
from xpoptim.adapters import torch as optim


def contenders():
    from bitsandbytes.optim import AdamW8bit

    ours = {name: (x, partial(optim.AdamW, **options)) for name, (x, options) in MODES.items()}
    return {
        "float32, torch.optim": ("float32", torch.optim.AdamW),
        "bitsandbytes": ("float32", AdamW8bit),
        **ours,
        "bfloat16, no option": ("bfloat16", optim.AdamW),
        "bfloat16, torch.optim": ("bfloat16", torch.optim.AdamW),
    }


def matrix_contenders(name):
    """Return a rule that multiplies matrices, with float32 state and in 8 bits."""

    def store(opt, **options):
        def make(named, **settings):
            return optim.wrap(opt.replace(**settings), named, **options)

        return "float32", make

    def for_blocks(**changes):
        muon = xo.Muon(adjust_lr_fn="match_rms_adamw", **changes)
        return xo.Groups({"blocks.*.weight": muon}, default=xo.AdamW())

    opt = {"muon": for_blocks(), "soap": xo.SOAP()}[name]
    found = {"float32": store(opt), "int8": store(opt, state_dtype="int8")}
    if name == "muon":
        found["int8, as floats"] = store(for_blocks(momentum_encoding="float"), state_dtype="int8")
    return found


def trained(model, loss, batches, held_out, lr, dtype, make):
    """Return the held-out loss after a warm-up of a tenth and a linear decay to 0."""
    stored = {
        name: x.detach().bfloat16().to(getattr(torch, dtype)).requires_grad_()
        for name, x in model.named_parameters()
    }

    def measured(batch):
        weights = {name: x.float() for name, x in stored.items()}
        return loss(lambda *args, **named: functional_call(model, weights, args, named), batch)

    optimizer, steps = make(list(stored.items()), lr=lr, weight_decay=0.01), len(batches)
    for step, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = lr * min(10 * (step + 1), (steps - step) / 0.9) / steps
        optimizer.zero_grad()
        measured(batch).backward()
        optimizer.step()
    with torch.no_grad():
        return statistics.mean(float(measured(batch)) for batch in held_out)


def from_scratch(dtype, make, seed, steps=1500, device="cpu"):
    torch.manual_seed(seed)
    model, (text, held_out) = Transformer(), load_text()
    batches = text[torch.randint(len(text), (steps, BATCH))]
    model, batches, held_out = (x.to(device) for x in (model, batches, held_out))
    return trained(model, lambda f, x: f(x), batches, [held_out], 3e-3, dtype, make)


def fine_tuned(dtype, make, seed, steps=60, name="distilbert/distilgpt2", lr=5e-5):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(name).eval()  # without dropout
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(dict.fromkeys(found)), verbose=False)
    batches = torch.tensor(tokens.input_ids).unfold(0, 128, 128).view(-1, 2, 64)
    batches = batches[torch.randperm(len(batches))]
    data = batches[:steps], batches[-30:]
    return trained(model, lambda f, x: f(x, labels=x).loss, *data, lr, dtype, make)


def main():
    tasks = {"scratch": (from_scratch, range(3)), "distilgpt2": (fine_tuned, range(1))}
    tasks["distilgpt2-slow"] = (partial(fine_tuned, lr=1e-5), range(1))
    matrix_tasks = ("muon", "soap")
    tasks |= dict.fromkeys(matrix_tasks, tasks["scratch"])
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("task", choices=tasks)
    chosen = parser.parse_args().task
    task, seeds = tasks[chosen]
    storages = matrix_contenders(chosen) if chosen in matrix_tasks else contenders()
    row("Storage", "Held-out loss by seed", "Mean, against float32")
    row(*["---"] * 3)
    means = []
    for name, (dtype, make) in storages.items():
        losses = [task(dtype, make, seed) for seed in seeds]
        means.append(statistics.mean(losses))
        row(name, ", ".join(f"{x:.4f}" for x in losses), f"{means[-1] / means[0] - 1:+.2%}")


if __name__ == "__main__":
    main()
