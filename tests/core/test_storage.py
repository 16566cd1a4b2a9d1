"""8-bit slots, the 8-bit residual and stochastic rounding, through `init` and `step`."""

import copy
import tracemalloc

import array_api_strict
import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import xpoptim as xo
from xpoptim._backends import backend_of
from xpoptim._state.tree import flatten

pytestmark = pytest.mark.usefixtures("optimizing_xla")

INT8 = {"state_dtype": "int8"}
RANDOM = INT8 | {"compensate": "stochastic"}
RESIDUAL = INT8 | {"compensate": "int8"}
MODES = {
    "float32": ("float32", INT8),
    "stochastic": ("bfloat16", RANDOM),
    "residual": ("float16", RESIDUAL),
    "16-bit slots": ("bfloat16", {"state_dtype": "bfloat16", "compensate": "int8"}),
}
LIKE = {"numpy": np.zeros(1), "torch": torch.zeros(1), "jax": jnp.zeros(1)}
SHAPES = [(40, 128), (70, 67), (4101,), (3, 41, 7, 5), (4100, 1), (3,), (), (0, 3)]


class Keep(xo.Rule):
    """Its slot is its last gradient."""

    def slots(self, xp, param):
        return {"kept": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, kept):
        return 0 * param, {"kept": grad}


def values(slots, slot):
    """Decode a vector or a matrix as docs/memory.md describes the format."""
    codes, scales = (
        np.asarray(slots[slot + x]).view(np.uint8).astype(int) for x in ("-int8", "-scales")
    )
    scales = scales.repeat(16, axis=-1)[..., : codes.shape[-1]]
    negative = (scales % 2 == 1) & (codes >= 128)
    heights = codes - 128 * negative
    exponent, eighths = np.divmod(heights + scales // 2 * 16, 8)
    return np.where(heights, (1 + eighths / 8) * 2.0 ** (exponent - 127), 0) * (1 - 2 * negative)


def stored(x):
    x = np.asarray(x, "float32")
    state = Keep().step(np.ones_like(x), x, Keep().init(x, **INT8))[1]
    return values(state["slots"][""], "kept")


def fetched(tree):
    return {name: np.array(backend_of(x).fetch(x)) for name, x in flatten(tree).by_name().items()}


def problem(shapes, dtype, library="numpy", steps=3):
    rng, like = np.random.default_rng(0), LIKE[library]
    return [
        {
            str(x): backend_of(like).from_numpy(np.array(rng.normal(size=x), dtype), like)
            for x in shapes
        }
        for _ in range(1 + steps)
    ]


def trained(opt, params, grads, options, state=None):
    state = state or opt.init(params, **options)
    for number, grad in enumerate(grads):
        params, state = opt.step(params, grad, state, inplace=number % 2 == 1)
    return params, state


def assert_nearly_all_equal(found, expected):
    """With the same random bits, only a float's last digit can tip a rounding."""
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        same = np.isclose(found[name].astype(float), x.astype(float), rtol=1e-4, atol=1e-6)
        assert same.size == 0 or same.mean() > 0.99, name


@pytest.mark.parametrize(
    ("options", "size"),
    [(RANDOM, 2.125), (RESIDUAL, 3.125), (INT8, 6.125), (RANDOM | {"state_dtype": bfloat16}, 4)],
)
def test_bytes_of_adam_per_bfloat16_parameter(options, size):
    param = np.ones((512, 256), bfloat16)
    held = fetched(xo.Adam().init(param, **options)).values()
    assert sum(x.nbytes for x in held) / param.size == pytest.approx(size, abs=1e-3)


@pytest.mark.parametrize(
    ("opt", "shape", "narrow"),
    [
        (xo.Adam(), (4095,), []),
        (xo.Adam(), (4096,), ["exp_avg", "exp_avg_sq"]),
        (xo.EMA(xo.ScheduleFreeAdamW()), (64, 64), ["exp_avg_sq"]),
        (xo.SOAP(), (64, 64), ["exp_avg", "exp_avg_sq"]),
        (xo.CAME(), (4096, 2), ["exp_avg"]),
        (xo.RMSprop(centered=True, momentum=0.9), (64, 64), ["momentum_buffer"]),
        (xo.ASGD(), (64, 64), []),
        (xo.FTRL(), (64, 64), []),
    ],
    ids=repr,
)
def test_what_stays_wide(opt, shape, narrow):
    slots = opt.init(np.ones(shape, bfloat16), **INT8)["slots"][""]
    assert [x.removesuffix("-int8") for x in slots if x.endswith("-int8")] == narrow
    assert {x.dtype.name for name, x in slots.items() if "-" not in name} <= {"float32"}


# The formats


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(("value", "low", "high"), [(1.03, 1, 1.125), (-1.99, -2, -1.875)])
def test_a_slot_is_rounded_to_a_neighbour_without_bias(value, low, high):
    found = stored(np.full(1 << 18, value))
    assert set(found) == {low, high}
    assert found.mean() == pytest.approx(value, abs=4 * 0.0625 / 512)  # four standard errors


@pytest.mark.usefixtures("path")
def test_a_block_without_a_sign_loses_nothing_to_zero_and_one_with_a_sign_may():
    ladder = np.tile([1, 2**-12, 2**-28, 2**-40, 0, -0.0, *[1] * 10], 256)
    assert stored(ladder)[:6].tolist() == [
        1,
        2**-12,
        2**-28,
        1.25 * 2**-31,
        0,
        0,
    ]  # the second code
    assert stored(-ladder)[:6].tolist() == [-1, -(2**-12), 0, 0, 0, 0]


@pytest.mark.usefixtures("path")
def test_the_end_of_a_row_has_a_scale_of_its_own():
    rows = np.full((256, 17), 2.0**60) * np.array([*[1] * 16, -(2.0**-120)])
    np.testing.assert_array_equal(stored(rows), rows)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800000, 0xFF800000])
@pytest.mark.parametrize(("dtype", "options"), MODES.values(), ids=MODES)
def test_what_is_not_finite_stays_so(bits, dtype, options):
    opt, w = xo.SGD(1.0, momentum=0.5), np.ones(4096, dtype)
    grad = np.full(4096, bits, np.uint32).view("float32")
    w, state = opt.step(w, grad, opt.init(w, **options))
    np.testing.assert_array_equal(w.astype("float32"), -grad)
    again = opt.step(np.ones_like(w), np.zeros_like(w), state)[0]
    np.testing.assert_array_equal(again.astype("float32"), -grad)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_a_slow_average_does_not_stall(dtype, beta2):
    opt, w = xo.Adam(0.0, beta2=beta2), np.ones(4096, bfloat16)
    state = opt.init(w, state_dtype=dtype, compensate="stochastic")
    for _ in range(2000):
        opt.step(w, np.ones_like(w), state, inplace=True)
    slots = state["slots"][""]
    found = values(slots, "exp_avg_sq") if dtype == "int8" else slots["exp_avg_sq"].astype(float)
    assert found.mean() == pytest.approx(1 - beta2**2000, rel=0.015)


@pytest.mark.parametrize("opt", [xo.Adam(1.0, eps=1e-30), xo.Adamax(1.0, eps=1e-30)], ids=repr)
def test_no_step_is_too_long_beside_a_much_larger_gradient(opt):
    rng, w = np.random.default_rng(0), np.zeros(4096, "float32")
    sizes, state = 10.0 ** rng.uniform(-12, 0, 4096), opt.init(w, **INT8)
    for _ in range(200):
        step, state = opt.step(w, (sizes * rng.normal(size=4096)).astype("float32"), state)
        assert 0.1 < abs(step).max() < 3


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        ("bfloat16", 1, 2**-7),
        ("bfloat16", -2, 2**-7),
        ("float16", 1, 2**-10),
        ("float16", 0, 2**-24),
    ],
)
def test_weights_are_rounded_to_a_neighbour_without_bias(dtype, start, spacing):
    opt, w = xo.SGD(0.3 * spacing), np.full(1 << 18, start, dtype)
    found = opt.step(w, -np.ones_like(w), opt.init(w, compensate="stochastic"))[0].astype(float)
    ups = (found - start) / spacing
    assert set(ups) == {0, 1}
    assert ups.mean() == pytest.approx(0.3, abs=4 * 0.46 / 512)  # four standard errors
    for lag in (1, 16, 512):
        assert abs(np.corrcoef(ups[lag:], ups[:-lag])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("compensate", "noise"), [("stochastic", 1), ("int8", 1 / 256)])
def test_small_updates_add_up_as_independent_roundings_do(dtype, compensate, noise):
    spacing, steps = float(np.spacing(np.ones((), dtype))), 400
    opt, w = xo.SGD(0.25 * noise * spacing), np.ones(4096, dtype)
    state = opt.init(w, compensate=compensate)
    for _ in range(steps):
        opt.step(w, -np.ones_like(w), state, inplace=True)
    ups = (w.astype(float) - 1) / (noise * spacing) + state.get("residuals", {"": 0})[""]
    assert ups.mean() == pytest.approx(steps / 4, abs=0.6)  # a binomial's, and four errors of it
    assert ups.var() == pytest.approx(steps * 3 / 16, rel=0.1)


def test_random_bits_depend_on_the_name_and_the_count_and_not_on_the_threads():
    def ups(name, count=0, threads=2):
        opt, w = xo.SGD(2**-8), {name: torch.ones(1 << 17, dtype=torch.bfloat16)}
        state, before = opt.init(w, compensate="stochastic"), torch.get_num_threads()
        state["counts"] += count
        torch.set_num_threads(threads)
        try:
            return opt.step(w, {name: -w[name]}, state)[0][name] > 1
        finally:
            torch.set_num_threads(before)

    assert torch.equal(ups("a"), ups("a", threads=1))
    for other in (ups("b"), ups("a", count=1)):
        assert (ups("a") == other).float().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_stale_residual_does_not_move_an_overwritten_weight(dtype):
    w = np.array([0, -0.0, 1, -1, np.inf, 1e-7, 3.0], dtype).repeat(256)
    state = xo.SGD().init(w, compensate="int8")
    state["residuals"][""][:] = np.tile(np.arange(-128, 128), 7)
    np.testing.assert_array_equal(xo.SGD().step(w, np.zeros_like(w), state)[0], w)


# Every path gives the same


@pytest.mark.parametrize(("dtype", "options"), [*MODES.values(), ("float64", INT8)], ids=str)
def test_the_kernel_is_bit_equal_to_the_eager_path(dtype, options, monkeypatch):
    opt, (params, *grads) = xo.AdamW(0.01), problem(SHAPES, dtype)
    assert xo.explain(opt, params, state=opt.init(params, **options)).count("fused") == len(SHAPES)
    found = fetched(trained(opt, params, grads, options))
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    np.testing.assert_equal(found, fetched(trained(opt, params, grads, options)))


@pytest.mark.parametrize(("library", "fuse"), [("torch", "1"), ("torch", "foreach"), ("jax", "1")])
@pytest.mark.parametrize(("dtype", "options"), MODES.values(), ids=MODES)
def test_libraries_agree(library, fuse, dtype, options, monkeypatch):
    runs = []
    for name in ("numpy", library):
        params, *grads = problem([(70, 67), (3, 41, 7, 5), ()], dtype, name)
        runs.append(fetched(trained(xo.AdamW(0.01), params, grads, options)))
        monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    assert_nearly_all_equal(*runs)


def test_dask_agrees():
    opt, (params, *grads) = xo.AdamW(0.01), problem([(70, 67)], "float32", steps=2)
    lazy = [
        {k: dask.array.from_array(x, chunks=(50, 40)) for k, x in y.items()}
        for y in (params, *grads)
    ]
    found = dask.compute(trained(opt, lazy[0], lazy[1:], INT8), scheduler="synchronous")[0]
    assert_nearly_all_equal(fetched(found), fetched(trained(opt, params, grads, INT8)))


@pytest.mark.parametrize(
    ("opt", "route"),
    [
        (xo.LAMB(0.01), "fused"),
        (xo.CAME(0.01), "fused"),
        (xo.Prodigy(d0=0.01), "fused"),
        (xo.Accumulate(xo.Adagrad(0.1, initial_accumulator_value=0.1), 2), "fused"),
        (xo.Clipped(xo.Lion(0.01), 1.0), "fused"),
        (xo.NorMuon(0.01), "staged"),
        (Keep(), "fused"),
    ],
    ids=repr,
)
def test_any_rule_has_it_in_its_kernel(opt, route, monkeypatch):
    params, *grads = problem([(40, 128), (70, 67)], "bfloat16")
    assert xo.explain(opt, params, state=opt.init(params, **RANDOM)).count(route) == 2
    found = fetched(trained(opt, params, grads, RANDOM))
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    assert_nearly_all_equal(found, fetched(trained(opt, params, grads, RANDOM)))


def test_the_order_in_memory_changes_nothing():
    opt, (params, *grads) = xo.AdamW(0.01), problem([(70, 67)], "bfloat16")
    turned, *others = ({k: np.asfortranarray(x) for k, x in y.items()} for y in (params, *grads))
    assert "row-major copies" in xo.explain(opt, turned, state=opt.init(turned, **RANDOM))
    runs = trained(opt, turned, others, RANDOM), trained(opt, params, grads, RANDOM)
    np.testing.assert_equal(*map(fetched, runs))


@pytest.mark.parametrize(
    ("library", "shape", "route"),
    [("numpy", (300, 19), "rows"), ("jax", (300, 3, 7), "rows"), ("numpy", (5000,), "eager")],
)
def test_a_lazy_step_is_the_dense_one_on_its_rows_alone(library, shape, route):
    opt, (params, *grads) = xo.Adam(0.1), problem([shape], "bfloat16", library)
    (name,), rows = params, np.array([7, 299, 20])
    params, state = trained(opt, params, grads[:2], RANDOM)
    before, dense = fetched([params, state]), fetched(opt.step(params, grads[2], state))
    sparse = {name: xo.RowSparse(rows, grads[2][name][rows], lazy=True)}
    assert route in xo.explain(opt, params, sparse, state)
    found = fetched(opt.step(params, sparse, state, inplace=True))
    for key in (key for key, x in found.items() if x.shape[:1] == shape[:1] and route == "rows"):
        np.testing.assert_array_equal(found[key][rows], dense[key][rows])
    for key in (f"0.{name}", f"1.slots.{name}.exp_avg_sq-int8")[: 1 + (route == "rows")]:
        np.testing.assert_array_equal(*(np.delete(x[key], rows, 0) for x in (found, before)))
    np.testing.assert_array_equal(found[f"0.{name}"][rows], dense[f"0.{name}"][rows])


# Changing the storage


@pytest.mark.parametrize("library", LIKE)
@pytest.mark.parametrize("shape", [(600, 500), (300_001,)])
def test_a_float_run_goes_on_in_8_bits_and_back(library, shape):
    opt, (params, *grads) = xo.Adam(0.01), problem([shape], "bfloat16", library)
    (name,), (params, wide) = params, trained(opt, params, grads, {})
    narrow = opt.init(params, state=wide, **RESIDUAL)
    back = opt.init(params, state=narrow, state_dtype="float32")
    assert int(narrow["counts"][0]) == int(back["counts"][0]) == 3
    wide, back = fetched(wide), fetched(back)
    assert back.keys() == wide.keys()
    for slot in ("exp_avg", "exp_avg_sq"):
        np.testing.assert_array_equal(
            back[key := f"slots.{name}.{slot}"], values(narrow["slots"][name], slot)
        )
        np.testing.assert_allclose(
            back[key], wide[key], rtol=1 / 16, atol=2e-4 * abs(wide[key]).max()
        )
    weights = abs(fetched(params)[name].astype("float32"))
    assert (abs(back[f"residuals.{name}"] - wide[f"residuals.{name}"]) <= weights / 2**15).all()


def test_a_state_that_grows_keeps_its_8_bits():
    opt, (params, *grads) = xo.RMSprop(0.01), problem([(64, 64)], "bfloat16")
    params, state = trained(opt, params, grads, RANDOM)
    grown = fetched(xo.RMSprop(momentum=0.9).init(params, state=state, **RANDOM))
    np.testing.assert_equal({name: grown[name] for name in fetched(state)}, fetched(state))
    assert grown["slots.(64, 64).momentum_buffer-int8"].dtype == np.int8


@pytest.mark.parametrize(("dtype", "options"), MODES.values(), ids=MODES)
@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_a_resumed_run_is_bit_equal(library, dtype, options, tmp_path):
    opt, (params, *grads) = xo.AdamW(0.01), problem([(70, 67), (3,)], dtype, library, steps=4)
    params, state = trained(opt, params, grads[:2], options)
    xo.save(tmp_path / "run", opt, params, state)
    _, loaded, resumed = xo.load(tmp_path / "run", like=params)
    runs = (trained(opt, p, grads[2:], {}, s) for p, s in ((params, state), (loaded, resumed)))
    np.testing.assert_equal(*map(fetched, runs))


def test_a_checkpoint_is_transposed_and_widened(tmp_path):
    opt, (params, *grads) = xo.Adam(0.01), problem([(70, 67)], "bfloat16")
    (name,), (params, state) = params, trained(opt, params, grads, RESIDUAL)
    xo.save(tmp_path / "run", opt, params, state)
    like = {name: np.zeros((67, 70), "float32")}
    _, turned, moved = xo.load(tmp_path / "run", like=like, permute={name: (1, 0)})
    for slot in ("exp_avg", "exp_avg_sq"):
        found, expected = (values(x["slots"][name], slot) for x in (moved, state))
        np.testing.assert_allclose(found, expected.T, rtol=0, atol=1e-4)
    bits = params[name].astype("float32").view("int32") + 256 * state["residuals"][name].astype(
        "int32"
    )
    # A tie that would round to the other neighbour is moved a hair towards the stored weight.
    weight, exact = params[name].astype("float32"), bits.view("float32")
    is_tie = exact.astype(params[name].dtype) != params[name]
    exact = np.where(is_tie, weight + (exact - weight) * np.float32(1 - 2**-10), exact)
    np.testing.assert_array_equal(turned[name], exact.T)


def test_weights_to_evaluate_are_not_dithered():
    opt, (params, *grads) = xo.EMA(xo.Adam(0.01), decay=0.5), problem([(64, 64)], "bfloat16")
    (name,), (params, state) = params, trained(opt, params, grads, RESIDUAL)
    expected = state["slots"][name]["ema"].astype(bfloat16)
    np.testing.assert_array_equal(opt.eval_params(params, state)[name], expected)


@pytest.mark.parametrize("opt", [xo.Adam(), xo.Adagrad(initial_accumulator_value=0.25)], ids=repr)
def test_making_the_state_holds_no_float_copy(opt):
    w = np.ones((4096, 1024), bfloat16)
    tracemalloc.start()
    slots = opt.init(w, **RANDOM)["slots"][""]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * sum(x.nbytes for x in slots.values())
    assert "sum-int8" not in slots or set(values(slots, "sum").ravel()) == {0.25}


# What is refused


def test_wrong_options():
    w = np.ones(3, "float32")
    with pytest.raises(ValueError, match="True, False, 'int8' or 'stochastic', found 'kahan'"):
        xo.SGD().init(w, compensate="kahan")
    with pytest.raises(TypeError, match="or 'int8', found 'uint8'"):
        xo.SGD().init(w, state_dtype="uint8")
    with pytest.raises(ValueError, match="LBFGS keeps its history"):
        xo.LBFGS().init(w, **INT8)
    w = array_api_strict.ones(4096)
    with pytest.raises(AttributeError, match="array_api_strict has no way to take a float's bits"):
        xo.Adam().step(w, w, xo.Adam().init(w, **INT8))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda x: x.pop("exp_avg-scales"), ValueError, "no slot 'exp_avg-scales'"),
        (lambda x: x.update({"exp_avg-scales": np.zeros(3, "int8")}), ValueError, "has shape"),
        (lambda x: x.update({"exp_avg-int8": np.zeros(4096, "int16")}), TypeError, "expected int8"),
        (lambda x: x.update(exp_avg=x.pop("exp_avg-int8")), TypeError, "is int8, expected float32"),
    ],
)
def test_a_damaged_slot(damage, error, message):
    w = np.ones(4096, "float32")
    state = xo.Adam().init(w, **INT8)
    damage(state["slots"][""])
    before = copy.deepcopy(state)
    with pytest.raises(error, match=message):
        xo.Adam().step(w, w.copy(), state, inplace=True)
    np.testing.assert_equal(state, before)


def test_a_derivative_is_not_silently_cut():
    opt, w = xo.Adam(), jnp.ones(4096)
    with pytest.raises(ValueError, match="cannot be differentiated through 8-bit"):
        jax.grad(lambda g: opt.step(w, g, opt.init(w, **INT8))[0].sum())(w)
    w = torch.ones(4096, requires_grad=True)
    with pytest.raises(ValueError, match="cannot be differentiated through 8-bit"):
        opt.step(w, 2 * w, opt.init(w, **INT8))


# The linear grid


class Linear(xo.Rule):
    """Keeps an average of the gradient, and steps by what it reads back."""

    beta: xo.Scalar = 0.0
    slot_encodings = {"m": "linear"}  # noqa: RUF012

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        return m - param, {"m": self.beta * m + (1 - self.beta) * grad}


def read_back(opt, grad, steps=1, convert=np.asarray):
    w, grad = convert(np.zeros_like(grad)), convert(grad)
    state = opt.init(w, **INT8)
    for _ in range(steps):
        state = opt.step(w, grad, state)[1]
    assert {"m-linear", "m-grid"} == state["slots"][""].keys()
    return np.asarray(opt.step(w, grad, state)[0])


@pytest.mark.parametrize(("scale", "waste"), [(1e-30, 16), (1e-6, 1.25), (1, 1.25), (1e30, 16)])
def test_a_linear_slot_is_within_a_unit_of_its_blocks_127_on_every_path(scale, waste, monkeypatch):
    grad = (scale * np.random.default_rng(0).normal(size=(64, 64))).astype("float32")
    found = read_back(Linear(), grad)
    errors, sizes = (abs(x).reshape(-1, 16).max(axis=1) for x in (found - grad, grad))
    assert (errors <= waste * sizes / 127).all()
    for convert in (torch.from_numpy, jnp.asarray):
        assert np.mean(read_back(Linear(), grad, convert=convert) == found) > 0.999
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    np.testing.assert_array_equal(read_back(Linear(), grad), found)


def test_a_linear_slot_loses_no_small_element_on_average():
    grad = np.full((4096, 16), 2e-3, "float32")  # a quarter of a unit, and each step adds a tenth
    grad[:, 0] = 1
    found = read_back(Linear(beta=0.9), grad, steps=80)
    np.testing.assert_allclose([found[:, 0].mean(), found[:, 1:].mean()], [1, 2e-3], rtol=0.05)


def test_what_is_not_finite_spoils_only_its_own_element_of_a_linear_slot():
    grad = np.ones((64, 64), "float32")
    grad[0, :2] = np.inf, np.nan
    found = read_back(Linear(), grad)
    assert np.isnan(found[0, :2]).all()
    np.testing.assert_allclose(found.flat[2:], 1, rtol=0.01)


def test_a_stored_slot_keeps_its_encoding_and_converts_from_it():
    w, old, new = np.ones((64, 64), "float32"), xo.Muon(momentum_encoding="float"), xo.Muon()
    for maker, ending in ((old, "-int8"), (new, "-linear")):
        state = new.step(w, w, maker.init(w, **INT8))[1]
        assert f"momentum_buffer{ending}" in new.init(w, state=state)["slots"][""]
        wide = new.init(w, state=state, state_dtype="float32")["slots"][""]
        assert wide["momentum_buffer"].mean() == pytest.approx(0.05, rel=0.02)


def test_many_jax_parameters_step_in_bundles_as_each_does_alone():
    rng, opt = np.random.default_rng(0), xo.AdamW(0.1)
    draw = {f"w{i}": rng.normal(size=(3, 64, 64)).astype("float32") for i in range(16)}
    draw["bias"] = rng.normal(size=(3, 5)).astype("float32")

    def run(names):
        params = {name: jnp.array(draw[name][0]) for name in names}
        state = opt.init(params, **INT8)
        for step in (1, 2):
            grads = {name: jnp.array(draw[name][step]) for name in names}
            params, state = opt.step(params, grads, state, inplace=True)
        assert state["counts"].tolist() == [2] * len(names)
        return params

    together = run(list(draw))
    for name, alone in run(["w9", "bias"]).items():
        assert not np.array_equal(alone, draw[name][0])
        np.testing.assert_array_equal(together[name], alone)
