"""How four processes divide Muon's matrix products, and how many collectives a step takes."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import xpoptim as xo
from xpoptim.adapters import torch as optim

WORLD, WIDTH = 4, 22  # which leaves the shards uneven
SETUPS = ("DDP", "FSDP2", "FSDP2 with replicas", "FSDP2 with tensor parallelism")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 30), torch.nn.Linear(30, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def make_model(layers):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(layers))).double()


def divide(model, opt, setup):
    """Return the model as `setup` has it, and its optimizer."""
    if setup == "DDP":
        model = DistributedDataParallel(model)
        optimizer = optim.wrap(opt, model)
        optimizer.split_work(model.process_group)
        return model, optimizer
    shape, names = ((WORLD,), ("dp",)) if setup == "FSDP2" else ((2, 2), ("dp", "tp"))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    is_parallel = setup == "FSDP2 with tensor parallelism"
    for block in model if is_parallel else ():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"] if is_parallel else mesh)
    return model, optim.wrap(opt, model)


def backward(model, seed):
    x = torch.randn(64, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    (model(x) - x.roll(1, 1)).square().mean().backward()


class Counting(TorchDispatchMode):
    """Counts the operations in matrix products, and the collectives."""

    flops = collectives = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if count := flop_registry.get(op.overloadpacket):
            self.flops += count(*args, out_val=result)
        self.collectives += (
            "c10d" in op.namespace and "wait" not in str(op) and "wrap" not in str(op)
        )
        return result


def measure(setup, layers):
    """Return the largest share of one process's products that any has, and its collectives."""
    alone = make_model(layers)
    opt, counts = xo.for_model(alone, xo.Muon()), []
    for model, optimizer in (
        (alone, optim.wrap(opt, alone)),
        divide(make_model(layers), opt, setup),
    ):
        for seed in range(2):
            backward(model, seed)
            with Counting() as counted:
                optimizer.step()
        counts.append(counted)
    share = torch.tensor(counts[1].flops / counts[0].flops)
    dist.all_reduce(share, dist.ReduceOp.MAX)
    return float(share), counts[1].collectives


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    lines = ["| Setup | Largest share | Collectives, 6 layers | 24 layers |", "|---|---|---|---|"]
    for setup in SETUPS:
        (share, few), (deep_share, many) = measure(setup, 6), measure(setup, 24)
        lines.append(f"| {setup} | {max(share, deep_share):.0%} | {few} | {many} |")
    if rank == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), WORLD, start_method="fork")
