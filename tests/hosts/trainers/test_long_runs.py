"""`Guarded`, `Monitored`, `in_backward` and a grown vocabulary, in the real trainers."""

import runpy
from pathlib import Path

import lightning
import pytest
import torch
from test_huggingface import tiny_model, train, train_tiny
from test_lightning import Regression
from transformers import LlamaConfig, LlamaForCausalLM

import xpoptim as xo
import xpoptim.adapters.torch as optim

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/long_run.py"))


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class InBackward(optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, in_backward=True, **options)


def test_the_example_survives_a_nan_and_resumes_bit_for_bit(tmp_path):
    whole = EXAMPLE["train"](str(tmp_path), False, length=4)
    resumed = EXAMPLE["train"](str(tmp_path), False, str(tmp_path / "checkpoint-4"), length=4)
    assert_same(whole.model, resumed.model)  # which a NaN would fail
    rows = whole.state.log_history[:8]
    assert [row["skipped"] for row in rows] == [0] * 5 + [1] * 3
    assert all(0 < row["largest_update"] < 0.1 for row in rows)


def test_trainer_steps_in_the_backward_pass_and_resumes(tmp_path):
    options = {"max_grad_norm": 0, "activation_checkpointing": True}
    expected = train_tiny(optim.AdamW, tmp_path / "a", **options)
    whole = train_tiny(InBackward, tmp_path, save_strategy="steps", save_steps=4, **options)
    assert_same(whole, expected)
    resume = str(tmp_path / "checkpoint-4")
    assert_same(train_tiny(InBackward, tmp_path / "b", resume=resume, **options), expected)


@pytest.mark.parametrize("key", ["max_grad_norm", "gradient_accumulation_steps"])
def test_trainer_may_not_clip_or_accumulate(key, tmp_path):
    model, options = tiny_model(), {"max_grad_norm": 0, "warmup_steps": 0, key: 2}
    with pytest.raises(ValueError, match=f"{key}=2"):
        train(model, torch.ones(6, 8, dtype=torch.int64), InBackward, tmp_path, 2, **options)
    assert_same(model, tiny_model())


def fit(module, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu", precision="64-true", max_epochs=2, **quiet | options
    )
    data = torch.randn(24, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=4))
    return trainer


def test_lightning_steps_in_the_backward_pass_but_may_not_clip():
    assert_same(fit(Regression(InBackward)).model, fit(Regression(optim.AdamW)).model)
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(module := Regression(InBackward), gradient_clip_val=1.0)
    assert_same(module, Regression(None))


def test_lightning_logs_the_statistics():
    class Logging(Regression):
        def on_before_optimizer_step(self, optimizer):
            self.expected = float(self.network[0].weight.grad.norm())

        def on_train_batch_end(self, *args):
            stats = self.optimizers().stats()
            self.log_dict({f"grad_norm/{name}": x for name, x in stats["grad_norm"].items()})

    trainer = fit(module := Logging(lambda params: optim.wrap(xo.Monitored(xo.AdamW()), params)))
    assert float(trainer.callback_metrics["grad_norm/0"]) == pytest.approx(module.expected)


@pytest.mark.parametrize("options", [{}, {"in_backward": True}])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_vocabulary_grows_in_mid_run(is_tied, options):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=20, num_hidden_layers=1, tie_word_embeddings=is_tied, **sizes)
    model = LlamaForCausalLM(config)
    optimizer = optim.AdamW(model.parameters(), betas=(0.5, 0.9), **options)

    def step(tokens):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(torch.tensor([[1, 2, 3]]))
    table = model.get_input_embeddings().weight
    before = optimizer.state[table]["exp_avg"].clone()
    model.resize_token_embeddings(24)
    head = model.lm_head.weight.detach().clone()
    step(torch.tensor([[21, 22, 23]]))
    assert set(optimizer.state) == set(model.parameters())
    assert optimizer.state[model.lm_head.weight]["step"] == 2
    assert (model.lm_head.weight - head).abs().max() > 5e-4
    if not is_tied:  # whose old rows have had no gradient since
        assert torch.equal(optimizer.state[table]["exp_avg"][:20], before / 2)
