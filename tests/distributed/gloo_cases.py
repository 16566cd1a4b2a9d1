"""What each of two processes runs, as `python gloo_cases.py FOLDER`.

Every case compares a sharded run with the same run on whole tensors in one process.
"""

import os
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from devices.lowerings import RULES, Extremes, assert_same_moves, run
from distributed.ranks import WORLD, case, folder, main
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import xpoptim as xo
from xpoptim.adapters import torch as adapter

TOLERANCE = 1e-9  # of the displacement, in float64

TRAINED = {
    "AdamW": xo.AdamW(0.01),
    "LAMB": xo.LAMB(0.01, weight_decay=0.1),
    "LARS": xo.LARS(1.0, weight_decay=0.1),
    "Lion": xo.Lion(0.01),
    "Clipped": xo.Clipped(xo.SGD(0.1, momentum=0.9), 0.05),
    "Adafactor": xo.Adafactor(),
    "Muon": xo.Groups({"*.weight": xo.Muon(0.01)}, default=xo.AdamW()),
    "Prodigy": xo.Groups(
        {"*.bias": xo.Prodigy(d0=0.01)}, default=xo.Prodigy(d0=0.01, weight_decay=0.1)
    ),
    "SOAP": xo.Groups({"0.weight": xo.SOAP(precondition_frequency=2)}, default=xo.CAME()),
    "watched": xo.Guarded(xo.Monitored(xo.AdamW(0.01)), window=2),
    "wrappers": xo.EMA(xo.Accumulate(xo.Clipped(xo.ScheduleFreeAdamW(), 0.05), every=2)),
}


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (WORLD,))


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().double().numpy().copy()


def spread(x, *placements, on=(), dtype=torch.float64):
    x = torch.tensor(x, dtype=dtype)
    placements = [p if x.ndim > getattr(p, "dim", -1) else Replicate() for p in placements]
    return distribute_tensor(x, mesh(*on), placements, src_data_rank=None)


def fusing(mode):
    return mock.patch.dict(os.environ, XPOPTIM_FUSE=mode)


@contextmanager
def collectives(expected):
    count = mesh().get_group()._get_sequence_number_for_group
    before = count()
    yield
    assert count() - before == expected, f"{count() - before} collectives, expected {expected}"


# A model, with a different batch in each process


def network(seed=0):
    """Its shards are uneven, and one process has nothing of the last layer."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)]
    return torch.nn.Sequential(*layers).double()


def sharded(model):
    fully_shard(model[0], mesh=mesh())
    return fully_shard(model, mesh=mesh())


def train(model, optimizer, steps, share=True):
    for step in steps:
        x = torch.from_numpy(np.random.default_rng(step).normal(size=(8, 3)))
        x = x.chunk(WORLD)[dist.get_rank()] if share else x
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()


def moves(model):
    pairs = zip(model.parameters(), network().named_parameters(), strict=True)
    return {name: whole(x) - whole(start) for x, (name, start) in pairs}


def alone(make, steps):
    model = network()
    train(model, make(model.named_parameters()), range(steps), share=False)
    return moves(model)


def resume(model, optimizer, saved_model, saved_optimizer, name):
    keys = ("model", "optimizer")
    saved = dict(zip(keys, get_state_dict(saved_model, saved_optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder() / name)
    loaded = dict(zip(keys, get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=folder() / name)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )


@case(name=TRAINED)
def fsdp2_matches_one_process_and_resumes(name):
    make, model = partial(adapter.wrap, TRAINED[name]), sharded(network())
    optimizer = make(model.named_parameters())
    train(model, optimizer, range(3))
    fresh = sharded(network(seed=1))
    fresh_optimizer = make(fresh.named_parameters())
    resume(fresh, fresh_optimizer, model, optimizer, name)
    train(model, optimizer, range(3, 6))
    train(fresh, fresh_optimizer, range(3, 6))
    assert_same_moves(moves(model), alone(make, 6), TOLERANCE)
    assert_same_moves(moves(fresh), moves(model), 0)


@case(name=["AdamW", "LAMB", "Adafactor", "Muon"])
def fsdp2_steps_in_the_backward_pass_and_resumes(name):
    def start(seed, in_backward):
        model = sharded(network(seed))
        return model, adapter.wrap(TRAINED[name], model, in_backward=in_backward)

    with mock.patch("xpoptim.adapters.torch._backward._SMALL", 10):
        usual, first, second = start(0, False), start(0, True), start(1, True)
        train(*usual, range(5))
        train(*first, range(2))
        resume(*second, *first, f"backward-{name}")
        train(*second, range(2, 5))
        assert_same_moves(moves(second[0]), moves(usual[0]), 0)
        second[0](torch.ones(1, 3, dtype=torch.float64)).sum().backward()
        assert all(x.grad is None for x in second[0].parameters())


@case()
def ddp_is_refused_in_the_backward_pass():
    model = DistributedDataParallel(network())
    optimizer = adapter.AdamW(model.parameters(), in_backward=True)
    with pytest.raises(ValueError, match="DistributedDataParallel averages"):
        train(model, optimizer, range(1))
    assert not optimizer.state


@case(divider=["fsdp2", "zero"])
def every_process_skips_the_step_that_one_has_spoiled(divider):
    opt = xo.Guarded(xo.Monitored(TRAINED["Clipped"]))
    if divider == "fsdp2":
        optimizer = own = adapter.wrap(opt, model := sharded(network()))
    else:
        model = DistributedDataParallel(network())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), adapter.as_class(opt))
        own = optimizer.optim
    train(model, optimizer, range(2))
    if dist.get_rank() == 0:
        grad = own.param_groups[0]["params"][0].grad
        (grad.to_local() if divider == "fsdp2" else grad).view(-1)[0] = torch.nan
    optimizer.step()
    train(model, optimizer, range(2, 4))
    assert own.stats()["skipped"] == 1
    assert_same_moves(moves(model), alone(partial(adapter.wrap, TRAINED["Clipped"]), 4), TOLERANCE)


@case()
def checkpoint_of_torchs_adamw_resumes():
    model, fresh = sharded(network()), sharded(network(seed=1))
    theirs, ours = torch.optim.AdamW(model.parameters()), adapter.AdamW(fresh.parameters())
    train(model, theirs, range(3))
    resume(fresh, ours, model, theirs, "native")
    train(fresh, ours, range(3, 6))
    assert_same_moves(moves(fresh), alone(torch.optim.AdamW, 6), TOLERANCE)


@case()
def sharded_checkpoint_resumes_under_ddp():
    make = partial(adapter.wrap, TRAINED["LAMB"])
    model, fresh = sharded(network()), DistributedDataParallel(network(seed=1))
    optimizer, fresh_optimizer = make(model.parameters()), make(fresh.parameters())
    train(model, optimizer, range(3))
    resume(fresh, fresh_optimizer, model, optimizer, "to_ddp")
    train(fresh, fresh_optimizer, range(3, 6))
    assert_same_moves(moves(fresh), alone(make, 6), TOLERANCE)


@case(name=["AdamW", "LAMB"])
def ddp_matches_one_process(name):
    make = partial(adapter.wrap, TRAINED[name])
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    train(model, make(model.parameters()), range(4))
    assert_same_moves(moves(model), alone(make, 4), TOLERANCE)


@case()
def zero_matches_torchs_adamw():
    model = DistributedDataParallel(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), adapter.AdamW, lr=0.01), range(4))
    assert_same_moves(moves(model), alone(partial(torch.optim.AdamW, lr=0.01), 4), TOLERANCE)


@case()
def zero_takes_any_rule():
    model, make = DistributedDataParallel(network()), partial(adapter.wrap, TRAINED["LAMB"])
    train(model, ZeroRedundancyOptimizer(model.parameters(), make), range(4))
    assert_same_moves(moves(model), alone(make, 4), TOLERANCE)


@case()
def zero_takes_a_rule_s_class_with_decay_groups_a_scheduler_and_a_checkpoint():
    def make(kind, params, **options):
        params = list(dict(params).values())
        matrices, biases = ([x for x in params if x.ndim == n] for n in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": biases, "weight_decay": 0}]
        optimizer = kind(groups, lr=0.02, **options)
        torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
        return optimizer

    kind, model = adapter.as_class(xo.AdamW(beta2=0.9)), DistributedDataParallel(network())
    first, second = (
        make(ZeroRedundancyOptimizer, model.named_parameters(), optimizer_class=kind)
        for _ in range(2)
    )
    train(model, first, range(2))
    for rank in range(2):
        first.consolidate_state_dict(rank)
        if rank == first.rank:
            saved = first.state_dict()
    second.load_state_dict(saved)
    train(model, second, range(2, 4))
    expected = alone(partial(make, torch.optim.AdamW, betas=(0.9, 0.9)), 4)
    assert_same_moves(moves(model), expected, TOLERANCE)


# DTensors, given to the core


def check(opt, put, inplace=True, tolerance=TOLERANCE, dtype=torch.float64):
    rng = np.random.default_rng(0)
    shapes = {"w": (5, 3), "row": (1, 4), "b": (7,), "scalar": ()}
    start, *grads = ({n: rng.normal(size=s) for n, s in shapes.items()} for _ in range(4))
    grads[1]["b"] = None
    found = run(opt, start, grads, put, whole, inplace)
    with fusing("0"):
        expected = run(opt, start, grads, partial(torch.tensor, dtype=dtype), whole)
    assert_same_moves(found, expected, tolerance)


@case(name=RULES)
def rule_on_shards(name):
    for mode, inplace in [("1", True), ("foreach", False)]:
        with fusing(mode):
            check(RULES[name], lambda x: spread(x, Shard(0)), inplace)


@case(mode=["1", "foreach", "0"])
def other_placements(mode):
    with fusing(mode):
        for opt in (xo.Lion(), xo.Clipped(xo.LAMB(), 0.1), Extremes()):
            check(opt, lambda x: spread(x, Shard(1)), inplace=False)
            check(opt, lambda x: spread(x, Replicate()))
            check(opt, lambda x: spread(x, Replicate(), Shard(0), on=(2, 1)))
            check(opt, lambda x: spread(x, Shard(0), Shard(1), on=(1, 2)))
            check(opt, lambda x: spread(x, Shard(0)) if np.ndim(x) == 2 else torch.tensor(x))


@case()
def bfloat16_on_shards():
    put = lambda x: spread(x, Shard(0), dtype=torch.bfloat16)  # noqa: E731
    check(TRAINED["LAMB"], put, tolerance=5e-4, dtype=torch.bfloat16)  # float32's rounding


@case(mode=["1", "foreach"])
def collectives_do_not_grow_with_the_tensors(mode):
    params, grads = ([spread(np.ones((n, 2)), Shard(0)) for n in range(1, 7)] for _ in range(2))
    for name, expected in {"AdamW": 0, "Lion": 0, "LAMB": 1, "LARS": 1, "Clipped": 1}.items():
        state = TRAINED[name].init(params)
        with fusing(mode), collectives(expected):
            TRAINED[name].step(params, grads, state, inplace=True)
            paths = xo.explain(RULES["LAMB"], params)
        assert paths.count("fused: " if mode == "1" else "foreach: ") == len(params), paths
        for slot in state["slots"]["0"].values():
            assert slot.placements == (Shard(0),)


@case(mode=["1", "foreach"])
def each_matrix_is_orthogonalised_by_one_process(mode):
    params, heights = [spread(np.eye(5, 7) * n, Shard(0)) for n in (1, 2, 3)], []
    opt, baddbmm = xo.Muon(ns_steps=1), torch.baddbmm
    counting = lambda x, *args, **options: heights.append(len(x)) or baddbmm(x, *args, **options)  # noqa: E731
    with fusing(mode), mock.patch("torch.baddbmm", counting):
        opt.step(params, params, opt.init(params))
    assert heights == [[2, 2], [1, 1]][dist.get_rank()]


@case(mode=["1", "foreach"])
def library_calls_under_other_placements(mode):
    opt = xo.Groups({"w": xo.NorMuon(), "row": xo.Muon()}, default=xo.Prodigy(d0=0.01))
    with fusing(mode):
        check(opt, lambda x: spread(x, Shard(1)), inplace=False)
        check(opt, lambda x: spread(x, Replicate(), Shard(0), on=(2, 1)))
        check(opt, lambda x: spread(x, Shard(0), Shard(1), on=(1, 2)))


@case(mode=["1", "foreach", "0"])
def unreduced_gradient_is_summed(mode):
    opt, w = xo.Clipped(xo.SGD(1.0, momentum=0.5), 100.0), spread([0.0, 0.0, 0.0], Shard(0))
    term = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64) * (dist.get_rank() + 1)
    grad = DTensor.from_local(term, mesh(), [Partial()])
    with fusing(mode):
        for member in (opt, opt.inner):
            new, state = member.step(w, grad, member.init(w))
            assert whole(new).tolist() == [-3, -6, -9]
            assert new.placements == state["slots"][""]["momentum_buffer"].placements == (Shard(0),)
    assert float(xo.clip_by_global_norm(grad, 1.0)[1]) == pytest.approx(126**0.5, rel=1e-14)


@case()
def layout_may_differ_between_processes():
    def put(x):
        x = spread(x, Shard(0))
        if dist.get_rank() == 0 and x.ndim:
            part = x.to_local()
            x._local_tensor = torch.stack([part, part], dim=-1)[..., 0]
        return x

    check(Extremes(), put)


@case()
def norm_is_global_and_plain():
    grads = [spread([3.0, 0.0, 4.0], Shard(0)), spread([12.0], Replicate())]
    clipped, norm = xo.clip_by_global_norm(grads, 6.5)
    assert (type(norm), float(norm)) == (torch.Tensor, 13.0)
    assert [whole(x).tolist() for x in clipped] == [[1.5, 0.0, 2.0], [6.0]]


@case(value=[1.0, np.inf, np.nan])
def every_process_sees_one_bad_element(value):
    grads = [spread([1.0, 2.0, value], Shard(0)), spread([1.0], Shard(0))]
    with collectives(1):
        assert bool(xo.all_finite(grads)) == (value == 1.0)
    opt, grad = Extremes(), spread([1.0, 2.0, 3.0], Shard(0))
    level = opt.step(grads[0], grad, opt.init(grad))[1]["slots"][""]["spread"]
    np.testing.assert_equal(float(level), 2.5 + np.maximum(2.0, value))


@case()
def pure_step_is_differentiable():
    def derivative(put):
        opt, w, grad = xo.LAMB(0.1), put([1.0, 2.0, 3.0]), put([0.5, -1.0, 2.0])
        w.requires_grad_()
        new = opt.step(w, grad, opt.init(w))[0]
        (new.full_tensor() if isinstance(new, DTensor) else new).square().sum().backward()
        return {"w": whole(w.grad)}

    expected = derivative(partial(torch.tensor, dtype=torch.float64))
    assert_same_moves(derivative(lambda x: spread(x, Shard(0))), expected, TOLERANCE)


@case(name=["AdamW", "Adafactor"])
def inplace_step_bumps_the_version(name):
    w, grad = (spread(np.ones((3, 2)), Shard(0)) for _ in range(2))
    version = w._version
    TRAINED[name].step(w, grad, TRAINED[name].init(w), inplace=True)
    assert w._version > version


# Narrow storage

NARROW = {"state_dtype": "int8", "compensate": "stochastic"}
STORED = {
    "rows": (xo.AdamW(0.01), (71, 67), Shard(0), "fused"),
    "one_row": (xo.AdamW(0.01), (1, 4100), Shard(0), "fused"),
    "vector": (xo.LAMB(0.01), (4128,), Shard(0), "fused"),
    "uneven_vector": (xo.AdamW(0.01), (4101,), Shard(0), "gathered"),
    "matrices": (xo.Muon(0.01), (71, 67), Shard(0), "staged"),
    "factors": (xo.CAME(0.01), (71, 67), Shard(0), "staged"),
    "eager": (xo.AdamW(0.01), (71, 67), Shard(0), "gathered"),
}


@case(name=STORED)
def narrow_shards_are_those_of_one_process(name):
    opt, shape, placement, path = STORED[name]
    start, *grads = np.random.default_rng(0).normal(size=(4, *shape))
    expected = torch.tensor(start, dtype=torch.bfloat16)
    found = spread(start, placement, dtype=torch.bfloat16)
    state, reference = opt.init(found, **NARROW), opt.init(expected, **NARROW)
    with fusing("0" if name == "eager" else "1"):
        assert path in xo.explain(opt, found, state=state)
        for step, grad in enumerate(grads):
            shards = spread(grad, placement, dtype=torch.bfloat16)
            found, state = opt.step(found, shards, state, inplace=step > 0)
            opt.step(expected, torch.tensor(grad, dtype=torch.bfloat16), reference, inplace=True)
    slots, wanted = state["slots"][""], reference["slots"][""]
    assert slots.keys() == wanted.keys()
    for x, y in [(found, expected), *((slots[key], wanted[key]) for key in wanted)]:
        if x.dtype is torch.float32 and path == "staged":  # sums are taken in another order
            np.testing.assert_allclose(whole(x), whole(y), rtol=1e-4)
            continue
        assert np.mean(whole(x) == whole(y)) > (0.999 if path == "staged" else 0.99999)
        cuts_blocks = name == "uneven_vector" and x.shape != shape
        assert x.ndim == 0 or x.placements == (Replicate() if cuts_blocks else placement,)


@case()
def columns_of_whole_blocks_are_stored_in_8_bits():
    opt, start = xo.Adam(0.5), np.ones((64, 64))
    w, grad = (spread(start, Shard(1), dtype=torch.float32) for _ in range(2))
    state = opt.init(w, state=opt.step(w, grad, opt.init(w))[1], state_dtype="int8")
    with collectives(0):
        opt.step(w, grad, state, inplace=True)
    assert state["slots"][""]["exp_avg-scales"].to_local().shape == (64, 2)
    slots = opt.init(w, state=state, state_dtype="float32")["slots"][""]
    np.testing.assert_allclose(whole(slots["exp_avg"]).mean(), 0.19, rtol=0.02)


def wide_network(seed=0):
    torch.manual_seed(seed)
    layers = [
        torch.nn.Linear(3, 71),
        torch.nn.Tanh(),
        torch.nn.Linear(71, 67),
        torch.nn.Linear(67, 1),
    ]
    model = torch.nn.Sequential(*layers).bfloat16()
    model[0].register_forward_pre_hook(lambda _, x: x[0].bfloat16())
    return model


@case(compensate=["stochastic", "int8"])
def narrow_replicas_stay_bit_equal(compensate):
    model = DistributedDataParallel(wide_network(seed=dist.get_rank()))
    optimizer = adapter.AdamW(model.parameters(), state_dtype="int8", compensate=compensate)
    before = whole(model.module[2].weight)
    train(model, optimizer, range(8))
    assert np.mean(whole(model.module[2].weight) != before) > 0.5
    held = [x for entry in optimizer.state.values() for x in entry.values()]
    mine, both = [whole(x) for x in (*model.parameters(), *held)], [None] * WORLD
    dist.all_gather_object(both, mine)
    np.testing.assert_equal(*both)


@case(compensate=["stochastic", "int8"])
def narrow_fsdp2_resumes_bit_for_bit(compensate):
    models = [sharded(wide_network(seed)) for seed in (0, 1)]
    options = {"state_dtype": "int8", "compensate": compensate}
    first, second = ((x, adapter.AdamW(x.parameters(), **options)) for x in models)
    train(*first, range(3))
    resume(*second, *first, f"narrow-{compensate}")
    assert second[1].state[models[1][2].weight]["exp_avg-int8"].to_local().shape[0] in (33, 34)
    for pair in (first, second):
        train(*pair, range(3, 6))
    np.testing.assert_equal(*(list(map(whole, x.parameters())) for x in models))


@case()
def bad_input_is_refused():
    opt, w, plain = xo.SGD(1.0), spread([1.0, 1.0], Shard(0)), torch.ones(2, dtype=torch.float64)
    terms = DTensor.from_local(plain, mesh(), [Partial()])
    elsewhere = spread([1.0, 1.0], Shard(0), Replicate(), on=(2, 1))
    for param, grad, error, message in [
        (w, plain, TypeError, "gradient .* is a plain tensor, expected a DTensor"),
        (plain, w, TypeError, "gradient .* is a DTensor, but"),
        (w, xo.RowSparse([0], plain[:1]), TypeError, "cannot take a sparse gradient"),
        (w, elsewhere, ValueError, "gradient .* is on DeviceMesh"),
        (terms, w, ValueError, "expected shards or replicas"),
        (w, w.detach(), ValueError, "share memory"),
    ]:
        with pytest.raises(error, match=message):
            opt.step(param, grad, opt.init(param), inplace=True)
    assert whole(w).tolist() == plain.tolist() == [1, 1]


if __name__ == "__main__":
    main()
