"""`minimize` and `LBFGS`, against SciPy, torch and optax."""

import math
from functools import cache
from itertools import pairwise

import jax
import numpy as np
import optax
import pytest
import scipy.optimize
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from support import displacement_error, host, on

import xpoptim as xo
from xpoptim._minimize.line_search import Trial, strong_wolfe
from xpoptim.adapters import torch as optim

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rosenbrock(x):
    return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)


def logistic(x, labels):
    def value_and_grad(w):
        margins = np.where(labels, 1, -1)[:, None] * x
        z = margins @ w
        pull = np.exp(-np.logaddexp(0, z))
        return np.logaddexp(0, -z).mean() + 5e-4 * w @ w, 1e-3 * w - pull @ margins / len(x)

    return value_and_grad, np.zeros(x.shape[1])


def cancer():
    x, labels = load_breast_cancer(return_X_y=True)
    return logistic((x - x.mean(0)) / x.std(0), labels)


def odd_digits():
    x, digits = load_digits(return_X_y=True)
    return logistic(x / 16, digits % 2)


PROBLEMS = {
    "Rosenbrock in 2": lambda: (rosenbrock, np.array([-1.2, 1])),
    "Rosenbrock in 10": lambda: (rosenbrock, np.tile([-1.2, 1], 5)),
    "breast cancer": cancer,
    "odd digits": odd_digits,
}


def counted(function):
    def counting(x):
        counting.values.append((found := function(x))[0])
        return found

    counting.values = []
    return counting


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_takes_few_more_evaluations_than_scipy(name):
    function, start = PROBLEMS[name]()
    ours, theirs = counted(function), counted(function)
    options = {"ftol": 0, "gtol": 1e-5}  # the same test for stopping
    peer = scipy.optimize.minimize(theirs, start, jac=True, method="L-BFGS-B", options=options)
    result = xo.minimize(ours, start)
    print(f"| {name} | {len(ours.values)} | {len(theirs.values)} |")
    assert result.converged
    assert max(abs(function(result.params)[1]).max(), abs(peer.jac).max()) <= 1e-5
    assert result.value == function(result.params)[0] == pytest.approx(peer.fun, abs=1e-7)
    assert len(ours.values) <= 1.5 * len(theirs.values)
    # The same again for reaching the value at which SciPy stopped.
    xo.minimize(further := counted(function), start, tolerance=1e-9)
    needed = 1 + np.flatnonzero(np.array(further.values) <= peer.fun)[0]
    assert needed <= 1.5 * len(theirs.values)


# A convex function of a tree.

START = {"w": np.linspace(-2, 3, 6).reshape(2, 3), "b": np.array(4.0), "none": np.zeros((0, 2))}
MOVING = {name: START[name] for name in "wb"}
STIFFNESS = np.array([[1.0, 3, 0.5], [2, 0.2, 7]])


def bowl_gradient(p):
    w, b = p["w"] - 1, p["b"] + 2
    return {**p, "w": STIFFNESS * w + w**3, "b": b + 0.1 * b**3}


def bowl(p, backend="numpy", dtype=None):
    w, b = host(p["w"]) - 1, host(p["b"]) + 2
    value = (STIFFNESS * w**2 / 2 + w**4 / 4).sum() + b**2 / 2 + b**4 / 40
    return value, on(backend, bowl_gradient(host(p)), dtype)


def fixed_steps(opt, backend, steps, step=None, **options):
    params = on(backend, MOVING)
    state = opt.init(params)
    for _ in range(steps):
        params, state = (step or opt.step)(params, bowl(params, backend)[1], state, **options)
    return params


@cache
def by_optax():
    peer, params = optax.lbfgs(0.5, memory_size=3, linesearch=None), on("jax", MOVING)
    state, update = peer.init(params), jax.jit(peer.update)
    for _ in range(9):
        changes, state = update(bowl_gradient(params), state, params)
        params = optax.apply_updates(params, changes)
    return params


@pytest.mark.parametrize("backend", ["numpy", "torch", "strict:device1"])
def test_steps_are_those_of_optax(backend, inplace, x64):
    found = fixed_steps(xo.LBFGS(0.5, history_size=3), backend, 9, inplace=inplace)
    assert displacement_error(MOVING, found, by_optax()) < 1e-12


def test_jit_and_donation_change_nothing(x64):
    opt = xo.LBFGS(xo.schedules.linear(0.2, 1.0, 4), history_size=2)
    expected = fixed_steps(opt, "numpy", 6)
    jitted = fixed_steps(opt, "jax", 6, jax.jit(opt.step, donate_argnums=(0, 2)))
    assert displacement_error(MOVING, jitted, expected) < 1e-12
    assert displacement_error(MOVING, fixed_steps(opt, "jax", 6, inplace=True), expected) < 1e-12


def test_wrapped_for_torch_it_steps_as_torch_does():
    # The first gradient has one element that is not 0, since torch divides it by its 1-norm.
    def run(make):
        w = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        mixing = torch.eye(4).double() * 3 + torch.ones(4, 4)
        optimizer = make([w])

        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss = w @ mixing @ w / 2 + (w**4).sum() - 5 * w[0]
            loss.backward()
            return loss

        for _ in range(8):
            optimizer.step(closure)
        return w.detach()

    expected = run(lambda w: torch.optim.LBFGS(w, lr=0.5, max_iter=1, history_size=3))
    found = run(lambda w: optim.wrap(xo.LBFGS(0.5, history_size=3), w))
    assert (found - expected).norm() < 1e-12 * expected.norm()


def test_a_pair_without_curvature_is_passed_over():
    opt, w = xo.LBFGS(), np.array(0.0)
    state, moves = opt.init(w), []
    for grad in (4.0, 2.0, 3.0, 3.0):  # only the first pair is curved: s/y = 1/2
        new, state = opt.step(w, np.array(grad), state)
        moves.append(float(new - w))
        w = new
    assert moves == pytest.approx([-1, -1, -1.5, -1.5])


def test_weights_that_changed_after_init_make_no_pair():
    opt = xo.LBFGS()
    assert opt.step(np.array(9.0), np.array(4.0), opt.init(np.array(0.0)))[0] == 8


def test_in_place_it_overwrites_what_it_was_given():
    opt, params = xo.LBFGS(), on("numpy", MOVING)
    state = opt.init(params)
    for _ in range(4):
        opt.step(params, bowl(params)[1], state, inplace=True)
    assert displacement_error(MOVING, params, fixed_steps(opt, "numpy", 4)) == 0
    assert state["step"] == 4


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict:device1"])
def test_any_backend_and_tree(backend, dtype, x64):
    def function(tree):
        value, grads = bowl(tree[0][0], backend, dtype)
        return on(backend, value, dtype), [(grads, None), None]

    start = [(on(backend, START, dtype), "a label"), on(backend, [5.0], dtype)]
    result = xo.minimize(function, start)
    (found, label), fixed = result.params
    assert result.converged
    assert (label, host(fixed), found["w"].dtype) == ("a label", [5], start[1].dtype)
    assert displacement_error(MOVING, found, {"w": np.ones((2, 3)), "b": -2.0}) < 1e-4
    assert np.array_equal(host(start[0][0]["w"]), START["w"].astype(dtype))


def test_parameters_of_two_dtypes_keep_them():
    result = xo.minimize(bowl, {"w": START["w"].astype("float32"), "b": START["b"]})
    assert result.converged
    assert [x.dtype for x in result.params.values()] == ["float32", "float64"]


def test_torch_autograd_with_backward_and_sparse_gradients():
    def function(table):
        rows = torch.nn.functional.embedding(torch.tensor([0, 2, 2]), table, sparse=True)
        (loss := (rows - 3).square().sum()).backward()
        return loss, table.grad

    start = torch.nn.Parameter(torch.zeros(3, 1))
    assert xo.minimize(function, start).params.flatten().tolist() == pytest.approx([3, 0, 3])
    assert start.grad is None


def test_the_function_may_reuse_its_gradient_array():
    buffer = np.zeros(2)

    def function(x):
        value, buffer[:] = rosenbrock(x)
        return value, buffer

    start = np.array([-1.2, 1])
    assert xo.minimize(function, start).value == xo.minimize(rosenbrock, start).value


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e8, 1e30])
def test_the_scale_of_the_function_does_not_matter_in_float32(scale):
    function = counted(lambda x: tuple(np.float32(scale * y) for y in rosenbrock(host(x))))
    result = xo.minimize(function, np.float32([-1.2, 1]), tolerance=1e-3 * scale)
    assert result.converged
    assert result.params == pytest.approx([1, 1], abs=3e-3)
    assert len(function.values) < 70


@pytest.mark.parametrize("name", PROBLEMS)
def test_float32_ends_where_rounding_does(name):
    function, start = PROBLEMS[name]()
    rounded = counted(lambda x: tuple(map(np.float32, function(x))))
    result = xo.minimize(rounded, start.astype("float32"), tolerance=0)
    assert result.converged
    assert result.value == pytest.approx(xo.minimize(function, start).value, abs=1e-6)
    assert len(rounded.values) < 250


@pytest.mark.parametrize("outside", [(np.nan, 1.0), (np.inf, np.inf), (-np.inf, 1), (-9.0, np.nan)])
def test_the_search_backs_away_from_what_is_not_finite(outside):
    def barrier(x):
        if x.min() <= 0:
            return outside[0], np.full(2, outside[1])
        return np.sum(100 * x - np.log(x)), 100 - 1 / x

    result = xo.minimize(function := counted(barrier), np.array([0.3, 0.05]))
    assert result.converged
    assert result.params == pytest.approx([0.01, 0.01])
    assert any(value is outside[0] for value in function.values)


def test_a_start_at_the_minimum_costs_one_evaluation():
    result = xo.minimize(function := counted(rosenbrock), np.ones(3), tolerance=0)
    assert (result.steps, result.converged, function.values) == (0, True, [0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x, -2 * x),
        lambda x: (1.0, np.ones(2)),
        lambda x: (x @ x, 2 * x + np.array([30, -30])),
    ],
    ids=["uphill", "constant", "biased"],
)
def test_a_run_that_cannot_go_on_says_so(function):
    with pytest.warns(RuntimeWarning, match="no step lowers the value"):
        result = xo.minimize(function, np.array([3.0, 4.0]))
    assert not result.converged
    assert -math.inf < result.value <= function(np.array([3.0, 4.0]))[0]


def test_a_slope_without_end_is_no_minimum():
    result = xo.minimize(lambda x: (x, np.ones(())), np.zeros(()), max_steps=3)
    assert (result.steps, result.converged) == (3, False)


def test_a_misleading_history_is_dropped():
    stiff = xo.minimize(lambda x: (1e60 * x @ x, 2e60 * x), np.array([3.0, 4.0]), max_steps=2)
    result = xo.minimize(rosenbrock, np.array([-1.2, 1]), state=stiff.state)
    assert result.params == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("first", [1e-3, 1e-1, 1e1, 1e3])
@pytest.mark.parametrize(
    "line",
    [  # The first two are from Moré and Thuente, 1994.
        lambda t: (-t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2),
        lambda t: ((u := t + 0.004) ** 5 - 2 * u**4, 5 * u**4 - 8 * u**3),
        lambda t: (math.exp(min(t, 700)) - 3 * t, math.exp(min(t, 700)) - 3),
    ],
)
def test_the_search_meets_both_conditions(line, first):
    start = Trial(0.0, *line(0.0))
    found = strong_wolfe(lambda t: Trial(t, *line(t)), start, first, 0.0)
    assert found.value <= start.value + 1e-4 * found.length * start.slope
    assert abs(found.slope) <= 0.9 * abs(start.slope)


def test_each_step_lowers_the_value_and_max_steps_holds():
    results = [xo.minimize(rosenbrock, np.array([-1.2, 1]), max_steps=n) for n in range(6)]
    assert [(x.steps, x.converged) for x in results] == [(n, False) for n in range(6)]
    assert all(a.value > b.value for a, b in pairwise(results))


def test_a_checkpoint_goes_on_exactly_and_moves(tmp_path):
    opt, path = xo.LBFGS(history_size=3), tmp_path / "run.safetensors"
    whole, part = (xo.minimize(bowl, MOVING, opt, max_steps=n) for n in (9, 4))
    xo.save(path, opt, part.params, part.state)
    loaded, params, state = xo.load(path)
    rest = xo.minimize(bowl, params, loaded, max_steps=5, state=state)
    assert (loaded, rest.value, rest.state["step"]) == (opt, whole.value, 9)

    def transposed(p):
        value, grads = bowl({"w": p["v"].T, "b": p["b"]}, "torch")
        return value, {"v": grads["w"].T, "b": grads["b"]}

    like = on("torch", {"v": START["w"].T, "b": START["b"]})
    _, params, state = xo.load(path, like=like, rename={"w": "v"}, permute={"v": (1, 0)})
    moved = xo.minimize(transposed, params, opt, max_steps=5, state=state)
    assert moved.value == pytest.approx(whole.value, rel=1e-9)


def test_adam_takes_its_own_steps():
    params = on("torch", MOVING)
    peer = torch.optim.Adam(params.values(), lr=0.1)
    for _ in range(20):
        for name, grad in bowl(params, "torch")[1].items():
            params[name].grad = grad
        peer.step()
    result = xo.minimize(function := counted(bowl), MOVING, xo.Adam(0.1), max_steps=20)
    assert displacement_error(MOVING, result.params, params) < 1e-12
    assert (result.steps, result.converged, len(function.values)) == (20, False, 21)
    assert result.value == bowl(result.params)[0]


def test_a_frozen_parameter_does_not_keep_a_run_from_converging():
    result = xo.minimize(bowl, MOVING, xo.Groups({"w": None}, default=xo.SGD(0.2)))
    assert result.converged
    assert result.params["b"] == pytest.approx(-2, abs=1e-5)


def test_a_run_that_diverges_ends_at_its_last_finite_point():
    def function(x):
        return (x * x if abs(x) < 100 else np.inf), 2 * x

    with pytest.warns(RuntimeWarning, match="after 4 steps.*not finite"):
        result = xo.minimize(function, np.array(1.0), xo.SGD(2.0))
    assert (result.params, result.value, result.converged) == (81, 81**2, False)


ONES = np.ones(2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"value_and_grad": lambda x: x @ x}, TypeError, r"must return \(value, grads\)"),
        ({"value_and_grad": lambda x: (x, x @ x)}, TypeError, "a real number first"),
        ({"value_and_grad": lambda x: (1.0, x[:1])}, ValueError, r"shape \(1,\), expected \(2,\)"),
        ({"value_and_grad": lambda x: (1.0, torch.ones(2))}, TypeError, "is a torch array"),
        ({"value_and_grad": lambda x: (1.0, None)}, ValueError, "only None"),
        ({"value_and_grad": lambda x: (np.nan, x)}, ValueError, "finite at the start"),
        ({"value_and_grad": lambda x: (1.0, x * np.nan)}, ValueError, "finite at the start"),
        ({"value_and_grad": ONES}, TypeError, "takes a function first"),
        ({"params": {"x": 1.0}}, ValueError, "must hold an array"),
        ({"params": np.ones(2, int)}, TypeError, "is int64"),
        ({"params": np.ones(2, "float16")}, TypeError, "expected float32 or float64"),
        ({"params": [ONES, torch.ones(2)]}, ValueError, "one library"),
        ({"opt": xo.LBFGS}, TypeError, "expected an xo.Optimizer"),
        ({"max_steps": 1.5}, ValueError, "max_steps must be a count"),
        ({"tolerance": np.nan}, ValueError, "tolerance must be"),
        ({"state": xo.Adam().init(ONES)}, ValueError, "no slot 'last_param'.*LBFGS needs"),
        ({"state": xo.LBFGS().init(np.ones(3))}, ValueError, "another model"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        xo.minimize(**{"value_and_grad": lambda x: (x @ x, 2 * x), "params": ONES} | arguments)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="history_size must be a count from 1"):
        xo.LBFGS(history_size=0)
    with pytest.raises(ValueError, match="lower history_size"):
        xo.LBFGS().init(ONES, state_dtype="bfloat16")
