"""torch's tensors on the kernel: CUDA graphs, loss scaling and the fallback. No GPU takes part."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from test_runner import PLANTED, plant
from torch.utils._python_dispatch import TorchDispatchMode

import xpoptim as xo
from benchmarks.cuda_code import Calls
from xpoptim._engine import counters, plan
from xpoptim.adapters import torch as optim

pytestmark = pytest.mark.usefixtures("torch_on_gpu")


class Unread(TorchDispatchMode):
    """Fails on a read by the host. During a capture, it puts off torch's work too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host waits"
        graph, kwargs = self.gpu.graph, kwargs or {}
        if graph is None or function.is_view:
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            graph.append(lambda: function(*args, **kwargs))
            return args[0]
        result = function(*args, **kwargs)
        graph.append(lambda: result.copy_(function(*args, **kwargs)))
        return result


@contextmanager
def capture(gpu):
    """Yield the function that replays. It runs none of the Python that was captured."""
    gpu.graph = graph = []
    try:
        with Unread(gpu):
            yield lambda: [work() for work in graph]
    finally:
        gpu.graph = None


def model():
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator) for shape in [(5, 4), (19,), ()]]
    for param in params:
        param.grad = torch.zeros_like(param)
    return params


def set_gradients(params, step, scale=1.0):
    for param in params:
        param.grad.copy_(scale * torch.sin(3 * param + step))


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "ASGD"])
def test_a_replayed_graph_counts_and_follows_a_tensor_rate(name, gpu):
    ours, theirs, lr = model(), model(), torch.tensor(0.1)
    optimizer = getattr(optim, name)(ours, lr, capturable=True)
    peer = getattr(torch.optim, name)(theirs, 0.1)
    for step in range(8):
        peer.param_groups[0]["lr"] = 0.1 / (1 + step)
        lr.fill_(0.1 / (1 + step))
        set_gradients(ours, step)
        set_gradients(theirs, step)
        if step == 1:
            with capture(gpu) as replay:
                optimizer.step()
        optimizer.step() if step in (0, 6) else replay()
        peer.step()
    torch.testing.assert_close(ours, theirs)
    assert [float(x["step"]) for x in optimizer.state.values()] == [8] * 3


def test_a_replayed_graph_skips_a_bad_step_and_keeps_the_norms(gpu):
    ours, theirs = model(), model()
    opt = xo.Guarded(xo.Monitored(xo.Clipped(xo.AdamW(0.1), 1.0)))
    optimizer, peer = optim.as_class(opt)(ours, capturable=True), torch.optim.AdamW(theirs, 0.1)
    for step in range(6):
        set_gradients(ours, step, torch.nan if step == 3 else 1.0)
        set_gradients(theirs, step)
        if step == 1:
            with capture(gpu) as replay:
                optimizer.step()
        replay() if step else optimizer.step()
        if step != 3:
            norm = float(theirs[0].grad.norm())
            torch.nn.utils.clip_grad_norm_(theirs, 1.0)
            peer.step()
    torch.testing.assert_close(ours, theirs)
    stats = optimizer.stats()
    assert (stats["skipped"], stats["grad_norm"]["0"]) == (1, pytest.approx(norm, rel=1e-5))
    assert stats["param_norm"]["1"] == pytest.approx(float(theirs[1].norm()), rel=1e-5)


def test_a_capturable_optimizer_sees_an_edited_count_and_resumes():
    params = model()
    optimizer = optim.Adam(params, capturable=True)
    optimizer.step()
    optimizer.state[params[1]]["step"].fill_(10)
    optimizer.step()
    other = optim.Adam(params, capturable=True)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    other.step()
    assert [float(other.state[x]["step"]) for x in params] == [3, 12, 3]


def test_a_replay_starts_afresh_once_the_state_is_zeroed_in_place(gpu):
    w = torch.zeros(3)
    w.grad, optimizer = torch.ones(3), optim.Adam([w], 0.5, capturable=True)
    optimizer.step()
    with capture(gpu) as replay:
        optimizer.step()
    for x in (w, *optimizer.state[w].values()):
        x.zero_()
    replay()
    assert (w.tolist(), float(optimizer.state[w]["step"])) == (pytest.approx([-0.5] * 3), 1)


def matrices():
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator) for shape in [(6, 4)] * 3 + [(4, 9)]]
    for param in params:
        param.grad = torch.zeros_like(param)
    return params


class Warming(xo.Rule):
    """Its count scales an operand between two products, where no kernel reads it."""

    def update(self, xp, param, grad, t):
        return -0.01 * ((grad @ grad.mT) / t) @ grad, {}


WIDE = {"lr": 0.1, "ns_dtype": "float32"}  # by default a GPU iterates in 16 bits


@pytest.mark.parametrize(
    "opt", [xo.Muon(**WIDE), xo.Muon(**WIDE, debias=True), xo.NorMuon(**WIDE), Warming()], ids=repr
)
def test_library_calls_are_replayed_between_kernels_with_each_parameter_s_count(
    opt, gpu, monkeypatch
):
    def begun(capturable):
        params = matrices()
        optimizer = optim.wrap(opt, [{"params": params, "capturable": capturable}])
        set_gradients(params, 0)
        optimizer.step()
        optimizer.state[params[1]]["step"].fill_(7)
        optimizer.step()
        return params, optimizer

    ours, optimizer = begun(capturable=True)
    gpu.events.clear()
    with capture(gpu) as replay:
        optimizer.step()
    assert gpu.events["launches"]
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    theirs, eager = begun(capturable=False)
    for step in range(3):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        replay()
        eager.step()
    moves = ([x - y for x, y in zip(run, matrices(), strict=True)] for run in (ours, theirs))
    torch.testing.assert_close(*moves, rtol=1e-4, atol=1e-5)
    assert [float(optimizer.state[x]["step"]) for x in ours] == [5, 11, 5, 5]


def test_capturable_muon_keeps_its_kernels_and_stacks(gpu):
    def work(capturable):
        optimizer = optim.Muon([{"params": matrices(), "capturable": capturable}])
        optimizer.step()
        gpu.events.clear()
        with torch.profiler.profile() as profile:
            optimizer.step()
        return gpu.events["launches"], sum(x.name == "aten::baddbmm" for x in profile.events())

    # Two shapes, five iterations, and two products that are added to something in each.
    assert work(capturable=True) == work(capturable=False)
    assert work(capturable=True)[1] == 2 * 5 * 2


def test_muon_skips_an_overflow_without_waiting(gpu):
    ours, theirs, scaler = matrices(), matrices(), torch.amp.GradScaler("cpu")
    optimizer = optim.wrap(xo.Muon(0.1), [{"params": ours, "capturable": True}])
    plain = optim.wrap(xo.Muon(0.1), theirs)
    for step in range(4):
        set_gradients(ours, step, scaler.scale(torch.tensor(np.inf if step == 2 else 1.0)))
        gpu.events.clear()
        with Unread(gpu) if step else torch.no_grad():
            scaler.step(optimizer)
        assert gpu.events["launches"]
        scaler.update()
        if step != 2:
            set_gradients(theirs, step)
            plain.step()
    torch.testing.assert_close(ours, theirs)


def test_prodigy_s_calls_do_not_grow_with_the_tensors():
    def count_calls(tensors):
        params = [x for _ in range(tensors) for x in model()]
        set_gradients(params, 0)
        optimizer = optim.wrap(xo.Prodigy(), params)
        for _ in range(3):
            optimizer.step()
        with Calls() as calls:
            optimizer.step()
        return calls.count

    assert count_calls(1) == count_calls(4) > 0


def on_device(state):
    return state | {key: state[key].clone() for key in ("step", "counts")}


def test_the_core_replays_a_schedule_and_clipping_with_a_skipped_parameter(gpu):
    opt = xo.Clipped(xo.Adam(xo.schedules.linear(0.5, 0.1, 4), eps=0.0), 1.0)
    params, grads = [torch.zeros(3), torch.zeros(2)], [torch.ones(3), None]
    state = on_device(opt.init(params))
    opt.step(params, grads, state, inplace=True)
    with capture(gpu) as replay:
        opt.step(params, grads, state, inplace=True)
    for _ in range(3):
        replay()
    # Under a steady gradient, Adam steps by its rate.
    assert params[0].tolist() == pytest.approx([-(0.5 + 0.4 + 0.3 + 0.2)] * 3)
    assert (int(state["step"]), state["counts"].tolist()) == (4, [4, 0])


def test_capturing_again_keeps_no_more_masks(gpu):
    kept = []
    for _ in range(3):
        plan.forget()
        opt, params, grads = xo.SGD(1.0), [torch.zeros(3), torch.zeros(2)], [None, torch.ones(2)]
        state = on_device(opt.init(params))
        opt.step(params, grads, state, inplace=True)
        with capture(gpu) as replay:
            opt.step(params, grads, state, inplace=True)
        replay()
        assert state["counts"].tolist() == [0, 2]
        kept.append(len(counters._CAPTURED))
    assert kept[0] == kept[-1] > 0


@pytest.mark.parametrize("frozen", ["count", "hyperparameter", "max_norm", "first step"])
def test_the_core_refuses_a_capture_that_would_freeze_something(frozen, gpu):
    gpu.on_host.append(value := torch.tensor(0.1))
    opt = xo.Adam(value if frozen == "hyperparameter" else 0.1)
    opt = xo.Clipped(opt, value) if frozen == "max_norm" else opt
    w, grad = torch.zeros(3), torch.ones(3)
    state = opt.init(w) if frozen == "count" else on_device(opt.init(w))
    if frozen != "first step":
        opt.step(w, grad, state, inplace=True)
    gpu.graph = []
    with pytest.raises(ValueError, match=f"CUDA graph .*{frozen}"):
        opt.step(w, grad, state, inplace=True)
    assert gpu.graph == []


@pytest.mark.parametrize(
    ("make", "steps", "message"),
    [
        (optim.Adam, 1, "capturable=True"),
        (lambda params: optim.Adam(params, capturable=True), 0, "take one step"),
        (
            lambda params: optim.wrap(
                xo.Adam(xo.schedules.constant(0.1)), [{"params": params, "capturable": True}]
            ),
            1,
            "in place of a schedule",
        ),
    ],
)
def test_the_adapter_refuses_one_too(make, steps, message, gpu):
    optimizer = make(model())
    for _ in range(steps):
        optimizer.step()
    with capture(gpu), pytest.raises(ValueError, match=message):
        optimizer.step()


@pytest.mark.parametrize("overflows", [(0, 3), (2,)])
@pytest.mark.parametrize("how", ["plain", "unscaled first", "clipped"])
@pytest.mark.parametrize(
    ("name", "options"), [("NAdam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_a_grad_scaler_waits_for_nothing(name, options, how, overflows, gpu):
    ours, theirs = model(), model()
    opt = getattr(xo.like.torch, name)(0.1, **options)
    optimizers = optim.wrap(
        xo.Clipped(opt, 1.0) if how == "clipped" else opt, [{"params": ours, "fused": True}]
    )
    optimizers = [optimizers, getattr(torch.optim, name)(theirs, 0.1, **options)]
    for params, optimizer in zip((ours, theirs), optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            set_gradients(params, step, scaler.scale(torch.ones(())))
            params[1].grad[2] *= np.inf if step in overflows else 1
            if how == "unscaled first" or (how == "clipped" and params is theirs):
                scaler.unscale_(optimizer)
            if how == "clipped" and params is theirs:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            gpu.events.clear()
            with Unread(gpu) if params is ours and step else torch.no_grad():
                scaler.step(optimizer)
            assert bool(gpu.events["launches"]) == (params is ours)
            scaler.update()
    torch.testing.assert_close(ours, theirs)
    assert float(optimizers[0].state[ours[0]]["step"]) == 6 - len(overflows)


@pytest.mark.filterwarnings("ignore:.*slower path")
@pytest.mark.parametrize("why", ["this GPU is sm_60", "disagrees", "strided"])
def test_the_fallback_is_foreach_and_says_why(why, gpu, monkeypatch):
    gpu.architecture = 60 if "sm_60" in why else 80
    if why == "disagrees":
        plant(monkeypatch, *PLANTED["one too many"])
    opt, w = xo.SGD(0.5), torch.ones(6)[:: 2 if why == "strided" else 1]
    assert why in xo.explain(opt, w).partition("foreach: ")[2]
    opt.step(w, torch.ones_like(w), opt.init(w), inplace=True)
    assert set(w.tolist()) == {0.5}
    assert optim.SGD([w], fused=True)._step_supports_amp_scaling == (
        why in ("disagrees", "strided")
    )
    assert not optim.SGD([w])._step_supports_amp_scaling
