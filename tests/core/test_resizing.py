"""A parameter that gets more or fewer rows in mid-run."""

import numpy as np
import pytest
import torch
from support import RULES, host, on

import xpoptim as xo
from xpoptim.adapters import torch as optim

RNG = np.random.default_rng(0)
START, GRADS = RNG.normal(size=(90, 64)), RNG.normal(size=(6, 90, 64))


def run(opt, backend, rows, **storage):
    """Take three steps on `rows[0]` rows, and three on `rows[1]`."""
    w = on(backend, START[: rows[0]], "float32")
    state = opt.init(w, **storage)
    for step, grad in enumerate(GRADS):
        if step == 3:
            w = on(backend, np.concatenate([host(w), START[rows[0] :]])[: rows[1]], "float32")
            state = opt.init(w, state=state, **storage)
        w, state = opt.step(w, on(backend, grad[: len(w)], "float32"), state)
    return host(opt.eval_params(w, state))


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("opt", [xo.AdamW(0.1), xo.EMA(xo.SGD(0.1, momentum=0.9), decay=0.5)])
@pytest.mark.parametrize("rows", [(80, 90), (90, 80)])
def test_the_rows_that_stay_go_on_as_they_would_have(opt, backend, rows):
    assert run(opt, backend, rows)[:80] == pytest.approx(run(opt, backend, (80, 80)), abs=1e-6)


def test_new_rows_start_afresh():
    velocity = GRADS[3] * (1 + 0.5 + 0.25) + GRADS[4] * 1.5 + GRADS[5]
    found = run(xo.SGD(1.0, momentum=0.5), "numpy", (80, 90))
    assert found[80:] == pytest.approx((START - velocity)[80:], abs=1e-5)


def test_in_8_bits():
    grown, kept = (run(xo.AdamW(0.1), "numpy", (80, n), state_dtype="int8") for n in (90, 80))
    assert np.abs(grown[:80] - kept).mean() < 0.003  # a fresh state is 0.1 off


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("rule", [x for x in RULES if x is not xo.Prodigy])
@pytest.mark.usefixtures("no_heap_search")
def test_torch_does_as_the_core(rule, in_backward):
    opt, w = rule(lr=0.01), torch.nn.Parameter(torch.tensor(START[:80], dtype=torch.float32))
    optimizer = optim.wrap(opt, [w], in_backward=in_backward)
    for step, grad in enumerate(torch.tensor(GRADS, dtype=torch.float32)):
        if step == 3:
            w.data = torch.cat([w.data, torch.tensor(START[80:], dtype=torch.float32)])
        w.backward(grad[: len(w)])
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    assert host(w) == pytest.approx(run(opt, "torch", (80, 90)), abs=1e-6)


@pytest.mark.parametrize("look", ["state_dict", "eval", "__getstate__"])
def test_the_state_follows_before_it_is_read(look):
    w = torch.nn.Parameter(torch.ones(3, 2))
    optimizer, w.grad = optim.wrap(xo.EMA(xo.AdamW()), [w]), torch.ones(3, 2)
    optimizer.step()
    w.data = torch.cat([w.data, torch.full((1, 2), 7.0)])
    getattr(optimizer, look)()
    assert optimizer.state[w]["ema"][3].tolist() == w[3].tolist() == [7, 7]
