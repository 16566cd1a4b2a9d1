"""The torch adapter inside Lightning, which steps through a closure."""

import lightning
import pytest
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer

import xpoptim as xo
import xpoptim.adapters.torch as optim


class Regression(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        layers = torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        self.network = torch.nn.Sequential(*layers).double()

    def training_step(self, x):
        return (self.network(x) - x[:, :1].sin()).square().mean()

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=13)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(kind, epochs, checkpoint=None):
    data = torch.randn(24, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="64-true",
        max_epochs=epochs,
        gradient_clip_val=0.2,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    trainer.fit(Regression(kind), loader, ckpt_path=checkpoint)
    return trainer


def error(found, expected):
    """Return the distance between two runs, relative to how far `expected` moved."""
    vectors = (m.parameters() for m in (found.model, expected.model, Regression(None)))
    found, expected, start = (torch.nn.utils.parameters_to_vector(v).detach() for v in vectors)
    return float((found - expected).norm() / (expected - start).norm())


def wrapped(params):
    return optim.wrap(xo.AdamW(), params)


@pytest.fixture(scope="module")
def reference():
    return fit(torch.optim.AdamW, 4)


@pytest.mark.parametrize("kind", [optim.AdamW, wrapped])
def test_follows_torch_with_one_cycle_clipping_and_accumulation(kind, reference):
    assert error(fit(kind, 4), reference) < 1e-9


@pytest.mark.parametrize(
    ("first", "second"),
    [(torch.optim.AdamW, optim.AdamW), (optim.AdamW, torch.optim.AdamW), (wrapped, wrapped)],
)
def test_resumes_from_a_checkpoint(first, second, reference, tmp_path):
    fit(first, 2).save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(second, 4, tmp_path / "half.ckpt")
    assert resumed.global_step == 12
    assert error(resumed, reference) < 1e-9


def test_lightnings_wrapper_saves_and_loads_the_counts_that_rounding_goes_by():
    def start(weights):
        w = weights.clone()
        w.grad = torch.ones_like(w)
        return w, LightningOptimizer(optim.SGD([w], lr=2.0**-10))

    w, first = start(torch.ones(256, dtype=torch.bfloat16))
    for _ in range(3):
        first.optimizer.step()
    twin, second = start(w)
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        optimizer.optimizer.step()
    assert torch.equal(twin, w)
