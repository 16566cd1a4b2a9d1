"""A backward pass that computes nothing, around which to time `in_backward`."""

import torch


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context, grads, *params):
        context.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        return None, *(x.detach() for x in context.grads)  # which autograd takes with no copy


def behind_a_backward_pass(make, params):
    """Return `make(params)`, whose `step` first hands the latest gradients over to autograd."""
    optimizer, grads = make([x.requires_grad_() for x in params]), {}

    def run_backward(*_):
        for param in params:
            grads[param] = grads[param] if param.grad is None else param.grad
            param.grad = None
        _HandOver.apply(list(grads.values()), *params).backward()

    optimizer.register_step_pre_hook(run_backward)
    return optimizer
