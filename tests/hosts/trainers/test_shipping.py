"""A trainer evaluates, selects and saves the same weights, with no extra call, and resumes exactly.

The loss is w + b, so each step of SGD at 0.1 takes 0.1 off each, and the averages are worked sums.
"""

import pickle

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import xpoptim as xo
import xpoptim.adapters.torch as optim


def mean_of_iterates(steps):
    return -0.1 * (steps + 1) / 2


def moving_average(steps):
    shares = [0.5 ** (steps - step) for step in range(1, steps + 1)]
    return sum(-0.1 * step * x for step, x in enumerate(shares, 1)) / sum(shares)


each_optimizer = pytest.mark.parametrize(
    ("opt", "shipped"),
    [
        (xo.ScheduleFreeSGD(0.1), mean_of_iterates),
        (xo.EMA(xo.SGD(0.1), 0.5, debias=True), moving_average),
    ],
    ids=["Schedule-Free", "EMA"],
)


def near(value):
    return pytest.approx(value, rel=1e-5)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": self.w.sum()}


class OwnStep(transformers.Trainer):
    """As many subclasses do, it replaces the method in which `Trainer` calls `train`."""

    def training_step(self, model, inputs, *args):
        self.accelerator.backward(loss := model(**inputs)["loss"])
        return loss.detach()


def in_transformers(opt, folder, kind=transformers.Trainer, resume=None, **options):
    usual = {"max_steps": 9, "lr_scheduler_type": "constant", "max_grad_norm": 0, "save_steps": 3}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **usual | quiet | options)
    rows = [{"labels": 0.0}] * 32
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = kind(Net(), arguments, optimizer_cls_and_kwargs=(optim.as_class(opt), {}), **data)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def saved_in(folder):
    return load_file(folder / "model.safetensors")["w"].item()


@each_optimizer
@pytest.mark.parametrize("kind", [transformers.Trainer, OwnStep])
def test_trainer_saves_what_it_scores_and_resumes(opt, shipped, kind, tmp_path):
    trainer = in_transformers(opt, tmp_path, kind)
    assert trainer.model.w.item() == near(shipped(9))
    trainer.save_model(tmp_path / "final")
    assert saved_in(tmp_path / "final") == trainer.evaluate()["eval_loss"] == near(shipped(9))
    for step in (3, 6):
        folder = tmp_path / f"checkpoint-{step}"
        assert saved_in(folder) == near(shipped(step))
        resumed = in_transformers(opt, tmp_path / "again", kind, resume=str(folder))
        assert torch.equal(resumed.model.w, trainer.model.w)


@each_optimizer
def test_trainer_ends_with_the_best_model(opt, shipped, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True}  # so that it is the first
    trainer = in_transformers(opt, tmp_path, eval_strategy="steps", eval_steps=3, **best)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric == near(shipped(3))


class Module(lightning.LightningModule):
    def __init__(self, opt=None):
        super().__init__()
        self.w, self.opt, self.scores = torch.nn.Parameter(torch.zeros(1)), opt, {}

    def configure_optimizers(self):
        return optim.wrap(xo.Clipped(self.opt, 2.0), self)

    def training_step(self, batch, index):
        return self.w.sum()

    def validation_step(self, batch, index):
        self.scores[self.global_step] = self.w.item()
        self.norm = self.optimizers().grad_norm
        self.log("val", self.w.sum(), batch_size=1)


class WithHooks(Module):
    def on_validation_start(self):
        self.optimizers().eval()

    def on_validation_end(self):
        self.optimizers().train()


def in_lightning(module, saver, path=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", val_check_interval=3, callbacks=[saver], **quiet
    )
    trainer.fit(module, range(6), range(1), ckpt_path=path)
    return module


@each_optimizer
@pytest.mark.parametrize("kind", [Module, WithHooks])
def test_lightning_selects_and_saves_what_it_scores(opt, shipped, kind, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val", mode="max")
    module = in_lightning(kind(opt), saver)
    assert [module.scores[n] for n in (3, 6, 9, 12)] == [near(shipped(n)) for n in (3, 6, 9, 12)]
    assert (module.w.item(), module.norm) == (module.scores[12], 1)
    best = Module.load_from_checkpoint(saver.best_model_path)
    assert best.w.item() == saver.best_model_score.item() == module.scores[3]
    resumed = in_lightning(kind(opt), ModelCheckpoint(tmp_path / "again"), saver.best_model_path)
    assert torch.equal(resumed.w, module.w)


@each_optimizer
def test_lightning_ships_from_between_two_validations(opt, shipped, tmp_path):
    options = {"every_n_train_steps": 4, "save_top_k": -1, "save_weights_only": True}
    module = in_lightning(Module(opt), ModelCheckpoint(tmp_path, "{step}", **options))
    assert Module.load_from_checkpoint(tmp_path / "step=8.ckpt").w.item() == near(shipped(8))
    assert module.w.item() == near(shipped(12))


@each_optimizer
def test_fabric_evaluates_and_resumes_through_its_wrapper(opt, shipped, tmp_path):
    def run(steps, path=None):
        fabric, net = lightning.Fabric(accelerator="cpu"), Net()
        model, optimizer = fabric.setup(net, optim.wrap(opt, net))
        state = {"model": model, "optimizer": optimizer}
        if path:
            fabric.load(path, state)
        optimizer.train()
        for _ in range(steps):
            optimizer.zero_grad()
            fabric.backward(model(None)["loss"])
            optimizer.step()
        optimizer.eval()
        fabric.save(tmp_path / f"{steps}.ckpt", state)
        return net.w.item()

    assert run(4) == near(shipped(4))
    assert run(5, tmp_path / "4.ckpt") == run(9) == near(shipped(9))


def test_a_sharded_resume_in_a_trainer_asks_for_the_training_weights(tmp_path):
    """`torch.distributed.checkpoint` reads only the keys that a new optimizer shows it."""

    class Asking(Module):
        def on_train_start(self):
            state = get_optimizer_state_dict(self, self.trainer.optimizers[0])["state"]
            self.asked = set(state["w"])

    module = in_lightning(Asking(xo.ScheduleFreeSGD(0.1)), saver := ModelCheckpoint(tmp_path))
    (saved,) = torch.load(saver.best_model_path)["optimizer_states"]
    assert module.asked == set(saved["state"][0]) >= {"training_param"}
    assert module.w.item() == near(mean_of_iterates(12))


class Interrupt(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **keywords):
        if state.global_step == 5:
            raise KeyboardInterrupt


class Interrupted(transformers.Trainer):
    def train(self, **options):
        self.add_callback(Interrupt())
        with pytest.raises(KeyboardInterrupt):
            super().train(**options)


@each_optimizer
def test_after_an_interruption_the_model_ships_and_takes_loaded_weights(opt, shipped, tmp_path):
    model = in_transformers(opt, tmp_path, Interrupted).model
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == {"w"}
    assert model.state_dict()["w"].item() == near(shipped(5))
    trainer = in_transformers(opt, tmp_path, Interrupted)
    trainer.model.load_state_dict({"w": torch.tensor([7.0])})
    assert trainer.evaluate()["eval_loss"] == 7


def test_a_plain_optimizer_goes_on_from_a_checkpoints_training_weights(tmp_path):
    in_transformers(xo.EMA(xo.SGD(0.1), 0.5), tmp_path)
    trainer = in_transformers(
        xo.SGD(0.1), tmp_path / "again", resume=str(tmp_path / "checkpoint-3")
    )
    assert trainer.model.w.item() == near(-0.9)
