"""Rules that call the array library, against plain NumPy on the same formula."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo
from xpoptim._targets.staged import runner as staged
from xpoptim.adapters import torch as optim


def polar(xp, g):
    u, _, vh = xp.linalg.svd(g, full_matrices=False)
    return u @ vh


def whitened(xp, g):
    values, vectors = xp.linalg.eigh(g @ g.T + xp.eye(g.shape[0]))
    return (vectors / xp.sqrt(values)) @ vectors.mT @ g


def projected(xp, g):
    q = xp.linalg.qr(g[:, :2] + 3)[0]
    return q @ (q.T @ g)


def turned(xp, g):
    flat = xp.reshape(xp.moveaxis(g[None, ...], 2, 0), (-1,))
    return xp.reshape(xp.concat([flat[1:], flat[:1]]), g.shape) + xp.flip(g, axis=0)


def ranked(xp, g):
    by_row = xp.take_along_axis(g, xp.argsort(g, axis=1), axis=1)
    return by_row + xp.take(g, xp.argsort(xp.sum(g, axis=1)), axis=0)


def masked(xp, g):
    gram = g @ g.T
    return xp.where(g > 0, xp.where(gram > 1, gram, 0.5) @ g, xp.max(gram))


FORMULAS = {
    "product": lambda xp, g, s, t: s * g + t * ((g @ g.T) @ (g / xp.linalg.vector_norm(g))),
    "between": lambda xp, g, s, t: xp.tanh((g @ g.T) @ g / xp.max(g * g) + s) @ (g.T @ g),
    "norms": lambda xp, g, s, t: g / xp.linalg.vector_norm(g @ g.T) / xp.mean(g.T @ g * s),
    "vectors": lambda xp, g, s, t: (g @ g[0])[:, None] * (g[:, -1] @ g) + g[0] @ g[0],
    "diagonal": lambda xp, g, s, t: g * xp.linalg.diagonal(g.T @ g) * xp.stack([s, t])[1],
    **{
        f.__name__: lambda xp, g, s, t, f=f: f(xp, g)
        for f in (polar, whitened, projected, turned, ranked, masked)
    },
}
SHAPES = [(3, 3), (3, 3), (3, 5), (4, 3), (4, 3), (4, 3)]


class Formula(xo.Rule):
    name: str
    s: xo.Scalar = 0.3

    def update(self, xp, param, grad, t):
        return FORMULAS[self.name](xp, grad, self.s, t), {}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("backend", "fuse"), [("numpy", "1"), ("torch", "1"), ("torch", "foreach")]
)
def test_functions(name, backend, fuse, inplace, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    rng, opt = np.random.default_rng(0), Formula(name=name)
    start, grads = ([rng.normal(size=shape) for shape in SHAPES] for _ in range(2))
    params = on(backend, start)
    assert xo.explain(opt, params).count("staged") == len(SHAPES)
    found = opt.step(params, on(backend, grads), opt.init(params), inplace=inplace)[0]
    for new, old, grad in zip(host(found), start, grads, strict=True):
        expected = FORMULAS[name](np, grad, np.float64(0.3), np.float64(1))
        np.testing.assert_allclose(new - old, expected, rtol=1e-11, atol=1e-12)


class Swaps(xo.Rule):
    """Its results are views of slots that the same step overwrites."""

    def slots(self, xp, param):
        return {"a": param.T, "b": 2 * param.T, "gram": xp.eye(param.shape[0])}

    def update(self, xp, param, grad, t, a, b, gram):
        return t * a.T, {"a": b, "b": a, "gram": gram + grad @ grad.T}


@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (1, 3)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("copies", [1, 3])
def test_slots_of_any_shape_and_order(shape, order, copies, inplace):
    start = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    opt, params = Swaps(), [np.array(start, order=order) for _ in range(copies)]
    state = opt.init(params)
    for skipped in (None, start):  # so the last parameter's count lags
        grads = [*[start] * (copies - 1), skipped]
        params, state = opt.step(params, grads, state, inplace=inplace)
    assert "staged" in xo.explain(opt, params)
    expected = [*[(1 + 1 + 2 * 2) * start] * (copies - 1), 2 * start]
    np.testing.assert_equal(params, expected)
    assert params[0].flags.f_contiguous or order == "C"
    last = {"a": 2 * start.T, "b": start.T, "gram": np.eye(shape[0]) + start @ start.T}
    np.testing.assert_equal(state["slots"][str(copies - 1)], last)


@pytest.mark.parametrize(("room", "calls"), [(1 << 18, 2), (24, 3)])
def test_equal_shapes_share_a_call_within_a_bound(room, calls, monkeypatch):
    seen, svd = [], torch.linalg.svd
    monkeypatch.setitem(staged.STACK_ELEMENTS, True, room)
    counting = lambda x, **options: seen.append(len(x)) or svd(x, **options)  # noqa: E731
    monkeypatch.setattr("array_api_compat.torch.linalg.svd", counting)
    params = {f"{room}.{i}": torch.ones(shape) for i, shape in enumerate([*SHAPES[3:], (2, 2)])}
    Formula(name="polar").step(params, params, Formula(name="polar").init(params))
    assert (len(seen), sum(seen)) == (calls, 4)


def test_nothing_is_written_if_a_decomposition_fails():
    params, opt = [np.ones((2, 2)), np.ones((2, 3))], Formula(name="polar")
    with pytest.raises(np.linalg.LinAlgError):
        opt.step(params, [np.eye(2), np.full((2, 3), np.nan)], opt.init(params), inplace=True)
    assert all((x == 1).all() for x in params)


@pytest.mark.parametrize("opt", [xo.Muon(), xo.SOAP(), xo.Shampoo(merge_dims=False)], ids=repr)
def test_scratch_does_not_grow_with_the_depth(opt, monkeypatch):
    monkeypatch.setitem(staged.STACK_ELEMENTS, True, 1 << 15)
    grad, peaks = np.random.default_rng(0).normal(size=(64, 512)), []
    for layers in (4, 16):
        params = {f"{opt}.{i}": np.zeros_like(grad) for i in range(layers)}
        grads, state = dict.fromkeys(params, grad), opt.init(params)
        for _ in range(2):
            opt.step(params, grads, state, inplace=True)
        tracemalloc.start()
        opt.step(params, grads, state, inplace=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert all(x.any() and (x == params[f"{opt}.0"]).all() for x in params.values())
    assert peaks[1] - peaks[0] < grad.nbytes


def test_after_a_late_failure_each_parameter_is_wholly_stepped_or_untouched(monkeypatch):
    monkeypatch.setitem(staged.STACK_ELEMENTS, True, 4)
    params = {name: torch.zeros(2, 2) for name in ("first", "second", "bad", "after", "plain")}
    opt = xo.EMA(xo.Groups({"plain": xo.SGD(1.0)}, default=Formula(name="polar")))
    optimizer = optim.wrap(opt, params)
    for x in params.values():
        x.grad = torch.eye(2)
    optimizer.step()
    before = {name: optimizer.state[x]["ema"].clone() for name, x in params.items()}
    params["bad"].grad[0, 0] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError, match="left 'bad', 'after' untouched") as caught:
        optimizer.step()
    assert caught.value.untouched == ["bad", "after"]
    for name, x in params.items():
        steps, entry = 1 if name in caught.value.untouched else 2, optimizer.state[x]
        assert (entry["step"], abs(x[0, 0])) == (steps, steps)
        assert torch.equal(entry["ema"], before[name]) == (steps == 1)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_write_through_a_view_never_reaches_an_argument(backend):
    class Sneaks(xo.Rule):
        def update(self, xp, param, grad, t):
            change = 1 * grad
            view = change.T
            view *= 2
            return change, {}

    w = on(backend, np.ones((2, 2)))
    assert host(Sneaks().step(w, w, Sneaks().init(w))[0]).tolist() == [[3, 3], [3, 3]]
