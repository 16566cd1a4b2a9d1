"""Train with LAMB under FSDP2, and resume from a distributed checkpoint if there is one.

    torchrun --nproc-per-node 2 examples/fsdp_lamb.py [--checkpoint FOLDER]

It takes one GPU per process where there are enough, and the CPU otherwise.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xpoptim as xo
from xpoptim.adapters.torch import wrap


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 65), nn.Tanh(), nn.Linear(65, 1))
    fully_shard(model, mesh=mesh)
    # The clipping norm and LAMB's trust ratios are those of the whole tensors, not of the shards.
    optimizer = wrap(xo.Clipped(xo.LAMB(0.02), 1.0), model.named_parameters())

    def snapshot(step):
        weights, slots = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": slots, "step": step}

    first = 0
    if args.checkpoint and args.checkpoint.exists():
        dcp.load(saved := snapshot(0), checkpoint_id=args.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    for step in range(first, first + args.steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        x = torch.randn(64, 8, device=device)
        loss = (model(x) - x.sum(1, keepdim=True).tanh()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")

    if args.checkpoint:
        dcp.save(snapshot(first + args.steps), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
