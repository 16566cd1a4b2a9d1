"""`opt.step` and `apply_gradients` as TensorFlow's operations."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import xpoptim as xo
from xpoptim.adapters import tensorlayer as tl

RNG = np.random.default_rng(0)
START = {"table": RNG.normal(size=(9, 4)), "w": RNG.normal(size=(4, 2)), "b": np.zeros(2)}
IDS, Y = np.array([1, 4, 4, 7, 0, 1, 2, 4]), RNG.normal(size=(8, 2)).astype("float32")
MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "xla": lambda f: tf.function(f, jit_compile=True),
}
every_mode = pytest.mark.parametrize("compiled", MODES.values(), ids=MODES)


class Net(tf.Module):
    def __init__(self, optimizer=None):
        self.weights = {n: tf.Variable(x.astype("float32"), name=n) for n, x in START.items()}
        self.optimizer = optimizer

    def gradients(self, ids=IDS, y=Y):
        with tf.GradientTape() as tape:
            w = self.weights
            out = tf.tanh(tf.gather(w["table"], ids)) @ w["w"] + w["b"]
            loss = tf.reduce_sum(tf.square(out - y)) / len(IDS)
        return tape.gradient(loss, dict(w))

    def step(self, *batch):
        grads = self.gradients(*batch)
        self.optimizer.apply_gradients([(grads[n], x) for n, x in self.weights.items()])

    def values(self):
        return {name: x.numpy() for name, x in self.weights.items()}


def on_numpy(opt, steps):
    """Take the same gradients through the core on NumPy."""
    net = Net()
    state = opt.init(net.values())
    for _ in range(steps):
        grads = {n: tf.convert_to_tensor(g).numpy() for n, g in net.gradients().items()}
        params, state = opt.step(net.values(), grads, state)
        for name, x in params.items():
            net.weights[name].assign(x)
    return net.values()


def assert_tracks(found, expected, tolerance=2e-5):
    for name, start in START.items():
        moved = np.linalg.norm(expected[name] - start)
        assert np.linalg.norm(found[name] - expected[name]) < tolerance * moved, name


SCHEDULE = xo.schedules.warmup(xo.schedules.cosine(0.1, 10), 2, start=0.05)
OPTIMIZERS = {
    "AdamW": xo.Clipped(xo.AdamW(SCHEDULE), 1.0),
    "Adagrad": xo.Adagrad(0.1),
    "Prodigy": xo.Prodigy(d0=0.01),
    "Groups": xo.Groups(
        by_ndim={2: xo.Adafactor(0.1)}, default=xo.Lookahead(xo.Lion(0.1), every=2)
    ),
}


@every_mode
@pytest.mark.parametrize("opt", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_apply_gradients_tracks_numpy(opt, compiled):
    net = Net(tl.wrap(opt))
    step = compiled(net.step)
    for _ in range(6):
        step(tf.constant(IDS), tf.constant(Y))
    assert_tracks(net.values(), on_numpy(opt, 6))
    assert net.optimizer.iterations == 6


@every_mode
def test_the_core_steps_variables_in_place_and_saves_them(compiled, tmp_path):
    opt, net = OPTIMIZERS["AdamW"], Net()
    params = dict(net.weights)
    state = opt.init(params)

    @compiled
    def step():
        opt.step(params, net.gradients(), state, inplace=True)

    for _ in range(3):
        step()
    assert_tracks(net.values(), on_numpy(opt, 3))
    xo.save(tmp_path / "run", opt, params, state)
    _, loaded, state = xo.load(tmp_path / "run", like=params)
    assert int(state["step"]) == 3
    assert loaded["w"].trainable
    np.testing.assert_array_equal(loaded["w"], params["w"])


@every_mode
def test_clipping_and_the_check_for_overflow(compiled):
    rows = tf.IndexedSlices(tf.constant([[1.0], [2.0]]), tf.constant([1, 1]), tf.constant([3, 1]))

    @compiled
    def clip(x):
        clipped, norm = xo.clip_by_global_norm([x, rows], 2.5)
        return clipped[0], norm, xo.all_finite([x, rows]), xo.all_finite([x / 0])

    assert [x.numpy().tolist() for x in clip(tf.constant([4.0]))] == [[2.0], 5.0, True, False]


def test_a_graph_has_xla_fuse_a_large_variable():
    opt, start = OPTIMIZERS["AdamW"], RNG.normal(size=(300, 300)).astype("float32")
    w, optimizer, expected, state = tf.Variable(start), tl.wrap(opt), start, opt.init(start)
    step = tf.function(lambda: optimizer.apply_gradients([(w * w, w)]))
    for _ in range(3):
        step()
        expected, state = opt.step(expected, expected * expected, state)
    assert np.linalg.norm(w - expected) < 1e-5 * np.linalg.norm(expected - start)
    assert any("_XlaCompile" in op.node_def.attr for op in operations(step.python_function))


def test_a_pure_step_has_a_derivative():
    rate, w = tf.constant(0.5), tf.ones(2)
    with tf.GradientTape() as tape:
        tape.watch(rate)
        new = xo.SGD(rate).step(w, 3 * w, xo.SGD().init(w))[0]
    assert float(tape.gradient(new, rate)) == -6


def operations(function, *specs):
    graph = tf.function(function).get_concrete_function(*specs).graph
    return graph.get_operations()


def test_a_graph_has_no_python_and_touches_only_the_listed_rows():
    net = Net(tl.Adagrad(0.1))
    found = operations(net.step, tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2]))
    assert not [op for op in found if "PyFunc" in op.type]
    outputs = [x for op in found for x in op.outputs]
    assert not [x for x in outputs if x.shape.rank == 2 and x.shape == START["table"].shape]


@pytest.mark.parametrize("opt", [xo.Adam(0.1), xo.Adagrad(0.1), xo.Adam(0.1, lazy=True)], ids=repr)
def test_a_batch_of_unknown_size(opt):
    nets = [Net(tl.wrap(opt)) for _ in range(2)]
    specs = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2])
    step = tf.function(nets[0].step, input_signature=specs)
    for size in (8, 3, 5):
        step(IDS[:size], Y[:size])
        nets[1].step(IDS[:size], Y[:size])
    assert_tracks(*(net.values() for net in nets))


@pytest.mark.parametrize("compiled", ["eager", "graph"])
@pytest.mark.parametrize("opt", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_mirrored_replicas_match_one_device(opt, compiled, strategy):
    with strategy.scope():
        net = Net(tl.wrap(opt))
    halves = strategy.experimental_distribute_values_from_function(
        lambda at: tuple(tf.constant(x[at.replica_id_in_sync_group :: 2]) for x in (IDS, Y))
    )
    step = MODES[compiled](lambda: strategy.run(net.step, halves))
    for _ in range(4):
        step()
    assert_tracks(net.values(), on_numpy(opt, 4))
    assert net.optimizer.iterations == 4
    for variable in net.weights.values():
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable))


def test_replicas_do_not_share_one_variable(strategy):
    optimizer, w = tl.SGD(), tf.Variable([1.0])
    with pytest.raises(ValueError, match="every replica would update"):
        strategy.run(lambda: optimizer.apply_gradients([(tf.ones(1), w)]))
    assert w.numpy().tolist() == [1]


@every_mode
def test_constraints_settings_and_the_count_are_live(compiled):
    optimizer, w = tl.Momentum(0.5, 0.5), tf.Variable([4.0, 0.25], constraint=tf.nn.relu)

    @compiled
    def step():
        optimizer.apply_gradients([(tf.ones(2), w)])
        return w + 0, optimizer.iterations, optimizer.learning_rate

    seen = [step()]
    optimizer.learning_rate, optimizer.momentum = 0.25, 0.75
    seen.append(step())
    assert [[np.asarray(x).tolist() for x in row] for row in seen] == [
        [[3.5, 0], 1, 0.5],
        [[3.5 - 0.25 * 1.75, 0], 2, 0.25],
    ]


@pytest.mark.parametrize("compiled", ["graph", "xla"])
def test_a_graph_that_cannot_follow_a_setting_raises(compiled):
    optimizer, w = tl.SGD(0.5), tf.Variable([1.0])
    old, new = (MODES[compiled](lambda: optimizer.apply_gradients([(w + 0, w)])) for _ in "ab")
    old()
    with pytest.warns(RuntimeWarning, match="make that function anew"):
        optimizer.weight_decay = 0.5
    with pytest.raises(tf.errors.OpError):
        old()
    new()
    assert (w.numpy().tolist(), optimizer.iterations) == ([0.125], 2)


def test_a_rate_in_python_is_read_at_each_step_but_not_by_xla():
    rates, w = [0.5], tf.Variable([1.0])
    optimizer = tl.SGD(lambda: rates[0])

    def step():
        optimizer.apply_gradients([(tf.ones(1), w)])

    graph = tf.function(step)
    graph()
    rates[0] = 0.25
    graph()
    with pytest.raises(TypeError, match="XLA cannot call"):
        MODES["xla"](step)()
    assert w.numpy().tolist() == [0.25]


def test_two_graphs_share_an_optimizer_and_a_loaded_state():
    optimizer, variables = tl.Momentum(0.25, 0.5), [tf.Variable([1.0]), tf.Variable([1.0])]
    first, second = (
        tf.function(lambda x=x: optimizer.apply_gradients([(tf.ones(1), x)])) for x in variables
    )
    first()
    saved = optimizer.state_dict(variables)
    second(), first()
    optimizer.load_state_dict(variables, saved)
    first()
    assert [x.numpy().item() for x in variables] == [0, 0.75]
    assert optimizer.iterations == 2


def test_a_later_trace_may_bring_new_variables():
    optimizer, variables = tl.Momentum(0.25, 0.5), [tf.Variable([1.0]), tf.Variable([1.0])]
    step = tf.function(lambda i: optimizer.apply_gradients([(tf.ones(1), variables[i])]))
    step(0), step(1), step(0)
    assert [x.numpy().item() for x in variables] == [0.375, 0.75]


class ReadsValues(xo.Rule):
    def update(self, xp, param, grad, t):
        return -grad / float(np.abs(grad).max()), {}


def test_a_rule_that_needs_numpy_still_runs_in_a_graph():
    optimizer, w = tl.wrap(ReadsValues()), tf.Variable([1.0, 1.0])
    tf.function(lambda: optimizer.apply_gradients([(tf.constant([2.0, 4.0]), w)]))()
    assert w.numpy().tolist() == [0.5, 0]


class SumsInNumPy(xo.Rule):
    def slots(self, xp, param):
        return {"total": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, total):
        total = total + grad / float(np.abs(grad).max())
        return -0.1 * total / t, {"total": total}


class WholeSum(xo.Optimizer):
    def init(self, params, *, state=None, state_dtype=None, compensate=True):
        zeros = {name: np.zeros_like(x) for name, x in params.items()}
        return state or {"step": np.array(0), "sum": zeros}

    def step(self, params, grads, state, *, inplace=False):
        sizes = {name: np.mean(getattr(g, "values", g)) for name, g in grads.items()}
        total = {name: x + sizes[name] for name, x in state["sum"].items()}
        new = {name: x - 0.1 * total[name] for name, x in params.items()}
        return new, {"step": np.array(state["step"] + 1), "sum": total}


RESUMED = OPTIMIZERS | {"untraceable": SumsInNumPy(), "whole": WholeSum()}


@pytest.mark.parametrize("compiled", ["eager", "graph"])
def test_a_checkpoint_holds_the_settings_as_they_are_when_it_is_written(compiled, tmp_path):
    w, optimizer = tf.Variable(0.0), tl.Momentum(0.5, 0.5)
    checkpoint, path = tf.train.Checkpoint(w=w, optimizer=optimizer), str(tmp_path / "run")
    write = MODES[compiled](lambda: checkpoint.write(path))
    optimizer.apply_gradients([(tf.constant(1.0), w)])
    write()
    optimizer.learning_rate, optimizer.momentum = 0.25, 0.75
    write()

    w, optimizer = tf.Variable(0.0), tl.Momentum(0.5, 0.5)
    step = tf.function(lambda: optimizer.apply_gradients([(tf.constant(1.0), w)]))
    step()
    tf.train.Checkpoint(w=w, optimizer=optimizer).read(path).assert_consumed()
    step()
    assert w.numpy() == -0.5 - 0.25 * 1.75


def test_state_in_python_waits_for_variables_that_are_made_later(tmp_path):
    net, other, late = Net(tl.wrap(SumsInNumPy())), Net(tl.wrap(SumsInNumPy())), tf.Module()
    net.step()
    late.optimizer = other.optimizer
    tf.train.Checkpoint(net=late).restore(tf.train.Checkpoint(net=net).save(tmp_path / "run"))
    late.weights = dict(other.weights)
    net.step(), other.step()
    np.testing.assert_equal(other.values(), net.values())


@pytest.mark.parametrize("opt", RESUMED.values(), ids=RESUMED)
@pytest.mark.parametrize("way", ["checkpoint", "late checkpoint", "pickle", "copy"])
def test_a_run_resumes_exactly(opt, way, tmp_path):
    net, other = Net(tl.wrap(opt)), Net(tl.wrap(opt))
    step = tf.function(net.step)
    step(), step()
    if way == "late checkpoint":
        other.step()
    if "checkpoint" in way:
        path = tf.train.Checkpoint(net=net).save(tmp_path / "run")
        tf.train.Checkpoint(net=other).restore(path).assert_consumed()
    else:
        held = dict(net.weights), net.optimizer
        held = copy.deepcopy(held) if way == "copy" else pickle.loads(pickle.dumps(held))
        other.weights, other.optimizer = held
    step()
    tf.function(other.step)()
    np.testing.assert_equal(other.values(), net.values())
    assert other.optimizer.iterations == 3


def test_a_training_step_is_exported(tmp_path):
    net = Net(tl.Adam(0.1))
    net.train = tf.function(net.step, input_signature=())
    net.train()
    tf.saved_model.save(net, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    net.train(), loaded.train()
    np.testing.assert_array_equal(loaded.weights["w"], net.weights["w"])


def test_keras_variables_and_the_weights_to_evaluate():
    w, optimizer = (
        keras.Variable(np.zeros(1, "float32")),
        tl.wrap(xo.EMA(xo.SGD(1.0), decay=0.75, debias=False)),
    )
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), w)]))
    step(), step()
    with optimizer.evaluating():
        assert w.numpy().tolist() == [-1.25]
    assert w.numpy().tolist() == [-2]


@pytest.mark.parametrize("inner", [xo.SGD(1.0), xo.Clipped(xo.SGD(1.0), None)], ids=repr)
def test_inside_evaluating_only_the_model_is_saved(inner, tmp_path):
    net = tf.Module()
    net.w, net.optimizer = tf.Variable([0.0]), tl.wrap(xo.EMA(inner, decay=0.75, debias=False))
    for _ in range(2):
        net.optimizer.apply_gradients([(tf.ones(1), net.w)])
    assert net.optimizer.grad_norm == (1 if isinstance(inner, xo.Clipped) else None)
    with net.optimizer.evaluating():
        with pytest.raises(RuntimeError, match="inside evaluating"):
            tf.train.Checkpoint(net=net).save(tmp_path / "run")
        assert not list(tmp_path.iterdir())
        path = tf.train.Checkpoint(w=net.w).save(tmp_path / "weights")
        tf.saved_model.save(net, tmp_path / "shipped")
    assert tf.saved_model.load(tmp_path / "shipped").w.numpy() == -1.25
    tf.train.Checkpoint(net=net).save(tmp_path / "run")
    tf.train.Checkpoint(w=net.w).restore(path)
    assert net.w.numpy() == -1.25


def test_a_traced_step_shows_its_norm_and_a_checkpoint_its_window(tmp_path):
    def start(every):
        optimizer = tl.wrap(xo.Accumulate(xo.Clipped(xo.SGD(), 1.0), every))
        return tf.train.Checkpoint(w=tf.Variable([0.0, 0.0]), optimizer=optimizer)

    run = start(2)
    step = tf.function(lambda x: run.optimizer.apply_gradients([(x, run.w)]))
    step(tf.constant([6.0, 0.0])), step(tf.constant([0.0, 8.0]))
    assert run.optimizer.grad_norm == 5
    start(2).restore(path := run.save(tmp_path / "run")).assert_consumed()
    with pytest.raises(ValueError, match=r"every=\[2\]"):
        start(4).restore(path)


def test_a_checkpoint_that_is_restored_inside_evaluating_stays(tmp_path):
    w, optimizer = tf.Variable([0.0]), tl.wrap(xo.EMA(xo.SGD(1.0), decay=0.75, debias=False))
    checkpoint, pairs = tf.train.Checkpoint(w=w, optimizer=optimizer), [(tf.ones(1), w)]
    for step in range(4):
        if step == 2:
            path = checkpoint.save(tmp_path / "run")
        optimizer.apply_gradients(pairs)
    with optimizer.evaluating():
        checkpoint.restore(path)
    optimizer.apply_gradients(pairs)
    assert (optimizer.iterations, w.numpy()) == (3, -3)
    with optimizer.evaluating():
        assert w.numpy() == -1.6875


def test_arrays_can_join_variables():
    optimizer, w, array = tl.Momentum(0.25, 0.5), tf.Variable([1.0]), np.ones(1)
    step = tf.function(lambda: optimizer.apply_gradients([(np.ones(1, "float32"), w)]))
    step()
    with pytest.warns(RuntimeWarning, match="make that function anew"):
        optimizer.apply_gradients([(tf.ones(1), w), (np.ones(1), array)])
    with pytest.raises(tf.errors.OpError):
        step()
    assert (w.numpy().tolist(), array.tolist()) == ([0.375], [0.75])


@pytest.mark.parametrize("compiled", ["graph", "xla"])
def test_small_steps_add_up_in_bfloat16(compiled):
    optimizer, w = tl.wrap(xo.SGD(2.0**-10)), tf.Variable(tf.ones(3, tf.bfloat16))
    step = MODES[compiled](lambda: optimizer.apply_gradients([(tf.ones(3, tf.bfloat16), w)]))
    for _ in range(16):
        step()
    assert tf.cast(w, tf.float32).numpy().tolist() == [1 - 2.0**-6] * 3


@pytest.mark.parametrize("compiled", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_wrappers_keep_time_for_a_variable_that_a_call_leaves_out(compiled):
    a, b = tf.Variable([0.0]), tf.Variable([0.0])
    optimizer = tl.wrap(xo.Accumulate(xo.EMA(xo.SGD(1.0), 0.5, debias=False), 2))
    both = compiled(lambda: optimizer.apply_gradients([(tf.ones(1), a), (tf.ones(1), b)]))
    only_a = compiled(lambda: optimizer.apply_gradients([(tf.ones(1), a)]))
    for step in both, only_a, only_a, both, only_a, only_a:
        step()
    assert (a.numpy(), b.numpy()) == (-3, -1)
    with optimizer.evaluating():  # b has been -0.5, -1 and -1
        assert (a.numpy(), b.numpy()) == (-2.25, -0.875)


def test_a_graph_advances_the_variables_of_an_accumulating_state():
    opt, w = xo.Accumulate(xo.SGD(1.0), 2), tf.Variable([0.0])
    state = opt.init(w)

    @tf.function
    def step():
        opt.step(w, tf.ones(1), state, inplace=True)

    for _ in range(5):
        step()
    assert w.numpy() == -2
