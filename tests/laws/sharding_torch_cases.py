"""What each of two processes runs. Each case is compared with the whole model in one process."""

import copy
import gc
import os
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.ranks import WORLD, case, folder, main
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer as ZeRO
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import xpoptim as xo
from xpoptim.adapters import torch as optim

os.environ["XPOPTIM_FUSE"] = "0"  # the cases that are about kernels switch them on


class Standardised(xo.Descent):
    """A user's rule with a sum over the model that waits for another."""

    def descend(self, xp, param, grad, t):
        centred = grad - 0.01 * xo.model_sum(xp, grad)
        return -self.lr * centred / xp.sqrt(xo.model_sum(xp, centred * centred)), {}


def for_matrices(rule):
    return xo.Groups(by_ndim={2: rule}, default=xo.SGD(0.1))


KINDS = (getattr(xo, name) for name in xo.__all__)
RULES = {
    kind.__name__: for_matrices(kind(d0=0.01) if kind is xo.Prodigy else kind(0.01))
    for kind in KINDS
    if isinstance(kind, type) and issubclass(kind, xo.Rule) and kind not in (xo.Rule, xo.Descent)
}
RULES["Shampoo"] = for_matrices(xo.Shampoo(0.01, merge_dims=False, start_step=2))
SGD, PRODIGY = xo.SGD(0.1, momentum=0.9), xo.Prodigy(d0=0.01)
NESTS = {
    "Clipped": xo.Clipped(SGD, 0.05),
    "Prodigy-everywhere": PRODIGY,
    "Standardised": Standardised(0.1),
    "norms-by-entry": xo.Clipped(
        xo.Groups(by_ndim={2: xo.Clipped(SGD, 0.02)}, default=xo.Clipped(SGD, 0.02)), 0.05
    ),
    "frozen-under-a-norm": xo.Clipped(xo.Groups(by_ndim={2: None}, default=SGD), 0.05),
    "Accumulate": xo.Accumulate(xo.Clipped(PRODIGY, 0.05), every=2),
    "EMA": xo.EMA(xo.Clipped(SGD, 0.05), decay=0.5),
    "Lookahead": xo.Lookahead(PRODIGY, every=2),
    "Cautious": xo.Cautious(SGD),
}
OPTIMIZERS = RULES | NESTS
AVERAGED = {"EMA": xo.EMA(SGD, decay=0.9), "ScheduleFree": xo.ScheduleFreeSGD(0.1)}


@cache
def mesh():
    return init_device_mesh("cpu", (WORLD,))


def network(width=5, dtype=torch.float64):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, width + 2)]
    return torch.nn.Sequential(*layers).to(dtype)


def batch(step, model):
    dtype = next(model.parameters()).dtype
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step)).to(dtype)


def train(model, optimizer, steps=range(4), before_step=lambda step: None):
    """Every process has the same batch, so that the gradients are those of one."""
    for step in steps:
        x = batch(step, model)
        model.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        before_step(step)
        optimizer.step()
    return model


def weights(model):
    if isinstance(model, FSDP):
        with FSDP.summon_full_params(model):
            return weights(model.module)
    params = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters())
    return torch.cat([x.detach().double().flatten() for x in params])


@cache
def alone(opt, steps=4):
    model = network()
    return weights(train(model, optim.wrap(opt, model.parameters()), range(steps)))


def assert_same_move(found, expected, start=None):
    move = (expected - (weights(network()) if start is None else start)).norm()
    assert move > 0
    assert (found - expected).norm() <= 1e-9 * move, (found - expected).norm() / move


def fsdp1(model, **options):
    return FSDP(model, device_id=torch.device("cpu"), **{"use_orig_params": True} | options)


def fsdp2(model):
    fully_shard(model[0], mesh=mesh())
    return fully_shard(model, mesh=mesh())


def saved_by(zero):
    for rank in range(WORLD):
        zero.consolidate_state_dict(rank)
        if rank == zero.rank:
            saved = copy.deepcopy(zero.state_dict())
    return saved


# ZeRO


@case(name=OPTIMIZERS)
def zero_matches_one_process(name):
    model, opt = network(), OPTIMIZERS[name]
    train(model, ZeRO(model.parameters(), optim.as_class(opt)))
    assert_same_move(weights(model), alone(opt))


@case()
def zero_clips_in_kernels_as_torch_does():
    model, theirs = network(), network()
    zero, norms = ZeRO(model.parameters(), optim.as_class(NESTS["Clipped"])), []
    with mock.patch.dict(os.environ, XPOPTIM_FUSE="1"):
        train(model, zero)

    def clip(step):
        norms.append(torch.nn.utils.get_total_norm([x.grad for x in theirs.parameters()]))
        for x in theirs.parameters():
            x.grad *= min(1.0, 0.05 / norms[-1])

    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9), before_step=clip)
    assert_same_move(weights(model), weights(theirs))
    assert zero.optim.grad_norm == pytest.approx(float(norms[-1]), rel=1e-12)


@case(name=["Clipped", "Prodigy-everywhere", "Accumulate"])
def zero_with_gradients_that_come_and_go(name):
    """On some steps a process has none, and it may get its first long after the other."""

    def run(make):
        model, generator = network(), torch.Generator().manual_seed(1)

        def drop(step):
            for i, x in enumerate(model.parameters()):
                is_dropped = i != 2 if step < 2 else torch.rand((), generator=generator) < 0.5
                x.grad = None if is_dropped else x.grad

        return weights(train(model, make(model.parameters()), range(10), drop))

    kind = optim.as_class(NESTS[name])
    assert_same_move(run(partial(ZeRO, optimizer_class=kind)), run(kind))


@case()
def zero_with_a_process_that_has_nothing():
    opt, model, whole = xo.Clipped(PRODIGY, 0.05), network(), network()
    train(model, ZeRO([model[0].weight], partial(optim.wrap, opt)))
    assert_same_move(weights(model), weights(train(whole, optim.wrap(opt, [whole[0].weight]))))


@case()
def zero_keeps_names_schedules_and_added_groups_through_a_checkpoint():
    rate = xo.schedules.linear(0.1, 0.01, 6)
    kind = optim.as_class(xo.Groups({"0.weight": xo.Muon(rate)}, default=xo.Adam(0.02)))

    def make(model, build):
        first, second = (
            {"params": list(x.parameters()), "param_names": [f"{i}.weight", f"{i}.bias"]}
            for i, x in ((0, model[0]), (2, model[2]))
        )
        optimizer = build([first])
        optimizer.add_param_group(second | {"lr": 0.05})
        return optimizer

    model, whole = network(), network()
    build = partial(ZeRO, optimizer_class=kind, parameters_as_bucket_view=True)
    train(model, first := make(model, build), range(3))
    second = make(model, build)
    second.load_state_dict(saved_by(first))
    train(model, second, range(3, 6))
    assert_same_move(weights(model), weights(train(whole, make(whole, kind), range(6))))


@case()
def zero_rounds_as_one_process_does():
    model, whole = (network(64, torch.bfloat16) for _ in range(2))
    options = {"state_dtype": "int8", "compensate": "stochastic"}
    train(model, ZeRO(model.parameters(), optim.AdamW, **options))
    train(whole, optim.AdamW(whole.parameters(), **options))
    assert_same_move(weights(model), weights(whole), weights(network(64, torch.bfloat16)))


@case(name=AVERAGED)
def zero_swaps_every_replica_and_resumes_from_eval_mode(name):
    kind, model, whole = optim.as_class(AVERAGED[name]), network(), network()
    first, second = (ZeRO(model.parameters(), kind) for _ in range(2))
    train(model, first)
    train(whole, reference := kind(whole.parameters()))
    first.eval()
    reference.eval()
    assert_same_move(weights(model), weights(whole))
    second.load_state_dict(saved_by(first))
    second.train()
    assert_same_move(weights(train(model, second, range(4, 6))), alone(AVERAGED[name], 6))


# The stages of a pipeline


def train_in_stages(model, opt):
    """Each process steps one layer, and then hands it to the other for the next pass."""
    optimizer = optim.wrap(opt, model[2 * dist.get_rank()].parameters())
    optimizer.share_with(dist.group.WORLD)
    for step in range(4):
        train(model, optimizer, [step])
        for rank in range(WORLD):
            for x in model[2 * rank].parameters():
                dist.broadcast(x.data, rank)
    return optimizer


@case(name=NESTS)
def stages_match_one_process(name):
    train_in_stages(model := network(), NESTS[name])
    assert_same_move(weights(model), alone(NESTS[name]))


@case()
def stages_may_have_other_rules():
    train_in_stages(model := network(), [PRODIGY, xo.Clipped(SGD, 0.05)][dist.get_rank()])
    expected = alone(xo.Groups({"[01]": PRODIGY}, default=xo.Clipped(SGD, 0.05)))
    assert_same_move(weights(model), expected)


@case()
def stages_refuse_to_step_apart():
    copied = copy.deepcopy(train_in_stages(network(), NESTS["Clipped"]))
    with pytest.raises(RuntimeError, match="without its process_group"):
        copied.step()
    with pytest.raises(TypeError, match="process_group must be"):
        copied.share_with(None)
    copied.share_with(dist.group.WORLD)
    copied.step()


@case(name=["Clipped", "Prodigy-everywhere", "Standardised", "Cautious"])
def torchs_pipeline_is_shared_or_refused(name):
    model, rank = network(), dist.get_rank()
    own = (model[:2], model[2:])[rank]
    optimizer = optim.wrap(NESTS[name], own.parameters())
    stage = PipelineStage(own, rank, WORLD, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, lambda y, target: (y - target).square().mean())
    for step in range(4):
        x = batch(step, model)
        own.zero_grad()
        schedule.step(target=x.sum(1, keepdim=True)) if rank else schedule.step(x)
        if step == 0 and name != "Cautious":
            with pytest.raises(ValueError, match=r"part of a pipeline.*share_with"):
                optimizer.step()
            assert not optimizer.state
            optimizer.share_with(dist.group.WORLD)
        optimizer.step()
    for source in range(WORLD):
        for param in model[2 * source].parameters():
            dist.broadcast(param.data, source)
    assert_same_move(weights(model), alone(NESTS[name]))


@case()
def a_process_with_two_stages_needs_one_optimizer():
    parts, rank = [network(), network()], dist.get_rank()
    stages = [
        PipelineStage(part, rank + i * WORLD, 2 * WORLD, torch.device("cpu"))
        for i, part in enumerate(parts)
    ]
    optimizer = optim.wrap(NESTS["Clipped"], stages[0].submod.parameters())
    optimizer.share_with(dist.group.WORLD)
    with pytest.raises(ValueError, match="one optimizer for all its stages"):
        train(parts[0], optimizer)
    optimizer.share_with(dist.new_subgroups(1)[0])  # which asks for a norm of its own
    assert_same_move(weights(train(parts[0], optimizer)), alone(NESTS["Clipped"]))


@case()
def a_method_for_the_whole_model_is_refused():
    sharded = fsdp1(network())
    for build in (
        lambda: ZeRO(network().parameters(), optim.as_class(xo.LBFGS())),
        lambda: optim.wrap(xo.LBFGS(), sharded.parameters()),
        lambda: optim.wrap(xo.LBFGS(), network().parameters()).share_with(dist.group.WORLD),
    ):
        with pytest.raises(ValueError, match="LBFGS needs the whole model"):
            build()


# FSDP1

NEED_WHOLE_TENSORS = {"Adafactor", "CAME", "Cautious", "Fromage", "LAMB", "LARS", "Muon"}
NEED_WHOLE_TENSORS |= {"NorMuon", "NovoGrad", "SM3", "SOAP", "Shampoo"}


@case(name=OPTIMIZERS)
def fsdp1_matches_one_process_or_refuses(name):
    model, opt = fsdp1(network()), OPTIMIZERS[name]
    if name in NEED_WHOLE_TENSORS:
        with pytest.raises(ValueError, match=r"needs all of parameter .*fully_shard"):
            optim.wrap(opt, model.parameters())
    else:
        assert_same_move(weights(train(model, optim.wrap(opt, model.parameters()))), alone(opt))


@case()
def fsdp1_is_seen_on_a_frozen_heap():
    model = fsdp1(network())
    gc.freeze()
    optimizer = optim.wrap(NESTS["Clipped"], model.parameters())
    assert_same_move(weights(train(model, optimizer)), alone(NESTS["Clipped"]))


@case()
def fsdp1_with_flat_parameters():
    model, opt = fsdp1(network(), use_orig_params=False), xo.Clipped(PRODIGY, 0.05)
    assert_same_move(weights(train(model, optim.wrap(opt, model.parameters()))), alone(opt))
    with pytest.raises(ValueError, match="use_orig_params=True"):
        optim.wrap(RULES["Adam"], model.parameters())


@case()
def fsdp1_that_does_not_shard_takes_any_rule():
    model = fsdp1(network(), sharding_strategy=ShardingStrategy.NO_SHARD)
    opt = xo.Clipped(RULES["Muon"], 0.05)
    assert_same_move(weights(train(model, optim.wrap(opt, model.parameters()))), alone(opt))


@case()
def fsdp1_refuses_before_a_write_what_shows_late():
    model = network()
    early = optim.wrap(xo.LAMB(), model.parameters())
    model = fsdp1(model)
    with pytest.raises(ValueError, match=r"LAMB.* needs all of"):
        train(model, early)
    assert torch.equal(weights(model), weights(network()))

    optimizer = optim.wrap(SGD, model.parameters())
    before = weights(train(model, optimizer))
    optimizer.param_groups[0]["clip_norm"] = 1.0
    with pytest.raises(ValueError, match="needs all of"):
        train(model, optimizer)
    assert torch.equal(weights(model), before)

    model = network()
    model = fsdp1(model, ignored_modules=[model[0]])
    with pytest.raises(ValueError, match="has not sharded parameter"):
        optim.wrap(NESTS["Clipped"], model.parameters())


@case(name=["int8", "residual", "Prodigy", "eval-mode"])
def fsdp1_resumes_through_optim_state_dict(name):
    dtype, make = {
        "int8": (torch.float32, partial(optim.AdamW, state_dtype="int8")),
        "residual": (torch.bfloat16, partial(optim.AdamW, state_dtype="int8", compensate="int8")),
        "Prodigy": (torch.float32, partial(optim.Prodigy, d0=0.01)),
        "eval-mode": (torch.bfloat16, partial(optim.wrap, xo.EMA(xo.Adam(), decay=0.5))),
    }[name]
    model, fresh = (fsdp1(network(100, dtype)) for _ in range(2))
    first, second = make(model.parameters()), make(fresh.parameters())
    train(model, first, range(2))
    first.eval()
    has_codes = "exp_avg-int8" in first.state[model.module[2].weight]
    assert has_codes == (name in ("int8", "residual"))
    # Offloading what is on the CPU already, FSDP1 would return one buffer for all slots.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
    saved = FSDP.optim_state_dict(model, first)
    assert saved["state"]["2.weight"]["exp_avg"].shape == (102, 100)
    fresh.load_state_dict(model.state_dict())
    second.load_state_dict(FSDP.optim_state_dict_to_load(fresh, second, saved))
    first.train()
    second.train()
    start, unbroken = weights(model), weights(train(model, first, range(2, 4)))
    assert_same_move(weights(train(fresh, second, range(2, 4))), unbroken, start)


# Both FSDPs keep gathered weights after a forward pass.

SHARDERS = {
    "fsdp1": fsdp1,
    "fsdp1-grad-op": partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp2": fsdp2,
}


@case(name=[(how, rule) for how in SHARDERS for rule in AVERAGED])
def evaluating_changes_nothing(name):
    def run(model):
        optimizer, x = optim.wrap(AVERAGED[name[1]], model.parameters()), batch(9, model)
        train(model, optimizer)
        with torch.no_grad():
            trained = model(x)
            optimizer.eval()
            evaluated = model(x)
            optimizer.train()
        return trained, evaluated, weights(train(model, optimizer, range(4, 6)))

    trained, evaluated, last = run(SHARDERS[name[0]](network()))
    assert_same_move(evaluated, run(network())[1], trained)
    assert_same_move(last, alone(AVERAGED[name[1]], 6))


# 8-bit state. Half a row of 88 is no whole number of blocks.


def stepped(placement, steps, model=None, optimizer=None):
    if model is None:
        model = torch.nn.Module()
        model.w = torch.nn.Parameter(distribute_tensor(torch.ones(64, 88), mesh(), [placement]))
        optimizer = optim.AdamW(model.parameters(), 0.1, weight_decay=0, state_dtype="int8")
    for step in steps:
        grad = torch.randn(64, 88, generator=torch.Generator().manual_seed(step))
        model.w.grad = distribute_tensor(grad, mesh(), [placement])
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@case(placements=[(Shard(1), Shard(0)), (Shard(0), Shard(1)), (Shard(1), Replicate())])
def state_in_8_bits_resumes_under_another_sharding(placements):
    old, new = placements
    path, (model, optimizer) = folder() / f"{old}-{new}", stepped(old, range(2))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=path)
    fresh = stepped(new, ())
    loaded = get_optimizer_state_dict(*fresh)
    assert "exp_avg-int8" in loaded["state"]["w"]
    dcp.load(loaded, checkpoint_id=path)
    set_optimizer_state_dict(*fresh, loaded)
    with torch.no_grad():
        fresh[0].w.copy_(model.w.redistribute(placements=[new]))
    found, expected = stepped(new, range(2, 4), *fresh)[0], stepped(Replicate(), range(4))[0]
    assert_same_move(weights(found), weights(expected), weights(model))


@case()
def float_slots_of_an_older_checkpoint_load_as_the_changelog_says():
    model, optimizer = stepped(Shard(1), ())
    model.w.grad, floats = torch.ones_like(model.w), optim.AdamW(model.parameters())
    floats.step()
    dcp.save(get_optimizer_state_dict(model, floats), checkpoint_id=folder() / "floats")
    floats.zero_grad()
    loaded = get_optimizer_state_dict(model, optimizer)
    entry = loaded["state"]["w"]
    for slot in ("exp_avg", "exp_avg_sq"):
        entry[slot] = entry.pop(f"{slot}-int8").float()
        del entry[f"{slot}-scales"]
    dcp.load(loaded, checkpoint_id=folder() / "floats")
    set_optimizer_state_dict(model, optimizer, loaded)
    before = weights(model)
    model.w.grad = torch.zeros_like(model.w)
    optimizer.step()
    # Adam's second step, after the gradients 1 and 0. A code has three bits of mantissa.
    move = 1e-3 * (0.09 / 0.19) / (0.000999 / 0.001999) ** 0.5 + 1e-5
    assert (before - weights(model)).mean() == pytest.approx(move, rel=2**-4)


if __name__ == "__main__":
    main()
