"""The TensorLayer adapter, and with it the state by variable that the MindSpore one shares."""

import copy
import inspect
import pickle
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import SignMomentum, displacement_error, host, is_oldest, new_ref, on, problem, train

import xpoptim as xo
from xpoptim.adapters import mindspore, mxnet, tvm
from xpoptim.adapters import tensorlayer as tl


class Named(np.ndarray):
    """An array with a name, as the variables of TensorFlow and MindSpore have."""


def named(name, values):
    array = np.array(values, float).view(Named)
    array.name = name
    return array


def run(optimizer, start, grads, backend="numpy", dtype=None, **options):
    variables = on(backend, start, dtype)
    for grad in grads:
        pairs = zip(on(backend, grad, dtype).values(), variables.values(), strict=True)
        optimizer.apply_gradients(pairs, **options)
    return variables


def same(found, expected):
    np.testing.assert_equal(host(found), host(expected))


# Each formula takes (state, weight, gradient, t) and returns the new weight.


def ema(s, key, beta, x):
    s[key] = beta * s.get(key, 0) + (1 - beta) * x
    return s[key]


def adam(s, w, g, t):
    m, v = ema(s, "m", 0.9, g), ema(s, "v", 0.999, g * g)
    return w - 1e-3 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)


def adamax(s, w, g, t):
    s["u"] = np.maximum(0.999 * s.get("u", 0), abs(g))
    return w - 1e-3 / (1 - 0.9**t) * ema(s, "m", 0.9, g) / (s["u"] + 1e-7)


def ftrl(s, w, g, t):
    old = s.get("n", 0.1)
    s["n"] = old + g * g
    s["z"] = s.get("z", 0) + g + 2 * 0.03 * w - (np.sqrt(s["n"]) - np.sqrt(old)) * w / 0.1
    return (np.clip(s["z"], -0.01, 0.01) - s["z"]) / ((np.sqrt(s["n"]) + 0.5) / 0.1 + 2 * 0.02)


def rmsprop_with_momentum(s, w, g, t):
    s["b"] = 0.5 * s.get("b", 0) + 1e-3 * g / np.sqrt(ema(s, "v", 0.9, g * g) + 1e-7)
    return w - s["b"]


def lamb(s, w, g, t):
    lr = 0.1 * (t - 1) / 3 if t - 1 < 3 else (0.1 - 1e-4) * (1 - min(t - 1, 9) / 9) ** 2 + 1e-4
    m, v = ema(s, "m", 0.9, g) / (1 - 0.9**t), ema(s, "v", 0.999, g * g) / (1 - 0.999**t)
    ratio = min(np.linalg.norm(w) / np.linalg.norm(m / np.sqrt(v + 1e-6) + 0.01 * w), 10)
    return w - lr * ratio * (m / (np.sqrt(v) + 1e-6) + 0.01 * w)


def lars(clip):
    def formula(s, w, g, t):
        g, size = g / 4, np.linalg.norm(w)
        ratio = 0.002 * size / (np.linalg.norm(g) + 0.01 * size + 1e-5)
        s["v"] = 0.9 * s.get("v", 0) + (min(ratio / 0.1, 1) if clip else ratio) * (g + 0.01 * w)
        return w - 0.1 * s["v"]

    return formula


def in_torch(kind, **options):
    def formula(s, w, g, t):
        if t == 1:
            s["w"] = torch.tensor(w)
            s["optimizer"] = kind([s["w"]], **options)
        s["w"].grad = torch.tensor(g)
        torch.set_default_dtype(torch.float64)  # for NAdam's running product
        try:
            s["optimizer"].step()
        finally:
            torch.set_default_dtype(torch.float32)
        return s["w"].numpy()

    return formula


def around_momentum(**options):
    inner = tl.Momentum(0.1, 0.9, weight_decay=0.01, loss_scale=4.0)
    return tl.LARS(inner, coefficient=0.002, **options)


T = torch.optim
CLASSES = {
    "Adadelta": (tl.Adadelta, in_torch(T.Adadelta, lr=1e-3, rho=0.95, eps=1e-7)),
    "Adagrad": (tl.Adagrad, in_torch(T.Adagrad, lr=1e-3, initial_accumulator_value=0.1, eps=1e-7)),
    "Adam": (tl.Adam, adam),
    "Adamax": (tl.Adamax, adamax),
    "Ftrl": (lambda: tl.Ftrl(0.1, -0.5, 0.1, 0.01, 0.02, 0.5, 0.03), ftrl),
    "Nadam": (
        lambda: tl.Nadam(weight_decay=0.1),
        in_torch(T.NAdam, lr=1e-3, eps=1e-7, weight_decay=0.1),
    ),
    "RMSprop": (tl.RMSprop, in_torch(T.RMSprop, lr=1e-3, alpha=0.9, eps=1e-7)),
    "RMSprop with momentum": (lambda: tl.RMSprop(momentum=0.5), rmsprop_with_momentum),
    "SGD": (lambda: tl.SGD(momentum=0.9), in_torch(T.SGD, lr=0.01, momentum=0.9)),
    "Momentum": (
        lambda: tl.Momentum(0.1, 0.9, nesterov=True),
        in_torch(T.SGD, lr=0.1, momentum=0.9, nesterov=True),
    ),
    "Lamb": (lambda: tl.Lamb(9, 3, power=2.0, weight_decay=0.01), lamb),
    "LARS": (around_momentum, lars(clip=False)),
    "LARS with use_clip": (lambda: around_momentum(use_clip=True), lars(clip=True)),
}


def by_formula(formula, start, grads):
    states, weights = {name: {} for name in start}, dict(start)
    for t, grad in enumerate(grads, 1):
        weights = {name: formula(states[name], w, grad[name], t) for name, w in weights.items()}
    return weights


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("scale", [1.0, 1e-3])
@pytest.mark.parametrize("case", CLASSES)
def test_each_class_follows_its_formula(case, scale, backend):
    make, formula = CLASSES[case]
    start, grads = problem(steps=12, scale=scale)
    found = run(make(), start, grads, backend)
    assert displacement_error(start, found, by_formula(formula, start, grads)) < 1e-9


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", ["Adam", "Nadam", "Lamb", "LARS", "wrap"])
def test_a_resumed_run_is_bit_equal(case, dtype):
    wrapped = xo.AdamW(xo.schedules.cosine(0.1, 8))
    make = (lambda: tl.wrap(wrapped)) if case == "wrap" else CLASSES[case][0]
    start, grads = problem(steps=8)
    first, second = make(), make()
    halfway = run(first, start, grads[:4], dtype=dtype)
    variables = copy.deepcopy(halfway)
    second.load_state_dict(variables, pickle.loads(pickle.dumps(first.state_dict(halfway))))
    for grad in (on("numpy", grad, dtype) for grad in grads[4:]):
        second.apply_gradients((grad[name], variables[name]) for name in reversed(variables))
    same(variables, run(make(), start, grads, dtype=dtype))


def test_a_state_moves_to_the_core_and_to_another_backend():
    opt, (start, grads) = xo.Adam(0.1), problem(steps=3)
    first, second = tl.wrap(opt), tl.wrap(opt)
    variables = run(first, start, grads[:2], "torch")
    state, expected = first.state_dict(variables), train(opt, "numpy", start, grads)[0]
    assert (
        displacement_error(start, opt.step(variables, on("torch", grads[2]), state)[0], expected)
        < 1e-12
    )
    moved = host(variables)
    second.load_state_dict(moved, state)
    second.apply_gradients(zip(grads[2].values(), moved.values(), strict=True))
    assert displacement_error(start, moved, expected) < 1e-12


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_snapshots_share_no_memory(backend):
    (start, grads), first, second = problem(steps=1), tl.Adam(), tl.Adam()
    mine, theirs = run(first, start, grads, backend), on(backend, start)
    snapshot = first.state_dict(mine)
    before = host(snapshot)
    second.load_state_dict(theirs, snapshot)
    second.apply_gradients([(on(backend, grads[0]["w"]), theirs["w"])])
    same(first.state_dict(mine), before)
    first.apply_gradients([(on(backend, grads[0]["w"]), mine["w"])])
    same(snapshot, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_model_and_optimizer_goes_on_alone(clone):
    optimizer, w = tl.Momentum(0.25, 0.5), np.ones(1)
    optimizer.apply_gradients([(np.ones(1), w)])
    other, v = clone((optimizer, w))
    other.apply_gradients([(np.ones(1), v)])
    assert (w[0], v[0], optimizer.iterations, other.iterations) == (0.75, 0.375, 1, 2)


# Kinds of variable


def nnx_param(x):
    from flax import nnx

    return nnx.Param(x)


def keras_variable(x):
    import keras

    return keras.Variable(x, name="kernel")


HOLDERS = {"jax.Ref": new_ref, "nnx.Param": nnx_param, "keras.Variable": keras_variable}


@pytest.mark.parametrize("kind", HOLDERS)
def test_variables_that_hold_a_jax_array(kind):
    start, grads = problem(steps=4)
    initial, optimizer = on("jax", start, "float32"), tl.Adam(0.1)
    variables = {name: HOLDERS[kind](x) for name, x in initial.items()}
    for step, grad in enumerate(grads):
        if step == 2:
            state, optimizer = optimizer.state_dict(variables), tl.Adam(0.1)
            optimizer.load_state_dict(variables, state)
        grad = on("jax", grad, "float32")
        optimizer.apply_gradients(zip(grad.values(), variables.values(), strict=True))
    found = {name: variable[...] for name, variable in variables.items()}
    expected = by_formula(in_torch(T.Adam, lr=0.1), start, grads)
    assert displacement_error(initial, found, expected) < 1e-5  # `initial` was not donated
    assert int(state["step"]) == 2  # nor was the snapshot


def test_gradients_as_nnx_returns_them():
    from flax import nnx

    model = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    grads, optimizer = nnx.grad(lambda m: m(jnp.ones(2)).sum())(model), tl.SGD(0.25, 0.5)
    optimizer.apply_gradients([(grads["kernel"], model.kernel), (grads["bias"], model.bias)])
    assert float(model(jnp.ones(2))[0]) == 0.75 * 2 - 0.25
    # The Flax that goes with the oldest JAX puts copies in a state.
    variables = {"bias": model.bias} if is_oldest("jax") else nnx.state(model)
    slots = optimizer.state_dict(variables)["slots"]
    same(slots["bias"], {"momentum_buffer": np.ones(1)})


def test_backends_may_be_mixed():
    variables = [np.ones(2), torch.ones(2), new_ref(jnp.ones(2))]
    optimizer = tl.Momentum(0.25, 0.5)
    for _ in range(2):
        optimizer.apply_gradients(
            zip([np.ones(2), torch.ones(2), jnp.ones(2)], variables, strict=True)
        )
    assert [float(v[0]) for v in variables] == [0.375] * 3


def test_gradient_runs_the_backward_pass_afresh():
    w, unused = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(1))
    optimizer = tl.SGD(0.25)
    for _ in range(2):
        grads = optimizer.gradient((w * w).sum(), [w, unused])
        optimizer.apply_gradients(zip(grads, [w, unused], strict=True))
    assert (w.tolist(), unused.tolist()) == ([0.25, 0.25], [1.0])
    grads = optimizer.gradient(
        (8 * w).sum(), [w], grad_clip=lambda ws: torch.nn.utils.clip_grad_value_(ws, 3)
    )
    assert grads[0].tolist() == [3.0, 3.0]
    with pytest.raises(TypeError, match="torch loss"):
        optimizer.gradient(np.ones(()), [w])


def test_a_step_before_backward_raises_torchs_version_error():
    w = torch.nn.Parameter(torch.ones(2))
    loss = (w * w).sum()
    tl.Adam().apply_gradients([(torch.ones(2), w)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_reads_nothing_from_a_device():
    w, optimizer = torch.ones(3, device="meta"), tl.Lamb(10)
    optimizer.apply_gradients([(torch.ones(3, device="meta"), w)])
    assert optimizer.state_dict(w)["slots"][""]["exp_avg"].is_meta


def test_traces_are_refused():
    optimizer, ref, w, tensor = tl.Adam(), new_ref(jnp.ones(2)), np.ones(2), torch.ones(2)
    attempts = [
        lambda: jax.jit(lambda g: optimizer.apply_gradients([(g, ref)]))(jnp.ones(2)),
        lambda: jax.jit(lambda: optimizer.apply_gradients([(np.ones(2), w)]))(),
        lambda: torch.vmap(lambda g: optimizer.apply_gradients([(g, tensor)]))(torch.ones(1, 2)),
    ]
    for attempt in attempts:
        with pytest.raises(TypeError, match="freeze its step count"):
            attempt()
    assert optimizer.iterations == 0


def test_under_torch_compile_the_count_advances():
    optimizer, w = tl.SGD(xo.schedules.table([0.5, 0.25, 0.125])), torch.ones(2)
    step = torch.compile(lambda g: optimizer.apply_gradients([(g * 2, w)]), backend="eager")
    for _ in range(3):
        step(torch.full((2,), 0.5))
    assert w.tolist() == [0.125, 0.125]


# Whose state is whose


def test_state_follows_each_variable_through_orders_and_subsets():
    start, grads = problem({"a": (3,), "b": (3,), "c": (3,)}, steps=6)
    calls, variables, optimizer = ["abc", "cba", "b", "ca", "bac", "a"], host(start), tl.Adam()
    for names, grad in zip(calls, grads, strict=True):
        optimizer.apply_gradients((grad[name], variables[name]) for name in names)
    for name, w in start.items():
        own = [grad for names, grad in zip(calls, grads, strict=True) if name in names]
        expected = by_formula(adam, {name: w}, own)
        assert displacement_error({name: w}, variables, expected) < 1e-9


def test_a_late_gradient_gets_a_first_step():
    optimizer, early, late = tl.wrap(xo.AdamW(0.1, weight_decay=0)), np.ones(1), np.ones(1)
    optimizer.apply_gradients([(None, late)])
    for _ in range(10):
        optimizer.apply_gradients([(np.ones(1), early), (None, late)])
    optimizer.apply_gradients([(np.ones(1), early), (np.ones(1), late)])
    assert late[0] == pytest.approx(0.9)


@pytest.mark.parametrize("kind", ["numpy", "torch", *HOLDERS])
def test_a_new_variable_inherits_nothing_and_a_dead_one_is_let_go(kind):
    backend = "jax" if kind in HOLDERS else kind
    optimizers, grad = [tl.Momentum(0.25, 0.5), tl.Momentum(0.25, 0.5)], on(backend, np.ones(2))
    for _ in range(8):
        variable = HOLDERS.get(kind, lambda x: x)(on(backend, np.ones(2)))
        for optimizer in optimizers:
            optimizer.apply_gradients([(grad, variable)])
        assert float(variable[0]) == 0.5
        del variable
    assert [len(optimizer._store._state["slots"]) for optimizer in optimizers] == [1, 1]


def test_memory_stays_flat_as_variables_come_and_go():
    optimizer, grad = tl.Adam(), np.ones(10_000)

    def churn(times):
        for _ in range(times):
            w = np.ones(10_000)
            optimizer.apply_gradients([(grad, w)])
        return weakref.ref(w)

    churn(3)
    tracemalloc.start()
    try:
        last = churn(100)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert last() is None
    assert held < 5 * grad.nbytes


def test_variables_with_one_name_have_their_own_state():
    optimizer, a, b = tl.Momentum(0.25, 0.5), named("kernel", [1]), named("kernel", [1])
    optimizer.apply_gradients([(np.ones(1), a)])
    optimizer.apply_gradients([(np.ones(1), b), (np.ones(1), a)])
    assert (a[0], b[0]) == (0.375, 0.75)


@pytest.mark.parametrize(
    ("make", "spared", "other"),
    [
        (lambda: tl.SGD(0.5, weight_decay=0.5), ["bn.gamma", "bn/beta:0"], ["bias", ""]),
        (lambda: tl.Lamb(9, weight_decay=0.5), ["LayerNorm.w", "fc.BIAS"], ["gamma", ""]),
        (lambda: tl.LARS(tl.SGD(0.5, weight_decay=0.5)), ["LayerNorm.w", "bias", "beta"], ["w"]),
        (
            lambda: tl.LARS(tl.SGD(0.5, weight_decay=0.5), lars_filter=lambda x: x.name == "bias"),
            ["w"],
            ["bias"],
        ),
        (lambda: tl.Nadam(weight_decay=0.5), [], ["beta", "bias"]),
        (
            lambda: tl.wrap(xo.Groups({"a*": None}, default=xo.AdamW())),
            ["a1"],
            ["b", ""],
        ),
    ],
)
def test_name_filters(make, spared, other):
    variables = [named(name, [1.0]) for name in spared + other]
    make().apply_gradients((np.zeros(1), w) for w in variables)
    assert [w.name for w in variables if w[0] == 1] == spared


# Hyperparameters


@pytest.mark.parametrize("attribute", ["learning_rate", "lr", "learn_rate"])
@pytest.mark.parametrize(
    "make", [lambda: tl.SGD(0.5, 0.5), lambda: tl.wrap(xo.SGD(0.5, momentum=0.5))]
)
def test_the_rate_can_be_set(make, attribute):
    optimizer, w = make(), np.zeros(1)
    optimizer.apply_gradients([(np.ones(1), w)])
    setattr(optimizer, attribute, getattr(optimizer, attribute) / 2)
    with pytest.raises(ValueError, match="lr must be in"):
        setattr(optimizer, attribute, float("nan"))
    optimizer.apply_gradients([(np.ones(1), w)])
    assert (w[0], optimizer.learning_rate) == (-0.5 - 0.25 * 1.5, 0.25)


def test_schedules_and_schedulers():
    rates = iter([0.5, 0.25])
    for rate in (xo.schedules.table([0.5, 0.25]), lambda step: 0.5 / (step + 1)):
        assert run(tl.SGD(rate), {"w": np.ones(1)}, [{"w": np.ones(1)}] * 2)["w"] == 0.25
    optimizer, w, now = tl.SGD(lambda: now), np.ones(1), None
    for now in rates:  # noqa: B007 (the scheduler reads it)
        optimizer.apply_gradients([(np.ones(1), w)])
    assert w[0] == 0.25


def test_other_arguments_can_be_set():
    optimizer, w = tl.SGD(0.5), np.zeros(1)
    optimizer.apply_gradients([(np.ones(1), w)])
    optimizer.lr, optimizer.momentum = 0.25, 0.5
    for _ in range(2):
        optimizer.apply_gradients([(np.ones(1), w)])
    assert (w[0], optimizer.momentum) == (-0.5 - 0.25 - 0.375, 0.5)


def test_lars_follows_the_rate_of_its_inner_optimizer():
    inner = tl.SGD(1.0)
    optimizer, w = tl.LARS(inner, epsilon=0.0, coefficient=0.1), np.array([3.0, 4.0])
    inner.learning_rate = 0.5
    optimizer.apply_gradients([(np.array([0.0, 100.0]), w)])
    optimizer.learning_rate = 0.25
    assert (w.tolist(), inner.learning_rate) == ([3.0, 3.75], 0.25)


def test_momentum_takes_options_for_one_step():
    start, grads = problem(steps=5)
    scaled = [{name: 8 * g for name, g in grad.items()} for grad in grads]
    options = {"use_nesterov": True, "weight_decay": 0.1, "loss_scale": 8.0}
    optimizer = tl.Momentum(0.1, 0.9)
    found = run(optimizer, start, scaled, **options)
    formula = in_torch(T.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1)
    assert displacement_error(start, found, by_formula(formula, start, grads)) < 1e-12
    assert run(optimizer, {"w": np.ones(1)}, [{"w": np.ones(1)}])["w"] == 0.9


def test_both_spellings_mean_the_same():
    like = xo.like.tensorlayer
    assert like.Adam(lr=0.1, eps=0.2) == like.Adam(0.1, epsilon=0.2)
    assert like.Adagrad(rho=0.3) == like.Adagrad(initial_accumulator=0.3) == like.Adagrad(1e-3, 0.3)
    assert like.Ftrl(lr_power=-0.3).lr_power == -0.3
    assert list(inspect.signature(tl.Adam).parameters)[:3] == ["learning_rate", "beta_1", "beta_2"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tl.Adam(learning_rte=0.1), TypeError, "Did you mean 'learning_rate'"),
        (lambda: tl.Adam(lr=0.1, learning_rate=0.1), TypeError, "both lr and learning_rate"),
        (lambda: tl.Adam(0.1, lr=0.1), TypeError, "multiple values"),
        (lambda: tl.Adam(-1.0), ValueError, "lr must be in"),
        (lambda: tl.Adam(beta_1=1.0), ValueError, "beta1 must be in"),
        (lambda: tl.Lamb(), TypeError, "decay_steps"),
        (lambda: tl.Lamb(5, -1), ValueError, "must not be negative"),
        (lambda: tl.LARS("Adam"), TypeError, "optimizers first"),
        (lambda: tl.Adam(grad_clip=1.0), TypeError, "grad_clip must be"),
        (lambda: tl.Adam(weight_decay=0.1, grad_clip=1.0), ValueError, "not supported"),
        (lambda: tl.wrap(xo.Adam), TypeError, "expected an xo.Optimizer"),
        (lambda: tl.Momentum().apply_gradients([], momentum=0), TypeError, "no argument"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_wrap_takes_a_users_rule_clipping_and_sparse_gradients():
    a, b = np.zeros(1), np.zeros(2)
    tl.wrap(SignMomentum(0.5)).apply_gradients([(np.ones(1), a)])
    sparse = xo.RowSparse(np.array([1]), np.array([4.0]))
    tl.wrap(xo.Clipped(xo.SGD(1.0), 2.5)).apply_gradients([(np.array([3.0]), a), (sparse, b)])
    assert (a.tolist(), b.tolist()) == ([-2.0], [0.0, -2.0])


class Normalized(xo.Optimizer):
    """A method of the whole model: momentum, with a step of length `lr` over all parameters."""

    lr: xo.Scalar = 1.0

    def init(self, params, *, state=None, state_dtype=None, compensate=True):
        zeros = {name: np.zeros_like(p) for name, p in params.items()}
        return (
            {"step": np.array(0), "sum": zeros}
            if state is None
            else state | {"sum": zeros | state["sum"]}
        )

    def step(self, params, grads, state, *, inplace=False):
        total = {n: x if grads[n] is None else x + grads[n] for n, x in state["sum"].items()}
        size = np.sqrt(sum((x * x).sum() for x in total.values()))
        new = {name: p - self.lr * total[name] / size for name, p in params.items()}
        return new, {"step": np.array(state["step"] + 1), "sum": total}


def test_wrap_takes_a_method_of_the_whole_model():
    optimizer, weights = tl.wrap(Normalized()), {"a": np.zeros(1), "b": np.zeros(1)}
    optimizer.apply_gradients([(np.array([1.0]), weights["b"]), (None, weights["a"])])
    state, resumed = optimizer.state_dict(weights), tl.wrap(Normalized())
    same(state, {"step": 1, "sum": {"a": [0], "b": [1]}})
    with pytest.raises(ValueError, match="another model's"):
        resumed.load_state_dict(weights, xo.Adam().init(weights))
    resumed.load_state_dict(weights, state)
    resumed.learning_rate = 5.0
    resumed.apply_gradients([(np.array([3.0]), w) for w in weights.values()])
    same(weights, {"a": [-3], "b": [-1 - 4]})
    assert (resumed.iterations, resumed.learning_rate) == (2, 5.0)


def test_the_mindspore_adapter_takes_one_too():
    a, b, grads = np.zeros(1), np.zeros(1), [np.array([3.0]), np.array([4.0])]
    optimizer = mindspore.wrap(Normalized(), [a, b])
    optimizer.param_groups[0]["lr"] = 5.0
    optimizer(grads)
    with pytest.raises(ValueError, match="only one parameter group"):
        mindspore.wrap(Normalized(), [{"params": [a]}, {"params": [b]}])(grads)
    assert (a[0], b[0]) == (-3, -4)


# 16 bits


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("make", "dtype", "slot", "compensated"),
    [
        (tl.Adam, "bfloat16", "bfloat16", False),
        (tl.Adam, "float16", "float32", False),
        (lambda: tl.Adam(state_dtype="float32", compensate=True), "bfloat16", "float32", True),
        (lambda: tl.wrap(xo.Adam()), "bfloat16", "float32", True),
    ],
)
def test_16_bit_state(make, dtype, slot, compensated, backend):
    optimizer = make()
    optimizer.learning_rate = 0.5
    variables = run(optimizer, {"w": np.ones(2)}, [{"w": np.array([1.0, 0.0])}], backend, dtype)
    state = optimizer.state_dict(variables)
    np.testing.assert_allclose(host(variables["w"]), [0.5, 1.0])
    assert str(state["slots"]["w"]["exp_avg"].dtype).endswith(slot)
    assert ("residuals" in state) == compensated


def test_wrap_adds_up_small_updates():
    found = run(
        tl.wrap(xo.SGD(1e-3)), {"w": np.ones(1)}, [{"w": np.ones(1)}] * 100, dtype="bfloat16"
    )
    assert host(found["w"])[0] == pytest.approx(0.9, abs=2e-3)


# Bad input changes nothing


def read_only():
    x = np.ones(3)
    x.flags.writeable = False
    return x


def fake_ndarray():
    return type("NDArray", (), {"__module__": "mxnet.ndarray.ndarray", "shape": (3,)})()


G = np.ones(3)
BAD_PAIRS = {
    "shape": (lambda w: (np.ones((3, 1)), np.ones(3)), ValueError, "has shape"),
    "integer": (lambda w: (G, np.ones(3, int)), TypeError, "int64"),
    "complex gradient": (lambda w: (G * 1j, np.ones(3)), TypeError, "complex"),
    "other backend": (lambda w: (torch.ones(3), np.ones(3)), TypeError, "torch array"),
    "list gradient": (lambda w: ([1.0] * 3, np.ones(3)), TypeError, "must be an array"),
    "read-only": (lambda w: (G, read_only()), ValueError, "read-only"),
    "NumPy scalar": (lambda w: (np.ones(()), np.float64(1)), ValueError, "NumPy scalar"),
    "stride 0": (lambda w: (torch.ones(3), torch.ones(1).expand(3)), ValueError, "share memory"),
    "twice": (lambda w: (G, w), ValueError, "listed twice"),
    "overlap": (lambda w: (G[:2], w[1:]), ValueError, "share memory"),
    "gradient overlaps": (lambda w: (w[:], np.ones(3)), ValueError, "share memory"),
    "swapped NumPy": (lambda w: (w, np.ones(3)), ValueError, "swapped"),
    "swapped None": (lambda w: (np.ones(3), None), ValueError, "swapped"),
    "swapped torch": (
        lambda w: (torch.nn.Parameter(torch.ones(3)), torch.ones(3)),
        ValueError,
        "swapped",
    ),
    "swapped Ref": (lambda w: (new_ref(jnp.ones(3)), jnp.ones(3)), ValueError, "swapped"),
    "bare JAX": (lambda w: (jnp.ones(3), jnp.ones(3)), TypeError, r"jax\.new_ref.*opt\.step"),
    "number": (lambda w: (G, 1.0), TypeError, "mutable array"),
    "NDArray": (lambda w: (G, fake_ndarray()), TypeError, "MXNet NDArray"),
    "no pair": (lambda w: np.ones((2, 3)), TypeError, "pair"),
    "row": (lambda w: (xo.RowSparse(np.array([3]), np.ones(1)), np.ones(3)), ValueError, "row 3"),
}


@pytest.mark.parametrize("case", BAD_PAIRS)
def test_a_bad_last_pair_changes_nothing(case):
    make, error, message = BAD_PAIRS[case]
    optimizer, w, ref = tl.Adam(), np.ones(3), new_ref(jnp.ones(3))
    good = [(G, w), (jnp.ones(3), ref)]
    optimizer.apply_gradients(good)
    before = host([w, ref[...], optimizer.state_dict([w, ref])])
    with pytest.raises(error, match=message):
        optimizer.apply_gradients([*good, make(w)])
    same([w, ref[...], optimizer.state_dict([w, ref])], before)


def test_an_exhausted_iterator_and_a_bad_scheduled_rate_are_refused():
    optimizer, w = tl.SGD(lambda step: 0.5 - step), np.ones(1)
    pairs = zip([np.ones(1)], [w], strict=True)
    optimizer.apply_gradients(pairs)
    with pytest.raises(ValueError, match="exhausted"):
        optimizer.apply_gradients(pairs)
    with pytest.raises(ValueError, match="from its schedule"):
        optimizer.apply_gradients([(np.ones(1), w)])
    assert (w[0], optimizer.iterations) == (0.5, 1)


@pytest.mark.parametrize(
    ("opt", "shapes", "message"),
    [
        (xo.Adam(), {"w": (5, 4), "b": (18,)}, "another model"),
        (xo.Adam(), {"w": (5, 4)}, "no slots for parameter 'b'"),
        (xo.Adam(), {"w": (5, 4), "b": (19,), "bb": (1,)}, "not among the variables"),
        (xo.Adamax(), {"w": (5, 4), "b": (19,)}, "another rule"),
    ],
)
def test_a_foreign_state_is_not_loaded(opt, shapes, message):
    optimizer = tl.Adam()
    variables = run(optimizer, *problem(steps=2))
    before = optimizer.state_dict(variables)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(variables, opt.init(problem(shapes)[0]))
    same(optimizer.state_dict(variables), before)


def test_state_is_not_lost_through_a_second_object_over_the_same_memory():
    model, grad = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    optimizer = tl.Momentum(0.25, 0.5)
    optimizer.apply_gradients([(grad, model.weight)])
    state = optimizer.state_dict(dict(model.named_parameters()))
    with pytest.raises(ValueError, match="named_parameters"):
        optimizer.state_dict(model.state_dict())
    with pytest.raises(TypeError, match="Linear"):
        optimizer.state_dict({"model": model})

    optimizer, detached = tl.Momentum(0.25, 0.5), model.state_dict()
    optimizer.load_state_dict(detached, state)
    with pytest.raises(ValueError, match="same one every time"):
        optimizer.apply_gradients([(grad, model.weight)])
    del detached
    start = model.weight.item()
    optimizer.apply_gradients([(grad, model.weight.data)])
    assert start - model.weight.item() == pytest.approx(0.25 * 1.5, abs=1e-6)


def test_gradient_refuses_weights_that_would_get_none():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="one tensor"):
        tl.SGD().gradient(w.sum(), w)
    with pytest.raises(ValueError, match="computed from"):
        tl.SGD().gradient(w.sum(), [w[:1]])


def test_a_setting_that_no_step_would_read_is_refused():
    for optimizer, name, message in [
        (tl.SGD(), "learing_rate", "Did you mean 'learning_rate'"),
        (tl.wrap(xo.Adam()), "beta1", "no effect"),
        (tl.LARS(tl.Momentum()), "momentum", "no effect"),
        (mindspore.NAdam([np.ones(1)]), "lr", "param_groups"),
        (mxnet.wrap(xo.SGD()), "rescale_grad", "grad_scale"),
        (mxnet.AdaGrad(), "eps", "float_stable_eps"),
        (tvm.SGD(0.1), "lr", "new optimizer"),
    ]:
        with pytest.raises(TypeError, match=message):
            setattr(optimizer, name, 0.5)
        optimizer.label = "mine"
