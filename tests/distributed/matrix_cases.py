"""What each of four processes runs: matrix rules, with each matrix computed by only one."""

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import case, main
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import xpoptim as xo
from benchmarks.ranks import SETUPS, WORLD, backward, divide, make_model, measure
from xpoptim._targets.staged import runner
from xpoptim.adapters import torch as optim

RULES = [
    xo.NorMuon(0.05),
    xo.SOAP(0.01, eps=1e-4, precondition_frequency=2, max_precondition_dim=16),
    xo.Shampoo(0.01, start_step=2, precondition_frequency=2, block_size=16, matrix_eps=1e-3),
]


def flat(model):
    whole = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters())
    return torch.cat([x.detach().flatten() for x in whole])


@case(setup=SETUPS)
def matches_one_process(setup):
    runner.STACK_ELEMENTS[True] = 700  # so a share is several stacks, and most are put off
    for layers, rule in zip((7, 3, 1), RULES, strict=True):  # some processes get nothing
        alone = make_model(layers)
        opt = xo.for_model(alone, rule, override={"0.up.weight": xo.Layout(rule, split=(20, 10))})
        model, optimizer = divide(make_model(layers), opt, setup)
        assert "gathered" not in xo.explain(optimizer)
        for one, its_optimizer in ((alone, optim.wrap(opt, alone)), (model, optimizer)):
            for seed in range(4):
                backward(one, seed)
                its_optimizer.step()
        moved = flat(alone) - flat(make_model(layers))
        assert (flat(model) - flat(alone)).norm() < 1e-9 * moved.norm(), rule


@case(setup=SETUPS)
def work_is_divided_and_depth_adds_no_collective(setup):
    (share, few), (deep_share, many) = measure(setup, 6), measure(setup, 16)
    assert (share, deep_share) == (1 / WORLD, 1 / WORLD)
    assert 0 < few == many


@case()
def split_work_refuses_what_is_divided_already():
    zero = ZeroRedundancyOptimizer(make_model(4).parameters(), optim.AdamW)
    with pytest.raises(ValueError, match="divided the work already"):
        zero.optim.split_work(dist.group.WORLD)
    with pytest.raises(TypeError, match="must be a ProcessGroup"):
        zero.optim.split_work(None)


if __name__ == "__main__":
    main(WORLD)
