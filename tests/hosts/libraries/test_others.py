"""MLX, Paddle, ndonnx and a library that has no file, each used as its users would."""

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import ndonnx
import numpy as np
import paddle
import pytest
import sparse
from mlx.utils import tree_flatten, tree_map

import xpoptim as xo
from xpoptim.adapters import tensorlayer as tl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 4)).astype("float32")
Y = np.tanh(X @ RNG.normal(size=(4, 2))).astype("float32")


@pytest.mark.parametrize("opt", [xo.Clipped(xo.AdamW(0.1), 1.0), xo.Prodigy(d0=0.1)], ids=repr)
def test_a_compiled_mlx_step_follows_its_count(opt):
    w, expected = mx.array(X), X
    state, reference, step = opt.init(w), opt.init(X), mx.compile(opt.step)
    for _ in range(4):
        w, state = step(w, w * w, state)
        expected, reference = opt.step(expected, expected * expected, reference)
    np.testing.assert_allclose(np.array(w), expected, atol=1e-5)


def test_mlx_arrays_are_variables():
    w, scalar, optimizer = mx.ones(2), mx.array(1.0), tl.Momentum(0.25, 0.5)
    for _ in range(2):
        optimizer.apply_gradients([(mx.ones(2), w), (mx.array(1.0), scalar)])
    assert (w.tolist(), scalar.item()) == ([0.375] * 2, 0.375)


@pytest.mark.parametrize("habit", ["plain", "keeps old arrays", "edits", "reorders"])
def test_an_mlx_model_follows_mlxs_own_adam(habit):
    def trained(update):
        mx.random.seed(0)
        model, kept = mlx.nn.Sequential(mlx.nn.Linear(4, 4), mlx.nn.Linear(4, 4)), []
        gradient = mlx.nn.value_and_grad(model, lambda: (model(mx.array(X)) ** 2).mean())
        for step in range(5):
            update(model, gradient()[1], step)
            if habit == "keeps old arrays":
                kept.append(model.parameters())
            if habit == "edits":
                model.update(tree_map(lambda w: mx.clip(w, -0.25, 0.25), model.parameters()))
        return np.concatenate([np.ravel(w) for _, w in tree_flatten(model.parameters())])

    def apply(model, grads, step):
        lists = ([x for _, x in tree_flatten(tree)] for tree in (grads, model.parameters()))
        pairs = list(zip(*lists, strict=True))
        optimizer.apply_gradients(pairs[::-1] if habit == "reorders" and step % 2 else pairs)

    optimizer, own = tl.wrap(xo.Adam(0.05)), mlx.optimizers.Adam(0.05, bias_correction=True)
    expected = trained(lambda model, grads, step: own.update(model, grads))
    np.testing.assert_allclose(trained(apply), expected, atol=1e-5)


def test_an_mlx_array_that_may_or_may_not_be_new_is_refused():
    optimizer, weights = tl.Momentum(0.25, 0.5), [mx.zeros(1), mx.ones(1)]
    optimizer.apply_gradients([(mx.ones(1), w) for w in weights])
    weights = [weights[0] + 3]
    with pytest.raises(ValueError, match="cannot tell"):
        optimizer.apply_gradients([(mx.ones(1), weights[0])])
    assert (weights[0].item(), optimizer.iterations) == (2.75, 1)


def test_mx_compile_is_refused_before_anything_is_written():
    held, optimizer = [mx.zeros(1)], tl.Momentum(0.25, 0.5)
    step = mx.compile(lambda g: optimizer.apply_gradients([(g, held[0])]), held, held)
    with pytest.raises(TypeError, match="a trace by MLX"):
        step(mx.ones(1))
    assert optimizer.iterations == 0


def paddle_network():
    paddle.seed(0)
    layers = paddle.nn.Linear(4, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 2)
    return paddle.nn.Sequential(*layers)


def test_a_paddle_network_tracks_paddles_adamw():
    mine, theirs = paddle_network(), paddle_network()
    optimizer = tl.wrap(xo.AdamW(0.02))
    reference = paddle.optimizer.AdamW(0.02, parameters=theirs.parameters())

    def loss(net):
        return paddle.nn.functional.mse_loss(net(paddle.to_tensor(X)), paddle.to_tensor(Y))

    first = float(loss(mine))
    for _ in range(30):
        grads = optimizer.gradient(loss(mine), mine.parameters())
        optimizer.apply_gradients(zip(grads, mine.parameters(), strict=True))
        reference.clear_grad()
        loss(theirs).backward()
        reference.step()
    assert float(loss(mine)) < 0.2 * first
    for found, expected in zip(mine.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=2e-5)
    with pytest.raises(ValueError, match="swapped"):
        optimizer.apply_gradients(zip(mine.parameters(), grads, strict=True))


def test_a_paddle_parameters_own_rate_is_followed_and_its_regularizer_refused():
    def slow_network():
        net = paddle_network()
        net[2] = paddle.nn.Linear(8, 2, weight_attr=paddle.ParamAttr(learning_rate=0.1))
        return net

    mine, theirs = slow_network(), slow_network()
    optimizer = tl.wrap(xo.AdamW(0.02))
    reference = paddle.optimizer.AdamW(0.02, parameters=theirs.parameters())

    def step():
        grads = optimizer.gradient(mine(paddle.to_tensor(X)).square().mean(), mine.parameters())
        optimizer.apply_gradients(zip(grads, mine.parameters(), strict=True))

    for factor in (1.0, 1.0, 3.0, 3.0):
        for net in (mine, theirs):
            net[0].bias.optimize_attr = {"learning_rate": factor}
        step()
        reference.clear_grad()
        theirs(paddle.to_tensor(X)).square().mean().backward()
        reference.step()
    mine[0].bias.regularizer = paddle.regularizer.L2Decay(0.1)
    with pytest.raises(ValueError, match="regularizer"):
        step()
    for found, expected in zip(mine.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=2e-6)


def test_paddles_sparse_embedding():
    table, optimizer = paddle.nn.Embedding(3, 2, sparse=True), tl.wrap(xo.SGD(0.5))
    start = table.weight.numpy()
    grads = optimizer.gradient(table(paddle.to_tensor([1, 1])).sum(), [table.weight])
    optimizer.apply_gradients([(grads[0], table.weight)])
    np.testing.assert_allclose(table.weight.numpy(), start - [[0], [1], [0]], atol=1e-7)


def test_ndonnx_steps_arrays_that_have_values():
    opt, w = xo.Adam(0.5), ndonnx.asarray(np.ones(2, "float32"))
    new, state = opt.step(w, 3 * w, opt.init(w))
    assert new.unwrap_numpy().tolist() == pytest.approx([0.5, 0.5])
    assert int(state["step"]) == 1


def test_what_a_library_lacks_is_named():
    opt, w = xo.SOAP(), ndonnx.asarray(np.ones((2, 2), "float32"))
    with pytest.raises(AttributeError, match="ndonnx has no eigh"):
        opt.step(w, w, opt.init(w))


def test_a_library_with_no_file_steps_and_saves(tmp_path):
    opt, w = xo.SGD(0.5), sparse.COO.from_numpy(np.array([0, 2], "float32"))
    xo.save(tmp_path / "run", opt, *opt.step(w, w, opt.init(w)))
    assert xo.load(tmp_path / "run")[1][""].tolist() == [0, 1]
