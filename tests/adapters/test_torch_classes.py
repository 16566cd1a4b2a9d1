"""Classes made from any optimizer, and the two modes that swap a model's weights."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_support import assert_same, drive, error, network, snapshot, weights

import xpoptim as xo
import xpoptim.adapters.torch as optim

Averaged = optim.as_class(xo.EMA(xo.AdamW(0.05), 0.8, debias=False))


class Logged(xo.Optimizer):
    inner: xo.Optimizer

    def init(self, params, **options):
        return self.inner.init(params, **options)

    def step(self, params, grads, state, *, inplace=False):
        return self.inner.step(params, grads, state, inplace=inplace)


KINDS = {
    "EMA": Averaged,
    "Schedule-Free": optim.ScheduleFreeAdamW,
    "own step": optim.as_class(Logged(inner=xo.EMA(xo.Adam(0.05), 0.8))),
    "nest": optim.as_class(xo.Accumulate(xo.Lookahead(xo.ScheduleFreeSGD(0.1), 2), 2)),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def test_every_rule_has_a_class():
    from support import RULES

    assert {rule.__name__ for rule in RULES} <= set(optim.__all__)
    assert pickle.loads(pickle.dumps(optim.Prodigy)) is optim.Prodigy
    arguments = inspect.signature(optim.ScheduleFreeAdamW).parameters
    assert list(arguments)[:3] == ["params", "lr", "betas"]
    assert (arguments["lr"].default, arguments["betas"].default) == (0.0025, (0.9, 0.999))


def test_groups_and_a_scheduler_drive_a_class_as_they_do_torchs():
    def run(kind):
        a, b = params = weights()
        groups = [{"params": [a], "weight_decay": 0.0}, {"params": [b], "lr": 0.1}]
        optimizer = kind(groups, 0.05, betas=(0.8, 0.9), weight_decay=0.3, foreach=False)
        return drive(optimizer, params, 6, optim.lr_scheduler.StepLR(optimizer, 2, 0.5))

    assert error(run(Averaged), run(torch.optim.AdamW), weights()) < 1e-9


def test_arguments_take_the_spelling_of_the_references():
    defaults = optim.CAME(weights(), betas=(0.5, 0.6, 0.7), eps=(1e-20, 1e-10)).defaults
    assert [defaults[key] for key in ("betas", "beta3", "eps2")] == [(0.5, 0.6), 0.7, 1e-10]
    with pytest.raises(TypeError, match="both betas and beta1"):
        optim.Yogi(weights(), betas=(0.5, 0.6), beta1=0.5)
    with pytest.raises(TypeError, match="Did you mean 'd_coef'"):
        optim.Prodigy(weights(), d_coeff=2.0)


class Subclass(Averaged):
    pass


@pytest.mark.parametrize("kind", [Averaged, Subclass])
def test_a_class_without_a_name_of_its_own_is_pickled(kind):
    optimizer = kind(params := weights())
    drive(optimizer, params, 2)
    loaded = pickle.loads(pickle.dumps(optimizer))
    assert (type(loaded) is kind) == (kind is Subclass)
    for one in (optimizer, loaded):
        drive(one, one.param_groups[0]["params"], [2, 3])
    assert_same(snapshot(loaded), snapshot(optimizer))


def test_eval_gives_the_weights_of_torchs_averaged_model():
    ours, theirs = network(), network()
    average = AveragedModel(theirs, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizer, native = Averaged(ours.parameters()), torch.optim.AdamW(theirs.parameters(), 0.05)
    for step in range(5):
        drive(native, theirs.parameters(), [step])
        average.update_parameters(theirs)
    drive(optimizer, ours.parameters(), 5)
    optimizer.eval()
    assert error(ours.parameters(), average.parameters(), network().parameters()) < 1e-9


@each_kind
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_swapping_there_and_back_changes_nothing(kind, dtype):
    optimizer = kind(params := weights(dtype), 0.1)
    fresh = snapshot(optimizer)
    for mode in (optimizer.train, optimizer.eval, optimizer.train):
        mode()
        assert_same(snapshot(optimizer), fresh)
    drive(optimizer, params, 6)
    before = snapshot(optimizer)
    with torch.inference_mode():
        optimizer.eval()
    evaluated = snapshot(optimizer)
    assert not any(map(torch.equal, params, before[0]))
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        optimizer.step()
    assert_same(snapshot(optimizer), evaluated)
    optimizer.train()
    optimizer.train()
    assert_same(snapshot(optimizer), before)


@each_kind
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_checkpoint_resumes_from_either_mode(kind, mode):
    expected = drive(kind(params := weights()), params, 8)
    optimizer, file = kind(params := weights()), io.BytesIO()
    drive(optimizer, params, 5)
    getattr(optimizer, mode)()
    torch.save([params, optimizer.state_dict()], file)
    params, saved = torch.load(io.BytesIO(file.getvalue()))
    loaded = kind(params)
    loaded.load_state_dict(saved)
    for one in (loaded, copy.deepcopy(optimizer)):
        one.train()
        assert_same(drive(one, one.param_groups[0]["params"], range(5, 8)), expected)


def test_weights_in_a_slot_stay_wide_through_loading():
    optimizer = Averaged(params := weights(torch.bfloat16), state_dtype=torch.bfloat16)
    drive(optimizer, params, 3)
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(snapshot(optimizer), before)
    entry = optimizer.state[params[0]]
    assert (entry["ema"].dtype, entry["exp_avg"].dtype) == (torch.float32, torch.bfloat16)


def test_a_distributed_checkpoint_from_eval_mode_cannot_lose_the_training_weights():
    model, other = network(), network()
    optimizer, fresh = Averaged(model.parameters()), Averaged(other.parameters())
    drive(optimizer, model.parameters(), 3)
    training = copy.deepcopy(list(model.parameters()))
    optimizer.eval()
    saved = get_optimizer_state_dict(model, optimizer)

    def load():  # as dcp.load does: only the keys that it is given
        wanted = get_optimizer_state_dict(other, fresh)["state"]
        state = {name: {key: saved["state"][name][key] for key in x} for name, x in wanted.items()}
        set_optimizer_state_dict(other, fresh, saved | {"state": state})

    with pytest.raises(ValueError, match="lost the training weights"):
        load()
    fresh.eval()
    other.load_state_dict(model.state_dict())
    load()
    fresh.train()
    assert_same(list(other.parameters()), training)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Yogi, optim.as_class(xo.Lookahead(xo.SGD()))])
def test_without_evaluation_weights_the_modes_touch_nothing(kind):
    optimizer = kind(params := weights())
    drive(optimizer, params, 2)
    before, versions = snapshot(optimizer), [param._version for param in params]
    optimizer.eval()
    assert_same(snapshot(optimizer), before)
    assert [param._version for param in params] == versions
    optimizer.step()


def test_a_schedule_under_accumulate_shows_in_its_group_and_the_mean_is_clipped():
    inner = xo.Clipped(xo.SGD(xo.schedules.table([1.0, 0.5, 0.25])), 1.0)
    a, b = (torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in "ab")
    optimizer, rates = optim.wrap(xo.Accumulate(inner, 2), [{"params": [a]}, {"params": [b]}]), []
    for grads in [(6.0, 0.0), (0.0, 8.0)] * 2:
        rates.append(optimizer.param_groups[0]["lr"])
        a.grad, b.grad = (torch.full_like(a, grad) for grad in grads)
        optimizer.step()
    assert rates == [1.0, 1.0, 0.5, 0.5]
    assert [a.item(), b.item()] == pytest.approx([-1.5 * 0.6, -1.5 * 0.8])


def test_adopt_gives_the_wrappers_back():
    model, beta = network(), xo.schedules.linear(0.9, 0.5, 4)
    opt = xo.EMA(xo.Accumulate(xo.Adam(0.1, beta1=beta), 2))
    optimizer = optim.as_class(opt)(model.parameters())
    drive(optimizer, model.parameters(), 2)
    optimizer.param_groups[0]["lr"] = 0.5
    assert optim.adopt(model, optimizer)[0] == opt.replace(lr=0.5)
    optimizer.eval()
    with pytest.raises(RuntimeError, match="cannot adopt an optimizer in eval mode"):
        optim.adopt(model, optimizer)
