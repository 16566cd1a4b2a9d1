"""The adapters on MindSpore's own parameters, against MindSpore's own optimizers."""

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


@pytest.mark.parametrize(("mode", "kind"), [("ast", RuntimeError), ("trace", TypeError)])
def test_a_compiled_step_is_refused(mode, kind):
    w = parameter([1.0])
    optimizer = ours.SGD([w], lr=0.25)

    def step(grad):
        optimizer((grad,))
        return grad * w

    with pytest.raises(kind):
        ms.jit(step, capture_mode=mode)(ms.Tensor([1.0]))
    assert values([w]).tolist() == [1]
