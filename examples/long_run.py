"""Fine-tune distilgpt2 in `Trainer` as a long run would, break it twice, and see it go on.

The weights are bfloat16 and the state has 8 bits. One batch has a NaN loss, and the run is then
resumed from its middle. With `--in-backward`, each gradient is freed as soon as it has been used.
No guard can go with that, since it must see all gradients first, so no batch is spoiled.
"""

import argparse
import pydoc_data.topics
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import xpoptim as xo
import xpoptim.adapters.torch as optim

NAME, STEPS, BAD_STEP = "distilbert/distilgpt2", 8, 5


def make_optimizer(model, in_backward):
    opt = xo.for_model(model, xo.AdamW(5e-5))
    opt = xo.Monitored(opt) if in_backward else xo.Guarded(xo.Monitored(xo.Clipped(opt, 1.0)))
    return optim.wrap(
        opt, model, state_dtype="int8", compensate="stochastic", in_backward=in_backward
    )


class Watching(Trainer):
    """Adds the optimizer's statistics to each row of the log."""

    def log(self, logs, *args, **keywords):
        stats = getattr(self.optimizer, "optimizer", self.optimizer).stats()  # Accelerate wraps it
        if stats["update_norm"]:
            ratios = (x / stats["param_norm"][name] for name, x in stats["update_norm"].items())
            logs["largest_update"] = max(ratios)
            logs["grad_norm"] = sum(x**2 for x in stats["grad_norm"].values()) ** 0.5
        super().log(logs | {"skipped": stats.get("skipped", 0)}, *args, **keywords)


class Unlucky(Watching):
    def compute_loss(self, *args, **keywords):
        loss = super().compute_loss(*args, **keywords)
        return loss * torch.nan if self.state.global_step == BAD_STEP else loss


def train(folder, in_backward, resume=None, length=32):
    text = "\n".join(pydoc_data.topics.topics.values())[: 16 * length * STEPS]
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    rows = torch.tensor(tokens[: length * STEPS]).view(STEPS, length)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        max_grad_norm=0,  # the optimizer clips, with the norm that the guard has taken
        logging_steps=1,
        save_steps=STEPS // 2,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = (Watching if in_backward else Unlucky)(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizers=(make_optimizer(model, in_backward), None),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--in-backward", action="store_true")
    in_backward = parser.parse_args().in_backward
    with tempfile.TemporaryDirectory() as folder:
        whole = train(folder, in_backward).model
        resumed = train(folder, in_backward, f"{folder}/checkpoint-{STEPS // 2}").model
    print("All weights are finite:", all(x.isfinite().all() for x in whole.parameters()))
    print(
        "The resumed run is the same:",
        all(map(torch.equal, whole.parameters(), resumed.parameters())),
    )
