"""Pretrain a small Llama and a small mixture of experts, with one line for the optimizer.

They predict the next character of Python's language reference. Muon and SOAP are compared with
AdamW, each at its best rate, from the same first weights. It needs `transformers`.
"""

import argparse

import torch
import transformers

import xpoptim as xo
from examples.char_transformer import BATCH, load_text, row
from xpoptim.adapters import torch as optim

SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
CONFIGS = {
    "Llama": transformers.LlamaConfig(**SIZES, intermediate_size=192),
    "Qwen3-MoE": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, moe_intermediate_size=48),
}
RULES = {
    "AdamW": xo.AdamW(beta2=0.95, weight_decay=0.1),
    "Muon": xo.Muon(adjust_lr_fn="match_rms_adamw"),  # so it shares its rate with AdamW
    "SOAP": xo.SOAP(weight_decay=0.1),
}
GRID = (1.5e-3, 3e-3, 6e-3, 1.2e-2, 2.4e-2)
TUNED = {
    "Llama": {"AdamW": 3e-3, "Muon": 1.2e-2, "SOAP": 6e-3},
    "Qwen3-MoE": {"AdamW": 3e-3, "Muon": 1.2e-2, "SOAP": 1.2e-2},
}
"""The best rates on `GRID`, which `--tune` finds again."""


def train(config, rule, peak, steps, text):
    """Return the held-out loss."""
    torch.manual_seed(0)
    (training, held_out), model = text, transformers.AutoModelForCausalLM.from_config(config)
    ends = {"warmup_steps": steps // 10, "decay_steps": steps // 3}
    rule = rule.replace(lr=xo.schedules.warmup_stable_decay(peak, steps, **ends))

    optimizer = optim.wrap(xo.Clipped(xo.for_model(model, rule), 1.0), model)

    for rows in torch.randint(len(training), (steps, BATCH)):
        optimizer.zero_grad()
        model(training[rows], labels=training[rows]).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return float(model(held_out, labels=held_out).loss)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m examples.pretrain", description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="AdamW's. The others get 3/4")
    parser.add_argument("--tune", action="store_true", help="search each rate again")
    args, text, losses = parser.parse_args(argv), load_text(), {}
    if args.steps < 20:
        parser.error("--steps must be at least 20")

    row("Model", "Optimizer", "Rate", "Steps", "Held-out loss")
    row(*["---"] * 5)
    for model, config in CONFIGS.items():
        for name, rule in RULES.items():
            steps = args.steps if name == "AdamW" else args.steps * 3 // 4
            rates = GRID if args.tune else [TUNED[model][name]]
            tried = {rate: train(config, rule, rate, steps, text) for rate in rates}
            best = min(tried, key=tried.get)
            losses[model, name] = tried[best]
            row(model, name, f"{best:g}", str(steps), f"{tried[best]:.3f}")
    return losses


if __name__ == "__main__":
    main()
