"""The adapters on MindSpore's own parameters, against MindSpore's own optimizers."""

import pickle
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import xpoptim as xo
from xpoptim.adapters import mindspore as ours
from xpoptim.adapters import tensorlayer as tl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 4)).astype("float32")
Y = np.tanh(X @ RNG.normal(size=(4, 2))).astype("float32")


def parameter(values, name="w", dtype=ms.float32):
    made = ms.Parameter(ms.Tensor(np.array(values, "float32")), name=name)
    made.set_dtype(dtype)  # the constructor cannot take bfloat16 under NumPy 2
    return made


def values(params):
    return np.concatenate([p.astype(ms.float32).asnumpy().ravel() for p in params])


def trained(make, steps=30, between=lambda optimizer: None):
    """Train a fixed network, and return its displacement and its losses."""
    net = nn.SequentialCell(nn.Dense(4, 8), nn.Tanh(), nn.Dense(8, 2))
    params, rng = net.trainable_params(), np.random.default_rng(1)
    for param in params:
        ops.assign(param, ms.Tensor(rng.normal(0, 0.5, param.shape).astype("float32")))
    start, optimizer, criterion, losses = values(params), make(params), nn.MSELoss(), []
    gradient = ms.value_and_grad(lambda x, y: criterion(net(x), y), None, optimizer.parameters)
    for _ in range(steps):
        loss, grads = gradient(ms.Tensor(X), ms.Tensor(Y))
        optimizer(grads)
        between(optimizer)
        losses.append(float(loss))
    return values(params) - start, losses


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


CLASSES = {
    "NAdam": {"lr": 0.02, "weight_decay": 0.01},
    "Adam": {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.01},
    "AdamW": {"lr": 0.02, "amsgrad": True},
    "Adamax": {"lr": 0.02},
    "RAdam": {"lr": 0.05, "betas": (0.9, 0.9)},  # nearer 1, its float32 rectifier loses digits
    "Adadelta": {},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1},
    "ASGD": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True, "lr": 0.002},
    "Rprop": {},
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True},
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_network_trains_as_with_mindspores_own(name):
    (found, losses), (expected, _) = (
        trained(lambda params, module=module: getattr(module, name)(params, **CLASSES[name]))
        for module in (ours, optim)
    )
    assert error(found, expected) < 1e-5
    assert losses[-1] < 0.7 * losses[0]


def test_groups_and_a_live_rate():
    def decay(optimizer):
        optimizer.param_groups[1]["lr"] = 0.9 * float(optimizer.param_groups[1]["lr"])

    def run(module):
        def make(params):
            first = {"params": params[:2], "weight_decay": 0.1}
            return module.NAdam([first, {"params": params[2:], "lr": 0.05}], lr=0.01)

        return trained(make, between=decay)[0]

    assert error(run(ours), run(optim)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [{"lr": 0.0}, {"eps": 0.0}, {"betas": (1.0, 0.9)}, {"betas": (0, 0.9)}, {"weight_decay": -1.0}],
    ids=str,
)
def test_argument_errors_are_mindspores(options):
    with pytest.raises((TypeError, ValueError)) as theirs:
        optim.NAdam([parameter([1])], **options)
    with pytest.raises(theirs.type):
        ours.NAdam([parameter([1])], **options)


def test_tensorlayers_adam_is_nn_adam_with_its_name_filter():
    mine, theirs = ([parameter([1, 2], name) for name in ("w", "bn.gamma")] for _ in range(2))
    optimizer, reference = tl.Adam(0.1, weight_decay=0.5), nn.Adam(theirs, 0.1, weight_decay=0.5)
    for grad in RNG.normal(size=(10, 2, 2)).astype("float32"):
        optimizer.apply_gradients(zip(map(ms.Tensor, grad), mine, strict=True))
        reference(tuple(map(ms.Tensor, grad)))
    assert error(values(mine) - [1, 2, 1, 2], values(theirs) - [1, 2, 1, 2]) < 1e-5


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16, ms.float32, ms.float64], ids=str)
def test_every_dtype_is_written(dtype):
    params = [parameter([1, 1], dtype=dtype), parameter(1, "scalar", dtype)]
    optimizer = ours.SGD(params, lr=0.25, momentum=0.5)
    for _ in range(2):
        optimizer([ms.Tensor(np.ones(p.shape, "float32")).astype(dtype) for p in params])
    assert values(params).tolist() == [0.375] * 3
    assert [p.dtype for p in params] == [dtype, dtype]


def test_a_row_tensor_and_a_transposed_gradient():
    table, w = parameter(np.ones((3, 1)), "table"), parameter(np.ones((2, 3)))
    rows = ms.RowTensor(ms.Tensor([1, 1], ms.int32), ms.Tensor([[1.0], [2.0]]), (3, 1))
    ours.SGD([table, w], lr=1.0)([rows, ms.Tensor(np.arange(6.0).reshape(3, 2)).T])
    assert values([table, w]).tolist() == [1, -2, 1, 1, -1, -3, 0, -2, -4]


def test_a_compiled_forward_pass_sees_the_update():
    w = parameter([1.0])
    optimizer = ours.SGD([w], lr=0.25)

    @ms.jit
    def forward(x):
        return x * w

    for expected in (1.0, 0.75, 0.5):
        assert float(forward(ms.Tensor([1.0]))[0]) == expected
        optimizer((ms.Tensor([1.0]),))


def test_a_rate_that_is_a_parameter_is_read_at_each_step():
    w, rate = parameter([1.0]), parameter(0.5, "lr")
    optimizer = ours.wrap(xo.SGD(), [{"params": [w], "lr": rate}])
    optimizer((ms.Tensor([1.0]),))
    ops.assign(rate, ms.Tensor(0.25))
    optimizer((ms.Tensor([1.0]),))
    assert values([w]).tolist() == [0.25]


def test_bad_input_changes_nothing():
    params = [parameter([1, 1], "a"), parameter([1, 1], "b")]
    with pytest.raises(ValueError, match="parameter 'b' has shape"):
        ours.NAdam(params)((ms.Tensor([1.0, 1.0]), ms.Tensor([1.0])))
    with pytest.raises(ValueError, match="swapped"):
        tl.Adam().apply_gradients([(params[0], ms.Tensor([1.0, 1.0]))])
    view = ms.Parameter(ms.Tensor(np.ones((2, 3))).T)
    with pytest.raises(ValueError, match="strided view"):
        ours.NAdam([params[0], view])((ms.Tensor([1.0, 1.0]), ms.Tensor(np.ones((3, 2)))))
    with pytest.raises(TypeError, match=r"mindspore\.Parameter"):
        ours.NAdam([ms.Tensor([1.0])])
    assert values(params).tolist() == [1] * 4


SCHEDULERS = {
    "StepLR": {"step_size": 4, "gamma": 0.5},
    "CosineAnnealingLR": {"T_max": 20},
    "ReduceLROnPlateau": {"factor": 0.5, "patience": 3},
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_nadam_under_a_scheduler_tracks_mindspores(name):
    def run(module):
        made = []

        def make(params):
            groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.05}]
            optimizer = module.NAdam(groups, lr=0.02)
            made.append(getattr(module.lr_scheduler, name)(optimizer, **SCHEDULERS[name]))
            return optimizer

        metrics = [ms.Tensor(1.0)] * (name == "ReduceLROnPlateau")
        return trained(make, between=lambda _: made[0].step(*metrics))[0], made[0].get_last_lr()

    (found, rates), (expected, their_rates) = run(ours), run(optim)
    assert error(found, expected) < 1e-5
    np.testing.assert_allclose(list(map(float, rates)), list(map(float, their_rates)), 1e-5)
    assert float(rates[1]) < 0.03


def test_a_rate_stays_a_number_without_a_scheduler():
    assert type(ours.SGD([parameter([1])], lr=0.1).param_groups[0]["lr"]) is float


MAKERS = {
    "NAdam": lambda params: ours.NAdam(params, lr=0.1),
    "Prodigy": lambda params: ours.wrap(xo.Prodigy(d0=0.1), params),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("way", ["optimizer", "holder", "scheduled", "stepped", "pickle"])
def test_a_run_resumes_from_mindspores_checkpoint(make, way, tmp_path):
    def start():
        optimizer = make([parameter([1, 2], "w"), parameter([[3]], "late")])
        scheduler = way == "scheduled" and ours.lr_scheduler.ExponentialLR(optimizer, 0.5)
        holder = nn.Cell()
        holder.optimizer = optimizer
        return optimizer, scheduler, holder if way == "holder" else optimizer

    def go(optimizer, scheduler, steps):
        for step in steps:
            w, late = optimizer.parameters
            optimizer((w * 2, late * 3 if step > 1 else None))
            if scheduler:
                scheduler.step()
        return values(optimizer.parameters).tolist()

    (first, scheduler, saved), (second, other, loaded) = start(), start()
    if way != "scheduled":
        first.param_groups[0]["lr"] = 0.3
    go(first, scheduler, range(3))
    if way == "stepped":
        go(second, other, range(1))
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        ms.save_checkpoint(saved, path := str(tmp_path / "run.ckpt"))
        assert ms.load_param_into_net(loaded, ms.load_checkpoint(path)) == ([], [])
    assert go(second, other, range(3, 6)) == go(first, scheduler, range(3, 6))
    assert [p.name for p in second.parameters] == ["w", "late"]


@pytest.mark.parametrize("way", ["cell", "bytecode"])
def test_a_whole_training_step(way):
    def run(module):
        net = nn.Dense(4, 2, weight_init="ones", bias_init="zeros")
        optimizer = module.NAdam(net.trainable_params(), lr=0.05)
        cell = nn.TrainOneStepCell(with_loss := nn.WithLossCell(net, nn.MSELoss()), optimizer)
        gradient = ms.value_and_grad(with_loss, None, optimizer.parameters)
        assert "network._backbone.weight" in cell.state_dict()

        def plain(x, y):
            loss, grads = gradient(x, y)
            optimizer(grads)
            return loss

        is_jitted = (module, way) == (ours, "bytecode")
        step = ms.jit(plain, capture_mode="bytecode") if is_jitted else cell
        return [float(step(ms.Tensor(X), ms.Tensor(Y))) for _ in range(5)]

    np.testing.assert_allclose(run(ours), run(optim), 1e-5)


@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16], ids=str)
def test_the_core_clips_checks_and_saves_tensors(dtype, tmp_path):
    grads = [ms.Tensor([3.0]).astype(dtype), ms.Tensor([[4.0]]).astype(dtype)]
    clipped, norm = xo.clip_by_global_norm(grads, 2.5)
    assert (values(clipped).tolist(), float(norm), clipped[0].dtype) == ([1.5, 2], 5, dtype)
    assert xo.all_finite(grads)
    assert not xo.all_finite([*grads, ms.Tensor([np.inf]).astype(dtype)])
    params = {"w": parameter([1, 2], dtype=dtype)}
    optimizer = ours.SGD(params.values(), lr=0.5)
    optimizer([params["w"] * 1])
    xo.save(tmp_path / "run", xo.SGD(0.5), params, optimizer.state_dict(params))
    assert values([xo.load(tmp_path / "run", like=params)[1]["w"]]).tolist() == [0.5, 1]


@pytest.mark.parametrize(
    "rate",
    [
        lambda: nn.piecewise_constant_lr([2, 5], [0.1, 0.01]),
        lambda: ms.Tensor([0.1, 0.2, 0.3, 0.2, 0.1]),
        lambda: nn.CosineDecayLR(0.0, 0.1, 10),
    ],
)
def test_tensorlayer_takes_mindspores_rates_and_its_momentum(rate):
    mine, theirs, around, inside = ([parameter([1, 2])] for _ in range(4))
    optimizer, reference = tl.Adam(rate()), nn.Adam(theirs, rate())
    lars = tl.LARS(nn.Momentum(around, rate(), 0.5, weight_decay=0.1), coefficient=0.1)
    same = tl.LARS(tl.Momentum(rate(), 0.5, weight_decay=0.1), coefficient=0.1)
    for grad in map(ms.Tensor, RNG.normal(size=(5, 2)).astype("float32")):
        reference((grad,))
        for each, (param,) in ((optimizer, mine), (lars, around), (same, inside)):
            each.apply_gradients([(grad, param)])
    assert error(values(mine) - [1, 2], values(theirs) - [1, 2]) < 1e-5
    assert error(values(around) - [1, 2], values(inside) - [1, 2]) < 1e-5


@pytest.mark.parametrize(
    "work",
    [
        "tl.SGD(ms.nn.CosineDecayLR(0.0, 0.25, 10)).apply_gradients([(grad, w)])",
        "w = xo.clip_by_global_norm(grad, 0.5)[0]",
    ],
)
def test_the_first_thing_that_a_process_computes(work):
    script = f"""
import mindspore as ms, xpoptim as xo
from xpoptim.adapters import tensorlayer as tl
w, grad = ms.Parameter(ms.Tensor([1.0])), ms.Tensor([2.0])
{work}
assert abs(w.asnumpy().item() - 0.5) < 1e-6
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("way", ["call", "apply_gradients"])
def test_a_compiled_step_is_refused(way):
    w = parameter([1.0])
    optimizer, other = ours.SGD([w], lr=0.25), tl.SGD(0.25)

    def call(grad):
        optimizer((grad,))
        return grad * w

    def apply(grad):
        other.apply_gradients([(grad, w)])
        return grad * w

    with pytest.raises(TypeError, match=r"call the optimizer outside mindspore\.jit"):
        ms.jit(call if way == "call" else apply)(ms.Tensor([1.0]))
    assert values([w]).tolist() == [1]


TRACED = """
import mindspore as ms
from xpoptim.adapters.mindspore import SGD
optimizer = SGD([ms.Parameter(ms.Tensor([1.0]))], lr=0.25)
ms.jit(lambda grad: optimizer((grad,)), capture_mode="trace")(ms.Tensor([1.0]))
"""


def test_a_traced_step_is_refused(tmp_path):
    """A trace that fails leaves MindSpore tracing, so this takes a process of its own."""
    (script := tmp_path / "traced.py").write_text(TRACED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "a trace by MindSpore would freeze its step count" in done.stderr


def test_8_bit_state_resumes_from_mindspores_checkpoint(tmp_path):
    def made(start):
        w = parameter(start, dtype=ms.float16)
        return w, ours.wrap(xo.Adam(1e-4), [w], state_dtype="int8", compensate="stochastic")

    (w, optimizer), grad = made(np.ones((64, 64))), (ops.ones((64, 64), ms.float16),)
    for _ in range(10):
        optimizer(grad)
    assert 1 - values([w]).mean() == pytest.approx(1e-3, rel=0.05)  # each step alone rounds away
    ms.save_checkpoint(optimizer, str(tmp_path / "run.ckpt"))
    twin, resumed = made(w.asnumpy())
    ms.load_param_into_net(resumed, ms.load_checkpoint(str(tmp_path / "run.ckpt")))
    for _ in range(3):
        optimizer(grad)
        resumed(grad)
    np.testing.assert_array_equal(values([twin]), values([w]))


def test_stats_are_those_of_a_checkpoint_that_was_just_loaded(tmp_path):
    first, second = (ours.wrap(xo.Guarded(xo.SGD(0.1)), [parameter(np.ones(2))]) for _ in "ab")
    for value in (1.0, np.nan):
        first((ms.Tensor(np.full(2, value), first.parameters[0].dtype),))
    ms.save_checkpoint(first, path := str(tmp_path / "run.ckpt"))
    ms.load_param_into_net(second, ms.load_checkpoint(path))
    assert second.stats(list(second.parameters)) == {"skipped": 1}


def test_inside_evaluating_only_the_model_is_saved(tmp_path):
    holder, path = nn.Cell(), str(tmp_path / "run.ckpt")
    holder.net = net = nn.Dense(1, 1, weight_init="zeros", has_bias=False)
    opt = xo.EMA(xo.SGD(1.0), 0.75, debias=False)
    holder.optimizer = optimizer = ours.wrap(opt, net.trainable_params())
    for _ in range(2):
        optimizer((ops.ones((1, 1)),))
    ms.save_checkpoint(optimizer, path)
    optimizer((ops.ones((1, 1)),))
    with optimizer.evaluating():
        for cell in optimizer, holder:
            with pytest.raises(RuntimeError, match="inside evaluating"):
                ms.save_checkpoint(cell, path)
        ms.save_checkpoint(net, shipped := str(tmp_path / "net.ckpt"))
        assert ms.load_param_into_net(optimizer, ms.load_checkpoint(path)) == ([], [])
    assert values(ms.load_checkpoint(shipped).values()) == -1.6875
    optimizer((ops.ones((1, 1)),))
    ms.save_checkpoint(holder, path)
    with optimizer.evaluating():
        assert values([net.weight]) == -1.6875
