"""What a user can see of an adapter's steps: their paths, and the gradients' norm."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from support import host, on

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim.adapters import keras as optimizers
from xpoptim.adapters import mindspore, mxnet, optax, tensorlayer, tvm

CLIPPED = xo.Clipped(xo.SGD(1.0), 2.5)


def rows(text):
    return [" ".join(line.partition(":")[0].split()) for line in text.splitlines()]


def test_explain_takes_a_torch_optimizer_with_or_without_its_parameters():
    w, b, other = (torch.ones(6, requires_grad=True) for _ in range(3))
    optimizer = optim.AdamW([("w", w), ("b", b.detach()[::2])])
    assert rows(xo.explain(optimizer)) == ["w AdamW fused", "b AdamW eager"]
    assert rows(xo.explain(optimizer, {"x": w, "y": other})) == ["x AdamW fused", "y - frozen"]
    assert not optimizer.state
    grouped = optim.wrap(xo.Groups({"w": xo.Lion()}, default=xo.SGD()), {"w": w, "b": b})
    assert rows(xo.explain(grouped)) == ["w Lion fused", "b SGD fused"]
    assert "step of its own" in xo.explain(optim.wrap(xo.LBFGS(), [w]))


@pytest.mark.parametrize(
    "make",
    [
        lambda w: tensorlayer.Adagrad(),
        lambda w: tensorlayer.wrap(xo.Adagrad()),
        lambda w: mindspore.Adagrad([w]),
        lambda w: mxnet.AdaGrad(),
        lambda w: mxnet.wrap(xo.Adagrad()),
        lambda w: tvm.wrap(xo.Adagrad()),
    ],
)
def test_explain_takes_the_optimizers_that_need_no_framework(make):
    w = np.ones(3)
    assert rows(xo.explain(make(w), {"w": w})) == ["w Adagrad fused"]


def test_explain_takes_optax_s_and_keras_s():
    for tx in optax.lion(0.1), optax.wrap(xo.Lion()):
        assert rows(xo.explain(tx, {"w": jnp.ones(3)})) == ["w Lion jit"]
        with pytest.raises(TypeError, match="needs the parameters"):
            xo.explain(tx)
    for optimizer in optimizers.Lion(), optimizers.wrap(xo.Lion()):
        variables = [keras.Variable(np.ones(3, "float32"), name="w")]
        assert rows(xo.explain(optimizer, variables)) == ["w Lion jit"]
        optimizer.build(variables)
        assert rows(xo.explain(optimizer)) == ["w Lion jit"]


def test_explain_refuses_a_framework_s_own():
    with pytest.raises(TypeError, match="of xpoptim or of an adapter, found"):
        xo.explain(torch.optim.SGD([torch.ones(1)]))


def test_a_clipped_torch_optimizer_shows_the_norm(path):
    params = [torch.zeros(1, requires_grad=True) for _ in range(3)]
    optimizer = optim.as_class(CLIPPED)([{"params": params[:1]}, {"params": params[1:]}])
    assert optimizer.grad_norm is None
    for scale in 1.0, 0.25:
        params[0].grad, params[1].grad = torch.tensor([[3.0], [4.0]]) * scale
        optimizer.step()
        assert optimizer.grad_norm == 5 * scale
    (plain := optim.SGD(params)).step()
    assert plain.grad_norm is None


def test_tensorlayer_s_and_mindspore_s_show_it():
    w, grad = np.zeros(2), np.array([3.0, 4.0])
    first, second = tensorlayer.wrap(CLIPPED), mindspore.wrap(CLIPPED, [w])
    first.apply_gradients([(grad, w)])
    second([2 * grad])
    assert (first.grad_norm, second.grad_norm) == (5, 10)


@pytest.mark.parametrize("inner", [xo.SGD(1.0), xo.LBFGS()], ids=["rule", "whole model"])
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_the_core_keeps_it_in_the_state(inner, backend, inplace, tmp_path):
    opt, w = xo.Clipped(inner, 2.5, keep_norm=True), on(backend, [0.0, 0.0], "float32")
    step = jax.jit(opt.step) if backend == "jax" and not inplace else opt.step
    options = {"inplace": True} if inplace else {}
    before = opt.init(w)
    w, state = step(w, on(backend, [3.0, 4.0], "float32"), before, **options)
    assert (host(state["grad_norm"]), type(state["grad_norm"])) == (5, type(w))
    assert inplace or host(before["grad_norm"]) == 0
    xo.save(tmp_path / "run", opt, w, state)
    assert xo.load(tmp_path / "run")[2]["grad_norm"] == 5


@pytest.mark.parametrize("wrapper", [xo.EMA, xo.Guarded, lambda x: xo.Guarded(xo.Monitored(x))])
def test_a_wrapper_passes_on_the_kept_norm(wrapper, tmp_path):
    opt, w = wrapper(CLIPPED.replace(keep_norm=True)), {"w": np.zeros(2)}
    before = opt.init(w)
    assert before["grad_norm"] == 0
    w, state = opt.step(w, {"w": np.array([3.0, 4.0])}, before)
    xo.save(tmp_path / "run", opt, w, state)
    assert xo.load(tmp_path / "run", rename={"w": "v"})[2]["grad_norm"] == 5


@pytest.mark.parametrize(
    ("backend", "limit", "scale"),
    [("numpy", 2.5, 1.0), ("numpy", None, 2.0**70), ("torch", 2.5, 2.0**-80), ("jax", 2.5, 1.0)],
)
def test_the_kept_norm_inside_accumulate_is_that_of_the_mean(backend, limit, scale):
    opt = xo.Guarded(xo.Accumulate(xo.Clipped(xo.SGD(1.0), limit, keep_norm=True), 2))
    w = on(backend, [0.0, 0.0], "float32")
    state, step, norms = opt.init(w), jax.jit(opt.step) if backend == "jax" else opt.step, []
    for grad in [[6 * scale, 0], [0, 8 * scale]] * 2:
        w, state = step(w, on(backend, grad, "float32"), state)
        norms.append(host(state["grad_norm"]) / scale)
    assert norms == [0, 5, 0, 5]


@pytest.mark.parametrize("compile_", [lambda step: step, jax.jit], ids=["bare", "jit"])
def test_the_kept_norm_inside_accumulate_is_zero_after_a_skip(compile_):
    opt, w = xo.Guarded(xo.Accumulate(CLIPPED.replace(keep_norm=True), 1)), jnp.zeros(2)
    state, step, norms = opt.init(w), compile_(opt.step), []
    for grad in [[3.0, 4.0], [np.nan, 1.0], [6.0, 8.0]]:
        w, state = step(w, jnp.array(grad), state)
        norms.append(float(state["grad_norm"]))
    assert norms == [5, 0, 10]


def test_the_norm_inside_accumulate_is_zero_where_a_scaler_skips(monkeypatch):
    w, norms = torch.zeros(2, requires_grad=True), []
    optimizer, scaler = optim.wrap(xo.Accumulate(CLIPPED, 1), [w]), torch.GradScaler("cpu")
    monkeypatch.setattr(type(optimizer), "_takes_loss_scale", lambda _: True)  # as on a GPU
    for grad in [[3.0, 4.0], [np.inf, 1.0], [6.0, 8.0]]:
        optimizer.zero_grad()
        scaler.scale(w @ torch.tensor(grad)).backward()
        scaler.step(optimizer)
        scaler.update()
        norms.append(float(optimizer.grad_norm))
    assert norms == [5, 0, 10]


def test_torch_shows_the_norm_inside_accumulate():
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer = optim.wrap(xo.Accumulate(CLIPPED, 1), [{"params": [x]} for x in params])
    params[0].grad, params[1].grad = torch.tensor([[3.0], [4.0]])
    optimizer.step()
    assert optimizer.grad_norm == 5


@pytest.mark.parametrize("around", [lambda x: xo.Groups({"*": x}), lambda x: xo.Clipped(x, 1.0)])
def test_a_norm_that_cannot_be_kept_is_refused(around):
    with pytest.raises(ValueError, match="keep_norm needs the one norm"):
        around(CLIPPED.replace(keep_norm=True)).init(np.ones(2))


def test_a_storage_option_of_explain_shows_in_the_bytes_or_is_refused():
    w = np.ones((64, 64), "float16")
    # Two slots of a byte, with one more for each 16 elements, and a float32 residual.
    assert xo.explain(xo.Adam(), w, state_dtype="int8").endswith(" 25,088 bytes of state")
    assert xo.explain(xo.SGD(), w, compensate=True).endswith(" 16,384 bytes of state")
    for arguments in (tensorlayer.Adam(), w), (xo.Adam(), w, w), (xo.LBFGS(), w):
        with pytest.raises(TypeError, match=r"state_dtype and compensate|cannot count"):
            xo.explain(*arguments, state_dtype="int8")


def test_save_names_the_way_for_an_adapter_s_optimizer(tmp_path):
    optimizer = optim.AdamW((model := torch.nn.Linear(1, 1)).parameters())
    with pytest.raises(TypeError, match=r"adapters\.torch\.AdamW.* \*adopt\(model, optimizer\)"):
        xo.save(tmp_path / "run", optimizer, model, optimizer.state_dict())
