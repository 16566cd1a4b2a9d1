"""Complex parameters: as pairs of reals, like torch, or by their modulus, like optax."""

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
from live import named_optax, native_optax, optax_options, run_optax
from support import RULES, host

import xpoptim as xo
import xpoptim.adapters.optax as optax_adapter
import xpoptim.adapters.torch as optim

LIBRARIES = {
    "numpy": np.array,
    "torch": torch.tensor,
    "jax": jnp.array,
    "strict": array_api_strict.asarray,
}
NO_MODULUS = ["adadelta", "adan", "adopt", "prodigy", "rprop", "sm3"]
BY_AXES = ["Adafactor", "CAME", "Muon", "NorMuon", "SM3", "SOAP", "Shampoo"]


def drawn(seed):
    """Return weights or gradients. One of the three is real."""
    rng = np.random.default_rng(seed)
    w, v = rng.normal(size=(2, 5, 4)) + 1j * rng.normal(size=(2, 5, 4))
    return {"w": w, "v": v.T[:, :3], "b": rng.normal(size=7)}


START, *GRADS = map(drawn, range(9))


def trained(opt, library="numpy", inplace=False, start=START, grads=GRADS):
    def converted(tree):
        return {name: LIBRARIES[library](x.copy(order="K")) for name, x in tree.items()}

    params = given = converted(start)
    state = opt.init(params)
    for grad in grads:
        params, state = opt.step(params, converted(grad), state, inplace=inplace)
    assert (params["w"] is given["w"]) == (inplace and library != "jax")
    return params, state


def assert_close(found, expected, tolerance=1e-9):
    for name, x in expected.items():
        values = np.asarray(found[name].detach() if torch.is_tensor(found[name]) else found[name])
        assert values.dtype == np.asarray(x).dtype
        np.testing.assert_allclose(values - START[name], x - START[name], tolerance, 1e-13)


def by_torch(kind, **options):
    params = {name: torch.tensor(x, requires_grad=True) for name, x in START.items()}
    optimizer = kind(list(params.values()), **options)
    for grad in GRADS:
        for name, param in params.items():
            param.grad = torch.tensor(grad[name])
        optimizer.step()
    return {name: x.detach().numpy() for name, x in params.items()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_torch_s_numbers(library, inplace, x64):
    options = {"lr": 0.1, "amsgrad": True}
    found = trained(xo.like.torch.AdamW(**options), library, inplace)[0]
    assert_close(found, by_torch(torch.optim.AdamW, **options))


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_a_rule_takes_the_parts_as_any_two_numbers_or_refuses(kind):
    def flat(tree):
        return {name: np.ascontiguousarray(x).view(float).ravel() for name, x in tree.items()}

    if kind.__name__ in BY_AXES:
        with pytest.raises(TypeError, match=f"'w' is complex, but {kind.__name__} has no meaning"):
            kind().init(START)
        return
    expected = trained(kind(), start=flat(START), grads=list(map(flat, GRADS)))[0]
    for name, x in flat(trained(kind())[0]).items():
        np.testing.assert_allclose(x, expected[name], 1e-12)


@pytest.mark.parametrize("name", sorted({*xo.like.optax.__all__} - {*NO_MODULUS}))
def test_the_optax_dialect_and_adapter_give_optax_s_numbers(name, x64):
    arguments = optax_options(name) | ({"dtype_momentum": complex} if name == "adafactor" else {})
    tolerance = 1e-6 if name == "adafactor" else 1e-9  # optax has its decay rate in float32
    expected, state = run_optax(native_optax(name)(**arguments), START, GRADS)
    assert_close(trained(getattr(xo.like.optax, name)(**arguments))[0], expected, tolerance)
    found, ours = run_optax(named_optax(name)(**arguments), START, GRADS)
    assert_close(found, expected, tolerance)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(state), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, tolerance, 1e-13)


@pytest.mark.parametrize("name", NO_MODULUS)
def test_an_optax_optimizer_with_no_meaning_for_them_refuses_at_init(name):
    for opt in getattr(xo.like.optax, name)(0.1), named_optax(name)(0.1):
        with pytest.raises((TypeError, ValueError), match=r"is complex, but|not support complex"):
            opt.init(START)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_real_dtype_for_a_complex_slot_warns_and_steps_as_in_optax(dtype, x64):
    runs = []
    for adam in optax_adapter.adam, native_optax("adam"):
        with pytest.warns((DeprecationWarning, np.exceptions.ComplexWarning), match="omplex"):
            runs.append(run_optax(adam(0.1, mu_dtype=dtype), START, GRADS))
    (found, state), (expected, _) = runs
    assert state[0].mu["w"].dtype == dtype
    for name, x in expected.items():
        assert abs(found[name] - x).max() < 4 * jnp.finfo(dtype).eps * abs(x - START[name]).max()


def test_the_modulus_holds_in_every_host_and_inside_wrappers(x64):
    opt = xo.Clipped(xo.EMA(xo.like.optax.adam(0.1)), 1e6)
    expected = run_optax(native_optax("adam")(0.1), START, GRADS)[0]
    assert_close(trained(opt, "torch", inplace=True)[0], expected)
    assert_close(by_torch(optim.as_class(opt)), expected)
    assert_close(run_optax(optax_adapter.wrap(opt), START, GRADS)[0], expected)


def test_the_average_is_complex():
    opt, z = xo.EMA(xo.SGD(1.0), decay=0.75, debias=False), np.zeros((), "complex64")
    state = opt.init(z)
    for _ in range(2):
        z, state = opt.step(z, np.array(4 + 8j, "complex64"), state)
    assert (z, opt.eval_params(z, state)) == (-8 - 16j, -5 - 10j)


@pytest.mark.parametrize("library", LIBRARIES)
def test_clipping_takes_the_modulus(library):
    grads = [LIBRARIES[library](np.array(x, "complex64")) for x in ([3j], [2.4 + 3.2j])]
    clipped, norm = xo.clip_by_global_norm(grads, 2.5)
    np.testing.assert_allclose([complex(x[0]) for x in clipped], [1.5j, 1.2 + 1.6j], 1e-6)
    assert host(norm) == pytest.approx(5.0)
    assert xo.all_finite(grads)
    assert not xo.all_finite([LIBRARIES[library](np.array([complex(0, np.inf)], "complex64"))])


def test_a_step_is_fused_takes_rows_and_reaches_a_conjugated_view():
    opt, z = xo.SGD(0.5), np.ones((3, 1), complex)
    assert "fused" in xo.explain(opt, z)
    opt.step(z, xo.RowSparse([2, 2], np.full((2, 1), 1j)), opt.init(z), inplace=True)
    assert z.ravel().tolist() == [1, 1, 1 - 1j]
    z = torch.tensor([1j]).conj()
    opt.step(z, torch.tensor([2 + 2j]), opt.init(z), inplace=True)
    assert z.tolist() == [-1 - 2j]


def test_a_real_gradient_is_refused():
    opt = xo.SGD()
    with pytest.raises(TypeError, match="gradient of parameter 'w' is float64, expected complex"):
        opt.step(START, GRADS[0] | {"w": np.ones((5, 4, 2))}, opt.init(START))


@pytest.mark.parametrize("opt", [xo.Adam(0.1), xo.like.optax.adam(0.1)], ids=["pairs", "modulus"])
def test_a_run_moves_through_a_file(opt, tmp_path):
    xo.save(path := tmp_path / "run", opt, *trained(opt, grads=GRADS[:-1]))
    assert safetensors.numpy.load_file(path)["params/w"].shape == (5, 4, 2)
    opt, params, state = xo.load(path, like={n: torch.tensor(x) for n, x in START.items()})
    params = opt.step(params, {n: torch.tensor(x) for n, x in GRADS[-1].items()}, state)[0]
    assert_close(params, trained(opt)[0])


def test_a_torch_run_is_adopted():
    model = torch.nn.ParameterDict({name: torch.tensor(x) for name, x in START.items()})
    native = torch.optim.Adam(model.parameters(), 0.1)
    for grads in GRADS[:2]:
        for name, param in model.items():
            param.grad = torch.tensor(grads[name])
        native.step()
    opt, params, state = optim.adopt(model, native)
    for grads in GRADS[2:]:
        grads = {name: torch.tensor(x) for name, x in grads.items()}
        params, state = opt.step(params, grads, state, inplace=True)
    assert_close({n: x.detach() for n, x in params.items()}, by_torch(torch.optim.Adam, lr=0.1))
