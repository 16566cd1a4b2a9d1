"""torch's other ways to run a step: in one compiled graph, differentiably, and on fake tensors."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensor, FakeTensorMode

import xpoptim as xo
from xpoptim.adapters import torch as optim


def trained(make, rate, compiler=None, copied=False):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = make(model.parameters(), lr=rate(0.1))
    model, optimizer = copy.deepcopy((model, optimizer)) if copied else (model, optimizer)
    step = optimizer.step
    step = step if compiler is None else torch.compile(step, fullgraph=True, backend=compiler)
    for number in range(5):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().sum().backward()
        step()
        optimizer.param_groups[0]["lr"] = rate(0.1 / (number + 2))
    return list(model.parameters()), [x["step"] for x in optimizer.state.values()]


@pytest.mark.parametrize(
    ("backend", "rate", "graphs"),
    [("inductor", torch.tensor, 1), ("aot_eager", torch.tensor, 1), ("aot_eager", float, 2)],
)
def test_a_step_is_one_graph_whatever_the_rate(backend, rate, graphs):
    compiler = CompileCounterWithBackend(backend)
    found = trained(optim.AdamW, rate, compiler, copied=rate is float)
    torch.testing.assert_close(found, trained(torch.optim.AdamW, float))
    assert compiler.frame_count == graphs


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_step_keeps_its_place_among_the_other_work_of_a_graph(rate):
    w = torch.ones(2)
    optimizer = optim.wrap(xo.SGD(rate(1.0)), [w])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def train():
        before, w.grad = w * 1, w * 2
        optimizer.param_groups[0]["lr"] *= 0.25
        optimizer.step()
        return before, w * 1

    assert [x.tolist() for x in train()] == [[1, 1], [0.5, 0.5]]
    assert (train()[1].tolist(), optimizer.param_groups[0]["lr"]) == ([0.4375] * 2, 0.0625)


def test_a_schedule_goes_on_in_one_graph():
    w = torch.zeros(2)
    w.grad, optimizer = torch.ones(2), optim.wrap(xo.SGD(xo.schedules.linear(4, 0, 4)), [w])
    step = torch.compile(
        optimizer.step, fullgraph=True, backend=(counter := CompileCounterWithBackend("eager"))
    )
    for _ in range(12):
        step()
    assert w.tolist() == [-4 - 3 - 2 - 1] * 2
    assert counter.frame_count <= 2  # once more, when a number in a group first changes


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("RMSprop", {}), ("NAdam", {})]
)
def test_a_differentiable_step_has_the_derivatives_of_finite_differences(name, options):
    def after_three_steps(w, lr, *grads, module=optim):
        w = w.clone()
        optimizer = getattr(module, name)([w], lr, differentiable=module is optim, **options)
        for w.grad in grads:
            optimizer.step()
        return w

    torch.manual_seed(0)
    w, *grads = torch.randn(4, 3, dtype=torch.float64)
    inputs = [w.clone(), torch.tensor(0.1, dtype=torch.float64), *(x.clone() for x in grads)]
    expected = after_three_steps(w, 0.1, *grads, module=torch.optim)
    torch.testing.assert_close(after_three_steps(*inputs), expected)
    assert torch.autograd.gradcheck(after_three_steps, [x.requires_grad_() for x in inputs])


def test_a_differentiable_step_refuses_a_leaf_and_writes_nothing():
    params = [torch.ones(2), torch.ones(2, requires_grad=True)]
    for param in params:
        param.grad = torch.ones(2)
    with pytest.raises(ValueError, match="leaf that requires grad"):
        optim.SGD(params, differentiable=True).step()
    assert params[0].tolist() == [1, 1]


@pytest.mark.parametrize("make", [optim.AdamW, optim.LAMB, lambda x: optim.wrap(xo.NAdam(), x)])
def test_fake_tensors_get_their_state(make):
    with FakeTensorMode():
        model = torch.nn.Linear(4, 2)
        optimizer = make(model.parameters())
        for loss in (lambda: model.bias.sum(), *[lambda: model(torch.ones(4)).sum()] * 2):
            loss().backward()
            optimizer.step()
    slots = [optimizer.state[param]["exp_avg"] for param in model.parameters()]
    assert [(type(x), x.shape) for x in slots] == [(FakeTensor, (2, 4)), (FakeTensor, (2,))]
