"""`in_backward=True`, against the ordinary step."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import RULES
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpoptim as xo
from xpoptim._util.objects import find_instances
from xpoptim.adapters import torch as optim
from xpoptim.adapters.torch import _backward


@pytest.fixture(autouse=True)
def small_is_smaller(monkeypatch):
    monkeypatch.setattr(_backward, "_SMALL", 1000)


class Tied(nn.Module):
    """It uses one block twice, its table as its head, and `spare` only at every other call."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.spare = nn.Embedding(80, 64), nn.Linear(64, 64)
        self.block = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))
        self.reentrant = reentrant

    def forward(self, step):
        x = self.embed(torch.randint(80, (9,), generator=torch.Generator().manual_seed(step)))
        for _ in range(2):
            is_plain = self.reentrant is None
            x = x + (
                self.block(x)
                if is_plain
                else checkpoint(self.block, x, use_reentrant=self.reentrant)
            )
        x = self.spare(x) if step % 2 else x
        return (self.block(x) @ self.embed.weight.T).float().square().mean()


def train(model, optimizer, steps=range(5), schedules=False):
    scheduler = schedules and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def assert_same_run(make, model=None, **options):
    runs = []
    for in_backward in (False, True):
        own = copy.deepcopy(model or Tied())
        train(own, optimizer := make(own, in_backward=in_backward), **options)
        runs.append((own.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("rule", [x for x in RULES if x is not xo.Prodigy])
@pytest.mark.usefixtures("no_heap_search")
def test_every_rule(rule):
    def make(model, **options):
        return optim.wrap(xo.for_model(model, rule(lr=1e-3)), model, **options)

    assert_same_run(make, schedules=True)


WARM = xo.AdamW(xo.schedules.warmup(0.01, 3))
WRAPPED = [WARM, xo.EMA(WARM), xo.Accumulate(WARM, 2), xo.Lookahead(xo.SGD(0.01), every=2)]


@pytest.mark.parametrize("opt", [*WRAPPED, xo.Monitored(WARM)], ids=lambda x: type(x).__name__)
@pytest.mark.usefixtures("no_heap_search")
def test_schedules_and_wrappers_keep_time(opt):
    assert_same_run(lambda model, **options: optim.wrap(opt, model, **options))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.Lion])
@pytest.mark.parametrize("storage", [{}, {"state_dtype": "int8", "compensate": "stochastic"}])
@pytest.mark.usefixtures("no_heap_search")
def test_16_bits_round_alike(kind, storage):
    def make(model, **options):
        return kind(model.parameters(), lr=1e-3, **storage, **options)

    assert_same_run(make, Tied().bfloat16())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    assert_same_run(lambda x, **options: optim.AdamW(x.parameters(), **options), Tied(reentrant))


def test_gradients_are_freed_as_they_come():
    model, held = Tied(), []
    optimizer = optim.AdamW(model.parameters(), in_backward=True)
    model.embed.weight.register_hook(lambda _: held.append(model.block[0].weight.grad))
    model(1).backward()
    assert held == [None]
    assert all(x.grad is None and x in optimizer.state for x in model.parameters())


def test_it_resumes_and_thaws_and_ends_with_its_optimizer():
    def run(in_backward):
        model = Tied()
        model.spare.requires_grad_(False)
        optimizer = optim.wrap(xo.EMA(WARM), model, in_backward=in_backward)
        train(model, optimizer, range(3))
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
        optimizer.load_state_dict(optimizer.state_dict())
        model.spare.requires_grad_(True)
        train(model, optimizer, range(3, 7))
        optimizer.eval()
        return model

    torch.testing.assert_close(
        run(False).state_dict(), (model := run(True)).state_dict(), rtol=0, atol=0
    )
    model(1).backward()
    assert all(x.grad is not None for x in model.parameters())


class Summing(xo.Rule):
    def update(self, xp, param, grad, t):
        return -grad / xo.model_sum(xp, grad * grad), {}


@pytest.mark.parametrize(
    "opt",
    [
        xo.Clipped(WARM, 1.0),
        xo.Guarded(WARM),
        xo.Prodigy(),
        xo.LBFGS(),
        xo.Groups({"embed.*": Summing()}, default=WARM),
        xo.Groups(lambda name, param: xo.Clipped(WARM, 1.0)),
    ],
)
def test_what_needs_all_gradients_is_refused(opt):
    with pytest.raises(ValueError, match="needs all gradients at once"):
        optim.wrap(opt, Tied(), in_backward=True)


def test_a_scaler_is_refused_before_the_first_write():
    model, scaler = Tied(), torch.GradScaler("cpu")
    optimizer = optim.AdamW(model.parameters(), in_backward=True)
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.scale(model(0)).backward()
    assert not optimizer.state
    scaler._enabled = False  # it may outlive the test


def test_what_comes_too_late_is_no_silent_no_op():
    model = Tied()
    optimizer = optim.AdamW(model.parameters(), in_backward=True)
    model(0).backward()
    stepped = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="clip_grad_norm_ comes after"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="a second one before step"):
        model(2).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="lr has changed"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stepped, rtol=0, atol=0)


def test_a_newer_optimizer_takes_over():
    model = Tied()
    older, _ = optim.AdamW(model.parameters(), in_backward=True), optim.SGD(model.parameters())
    model(1).backward()
    assert not older.state


def test_a_frozen_heap_hides_no_object_and_keeps_no_newer_one():
    scaler = torch.GradScaler("cpu")
    gc.freeze()
    model = Tied()
    vars(model)["itself"], reference = model, weakref.ref(model)
    assert any(x is scaler for x in find_instances([torch.GradScaler], garbage_too=True))
    del model
    gc.collect()
    assert reference() is None


def test_a_scaler_that_only_a_cycle_holds_is_not_at_work():
    scaler = torch.GradScaler("cpu")
    scaler.itself, gone = scaler, id(scaler)
    gc.freeze()
    del scaler
    assert gone not in map(id, find_instances([torch.GradScaler]))
