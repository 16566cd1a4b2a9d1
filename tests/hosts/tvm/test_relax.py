"""The adapter's Relax functions, compiled and run by TVM, against TVM's own and against NumPy."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import training
from tvm.relax.training import optimizer as theirs

import xpoptim as xo
from xpoptim.adapters import tvm as ours

RNG = np.random.default_rng(0)
SHAPES = {"w": (4, 3), "b": (3,)}
X = RNG.normal(size=(16, 4))
Y = np.tanh(X @ RNG.normal(size=(4, 3)))


def variables(dtype="float64", shapes=SHAPES):
    return [relax.Var(name, relax.TensorType(shape, dtype)) for name, shape in shapes.items()]


def machine(module):
    return relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())


def stepped(optimizer, start, grads):
    step = machine(tvm.IRModule.from_expr(optimizer.get_function()))[optimizer.name]
    params, state = list(map(tvm.runtime.tensor, start)), optimizer.state
    for grad in grads:
        params, state = step(params, list(map(tvm.runtime.tensor, grad)), state)
    return params, state


def problem(shapes=SHAPES, dtype="float64"):
    draws = ([RNG.normal(0.3, size=x).astype(dtype) for x in shapes.values()] for _ in range(8))
    return next(draws), list(draws)


CLASSES = {
    "SGD": {"lr": 0.1, "weight_decay": 0.1},
    "MomentumSGD": {"lr": 0.1, "momentum": 0.5, "dampening": 0.2, "nesterov": True},
    "Adam": {"lr": 0.05, "betas": (0.8, 0.99), "eps": 1e-4, "weight_decay": 0.1},
}


@pytest.mark.parametrize(("dtype", "rounding"), [("float64", 1e-12), ("float32", 1e-5)])
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_tvms(name, dtype, rounding):
    given, inputs = variables(dtype), problem(dtype=dtype)
    mine, reference = (getattr(m, name)(**CLASSES[name]).init(given) for m in (ours, theirs))
    for key in vars(reference).keys() - {"state", "param_list"}:
        assert getattr(mine, key) == getattr(reference, key), key
    tvm.ir.assert_structural_equal(mine.get_function().ty, reference.get_function().ty)
    for found, expected in zip(stepped(mine, *inputs), stepped(reference, *inputs), strict=True):
        for x, y in zip(found, expected, strict=True):
            assert (x.numpy().shape, x.numpy().dtype) == (y.numpy().shape, y.numpy().dtype)
            np.testing.assert_allclose(x.numpy(), y.numpy(), rounding, rounding)


SCHEDULE = xo.schedules.warmup(xo.schedules.cosine(0.1, 10), 2, start=0.05)
RULES = [x for x in vars(xo).values() if isinstance(x, type) and issubclass(x, xo.Rule)]
OPTIMIZERS = [x(SCHEDULE) for x in RULES if x not in (xo.Rule, xo.Descent, xo.SOAP, xo.Shampoo)]
OPTIMIZERS += [xo.EMA(xo.Accumulate(xo.Clipped(xo.Cautious(xo.AdamW(0.1)), 1.0), every=2))]


@pytest.mark.parametrize("opt", OPTIMIZERS, ids=lambda opt: type(opt).__name__)
def test_any_rule_tracks_numpy(opt):
    shapes = {"w": SHAPES["w"]}
    (start, grads), optimizer = problem(shapes), ours.wrap(opt).init(variables(shapes=shapes))
    params, state = start, opt.init(start)
    for grad in grads:
        params, state = opt.step(params, grad, state)
    found = optimizer.eval_params(*stepped(optimizer, start, grads))[0].numpy()
    expected = opt.eval_params(params, state)[0]
    assert np.linalg.norm(found - expected) < 1e-9 * np.linalg.norm(expected - start[0])


@pytest.mark.parametrize("opt", [xo.SOAP(), xo.Shampoo(merge_dims=False)], ids=repr)
def test_a_decomposition_is_named_as_lacking(opt):
    with pytest.raises(AttributeError, match=r"Relax has no (eigh|qr|argsort)"):
        ours.wrap(opt).init(variables()).get_function()


def test_tvms_trainer():
    def losses(optimizer):
        x, (w, b) = relax.Var("x", relax.TensorType(X.shape, "float64")), variables()
        builder = relax.BlockBuilder()
        with builder.function("backbone", [x, w, b]):
            with builder.dataflow():
                out = builder.emit_output(relax.op.add(relax.op.matmul(x, w), b))
            builder.emit_func_output(out)
        module = builder.get().with_attrs({"param_num": 2, "state_num": 0})
        types = [relax.TensorType(Y.shape, "float64")] * 2
        module = training.SetupTrainer(training.loss.MSELoss("mean"), optimizer, types)(module)
        trainer = training.Trainer(module, machine(module), tvm.cpu())
        return [float(trainer.update(X, Y).numpy()) for _ in range(20)]

    found = losses(ours.Adam(0.1))
    np.testing.assert_allclose(found, losses(theirs.Adam(0.1)), rtol=1e-10)
    assert found[-1] < 0.5 * found[0]


@pytest.mark.parametrize(
    "given",
    [
        lambda: variables("int32"),
        lambda: variables()[:1] * 2,
        lambda: [variables()[0], variables("float32")[1]],
        lambda: [variables()[0], np.ones(2)],
        lambda: relax.Var("shapeless", relax.TensorType(dtype="float32")),
    ],
)
def test_bad_variables(given):
    with pytest.raises(ValueError, match="params"):
        ours.Adam(0.1).init(given())
