"""The torch adapter inside Hugging Face's Trainer."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

import xpoptim as xo
import xpoptim.adapters.torch as optim

SENTENCES = [
    "An optimizer turns a gradient into a step, and keeps a little state between steps.",
    "Momentum averages recent gradients, so that noise cancels and the trend remains.",
]


def train(model, tokens, kind, folder, steps, resume=None, **options):
    """Run Trainer, which adds groups with their own decay to a class, a scheduler and clipping."""
    defaults = {"learning_rate": 1e-2, "warmup_steps": 2, "save_strategy": "no"}
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=2,
        weight_decay=0.5,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **defaults | options,
    )
    if isinstance(kind, xo.Optimizer):
        choice = {"optimizers": (optim.wrap(kind, model.named_parameters()), None)}
    else:
        choice = {"optimizer_cls_and_kwargs": (kind, {"lr": arguments.learning_rate})}
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=rows, **choice)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def tiny_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).double()


def train_tiny(kind, folder, **options):
    tokens = torch.randint(20, (6, 8), generator=torch.Generator().manual_seed(0))
    return train(tiny_model(), tokens, kind, folder, 8, **options).model


def error(found, expected):
    """Return the distance between two models, relative to how far `expected` moved."""
    vectors = (m.parameters() for m in (found, expected, tiny_model()))
    found, expected, start = (torch.nn.utils.parameters_to_vector(v).detach() for v in vectors)
    return float((found - expected).norm() / (expected - start).norm())


# Trainer's own groups, for an optimizer that it is handed ready-made.
GROUPS = xo.Groups(by_ndim={1: xo.AdamW(1e-2, weight_decay=0), 2: xo.AdamW(1e-2, weight_decay=0.5)})


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return train_tiny(torch.optim.AdamW, folder, save_strategy="steps", save_steps=4), folder


class Mine(xo.AdamW):
    """A user's rule, whose decay is Trainer's to set."""

    weight_decay: xo.Scalar | None = None


@pytest.mark.parametrize(
    "kind", [optim.AdamW, GROUPS, optim.as_class(Mine())], ids=["class", "wrap", "as_class"]
)
def test_follows_torch_with_trainers_decay_schedule_and_clipping(kind, reference, tmp_path):
    assert error(train_tiny(kind, tmp_path), reference[0]) < 1e-7


def test_resumes_torchs_checkpoint_and_the_other_way_round(reference, tmp_path):
    model, folder = reference
    ours = train_tiny(optim.AdamW, tmp_path / "a", resume=str(folder / "checkpoint-4"))
    train_tiny(optim.AdamW, tmp_path / "b", save_strategy="steps", save_steps=4)
    theirs = train_tiny(torch.optim.AdamW, tmp_path / "c", resume=str(tmp_path / "b/checkpoint-4"))
    assert max(error(ours, model), error(theirs, model)) < 1e-7


def test_fine_tuning_distilgpt2_tracks_the_loss_of_torchs_adamw(tmp_path):
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCES, max_length=12, truncation=True, return_tensors="pt").input_ids

    def losses(kind):
        model = AutoModelForCausalLM.from_pretrained(name)
        trainer = train(model, tokens, kind, tmp_path, 5, learning_rate=2e-4, warmup_steps=0)
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    ours, theirs = losses(optim.AdamW), losses(torch.optim.AdamW)
    assert len(theirs) == 5
    assert theirs[-1] < theirs[0] / 2
    assert ours == pytest.approx(theirs, rel=1e-4)
