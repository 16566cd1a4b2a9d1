"""What needs all gradients at once, or acts on them later, and so rules out `in_backward`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from xpoptim._compat import torch as private
from xpoptim._compat.trainers import LIGHTNING, TRANSFORMERS, waiting_trainer
from xpoptim._util.objects import find_instances, list_subclasses


def refusal(cause: str, cure: str) -> ValueError:
    return ValueError(
        f"in_backward=True steps each parameter as soon as its gradient is ready, but {cause}. "
        f"{cure}, or leave out in_backward"
    )


CLIP_EACH = "A rule's clip_norm clips each parameter on its own: use that"
ACCUMULATE = "To accumulate, use xo.Accumulate with a step after each backward pass"


def check_trainer() -> None:
    limit = passes = None
    if trainer := waiting_trainer(TRANSFORMERS):
        limit, passes = trainer.args.max_grad_norm, trainer.args.gradient_accumulation_steps
        names = "max_grad_norm", "gradient_accumulation_steps"
    elif trainer := waiting_trainer(*LIGHTNING):
        limit, passes = trainer.gradient_clip_val, trainer.accumulate_grad_batches
        names = "gradient_clip_val", "accumulate_grad_batches"
    if limit and 0 < limit < math.inf:
        cause = f"the trainer's {names[0]}={limit} would find no gradient to clip"
        raise refusal(cause, f"Set it to 0. {CLIP_EACH}")
    if passes and passes > 1:
        raise refusal(f"the trainer has {names[1]}={passes}", f"Set it to 1. {ACCUMULATE}")


def check_process(params: Sequence[Tensor]) -> bool:
    """Look for what tells no optimizer of itself. Return whether a checkpoint is reentrant."""
    own, is_reentrant = set(params), False
    bases = (torch.GradScaler, DistributedDataParallel, BackwardCFunction)
    for x in find_instances(kind for base in bases for kind in list_subclasses(base)):
        if isinstance(x, BackwardCFunction):
            is_reentrant |= private.runs_backward_again(x)
        elif isinstance(x, DistributedDataParallel):
            if not own.isdisjoint(x.parameters()):
                cause = "DistributedDataParallel averages the gradients only later"
                raise refusal(cause, "Shard the model with fully_shard (FSDP2)")
        elif private.has_scaled(x):
            cause = "a GradScaler is at work, which must see all gradients first"
            raise refusal(cause, "Use bfloat16, which needs none")
    return is_reentrant
