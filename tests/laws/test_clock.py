"""Wrappers keep the run's time, not each parameter's: against torch, optax and a plain loop."""

import copy
import pickle

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from released.files import HERE
from support import displacement_error, host, on
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import xpoptim as xo
from xpoptim._cli import main
from xpoptim._compat.jax import enable_x64
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import mindspore, mxnet, tensorlayer
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import torch as in_torch

pytestmark = pytest.mark.usefixtures("x64")
START = {"a": np.array([[1.0, -2.0], [0.5, 3.0], [-1.0, 0.25]]), "b": np.array([0.5, -1.5, 2.0])}
WRAPPERS = {
    "EMA": lambda opt: xo.EMA(opt, 0.8),
    "Lookahead": lambda opt: xo.Lookahead(opt, 3, 0.25),
    "Accumulate": lambda opt: xo.Accumulate(opt, 2),
    "Clipped": lambda opt: xo.Clipped(opt, 1.5),
}
# The innermost first.
NESTS = [
    ("EMA",),
    ("Lookahead",),
    ("Clipped", "Accumulate"),
    ("Lookahead", "EMA", "Clipped", "Accumulate"),
    ("Accumulate", "Lookahead", "EMA", "Clipped"),
    ("Clipped", "Accumulate", "EMA", "Accumulate"),
]
DEEP = NESTS[3]
ADAM = xo.Adam(xo.schedules.exponential(0.1, 1, 0.9), eps=1e-3)
RULES = [
    kind
    for kind in map(vars(xo).get, xo.__all__)
    if isinstance(kind, type) and issubclass(kind, xo.Rule) and kind not in (xo.Rule, xo.Descent)
]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "0")


def nest(order, opt=ADAM):
    for name in order:
        opt = WRAPPERS[name](opt)
    return opt


def gradients(seed, calls=24):
    """Each parameter starts late, misses calls, or is frozen for a while. Some calls have none."""
    rng, frozen, found = np.random.default_rng(seed), {"a": False, "b": True}, []
    for _ in range(calls):
        frozen = {name: was != (rng.random() < 0.2) for name, was in frozen.items()}
        absent = {name: frozen[name] or rng.random() < 0.25 for name in START}
        found.append({n: None if absent[n] else rng.normal(size=x.shape) for n, x in START.items()})
    return found


class Loop:
    """The nest around `ADAM` as a training loop would have it, with one counter for each part."""

    def __init__(self, order):
        self.weights, self.average = copy.deepcopy(START), None
        self.step = self._adam()
        for name in order:
            self.step = getattr(self, f"_{name.lower()}")(self.step)

    def _adam(self):
        moments, steps = dict.fromkeys(START, (0, 0, 0)), []

        def step(grads):
            for name, g in grads.items():
                if g is not None:
                    m, v, t = moments[name]
                    m, v, t = moments[name] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, t + 1
                    direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
                    self.weights[name] = self.weights[name] - 0.1 * 0.9 ** len(steps) * direction
            steps.append(grads)

        return step

    def _ema(self, inner):
        seen = []

        def step(grads):
            inner(grads)
            seen.append(dict(self.weights))
            shares = 0.8 ** np.arange(len(seen))[::-1]
            self.average = {n: np.average([x[n] for x in seen], 0, shares) for n in START}

        return step

    def _lookahead(self, inner):
        slow, calls = dict(self.weights), []

        def step(grads):
            inner(grads)
            calls.append(grads)
            if len(calls) % 3 == 0:
                slow.update({n: x + 0.25 * (self.weights[n] - x) for n, x in slow.items()})
                self.weights.update(slow)

        return step

    def _accumulate(self, inner):
        window = []

        def step(grads):
            window.append(grads)
            if len(window) == 2:
                had = {n: [x[n] for x in window if x[n] is not None] for n in START}
                inner({name: sum(some) / 2 if some else None for name, some in had.items()})
                window.clear()

        return step

    def _clipped(self, inner):
        def step(grads):
            norm = np.sqrt(sum((g * g).sum() for g in grads.values() if g is not None))
            inner({n: None if g is None else g * 1.5 / max(norm, 1.5) for n, g in grads.items()})

        return step


def tensors(backend, grads):
    return {name: None if g is None else on(backend, g) for name, g in grads.items()}


# Each host is a class with `step`, `weights`, `evaluated`, `save` and `load`.


class Core:
    backend, inplace = "numpy", True

    def __init__(self, opt, start=START):
        self.opt, self.params = opt, on(self.backend, copy.deepcopy(start))
        self.state, self._step = opt.init(self.params), opt.step

    def step(self, grads):
        grads = tensors(self.backend, grads)
        self.params, self.state = self._step(self.params, grads, self.state, inplace=self.inplace)

    def weights(self):
        return copy.deepcopy(host(self.params))

    def evaluated(self):
        return host(self.opt.eval_params(self.params, self.state))

    def save(self):
        return self.state

    def load(self, saved):
        self.state = saved


class Pure(Core):
    backend, inplace = "strict", False


class Jitted(Core):
    backend, inplace = "jax", False

    def __init__(self, opt, start=START):
        super().__init__(opt, start)
        self._step = jax.jit(opt.step, static_argnames="inplace")


class Optax(Core):
    def __init__(self, opt, start=START):
        self.tx, self.params = in_optax.wrap(opt), on("jax", start)
        self.state, self._update = self.tx.init(self.params), jax.jit(self.tx.update)

    def step(self, grads):
        updates, self.state = self._update(tensors("jax", grads), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def evaluated(self):
        return host(in_optax.eval_params(self.tx, self.params, self.state))


class Torch(Core):
    def __init__(self, opt, start=START):
        self.params = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
        self.optimizer = in_torch.wrap(opt, list(self.params.items()))

    def step(self, grads):
        for name, grad in tensors("torch", grads).items():
            self.params[name].grad = grad
        self.optimizer.step()

    def evaluated(self):
        self.optimizer.eval()
        found = self.weights()
        self.optimizer.train()
        return found

    def save(self):
        return self.optimizer.state_dict()

    def load(self, saved):
        self.optimizer.load_state_dict(saved)


class TensorLayer(Core):
    """It is given only the variables that have gradients."""

    def __init__(self, opt, start=START):
        self.params, self.optimizer = copy.deepcopy(start), tensorlayer.wrap(opt)

    def step(self, grads):
        self.optimizer.apply_gradients(
            [(g, self.params[name]) for name, g in grads.items() if g is not None]
        )

    def evaluated(self):
        with self.optimizer.evaluating():
            return self.weights()

    def save(self):
        return self.optimizer.state_dict(self.params)

    def load(self, saved):
        self.optimizer.load_state_dict(self.params, saved)


class MindSpore(TensorLayer):
    def __init__(self, opt, start=START):
        self.params = copy.deepcopy(start)
        self.optimizer = mindspore.wrap(opt, list(self.params.values()))

    def step(self, grads):
        self.optimizer(list(grads.values()))


def resumed(run, opt):
    new = type(run)(opt, run.weights())
    new.load(pickle.loads(pickle.dumps(run.save())))
    return new


def follow(kind, order, seed, resume_at=(), calls=24):
    opt, loop = nest(order), Loop(order)
    run = kind(opt)
    for call, grads in enumerate(gradients(seed, calls)):
        if kind is TensorLayer and all(g is None for g in grads.values()):
            continue  # it refuses an empty call
        run = resumed(run, opt) if call in resume_at else run
        run.step(grads)
        loop.step(grads)
        for name, expected in loop.weights.items():
            np.testing.assert_allclose(run.weights()[name], expected, 0, 1e-9, err_msg=f"{call=}")
    assert displacement_error(START, run.evaluated(), loop.average or loop.weights) < 1e-9


@pytest.mark.parametrize("order", NESTS, ids="-".join)
@pytest.mark.parametrize("kind", [Core, Torch, TensorLayer, MindSpore])
def test_any_sequence_of_gaps_and_resumptions_follows_the_loop(kind, order):
    for seed in range(2):
        follow(kind, order, seed, np.random.default_rng(seed).choice(24, 3))


@pytest.mark.parametrize("kind", [Core, Pure, Jitted, Optax])
def test_so_do_kernels_pure_steps_and_traces(kind, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "1" if kind is Core else "0")
    follow(kind, DEEP if kind is not Optax else ("Accumulate", "EMA"), 0)


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_every_rule_steps_on_the_means_of_whole_windows(kind):
    rng = np.random.default_rng(0)
    start = {name: rng.normal(size=(3, 2)) for name in "ab"}
    rule = kind(d0=0.01) if kind is xo.Prodigy else kind(0.1)
    run, plain = Core(xo.EMA(xo.Accumulate(rule, 2), 0.0), start), Core(rule, start)
    for window in (["ab", "b"], ["b", "b"], ["a", ""], ["", "ab"], ["b", ""], ["ab", "ab"]):
        calls = [{name: rng.normal(size=(3, 2)) for name in names} for names in window]
        for grads in calls:
            run.step(dict.fromkeys("ab") | grads)
        had = {name: [x[name] for x in calls if name in x] for name in "ab"}
        plain.step({name: sum(some) / 2 if some else None for name, some in had.items()})
    assert displacement_error(start, run.weights(), plain.weights()) < 1e-9
    assert displacement_error(start, run.evaluated(), plain.evaluated()) < 1e-9


def test_the_average_is_torchs_averaged_model():
    model = torch.nn.ParameterDict(on("torch", START))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    native = torch.optim.Adam(model.parameters(), 0.1)
    run = Torch(xo.EMA(xo.Adam(0.1), 0.8, debias=False))
    for grads in gradients(3):
        for name, grad in tensors("torch", grads).items():
            model[name].grad = grad
        native.step()
        average.update_parameters(model)
        run.step(grads)
    assert displacement_error(START, run.evaluated(), dict(average.module)) < 1e-12


def test_none_adds_zero_as_in_optaxs_multi_steps():
    inner = optax.chain(optax.clip_by_global_norm(1.5), optax.sgd(0.1))
    tx, params = optax.MultiSteps(inner, 3, accumulator_dtype=np.float64), START
    state, update = tx.init(params), jax.jit(tx.update)
    run = Core(xo.Accumulate(xo.Clipped(xo.SGD(0.1), 1.5), 3))
    for grads in gradients(4):
        run.step(grads)
        updates, state = update(
            {n: 0 * START[n] if g is None else g for n, g in grads.items()}, state
        )
        params = optax.apply_updates(params, updates)
    assert displacement_error(START, run.weights(), params) < 1e-9


@pytest.mark.parametrize("lazy", ["rule", "gradient"])
@pytest.mark.parametrize("order", NESTS, ids="-".join)
def test_an_absent_lazy_row_is_like_a_parameter_without_a_gradient(order, lazy):
    rng, rule = np.random.default_rng(0), xo.RMSprop(0.1, momentum=0.5, lazy=lazy == "rule")
    opt, table = nest(order, rule), START["a"].copy()
    state, rows = opt.init(table), Core(opt, {str(i): row for i, row in enumerate(table)})
    for _ in range(12):
        listed = np.flatnonzero(rng.random(3) < 0.4)
        grad = xo.RowSparse(listed, rng.normal(size=(len(listed), 2)), lazy=lazy == "gradient")
        table, state = opt.step(table, grad, state, inplace=True)
        rows.step(dict.fromkeys("012") | dict(zip(map(str, listed), grad.values, strict=True)))
    for found, each in (table, rows.weights()), (opt.eval_params(table, state), rows.evaluated()):
        assert np.abs(found - np.stack(list(each.values()))).max() < 1e-9


@pytest.mark.parametrize("order", NESTS[:4], ids="-".join)
@pytest.mark.parametrize("kind", [Core, Torch, TensorLayer])
def test_weights_that_are_loaded_before_their_first_gradient_win(kind, order):
    run, loop = kind(nest(order), {name: x + 100 for name, x in START.items()}), Loop(order)
    run.load(run.save())  # so that there is a state, where a host makes one
    for name, param in run.params.items():
        (param.detach().numpy() if kind is Torch else param)[...] = START[name]
    for call in range(12):
        grads = {"a": np.ones((3, 2)), "b": np.ones(3) if call > 6 else None}
        run.step(grads)
        loop.step(grads)
    assert displacement_error(START, run.weights(), loop.weights) < 1e-9
    assert displacement_error(START, run.evaluated(), loop.average or loop.weights) < 1e-9


@pytest.mark.parametrize("grad", [None, np.ones(1)])
def test_lookahead_goes_on_from_weights_that_are_loaded_between_two_cycles(grad):
    run = Core(xo.Lookahead(xo.SGD(1.0), 2, 0.5), {"w": np.zeros(1)})
    for call in range(4):
        run.step({"w": np.ones(1) if call < 2 else grad})
        if call == 1:
            run.params["w"][...] = 100
    assert run.weights()["w"] == (100 if grad is None else 99)


@pytest.mark.parametrize("wrapper", [xo.Accumulate, xo.Lookahead])
def test_cycles_are_exact_past_the_integers_of_float32(wrapper):
    with enable_x64(False):
        opt, w = wrapper(xo.SGD(1.0), every=4), jnp.zeros(1, "float32")
        state, step, changes = opt.init(w), jax.jit(opt.step), []
        state |= {key: state[key] + 2**28 for key in ("step", "counts")}
        for _ in range(8):
            new, state = step(w, jnp.ones_like(w), state)
            changes, w = [*changes, float((new - w)[0])], new
    assert changes == 2 * ([0, 0, 0, -1] if wrapper is xo.Accumulate else [-1, -1, -1, 1])


def test_a_short_run_ships_no_first_weights():
    run = Core(xo.EMA(xo.SGD(1.0)), {"w": np.zeros(1)})
    for call in range(10):
        run.step({"w": np.ones(1) if call == 1 else None})
    shares = 0.999 ** np.arange(10)
    assert run.evaluated()["w"] == pytest.approx(-shares[:9].sum() / shares.sum())


def stepped(run, calls):
    for call in range(calls):
        run.step({"a": np.ones((3, 2)), "b": np.ones(3) if call < calls // 2 else None})
    return run


@pytest.mark.parametrize("kind", [Core, Jitted, Optax, Torch, TensorLayer, MindSpore])
def test_another_every_keeps_the_schedule_and_the_counts(kind):
    inner = xo.EMA(ADAM, 0.8)
    run = stepped(kind(xo.Accumulate(inner, 3)), 12)
    run = stepped(resumed(run, xo.Accumulate(inner, 2)), 4)
    run = stepped(resumed(run, xo.Accumulate(inner, 2)), 4)
    plain = stepped(stepped(stepped(Core(inner), 4), 2), 2)
    assert displacement_error(START, run.weights(), plain.weights()) < 1e-9
    assert displacement_error(START, run.evaluated(), plain.evaluated()) < 1e-9


@pytest.mark.parametrize("way", ["init", "file", "torch", "in place"])
def test_every_way_to_go_on_converts_the_counters(way, tmp_path):
    run, opt = stepped(Core(xo.Accumulate(ADAM, 3)), 6), xo.Accumulate(ADAM, 1)
    if way == "init":
        run.state = opt.init(run.params, state=run.state)
    elif way == "file":
        xo.save(tmp_path / "run", run.opt, run.params, run.state)
        run.state = xo.load(tmp_path / "run")[2]
    if way == "torch":
        old, run = run.state, Torch(opt, run.weights())
        run.optimizer = in_torch.wrap(opt, list(run.params.items()), state=old)
        stepped(run, 2)
    else:
        for b in np.ones(3), None:
            opt.step(run.params, {"a": np.ones((3, 2)), "b": b}, run.state, inplace=True)
    plain = stepped(stepped(Core(ADAM), 2), 2)
    assert displacement_error(START, run.weights(), plain.weights()) < 1e-9


def test_another_every_is_refused_within_a_window_and_for_one_group_of_several():
    def groups(every):
        return xo.Groups({"a": xo.Accumulate(ADAM, every), "b": ADAM})

    for old, new, calls, text in [
        (xo.Accumulate(ADAM, 3), xo.Accumulate(ADAM, 2), 4, "2 more calls with every=3"),
        (groups(3), groups(2), 6, "one Accumulate around all"),
    ]:
        run = stepped(Core(old), calls)
        before = pickle.dumps((run.params, run.state))
        with pytest.raises(ValueError, match=text):
            new.step(run.params, START, run.state, inplace=True)
        assert pickle.dumps((run.params, run.state)) == before


def test_a_run_that_takes_up_accumulating_keeps_its_schedule():
    run = stepped(Core(ADAM), 2)
    run.opt = xo.Accumulate(ADAM, 3)
    run.state, run._step = run.opt.init(run.params, state=run.state), run.opt.step
    plain = stepped(stepped(Core(ADAM), 2), 2)
    assert displacement_error(START, stepped(run, 6).weights(), plain.weights()) < 1e-9


def test_the_suite_finds_a_wrapper_that_stops_without_a_gradient(monkeypatch):
    def passes():
        return (
            main(["conformance", "--optimizer", "Adam", "--backend", "numpy", "--check", "clock"])
            == 0
        )

    assert passes()
    monkeypatch.setattr("xpoptim._core.clock.include_idle", lambda *args: None)
    assert not passes()


def test_a_stored_wrapper_keeps_its_clock_until_it_is_given_the_runs():
    old, params, state = xo.load(HERE / "8f5c272/core-around.safetensors")
    assert (old.clock, old.inner.clock, old.inner.debias) == ("parameter", "parameter", False)
    assert "windows" not in state
    with pytest.raises(ValueError, match="a wrapper inside it has the other"):
        xo.Lookahead(old).init(params)
    # It was stored with "b" out of phase, after 3 calls.
    opt, moves = old.replace(clock="run"), []
    for _ in range(5):
        new, state = opt.step(params, params, state)
        moves.append([name for name in sorted(new) if (new[name] != params[name]).any()])
        params = new
    assert moves == [["a", "b", "w"], [], ["a", "b", "w"], [], ["a", "b", "w"]]


@pytest.mark.parametrize("order", [("EMA",), ("EMA", "Clipped", "Accumulate")], ids="-".join)
def test_a_parameter_that_groups_freezes_is_still_averaged(order):
    run, loop = Core(nest(order)), Loop(order)
    frozen = nest(order, xo.Groups({"b": None}, default=ADAM))
    for call in range(16):
        run.opt = frozen if 4 <= call < 12 else nest(order)
        grads, run._step = {"a": np.ones((3, 2)), "b": np.ones(3)}, run.opt.step
        run.step(grads)
        loop.step(grads | {"b": None} if run.opt is frozen else grads)
        if call % 2:
            assert displacement_error(START, run.evaluated(), loop.average) < 1e-9


def test_lookahead_never_moves_what_groups_freezes_and_thaws_it_where_it_stands():
    run = Core(xo.Lookahead(xo.SGD(1.0), 2, 0.5), {"w": np.zeros(1)})
    frozen, found = xo.Lookahead(xo.Groups({"w": None}), 2, 0.5), []
    for opt in run.opt, frozen, frozen, run.opt:
        run._step = opt.step
        run.step({"w": np.ones(1)})
        found.append(run.weights()["w"].item())
    assert found == [-1, -1, -1, -1.5]


@pytest.mark.parametrize("order", [("EMA",), ("Lookahead", "EMA", "Accumulate")], ids="-".join)
def test_mxnet_makes_up_for_the_calls_that_a_weight_has_missed(order):
    optimizer, loop, weights = mxnet.wrap(nest(order)), Loop(order), copy.deepcopy(START)
    states = {name: optimizer.create_state(name, x) for name, x in weights.items()}
    for grads in gradients(0):
        grads["a"] = np.ones((3, 2))  # MXNet tells the time by the weight that has come farthest
        loop.step(grads)
        for name, grad in grads.items():
            optimizer.update(name, weights[name], grad, states[name])
    found = {name: optimizer.eval_weight(name, x, states[name]) for name, x in weights.items()}
    assert displacement_error(START, found, loop.average) < 1e-9


def test_keras_moves_a_variable_that_the_last_call_of_a_window_leaves_out():
    a, b = (keras.Variable(np.zeros(1, "float32")) for _ in range(2))
    optimizer = in_keras.wrap(xo.Accumulate(xo.SGD(1.0), 2))
    optimizer.apply([jnp.ones(1, "float32")] * 2, [a, b])
    optimizer.apply([jnp.ones(1, "float32")], [a])
    assert (a.numpy(), b.numpy()) == (-1, -0.5)
