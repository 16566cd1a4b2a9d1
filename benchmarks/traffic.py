"""Count the bytes that an AdamW step moves on a device with no kernel, against torch's default."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import gpt
from xpoptim.adapters import torch as optim


class Traffic(TorchDispatchMode):
    """Adds up what the operations on meta tensors read, each tensor once, and what they write."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.name():
            written = args[0] if function._schema.is_mutable else result
            for tensors in (args[1:] if "copy_" in function.name() else args, written):
                distinct = {id(x): x for x in tree_leaves(tensors) if getattr(x, "is_meta", False)}
                self.total += sum(x.nbytes for x in distinct.values())
        return result


def bytes_per_parameter(make, dtype, shapes):
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = make(params)
    optimizer.step()
    with Traffic() as traffic:
        optimizer.step()
    return traffic.total / sum(map(math.prod, shapes))


def main():
    makers = {
        "torch AdamW(foreach=True)": lambda params: torch.optim.AdamW(params, foreach=True),
        "adapters.torch.AdamW": optim.AdamW,
    }
    for name, make in makers.items():
        found = (bytes_per_parameter(make, x, gpt()) for x in (torch.float32, torch.bfloat16))
        print("{:28}{:5.0f} bytes in float32 {:5.0f} in bfloat16".format(name, *found))


if __name__ == "__main__":
    main()
