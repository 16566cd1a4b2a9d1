"""Prodigy and Schedule-Free in Hugging Face's Trainer, against the pure step on its gradients."""

import pytest
import torch
from safetensors.torch import load_file
from test_huggingface import error, tiny_model
from transformers import Trainer, TrainerCallback, TrainingArguments

import xpoptim as xo
import xpoptim.adapters.torch as optim

TOKENS = torch.randint(20, (6, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
OPTIONS = {"Prodigy": {"lr": 1.0, "d0": 1e-3}, "ScheduleFreeAdamW": {"lr": 1e-2}}


class Recorder(TrainerCallback):
    def __init__(self):
        self.grads = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.grads.append({name: x.grad.clone() for name, x in model.named_parameters()})


def trained(name, folder, resume=None, **options):
    arguments = TrainingArguments(
        str(folder),
        max_steps=8,
        per_device_train_batch_size=2,
        weight_decay=0.5,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{"save_strategy": "no"} | options,
    )
    trainer = Trainer(
        tiny_model(),
        arguments,
        train_dataset=ROWS,
        eval_dataset=ROWS,
        optimizer_cls_and_kwargs=(getattr(optim, name), OPTIONS[name]),
        callbacks=[recorder := Recorder()],
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer, recorder.grads


def replayed(name, grads):
    """Return models with the training and the evaluation weights, from the pure step."""
    rule = getattr(xo, name)(**OPTIONS[name])
    rule = rule.replace(lr=xo.schedules.linear(0.0, rule.lr, 2))
    opt = xo.Groups(by_ndim={1: rule, 2: rule.replace(weight_decay=0.5)})
    params = {key: x.detach() for key, x in tiny_model().named_parameters()}
    state = opt.init(params)
    for grad in grads:
        params, state = opt.step(params, grad, state)
    models = tiny_model(), tiny_model()
    for model, weights in zip(models, (params, opt.eval_params(params, state)), strict=True):
        model.load_state_dict(weights, strict=False)
    return models


def loss_of(model):
    return model.eval()(TOKENS, labels=TOKENS, num_items_in_batch=TOKENS.numel()).loss.item()


@pytest.fixture(scope="module", params=OPTIONS)
def run(request, tmp_path_factory):
    """Checkpoints 6 and 8 follow an evaluation, and checkpoint 3 does not."""
    folder = tmp_path_factory.mktemp(request.param)
    options = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    return request.param, folder, options, *trained(request.param, folder, **options)


def test_trains_with_decay_groups_and_evaluates_the_right_weights(run):
    name, _, _, trainer, grads = run
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.5, 0.0]
    losses = {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}
    for step in (4, 8):
        training, evaluation = replayed(name, grads[:step])
        assert losses[step] == pytest.approx(loss_of(evaluation), rel=1e-6)
        assert (losses[step] == pytest.approx(loss_of(training), rel=1e-6)) == (name == "Prodigy")
    assert error(trainer.model, evaluation) < 1e-9
    assert losses[8] < losses[2]


@pytest.mark.parametrize("step", [3, 6])
def test_resumes_exactly(run, step, tmp_path):
    name, folder, options, trainer, _ = run
    resumed = trained(name, tmp_path, str(folder / f"checkpoint-{step}"), **options)[0]
    assert error(resumed.model, trainer.model) == 0


@pytest.mark.parametrize("step", [3, 6])
def test_a_checkpoint_holds_the_weights_to_ship(run, step):
    name, folder, _, _, grads = run
    model = tiny_model()
    model.load_state_dict(load_file(folder / f"checkpoint-{step}/model.safetensors"), strict=False)
    assert error(model, replayed(name, grads[:step])[1]) < 1e-9


def test_the_best_model_is_not_overwritten_by_a_later_evaluation(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    worst = {
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }  # so that it is an early one
    trainer, grads = trained("ScheduleFreeAdamW", tmp_path, **options, **worst)
    trainer.evaluate()
    assert error(trainer.model, replayed("ScheduleFreeAdamW", grads[:3])[1]) < 1e-9
