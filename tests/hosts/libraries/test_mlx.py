"""The MLX adapter against `mlx.optimizers` itself."""

import copy
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as theirs
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import xpoptim as xo
import xpoptim.adapters.mlx as ours
from xpoptim._models.contents import _MARK

X = mx.array(np.random.default_rng(0).normal(size=(16, 4)).astype("float32"))
ARGUMENTS = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "RMSprop": {},
    "Adagrad": {},
    "AdaDelta": {},
    "Adam": {"bias_correction": True},
    "AdamW": {"weight_decay": 0.5},
    "Adamax": {},
    "Lion": {"weight_decay": 0.5},
    "Adafactor": {"beta_1": 0.9, "weight_decay": 0.5},
    "Muon": {},
}


@pytest.fixture(autouse=True)
def spare_the_compiler(request):
    """C++ takes half a second for each kernel, so only tests that are about it have mx.compile."""
    if "compile" not in request.node.name:
        mx.disable_compile()
    yield
    mx.enable_compile()


class Run:
    def __init__(self, optimizer, is_compiled=False):
        mx.random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2), nn.Tanh())
        self.optimizer, self.start = optimizer, self.weights()
        self.gradient = nn.value_and_grad(
            self.model, lambda: ((self.model(X) - X[:, :2]) ** 2).sum()
        )
        self.update = lambda grads: optimizer.update(self.model, grads)
        if is_compiled:
            state = [self.model.state, optimizer.state]
            self.update = partial(mx.compile, inputs=state, outputs=state)(self.update)

    def weights(self):
        leaves = tree_flatten(self.model.parameters())
        return np.concatenate([np.array(x.astype(mx.float32)).ravel() for _, x in leaves])

    def train(self, steps=3):
        for _ in range(steps):
            self.update(self.gradient()[1])
            mx.eval(self.model.state, self.optimizer.state)
        return self


def assert_alike(run, expected, tolerance=2e-5):
    move = expected.weights() - expected.start
    assert np.linalg.norm(run.weights() - expected.weights()) < tolerance * np.linalg.norm(move)


def through_a_file(state, folder):
    mx.save_safetensors(path := str(folder / "state.safetensors"), dict(tree_flatten(state)))
    return tree_unflatten(list(mx.load(path).items()))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_run_of_mlxs_own_goes_on_here(name, tmp_path):
    def make(module):
        rate = theirs.cosine_decay(0.05, 10)
        is_ignored = name == "Adafactor" and module is ours  # MLX's own takes it, to no effect
        return getattr(module, name)(None if is_ignored else rate, **ARGUMENTS[name])

    expected = Run(make(theirs)).train()
    loaded = make(ours)
    loaded.state = through_a_file(expected.optimizer.state, tmp_path)
    opt, _, state = ours.adopt(expected.model, expected.optimizer)
    runs = [Run(loaded), Run(ours.wrap(opt, state=state))]
    for run in runs:
        run.model.update(expected.model.parameters())
    expected.train()
    for run in runs:
        assert_alike(run.train(), expected)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_schedule_and_the_bias_correction_follow_the_steps(is_compiled):
    def run(module):
        rate = theirs.join_schedules([theirs.linear_schedule(0.01, 0.05, 2), lambda _: 0.02], [3])
        return Run(module.Adam(rate, bias_correction=True), is_compiled and module is ours).train(5)

    found, expected = run(ours), run(theirs)
    assert_alike(found, expected)
    assert found.optimizer.step.item() == 5
    assert found.optimizer.learning_rate.item() == pytest.approx(0.02)


def test_what_is_set_reaches_a_step_that_is_already_compiled():
    runs = Run(ours.SGD(0.01), is_compiled=True), Run(theirs.SGD(0.01))
    for name, value in [("learning_rate", 0.02), ("weight_decay", 0.5), ("momentum", 0.5)]:
        for run in runs:
            setattr(run.train().optimizer, name, value)
    assert_alike(*(run.train() for run in runs))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.SGD(0.01),
        lambda: ours.wrap(xo.EMA(xo.SGD(0.01), decay=0.5)),
    ],
    ids=["no slots", "a wrapper"],
)
def test_a_state_that_is_set_reaches_a_step_that_is_already_compiled(make, tmp_path):
    run = Run(make(), is_compiled=True).train()
    weights, state = run.model.parameters(), through_a_file(run.optimizer.state, tmp_path)
    expected = run.train().weights()
    run.model.update(weights)
    run.optimizer.state = state
    assert np.array_equal(run.train().weights(), expected)
    assert run.optimizer.step.item() == 6


def test_8_bit_state_resumes_and_copies(tmp_path):
    w, grads = {"a.w": mx.ones((64, 64))}, {"a.w": mx.random.normal((64, 64))}
    optimizer, loaded = (ours.AdamW(0.1, state_dtype="int8") for _ in range(2))
    w = optimizer.apply_gradients(grads, w)
    assert mx.int8 in [x.dtype for _, x in tree_flatten(optimizer.state)]
    loaded.state = through_a_file(optimizer.state, tmp_path)
    twins = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = optimizer.apply_gradients(grads, w)["a.w"]
    assert all(mx.array_equal(x.apply_gradients(grads, w)["a.w"], expected) for x in twins)


def test_a_layer_is_frozen_and_thawed_in_mid_run():
    runs = [Run(module.SGD(0.01, momentum=0.9)) for module in (ours, theirs)]
    for run in runs:
        run.train().model.layers[0].freeze()
        run.train().model.unfreeze()
    assert_alike(*(run.train() for run in runs))


def test_they_go_into_mlxs_own_multi_optimizer():
    def run(module):
        members = [module.Muon(0.05), module.AdamW(0.01)]
        return Run(module.MultiOptimizer(members, [lambda _, x: x.ndim == 2])).train()

    assert_alike(run(ours), run(theirs))


def test_a_multi_optimizer_is_adopted():
    members = [theirs.Muon(0.05), theirs.AdamW(0.01, bias_correction=True)]
    expected = Run(theirs.MultiOptimizer(members, [lambda _, x: x.ndim == 2])).train()
    opt, params, state = ours.adopt(expected.model, expected.optimizer)
    run = Run(ours.wrap(opt, state=state))
    run.model.update(tree_unflatten(list(params.items())))
    assert_alike(run.train(), expected.train())


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_run_moves_to_numpy_and_back(name, tmp_path):
    def make():
        return Run(getattr(theirs, name)(xo.like.mlx.cosine_decay(0.05, 10))).train()

    run, path = make(), tmp_path / "run.safetensors"
    xo.save(path, *ours.adopt(run.model, run.optimizer))
    opt, params, state = xo.load(path)
    grads = {key: np.array(x) for key, x in tree_flatten(run.gradient()[1])}
    params, state = opt.step(params, grads, state)
    moved = Run(ours.wrap(opt, state=state))
    moved.model.load_weights([(key, mx.array(x)) for key, x in params.items()])
    assert_alike(moved.train(2), run.train(3))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv1d(1, 8, 3), nn.Conv1d(8, 8, 2), nn.BatchNorm(8)
        self.attention, self.head = nn.MultiHeadAttention(8, 2), nn.Linear(8, 1)

    def __call__(self, x):
        x = self.norm(self.conv(nn.relu(self.stem(mx.tile(x, 2)[..., None]))))
        return self.head((x + self.attention(x, x, x)).mean(1))


def test_for_model_gives_convolutions_and_attention_to_muon():
    mx.random.seed(0)
    model = Network()
    gradient = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(X), X[:, :1] * X[:, 1:2]))
    optimizer = ours.wrap(xo.for_model(model, xo.Muon(0.02, weight_decay=0), rest=xo.AdamW(0.01)))
    (first, grads), before = gradient(), dict(tree_flatten(model.parameters()))
    optimizer.update(model, grads)

    # MLX's own Muon takes (out, everything else) too, though it scales by the last two axes.
    expected = dict(
        tree_flatten(
            theirs.Muon(0.02, weight_decay=0).apply_gradients(
                grads, tree_unflatten(list(before.items()))
            )
        )
    )
    after = dict(tree_flatten(model.parameters()))
    for name in ("conv.weight", "attention.value_proj.weight"):
        np.testing.assert_allclose(after[name], expected[name], atol=2e-5)
        assert mx.abs(after[name] - before[name]).max() > 1e-3
    for _ in range(40):
        loss, grads = gradient()
        optimizer.update(model, grads)
        mx.eval(model.state, optimizer.state)
    assert loss < first / 10
    assert "Muon" in xo.explain(optimizer, model)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_the_model_holds_the_average_while_it_is_evaluated(is_compiled, tmp_path):
    run = Run(ours.wrap(xo.EMA(xo.SGD(0.01), decay=0.5)), is_compiled)
    first, second = run.train(1).weights(), run.train(1).weights()
    with run.optimizer.evaluating(run.model):
        np.testing.assert_allclose(run.weights(), (first + 2 * second) / 3, atol=1e-7)
        saved = through_a_file(run.optimizer.state, tmp_path)
        with pytest.raises(RuntimeError, match="load a state outside"):
            run.optimizer.state = {key: x for key, x in saved.items() if key != "evaluating"}
    with pytest.raises(ValueError, match="outside evaluating"):
        run.optimizer.state = saved
    second = run.train(2).weights()  # by now the compiled step has a trace to go back to
    with pytest.raises(RuntimeError, match="to evaluate"), run.optimizer.evaluating(run.model):
        run.train(1)
    assert np.array_equal(run.weights(), second)
    assert run.train(1).optimizer.step.item() == 5


@pytest.mark.parametrize("when", ["before the first step", "while evaluating"])
def test_weights_that_are_loaded_win_over_the_optimizers_copies(when):
    run = Run(ours.wrap(xo.Lookahead(xo.EMA(xo.SGD(0.0), decay=0.9), every=2)))
    ones = tree_map(mx.ones_like, run.model.parameters())
    run.optimizer.init(run.model.trainable_parameters())
    if when == "while evaluating":
        with run.train().optimizer.evaluating(run.model):
            run.model.update(ones)
    else:
        run.model.update(ones)
    with run.train(4).optimizer.evaluating(run.model):
        np.testing.assert_allclose(run.weights(), 1, rtol=1e-6)
    np.testing.assert_allclose(run.weights(), 1, rtol=1e-6)


def test_a_guard_skips_a_step_and_says_so():
    optimizer, w = ours.wrap(xo.Guarded(xo.SGD(0.5))), {"w": mx.ones(2)}
    assert optimizer.apply_gradients({"w": mx.full(2, mx.nan)}, w)["w"].tolist() == [1, 1]
    assert optimizer.stats()["skipped"] == 1


def test_a_wrapper_keeps_time_for_a_layer_that_is_frozen():
    run = Run(ours.wrap(xo.Accumulate(xo.SGD(0.01), 2)))
    layer = run.model.layers[0]
    expected = layer.weight - 0.01 * run.gradient()[1]["layers"][0]["weight"] / 2
    run.train(1)
    layer.freeze()
    run.train(1)
    np.testing.assert_allclose(layer.weight, expected, atol=1e-7)


def test_a_state_keeps_its_count_of_real_steps_under_another_window(tmp_path):
    run = Run(ours.wrap(xo.Accumulate(xo.SGD(0.01), 2))).train(4)
    resumed = Run(ours.wrap(xo.Accumulate(xo.SGD(0.01), 3)))
    resumed.optimizer.state = through_a_file(run.optimizer.state, tmp_path)
    assert resumed.train(3).optimizer.step.item() == 9


@pytest.mark.parametrize(
    "make", [ours.Adam, lambda lr: ours.wrap(xo.Adam(lr))], ids=["own", "wrap"]
)
def test_bfloat16_weights_take_steps_that_are_below_their_precision(make):
    moves = []
    for dtype in (mx.bfloat16, mx.float32):
        optimizer, w = make(1e-3), {"w": mx.ones(4096, dtype)}
        for _ in range(60):
            w = optimizer.apply_gradients({"w": mx.ones(4096, dtype)}, w)
        assert w["w"].dtype == dtype
        moves.append(1 - w["w"].astype(mx.float32).mean().item())
    assert moves[0] == pytest.approx(moves[1], rel=0.05)


def test_it_steps_where_there_is_no_compiler(tmp_path):
    script = (
        "import mlx.core as mx, xpoptim.adapters.mlx as optim\n"
        "w = {'w': mx.ones(2)}\n"
        "assert optim.SGD(0.25, 0.5).apply_gradients(w, w)['w'].tolist() == [0.75, 0.75]"
    )
    environment = os.environ | {"PATH": "", "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_compiled_norm_is_right_where_squares_overflow():
    opt, w = xo.LARS(1.0, weight_decay=0), np.full((100, 100), 3e20, "float32")
    expected = opt.step(w.astype(float), w.astype(float), opt.init(w.astype(float)))[0]
    found = opt.step(x := mx.array(w), x, opt.init(x))[0]
    assert found.dtype == mx.float32
    np.testing.assert_allclose(np.array(found) - w, expected - w, rtol=1e-3)


def test_traced_counts_of_many_parameters_reach_the_compiled_kernel():
    opt, rng = xo.Adam(0.1), np.random.default_rng(0)
    w = {f"w{i}": rng.normal(size=3).astype("float32") for i in range(23)}
    state = opt.init(w) | {"counts": np.arange(23, dtype="int32")}
    found = mx.compile(opt.step)(*tree_map(mx.array, (w, w, state)))[0]
    for name, x in opt.step(w, w, state)[0].items():
        np.testing.assert_allclose(np.array(found[name]) - w[name], x - w[name], rtol=1e-4)


def test_the_compiled_path_equals_numpy():
    start = np.random.default_rng(0).normal(size=(8, 32)).astype("float32")
    opt, found = xo.RAdam(xo.schedules.cosine(0.1, 10), beta2=0.9), []
    for put in (np.array, mx.array):
        w = put(start)
        state = opt.init(w)
        for step in range(8):
            w, state = opt.step(w, put(np.sin(start + step)), state, inplace=step % 2 == 0)
        found.append(np.array(w) - start)
    assert "mx.compile" in xo.explain(opt, w)
    assert np.linalg.norm(found[0] - found[1]) < 1e-5 * np.linalg.norm(found[0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("exponential_decay", (0.1, 0.9)),
        ("step_decay", (0.1, 0.5, 3)),
        ("cosine_decay", (0.1, 7, 0.01)),
        ("linear_schedule", (0.0, 0.1, 7)),
        ("join_schedules", ([theirs.linear_schedule(0, 1, 9), theirs.cosine_decay(1, 5)], [4])),
    ],
)
def test_the_dialects_schedules_are_mlxs(name, arguments):
    own, expected = (getattr(module, name)(*arguments) for module in (xo.like.mlx, theirs))
    steps = [mx.array(step) for step in range(12)]
    np.testing.assert_allclose(
        [float(own(x)) for x in steps], [float(expected(x)) for x in steps], rtol=1e-5, atol=1e-7
    )


def test_bad_input_is_refused_and_changes_nothing():
    run = Run(ours.Adam(0.01)).train(1)
    optimizer, before = run.optimizer, run.weights()
    with pytest.raises(TypeError, match=r"'beta'.*Did you mean 'betas'"):
        optimizer.beta = (0.5, 0.5)
    with pytest.raises(ValueError, match="eps must be in"):
        optimizer.eps = -1.0
    with pytest.raises(ValueError, match="'other', but no such parameter"):
        optimizer.update(run.model, {"other": mx.ones(2)})
    with pytest.raises(ValueError, match="keeps no 'u'"):
        optimizer.state = Run(theirs.AdaDelta(0.1)).train(1).optimizer.state
    assert (optimizer.step.item(), optimizer.eps) == (1, 1e-8)
    optimizer.state = Run(ours.RMSprop(0.1)).train(1).optimizer.state
    with pytest.raises(ValueError, match="exp_avg"):
        run.train(1)
    assert np.array_equal(run.weights(), before)
    with pytest.raises(ValueError, match="no single lr"):
        ours.wrap(xo.Groups({"*bias": xo.SGD(abs)}, default=xo.SGD(0.2))).learning_rate = 0.3
    with pytest.raises(TypeError, match="a rule for each parameter"):
        ours.wrap(xo.LBFGS())
    with pytest.raises(ValueError, match="relative_step=False"):
        ours.Adafactor().learning_rate = 0.3
    with pytest.raises(ValueError, match="relative_step=False"):
        ours.Adafactor(0.3)
    with pytest.raises(TypeError, match="apply_single would never be called"):
        type("Mine", (ours.SGD,), {"apply_single": lambda *_: None})(0.1)
    with pytest.raises(TypeError, match="cannot adopt"):
        ours.adopt(run.model, type("Adam", (theirs.Adam,), {})(0.1))


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad"])
def test_a_momentum_is_not_taken_for_squares(name):
    with pytest.raises(ValueError, match="has negative values"):
        getattr(ours, name)(0.1).state = Run(theirs.SGD(0.1, momentum=0.9)).train(1).optimizer.state


def test_a_state_of_another_rule_or_model_is_refused():
    state = Run(ours.Adam(0.01)).train(1).optimizer.state
    lion, adam, other = ours.Lion(0.01), ours.Adam(0.01), {"other": mx.ones(2)}
    lion.state = adam.state = state
    with pytest.raises(ValueError, match=r"'exp_avg_sq'.* would lose"):
        Run(lion).train(1)
    with pytest.raises(ValueError, match="another model"):
        adam.apply_gradients(other, other)


def test_a_model_with_buffers_moves_to_keras(tmp_path):
    import keras

    def run(x):
        return model.head(model.norm(model.conv(x)).mean((1, 2)))

    model, x = nn.Module(), mx.random.normal((4, 5, 5, 3)) + 1
    model.conv, model.norm, model.head = nn.Conv2d(3, 3, 3), nn.BatchNorm(3), nn.Linear(3, 3)
    optimizer = theirs.Adam(0.1)
    optimizer.update(model, nn.value_and_grad(model, lambda: run(x).square().sum())()[1])
    xo.save(path := tmp_path / "run.safetensors", *ours.adopt(model, optimizer))

    layers = keras.layers
    conv, norm = (
        layers.Conv2D(3, 3, name="conv"),
        layers.BatchNormalization(-1, 0, 1e-5, name="norm"),
    )
    pool, head = layers.GlobalAveragePooling2D(), layers.Dense(3, name="head")
    twin = keras.Sequential([keras.Input((5, 5, 3)), conv, norm, pool, head])
    twin.set_weights(list(xo.load(path, like=twin)[1].values()))
    model.eval()
    np.testing.assert_allclose(twin(np.array(x)), np.array(run(x)), atol=1e-5)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_rate_scales_members_that_have_different_ones(is_compiled):
    run = Run(ours.wrap(xo.Groups({"*bias": xo.SGD(0.01)}, default=xo.SGD(0.02))), is_compiled)
    biases, others = theirs.SGD(0.01), theirs.SGD(0.02)
    expected = Run(theirs.MultiOptimizer([biases, others], [lambda name, _: "bias" in name]))
    run.train().optimizer.learning_rate = run.optimizer.learning_rate.item() / 4
    expected.train()
    biases.learning_rate, others.learning_rate = 0.0025, 0.005
    assert_alike(run.train(), expected.train())


def test_a_layer_that_was_frozen_in_a_checkpoint_can_be_thawed(tmp_path):
    expected = Run(ours.SGD(0.01, momentum=0.9))  # MLX's own cannot take a layer that comes later
    expected.model.layers[0].freeze()
    xo.save(path := tmp_path / "run", *ours.adopt(expected.train().model, expected.optimizer))
    opt, params, state = xo.load(path, like=expected.model)
    run = Run(ours.wrap(opt, state=state))
    run.model.update(params)
    expected.model.unfreeze()
    assert_alike(run.train(), expected.train())


def test_a_tree_of_mlxs_arrays_has_a_kernel_in_its_own_order(tmp_path):
    """The file is as torch would write it: the same name and shape, with the channels first."""
    params = OrderedDict({"conv.weight": np.arange(108, dtype="float32").reshape(4, 3, 3, 3)})
    axes, paths = ((0,), (1,), (2,), (3,)), (("conv", "weight"),)
    form = (4, 3, 3, 3), paths, axes, "convolution", "trained", None, False, True
    setattr(params, _MARK, ({}, {"conv.weight": form}))
    xo.save(path := tmp_path / "run", xo.SGD(), params, xo.SGD().init(params))
    found = xo.load(path, like={"conv": {"weight": mx.zeros((4, 3, 3, 3))}})[1]["conv"]["weight"]
    assert np.array_equal(found, params["conv.weight"].transpose(0, 2, 3, 1))

    tree = {"conv": {"weight": found}}
    xo.save(path, xo.SGD(), tree, xo.SGD().init(tree))
    assert np.array_equal(xo.load(path, like=params)[1]["conv.weight"], params["conv.weight"])
    assert np.array_equal(xo.load(path, like=tree)[1]["conv"]["weight"], found)
