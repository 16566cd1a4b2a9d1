"""What the user loads or edits wins over any copy that an optimizer has."""

import copy

import numpy as np
import pytest
import torch
from laws.tables import OPTIMIZERS, WRAPPED, each, noise

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim import host
from xpoptim.adapters import mindspore, tensorlayer

SHIPPERS = {k: x for k, x in OPTIMIZERS.items() if host.Group(x).has_eval_weights}


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")


@each(OPTIMIZERS)
def test_weights_loaded_after_init_train_as_if_init_had_seen_them(opt):
    def run(first):
        w, state = noise(0), opt.init(first)
        for step in range(6):
            w, state = opt.step(w, w - noise(step + 1), state)
        return w, opt.eval_params(w, state)

    np.testing.assert_allclose(run(100 * noise(9)), run(noise(0)), rtol=0, atol=1e-12)
    assert not np.array_equal(run(noise(0))[0], noise(0))


class InTorch:
    def __init__(self, opt):
        self.param = torch.tensor(noise(0), requires_grad=True)
        self.w, self.optimizer = self.param.detach().numpy(), optim.wrap(opt, [self.param])

    def step(self, grad):
        self.param.grad = torch.tensor(grad)
        self.optimizer.step()

    def evaluate(self, action=np.copy):
        self.optimizer.eval()
        found = action(self.w)
        self.optimizer.train()
        return found


class InTensorLayer:
    def __init__(self, opt):
        self.w, self.optimizer = noise(0), tensorlayer.wrap(opt)

    def step(self, grad):
        self.optimizer.apply_gradients([(grad, self.w)])

    def evaluate(self, action=np.copy):
        with self.optimizer.evaluating():
            return action(self.w)


class InMindSpore(InTensorLayer):
    def __init__(self, opt):
        self.w = noise(0)
        self.optimizer = mindspore.wrap(opt, [self.w])

    def step(self, grad):
        self.optimizer([grad])


each_host = pytest.mark.parametrize("kind", [InTorch, InTensorLayer, InMindSpore])


def started(kind, opt):
    run = kind(opt)
    for step in range(6):
        run.step(noise(step + 1))
    return run


@each_host
@each(SHIPPERS)
def test_weights_loaded_while_evaluating_are_trained_and_shipped(kind, opt):
    run, loaded = started(kind, opt), 50 + noise(20)
    run.evaluate(lambda w: np.copyto(w, loaded))
    np.testing.assert_array_equal(run.w, loaded)
    np.testing.assert_allclose(run.evaluate(), loaded, rtol=1e-12)
    for _ in range(4):  # long enough for a slow copy to pull, if it had stayed behind
        run.step(0 * loaded)
    np.testing.assert_allclose([run.w, run.evaluate()], [loaded, loaded], rtol=0.02)


@each_host
@each(SHIPPERS)
def test_an_edit_while_evaluating_leaves_the_other_elements_alone(kind, opt):
    run = started(kind, opt)
    trained, shipped = run.w.copy(), run.evaluate()
    assert not np.array_equal(trained, shipped)
    run.evaluate(lambda w: w[0].fill(7.0))
    trained[0] = shipped[0] = 7.0
    np.testing.assert_array_equal(run.w, trained)
    np.testing.assert_allclose(run.evaluate(), shipped, rtol=1e-12)


def test_a_new_beta_while_evaluating_is_no_edit():
    run = started(InTorch, xo.ScheduleFreeAdamW(0.1))
    trained = run.w.copy()
    run.evaluate(lambda w: run.optimizer.param_groups[0].update(betas=(0.5, 0.9)))
    np.testing.assert_array_equal(run.w, trained)


def test_a_checkpoint_from_eval_mode_survives_another_rounding():
    run = started(InTorch, WRAPPED["EMA"])
    trained = run.w.copy()
    run.evaluate(lambda w: np.copyto(w, np.nextafter(w, np.inf)))
    np.testing.assert_array_equal(run.w, trained)


@pytest.mark.parametrize("opt", [xo.ScheduleFreeAdamW(0.05), xo.ScheduleFreeSGD(0.2)], ids=repr)
@pytest.mark.parametrize("hold", ["pruned", "not negative"])
def test_schedule_free_ships_the_constrained_minimum(opt, hold):
    target, mask = np.array([1.0, -1.0, 2.0, -2.0]), np.array([1, 0, 1, 0])
    w = np.full(4, 0.5)
    state = opt.init(w)
    for _ in range(400):
        w, state = opt.step(w, w - target, state)
        w = w * mask if hold == "pruned" else np.maximum(w, 0)
    np.testing.assert_allclose(opt.eval_params(w, state), [1, 0, 2, 0], atol=0.01)


@each(SHIPPERS)
@pytest.mark.parametrize("seed", range(2))
def test_evaluating_saving_and_resuming_change_nothing(opt, seed):
    """Any order of those events among the steps gives the run that has only the steps."""
    plain, run, rng = InTorch(opt), InTorch(opt), np.random.default_rng(seed)
    for turn, event in enumerate(rng.choice(["step", "skip", "eval", "train", "resume"], 24)):
        if event == "resume":
            weights, saved = run.w.copy(), copy.deepcopy(run.optimizer.state_dict())
            run = InTorch(opt)
            np.copyto(run.w, weights)
            run.optimizer.load_state_dict(saved)
        elif event in ("eval", "train"):
            getattr(run.optimizer, event)()
        else:
            for one in (plain, run):
                one.optimizer.train()
                one.param.grad = torch.tensor(noise(turn)) if event == "step" else None
                one.optimizer.step()
    np.testing.assert_array_equal(run.evaluate(), plain.evaluate())
    np.testing.assert_array_equal(run.w, plain.w)
    assert not np.array_equal(run.w, noise(0))
