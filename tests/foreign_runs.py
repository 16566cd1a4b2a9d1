"""Runs of other packages, stopped halfway. With `requirements/bench.txt`, this writes them anew."""

from importlib import import_module
from pathlib import Path

import torch

FOLDER = Path(__file__).parent / "adapters" / "foreign"
STEPS = 12

_PRODIGY, _FREE, _BNB = "prodigyopt:Prodigy", "schedulefree:", "bitsandbytes.optim:"
RUNS = {
    "prodigy": (_PRODIGY, {"d0": 1e-3, "weight_decay": 0.1, "use_bias_correction": True}),
    "prodigy-coupled": (_PRODIGY, {"d0": 1e-3, "weight_decay": 0.1, "decouple": False}),
    "prodigy-sliced": (_PRODIGY, {"slice_p": 11}),
    "adamw-free": (_FREE + "AdamWScheduleFree", {"lr": 0.02, "warmup_steps": 16}),
    "adamw-free-eval": (_FREE + "AdamWScheduleFree", {"lr": 0.02, "weight_decay": 0.1}),
    "sgd-free-eval": (_FREE + "SGDScheduleFree", {"lr": 0.1, "r": 0.5}),
    "radam-free": (_FREE + "RAdamScheduleFree", {}),
    "adamw-32": (_BNB + "AdamW32bit", {"lr": 0.01, "betas": (0.8, 0.95)}),
    "adamw-8": (_BNB + "AdamW8bit", {"lr": 0.01, "betas": (0.8, 0.95)}),
    "lamb-32": (_BNB + "LAMB", {}),
    "lion-32": (_BNB + "Lion32bit", {"lr": 0.003, "weight_decay": 0.1}),
    "lion-8": (_BNB + "Lion8bit", {"lr": 0.003, "weight_decay": 0.1}),
}


def make_params(run):
    """bitsandbytes has 8 bits only for 4,096 elements or more. Prodigy treats zeros apart."""
    shape = (70, 60) if run.endswith("-8") else (7, 6)
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return [torch.nn.Parameter(matrix), torch.nn.Parameter(torch.zeros(5))]


def train(optimizer, params, first):
    for step in range(first, first + STEPS):
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = param.detach() - 2 + torch.randn(param.shape, generator=generator)
        optimizer.step()
    return [x.detach().clone() for x in params]


def write(run):
    module, _, name = RUNS[run][0].partition(":")
    params = make_params(run)
    optimizer = getattr(import_module(module), name)(params, **RUNS[run][1])
    switch = getattr(optimizer, "train", lambda: None)
    switch()
    train(optimizer, params, 0)
    if run.endswith("-eval"):
        optimizer.eval()
    path = FOLDER / f"{run}.pt"
    torch.save({"weights": [x.detach() for x in params], "optimizer": optimizer.state_dict()}, path)
    switch()
    later = {"later": train(optimizer, params, STEPS), "d": optimizer.param_groups[0].get("d")}
    torch.save(torch.load(path) | later, path)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for each in RUNS:
        write(each)
