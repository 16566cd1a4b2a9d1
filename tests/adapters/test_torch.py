"""The named classes as drop-ins: one script runs on this adapter and on torch.optim."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch
from support import needs_newer, peer
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_support import (
    NAMED,
    TWINS,
    assert_as_torch,
    assert_same,
    drive,
    float64,  # noqa: F401
    give_gradients,
    snapshot,
    weights,
)

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim._targets.cpu import Kernel

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", TWINS)
def test_follows_torch_under_a_scheduler(name, path):
    def script(module, params):
        optimizer = getattr(module, name)(params, **TWINS[name])
        drive(optimizer, params, 12, lr_scheduler.CosineAnnealingLR(optimizer, 15), scale=1e-3)

    assert_as_torch(script)


def test_muon_follows_torch_to_bfloat16_rounding():
    needs_newer("torch", "has no Muon")

    def script(module, params):
        drive(module.Muon(params, lr=0.02, weight_decay=0), params, 5)

    assert_as_torch(script, tolerance=15 * 2**-9)  # 15 products, each rounded to 2⁻⁹


@pytest.mark.parametrize("name", ["LAMB", "LARS", "FTRL", "Lion"])
def test_rules_that_torch_lacks_pass_every_argument_on(name):
    def rule(*args, **keywords):
        model = torch.nn.Linear(1, 1)
        return optim.adopt(model, getattr(optim, name)(model.parameters(), *args, **keywords))[0]

    assert rule() == getattr(xo, name)()
    listed = list(inspect.signature(getattr(optim, name)).parameters.values())[1:]
    given = [p for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD]
    odd = {"betas": (0.3, 0.4), "nesterov": True, "lr_power": -0.3}
    arguments = {p.name: odd.get(p.name, 0.5 + i / 100) for i, p in enumerate(given)}
    fields = dict(arguments)
    fields.update(zip(("beta1", "beta2"), fields.pop("betas", ()), strict=False))
    assert len(arguments) >= 3
    assert rule(*arguments.values()) == rule(**arguments) == getattr(xo, name)(**fields)


@pytest.mark.parametrize("name", [*TWINS, "Muon"])
def test_has_torchs_signature_and_keys(name):
    if name in ("Adam", "AdamW"):
        needs_newer("torch", "has no decoupled_weight_decay")

    def outline(module):
        params = weights()
        optimizer = peer(module, name)(params, **TWINS.get(name, {}))
        drive(optimizer, params, 1)
        signature = inspect.signature(type(optimizer)).parameters.values()
        return (
            [(p.name, p.kind, p.default) for p in signature],
            optimizer.defaults,
            optimizer.state_dict()["param_groups"],
            {key: (x.shape, x.dtype) for key, x in optimizer.state[params[0]].items()},
        )

    (signature, *ours), (their_signature, *theirs) = outline(optim), outline(torch.optim)
    assert signature[:-3] == their_signature
    assert [x[0] for x in signature[-3:]] == ["state_dtype", "compensate", "in_backward"]
    assert ours == theirs


def test_other_names_are_torchs_own():
    from xpoptim.adapters.torch import LBFGS

    assert (LBFGS, optim.lr_scheduler) == (torch.optim.LBFGS, lr_scheduler)
    assert all(hasattr(optim, name) for name in torch.optim.__all__)
    assert all(issubclass(getattr(optim, name), torch.optim.Optimizer) for name in NAMED)
    assert issubclass(optim.AdamW, optim.Adam)
    with pytest.raises(AttributeError, match="Adamw"):
        optim.Adamw  # noqa: B018


def test_one_fused_kernel_call_steps_equal_groups(monkeypatch):
    calls, prepare = [], Kernel.prepare
    monkeypatch.setattr(Kernel, "prepare", lambda *args: calls.append(1) or prepare(*args))
    params = weights()
    drive(optim.AdamW([{"params": [param]} for param in params]), params, 3)
    assert len(calls) == 3


def test_a_new_rate_at_every_step_compiles_once(monkeypatch):
    params = weights()
    optimizer = optim.AdamW(params)
    drive(optimizer, params, 1)
    monkeypatch.setattr(Kernel, "__init__", lambda *args: pytest.fail("planned again"))
    drive(optimizer, params, 5, lr_scheduler.ExponentialLR(optimizer, 0.9))
    assert optimizer.state[params[0]]["step"] == 6


def constant(optimizer):
    return lr_scheduler.ConstantLR(optimizer, 0.5, 3)


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 10),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 3),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "ConstantLR": constant,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=11),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [constant(o), constant(o)], [4]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([constant(o), constant(o)]),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 5),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.6's SequentialLR passes it
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scheduler", "name"),
    [*((s, "AdamW") for s in SCHEDULERS), ("OneCycleLR", "RMSprop"), ("OneCycleLR", "SGD")],
)
def test_schedulers(scheduler, name):
    """OneCycleLR also drives the momentum, which SGD and RMSprop start without."""

    def script(module, params):
        optimizer = getattr(module, name)(params, lr=0.05)
        drive(optimizer, params, 10, SCHEDULERS[scheduler](optimizer))

    assert_as_torch(script)


def on_plateau(module, params):
    optimizer = module.AdamW(params)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    for step in range(6):
        drive(optimizer, params, [step])
        scheduler.step(1.0)


def tensor_rate(module, params):
    needs_newer("torch", "takes no rate with an axis")
    optimizer = module.AdamW(params, lr=torch.tensor([0.1]))
    drive(optimizer, params, 2)
    optimizer.param_groups[0]["lr"].fill_(0.01)
    drive(optimizer, params, 2)


def betas_edited_in_place(module, params):
    optimizer = module.AdamW([{"params": params, "betas": [0.9, 0.99]}])
    drive(optimizer, params, 2)
    optimizer.param_groups[0]["betas"][0] = 0.1
    drive(optimizer, params, 2)


def groups(module, params):
    first = {"params": params[0], "lr": 0.1, "weight_decay": 0, "name": "head"}
    optimizer = module.AdamW([first, {"params": []}, {"params": params[1:], "maximize": True}])
    drive(optimizer, params, 4)


def late_group(module, params):
    optimizer = module.AdamW(params[:1])
    drive(optimizer, params, 3)
    optimizer.add_param_group({"params": params[1:], "betas": (0.5, 0.6)})
    drive(optimizer, params, range(3, 6))


def parameter_moved_between_groups(module, params):
    optimizer = module.AdamW([{"params": params}, {"params": [], "lr": 0.1}])
    drive(optimizer, params, 2)
    first, second = optimizer.param_groups
    second["params"].append(first["params"].pop())
    drive(optimizer, params, 2)


def gradients_that_come_and_go(module, params):
    for optimizer in (
        module.AdamW(params),
        module.SGD(params, 0.1),
        module.SGD(params, 0.1, 0.9, 0.5),
    ):
        for step, chosen in enumerate([[], [0], [0], [0, 1], [1], [], [0], [0, 1]]):
            optimizer.zero_grad()
            drive(optimizer, [params[i] for i in chosen], [step])


def momentum_switched_on_and_off(module, params):
    optimizer = module.SGD(params, 0.1, dampening=0.5)
    for step, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5]):
        optimizer.param_groups[0]["momentum"] = momentum
        drive(optimizer, params, [step])


def nesterov_without_momentum_in_one_group(module, params):
    groups = [{"params": params[0]}, {"params": params[1], "momentum": 0}]
    drive(module.SGD(groups, 0.1, 0.9, nesterov=True), params, 3)


def one_name_twice(module, params):
    drive(module.AdamW([("weight", param) for param in params]), params, 3)


def closures(module, params):
    optimizer = module.AdamW(params)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = sum(param.sin().sum() for param in params)
        loss.backward()
        closure.losses.append(loss)
        return loss

    closure.losses = []
    with torch.no_grad():
        returned = [optimizer.step(closure) for _ in range(3)]
    assert list(map(id, returned)) == list(map(id, closure.losses))


def hooks(module, params):
    optimizer, seen = module.AdamW(params), []
    optimizer.register_step_pre_hook(lambda *_: give_gradients(params, len(seen)))
    optimizer.register_step_post_hook(lambda o, *_: seen.append(int(o.state[params[0]]["step"])))
    for _ in range(3):
        optimizer.step()
    assert seen == [1, 2, 3]


def step_in_backward(module, params):
    optimizers = {param: module.AdamW([param]) for param in params}
    for param in params:
        param.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    sum(param.sin().sum() for param in params).backward()


def grad_scaler(module, params):
    optimizer, scaler = module.AdamW(params), torch.amp.GradScaler("cpu")
    for factor in 1.0, float("inf"), 2.0:
        optimizer.zero_grad()
        scaler.scale(factor * sum(param.sin().sum() for param in params)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[params[0]]["step"] == 2


def subclass(module, params):
    class Doubled(module.AdamW):
        def __init__(self, params, rate):
            super().__init__(params, lr=rate)

        def step(self, closure=None):
            super().step(closure)
            super().step(closure)

    drive(Doubled(params, 0.1), params, 2)


def storage_swapped(module, params):
    optimizer = module.AdamW(params)
    drive(optimizer, params, 2)
    for param in params:
        param.data = param.data.T.contiguous().T
    drive(optimizer, params, 2)


def inference_mode(module, params):
    with torch.inference_mode():
        drive(module.AdamW(params), params, 3)


@pytest.mark.parametrize(
    "script",
    [
        on_plateau,
        tensor_rate,
        betas_edited_in_place,
        groups,
        late_group,
        parameter_moved_between_groups,
        gradients_that_come_and_go,
        momentum_switched_on_and_off,
        nesterov_without_momentum_in_one_group,
        one_name_twice,
        closures,
        hooks,
        step_in_backward,
        grad_scaler,
        subclass,
        storage_swapped,
        inference_mode,
    ],
)
def test_idioms(script):
    assert_as_torch(script)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients(name):
    def script(module, params):
        optimizer = getattr(module, name)(
            params, lr=0.1, **({"momentum": 0.9} if name == "SGD" else {})
        )
        for rows in [1, 1, 2], [0], [2, 0]:
            optimizer.zero_grad()
            for param in params:
                torch.nn.functional.embedding(
                    torch.tensor(rows), param, sparse=True
                ).sin().sum().backward()
            optimizer.step()

    assert_as_torch(script, lambda: weights(shapes=[(4, 3)]))


@pytest.mark.parametrize("name", [name for name in TWINS if name != "Adafactor"])
def test_complex_parameters_are_pairs_of_reals(name):
    def script(module, params):
        optimizer = getattr(module, name)(params, **TWINS[name])
        drive(optimizer, params, 3)
        params[0].data = params[0].data.clone()
        optimizer.load_state_dict(optimizer.state_dict())
        drive(optimizer, params, range(3, 6))
        slots = [x for x in optimizer.state[params[0]].values() if x.ndim]
        assert {(x.dtype, x.shape) for x in slots} == {(torch.complex128, params[0].shape)}

    assert_as_torch(script, lambda: weights(torch.complex128))


@pytest.mark.parametrize(
    "register",
    [
        optim.Optimizer.register_step_pre_hook,
        optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_hook_runs_once_per_step_until_it_is_removed(register):
    params, calls = weights(), []
    optimizer = optim.AdamW(params)
    with register(optimizer, lambda one, *_: calls.append(one)):
        drive(optimizer, params, 2)
    drive(optimizer, params, 1)
    assert calls == [optimizer] * 2


def test_the_profiler_sees_the_step():
    params = weights()
    optimizer = optim.AdamW(params)
    with torch.profiler.profile() as profile:
        drive(optimizer, params, 2)
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 2


def test_a_conjugated_gradient():
    param = torch.ones((), dtype=torch.complex64, requires_grad=True)
    param.grad = torch.tensor(-1j, dtype=torch.complex64).conj()
    optim.Adam([param], lr=0.1).step()
    assert param.item() == pytest.approx(1 - 0.1j)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "NorMuon", "CAME", "SM3", "SOAP"])
def test_matrix_rules_refuse_complex_parameters(name):
    params = weights(torch.complex128)
    with pytest.raises(TypeError, match="complex"):
        getattr(optim, name)(params)


def test_compiled_step_follows_torch_without_recompiling():
    graphs = []

    def script(module, params):
        optimizer = module.AdamW(params, lr=0.05)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)

        def train():
            for param in params:
                param.grad = param.detach().sin()
            optimizer.step()

        if module is optim:
            train = torch.compile(train, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(12):
            train()
            scheduler.step()

    assert_as_torch(script)
    assert 1 <= len(graphs) <= 2


def test_a_step_between_forward_and_backward_is_detected(path):
    for dtype in torch.float64, torch.complex128:
        params = weights(dtype)
        loss = (params[0] * params[0]).sum().abs()
        drive(optim.AdamW(params), params, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", NAMED)
def test_the_priming_step_of_distributed_checkpoints_leaves_the_weights_alone(name):
    params = weights()
    kind = getattr(optim, name)
    decay = {"weight_decay": 0.1} if name != "Rprop" else {}
    optimizer = kind([{"params": params}], lr=0.0, **decay)
    drive(optimizer, params, 1, scale=0.0)
    assert_same(params, weights())
    assert all(any(key is param for param in params) for key in optimizer.state)


def test_capture_in_a_cuda_graph_is_refused(monkeypatch):
    params = weights()
    optimizer = optim.AdamW(params)
    before = snapshot(optimizer)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match="CUDA graph"):
        drive(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


def test_the_example_runs(capsys):
    torch.set_default_dtype(torch.float32)
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/torch_drop_in.py"), run_name="__main__"
    )
    rows = capsys.readouterr().out.splitlines()[1:]
    losses = [[float(word) for word in row.split()[-2:]] for row in rows]
    assert len(losses) == 5
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert all(last < first / 2 for first, last in losses)
