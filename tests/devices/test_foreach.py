"""The lowering for torch's other devices, forced on CPU tensors and counted on meta tensors."""

import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from devices.lowerings import (
    BUILT_IN,
    OPERATIONS,
    RULES,
    TOLERANCES,
    assert_norms_span_the_range,
    assert_same_moves,
    problem,
    run,
)
from support import host, on
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xpoptim as xo
from xpoptim._backends.torch import TORCH
from xpoptim._engine import plan
from xpoptim._targets import foreach


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "foreach")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(foreach, "BATCH_ELEMENTS", 40)
    plan.forget()
    yield
    plan.forget()


def check(opt, monkeypatch, dtype="float64", inplace=True, put=None, data=None):
    start, grads = data or problem(opt)
    put = put or partial(on, "torch", dtype=dtype)
    paths = xo.explain(opt, {name: put(x) for name, x in start.items()}, inplace=inplace)
    assert paths.count("foreach: ") == len(start), paths
    found = run(opt, start, grads, put, host, inplace)
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    assert_same_moves(found, run(opt, start, grads, put, host), TOLERANCES[dtype])


@pytest.mark.parametrize("name", RULES)
def test_rule_matches_eager(name, inplace, monkeypatch):
    check(RULES[name], monkeypatch, inplace=inplace)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB", "Rprop", "Extremes", "Shuffle"])
def test_narrow_dtypes_match_eager(name, dtype, monkeypatch):
    check(RULES[name], monkeypatch, dtype)


@pytest.mark.parametrize("op", OPERATIONS)
def test_operation_matches_eager(op, monkeypatch):
    check(OPERATIONS[op], monkeypatch, data=problem(OPERATIONS[op], steps=3))


class Tangle(xo.Rule):
    """Random arithmetic whose values are shared at random, to try the reuse of memory."""

    lr: xo.Scalar = 0.3
    draws: tuple = ()

    def slots(self, xp, param):
        return {name: xp.full_like(param, 0.5) for name in "abc"}

    def update(self, xp, param, grad, t, **slots):
        draws, values = list(self.draws), [param, grad, *slots.values()]

        def choose(items):
            return items[draws.pop() % len(items)]

        forms = [
            lambda x, y: x + y,
            lambda x, y: x - y,
            lambda x, y: x * y,
            lambda x, y: x / (1 + y * y),
            lambda x, y: -x,
            lambda x, y: self.lr * x,
            lambda x, y: xp.where(t > 1, x, y),
            lambda x, y: xp.tanh(x) * xp.tanh(xp.sum(x * y)),
        ]
        for _ in range(10):
            values.append(choose(forms)(choose(values[-3:] + values), choose(values)))
        return 0.1 * grad + choose(values[-3:]), {name: choose(values) for name in slots}


def test_random_rules_match_eager(monkeypatch):
    start, grads = problem(None, steps=2)
    data = {"w": start["w"]}, [{"w": grad["w"]} for grad in grads]
    for seed in range(60):
        monkeypatch.setenv("XPOPTIM_FUSE", "foreach")
        draws = tuple(random.Random(seed).choices(range(1 << 20), k=34))
        check(Tangle(draws=draws), monkeypatch, data=data)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB", "Extremes"])
def test_batches_do_not_change_the_result(name, small_batches, monkeypatch):
    check(RULES[name], monkeypatch)


@pytest.mark.parametrize("name", ["AdamW", "Rprop", "LAMB"])
def test_any_strides(name, inplace, monkeypatch):
    def put(x):
        spaced = torch.zeros(*reversed(np.shape(x)), 2, dtype=torch.float64)[..., 0]
        return spaced.permute(tuple(reversed(range(np.ndim(x))))).copy_(on("torch", x))

    check(RULES[name], monkeypatch, inplace=inplace, put=put)


def test_matches_torch_adamw():
    start, grads = problem(None)
    found = run(xo.AdamW(0.01), start, grads, partial(on, "torch"), host)
    params = on("torch", start)
    peer = torch.optim.AdamW(params.values(), 0.01, foreach=True)
    for grad in grads:
        for name, param in params.items():
            param.grad = on("torch", grad[name])
        peer.step()
    expected = {name: host(param) - start[name] for name, param in params.items()}
    assert_same_moves({name: found[name, ""] for name in start}, expected, 1e-11)


@pytest.mark.parametrize("name", RULES)
def test_nan_and_infinity_spread_as_in_eager(name, monkeypatch):
    start = {"w": np.ones(5), "nan": np.ones(2), "inf": np.ones(2)}
    grad = {"w": np.arange(5.0), "nan": np.array([1, np.nan]), "inf": np.array([-np.inf, 1])}
    moves = partial(run, RULES[name], start, [grad, grad], partial(on, "torch"), host)
    found = moves()
    monkeypatch.setenv("XPOPTIM_FUSE", "0")
    for key, expected in moves().items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-10, err_msg=str(key))


def test_scalar_beyond_float32_is_infinite():
    opt, w = xo.SGD(1e300), torch.zeros(2)
    opt.step(w, torch.tensor([1.0, -1.0]), opt.init(w), inplace=True)
    assert w.tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB", "Shuffle"])
def test_only_an_inplace_step_writes_and_never_to_gradients(name, inplace):
    opt, w, grad = RULES[name], torch.ones(3), torch.tensor([1.0, -2.0, 3.0])
    state = opt.init(w)
    inputs = [grad, w, *state["slots"][""].values()]
    before = [(x.clone(), x._version) for x in inputs]
    new, _ = opt.step(w, grad, state, inplace=inplace)
    for x, (old, version) in list(zip(inputs, before, strict=True))[: 1 if inplace else None]:
        assert torch.equal(x, old)
        assert x._version == version
    assert (new is w) == inplace == (w._version > before[1][1])
    assert not new.is_inference()
    assert new._base is None


def test_parameters_and_inference_tensors_are_written():
    with torch.inference_mode():
        frozen = torch.ones(2)
    opt, params = xo.SGD(0.5), [torch.nn.Parameter(torch.ones(2)), frozen]
    opt.step(params, [torch.ones(2), torch.ones(2)], opt.init(params), inplace=True)
    assert [x.tolist() for x in params] == [[0.5, 0.5]] * 2
    assert params[0].is_leaf


def test_numpy_arrays_keep_their_kernel():
    assert "fused: " in xo.explain(xo.Adam(), np.ones(3))


class Watch(TorchDispatchMode):
    """Lists the operations on meta tensors, and finds the most new elements alive at once."""

    def __init__(self):
        super().__init__()
        self.operations, self.peak, self._alive = [], 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(getattr(x, "is_meta", False) for x in tree_leaves((args, result))):
            self.operations.append(function.name())
            if not function.is_view and not function._schema.is_mutable:
                self._alive += map(weakref.ref, tree_leaves(result))
            self.peak = max(self.peak, sum(x().numel() for x in self._alive if x() is not None))
        return result


def watched(opt, copies, dtype=torch.float32, shapes=((8,), (3,))):
    """Take a first step on meta tensors, which have no values: any host read would raise."""
    params, grads = (
        [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes * copies]
        for _ in range(2)
    )
    state = opt.init(params)
    with Watch() as watch:
        opt.step(params, grads, state, inplace=True)
    assert int(state["step"]) == 1
    return watch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BUILT_IN)
def test_operations_do_not_grow_with_the_tensors(name, dtype, monkeypatch):
    monkeypatch.delenv("XPOPTIM_FUSE")
    few, many = (watched(BUILT_IN[name], copies, dtype).operations for copies in (2, 5))
    assert few == many
    assert any("_foreach_" in operation for operation in few)


def test_adamw_takes_ten_operations_whatever_the_shapes():
    shapes = tuple((n, n + 1) for n in range(1, 9))
    assert len(watched(xo.AdamW(), 1, shapes=shapes).operations) == 10  # three keep g² finite


def test_adamw_holds_one_temporary_of_one_batch(small_batches):
    assert watched(xo.AdamW(), 12, shapes=((10,),)).peak == foreach.BATCH_ELEMENTS


def test_global_norm_is_batched():
    def norms(copies):
        dtypes = [torch.float32, torch.bfloat16] * copies
        with Watch() as watch:
            _, norm = xo.clip_by_global_norm(
                [torch.ones(3, dtype=d, device="meta") for d in dtypes], 1
            )
        assert (norm.shape, norm.dtype) == ((), torch.float32)
        return [name for name in watch.operations if "norm" in name or "sum" in name]

    assert norms(2) == norms(5)


def test_devices_and_dtypes_mix():
    opt = xo.SGD(0.5)
    params = [torch.ones(2), torch.ones(2, device="meta"), torch.ones(2, dtype=torch.float64)]
    new, _ = opt.step(params, [torch.ones_like(x) for x in params], opt.init(params))
    assert [(x.device, x.dtype) for x in new] == [(x.device, x.dtype) for x in params]
    assert new[0].tolist() == new[2].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("dtype", "widest"), [("float64", "float64"), ("float32", "float64"), ("float32", "float32")]
)
def test_norms_span_the_range_even_without_float64(dtype, widest, monkeypatch, small_batches):
    monkeypatch.setattr(TORCH, "widest_float", lambda x: getattr(torch, widest))
    assert_norms_span_the_range(partial(on, "torch", dtype=dtype), host, dtype)


def test_addresses_that_are_only_handles(monkeypatch):
    """On a Mac's GPU, `data_ptr` is that of a small object, and so spans seem to overlap."""

    def handles(arrays, real=TORCH.addresses):
        if arrays[0].dtype == torch.int32:
            return real(arrays)
        return [(1 << 45) + 64 * i for i in range(len(arrays))]

    opt, base = xo.SGD(0.5), torch.ones(900)
    apart, overlapping = [base[:400], base[400:800]], [base[:401], base[400:800]]
    runs = [(x, list(map(torch.ones_like, x)), opt.init(x)) for x in (apart, overlapping)]
    monkeypatch.setattr(TORCH, "addresses", handles)
    opt.step(*runs[0], inplace=True)
    with pytest.raises(ValueError, match="share memory"):
        opt.step(*runs[1], inplace=True)
    assert base.tolist() == [0.5] * 800 + [1] * 100


@pytest.mark.parametrize("count", [2, 100])
def test_addresses_beyond_2_to_the_63(count, monkeypatch, inplace):
    def high(arrays):
        return [x.data_ptr() | (0xFF << 56) * x.is_floating_point() for x in arrays]

    opt, params = xo.SGD(0.5), [torch.ones(4) for _ in range(count)]
    monkeypatch.setattr(TORCH, "addresses", high)
    new = opt.step(params, [torch.ones(4)] * count, opt.init(params), inplace=inplace)[0]
    assert torch.cat(new).tolist() == [0.5] * 4 * count


@pytest.mark.parametrize("opt", [xo.Lion(beta2=0.5), xo.Adam(beta1=0.6)], ids=repr)
def test_an_average_of_the_largest_gradients_stays_finite(opt):
    params = [torch.ones(2)]
    state = opt.init(params)
    for grad in (3e38, 3e38, -3e38):
        opt.step(params, [torch.full((2,), grad)], state, inplace=True)
    assert state["slots"]["0"]["exp_avg"].isfinite().all()
