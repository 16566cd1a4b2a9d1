"""Optimizers behind MLX's interface against MLX's own, eagerly and under `mx.compile`."""

from functools import partial
from itertools import product

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.utils import tree_map

import xpoptim.adapters.mlx
from benchmarks import report
from benchmarks.timing import Contender, Result, race

MODULES = {"adapters.mlx": xpoptim.adapters.mlx, "MLX": mlx.optimizers}
MODELS = {"26 small tensors": (2, 32, 201), "3.5M parameters": (2, 384, 21)}
RATE = mlx.optimizers.cosine_decay(1e-3, 10**6)
RULES = {
    "SGD": lambda module: module.SGD(RATE, momentum=0.9),
    "Lion": lambda module: module.Lion(RATE),
    "AdamW": lambda module: module.AdamW(RATE),
    "AdamW with bias correction": lambda module: module.AdamW(RATE, bias_correction=True),
    "Adafactor": lambda module: module.Adafactor(),
    "Muon": lambda module: module.Muon(RATE),
}


def contender(optimizer, depth, width, is_compiled):
    model = nn.TransformerEncoder(depth, width, num_heads=4)
    grads = tree_map(lambda x: mx.random.normal(x.shape), model.trainable_parameters())
    state = [model.state, optimizer.state]
    update = partial(optimizer.update, model)
    if is_compiled:
        update = mx.compile(update, inputs=state, outputs=state)

    def step(_):
        update(grads)
        mx.eval(state)

    step(None)  # a compiled step is traced again once it has made its state
    return Contender(step)


def main():
    print(report.HEADER)
    for rule, work in product(RULES, MODELS):
        depth, width, rounds = MODELS[work]
        if rule == "Muon" and width > 100:  # seconds for a step on a CPU, all in matrix products
            continue
        for how, bound in (("eager", 1.5), ("mx.compile", 1.1)):
            contenders = {
                name: contender(RULES[rule](module), depth, width, how != "eager")
                for name, module in MODULES.items()
            }
            timings = race(contenders, rounds)
            result = Result(f"{rule}, {work}, {how}", ("adapters.mlx",), "MLX", bound, timings)
            print(report.row(result), flush=True)


if __name__ == "__main__":
    main()
