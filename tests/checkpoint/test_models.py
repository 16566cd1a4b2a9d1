"""Whole models between frameworks. The right answer is what each framework's own layers compute."""

import copy

import equinox
import jax
import keras
import numpy as np
import optax
import pytest
import torch
from checkpoint import twins
from flax import linen, nnx
from torch import nn

import xpoptim as xo
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import optax as in_optax
from xpoptim.adapters import torch as in_torch

RNG = np.random.default_rng(0)
TARGETS = RNG.normal(size=(16, twins.CLASSES)).astype("float32")
IMAGES = RNG.normal(1, 2, size=(16, 6, 6, 3)).astype("float32")
TEXTS = RNG.integers(twins.TOKENS, size=(16, twins.LENGTH), dtype="int32")
CONV_NET = twins.TorchConvNet, twins.FlaxConvNet, twins.keras_conv_net, IMAGES
TRANSFORMER = twins.TorchTransformer, twins.FlaxTransformer, twins.KerasTransformer, TEXTS
STEPS, FLATTENED = 3, {"hidden": (4, 2, 3)}

# The bias of the keys has no gradient but rounding, of which a tiny eps would make whole steps.
ADAMW, ADAFACTOR = xo.AdamW(0.01, eps=1e-4), xo.Adafactor(0.05, eps1=1e-4)
MUON = xo.Muon(0.02)


def train_torch(model, optimizer, x, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.from_numpy(x)) - torch.from_numpy(TARGETS)).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    return torch.cat([x.detach().ravel() for x in model.parameters()])


@pytest.mark.parametrize(
    ("models", "choose"),
    [
        (CONV_NET, lambda model: ADAMW),
        (CONV_NET, lambda model: ADAFACTOR),
        (CONV_NET, lambda model: xo.for_model(model, MUON, rest=ADAMW)),
        (TRANSFORMER, lambda model: ADAMW),
        (TRANSFORMER, lambda model: xo.for_model(model, ADAFACTOR)),
        (TRANSFORMER, lambda model: xo.for_model(model, MUON, rest=ADAMW)),
    ],
    ids=[f"{x} {y}" for x in ("conv", "transformer") for y in ("AdamW", "Adafactor", "Muon")],
)
def test_a_run_goes_from_torch_to_flax_to_keras_and_back(file, models, choose):
    make_torch, make_flax, make_keras, x = models
    torch.manual_seed(0)
    model = make_torch()
    start, optimizer = weights(model), in_torch.wrap(choose(model), model)
    train_torch(model, optimizer, x)
    xo.save(file, *in_torch.adopt(model, optimizer))
    unbroken = weights(train_torch(model, optimizer, x, 3 * STEPS))

    model = make_flax()
    opt, params, state = xo.load(file, like=model, flattened=FLATTENED)
    nnx.update(model, params)
    optimizer = nnx.Optimizer(model, in_optax.wrap(opt, state=state), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(
            model, nnx.grad(lambda m: optax.squared_error(m(x), TARGETS).mean())(model)
        )

    for _ in range(STEPS):
        step(model, optimizer)
    opt, _, state = in_optax.adopt(opt, nnx.state(model, nnx.Param), optimizer.opt_state)
    xo.save(file, opt, model, state)

    model = make_keras()
    opt, params, state = xo.load(file, like=model)
    model.set_weights(list(params.values()))
    model.compile(in_keras.wrap(opt, state=state), "mse")
    model.fit(x, TARGETS, epochs=STEPS, shuffle=False, verbose=0)
    xo.save(file, *in_keras.adopt(model))
    predicted = np.asarray(model(x))

    model = make_torch()
    opt, params, state = xo.load(file, like=model, flattened=FLATTENED)
    model.load_state_dict(params)
    np.testing.assert_allclose(model.eval()(torch.from_numpy(x)).detach(), predicted, atol=1e-5)
    train_torch(model.train(), in_torch.wrap(opt, model, state=state), x)
    error = (weights(model) - unbroken).norm() / (unbroken - start).norm()
    assert error < 1e-4


def save_torch(file, model, opt=ADAMW, **options):
    optimizer = in_torch.wrap(opt, model, **options)
    for _ in range(2):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    xo.save(file, *in_torch.adopt(model, optimizer))
    return optimizer


def in_flax(kind, *args, **options):
    return lambda: nnx.Sequential(kind(*args, rngs=nnx.Rngs(0), **options))


def with_keras(kind, *args, **options):
    return lambda: keras.Sequential([keras.Input((5, 5, 3)), kind(*args, **options)])


TRANSPOSED = nn.ConvTranspose2d, (3, 3, 3), {}
DEPTHWISE = nn.Conv2d, (3, 6, 3), {"groups": 3}


@pytest.mark.parametrize(
    ("layer", "make"),
    [
        (TRANSPOSED, in_flax(nnx.ConvTranspose, 3, 3, (3, 3), padding="VALID")),
        (TRANSPOSED, in_flax(nnx.ConvTranspose, 3, 3, (3, 3), padding="VALID", transpose_kernel=1)),
        (TRANSPOSED, with_keras(keras.layers.Conv2DTranspose, 3, 3)),
        (DEPTHWISE, in_flax(nnx.Conv, 3, 6, (3, 3), padding="VALID", feature_group_count=3)),
        (DEPTHWISE, with_keras(keras.layers.DepthwiseConv2D, 3, depth_multiplier=2)),
        ((nn.Conv2d, (3, 3, 1), {}), in_flax(nnx.Linear, 3, 3)),
    ],
)
def test_a_layer_computes_and_steps_the_same_after_a_move(file, layer, make):
    kind, args, options = layer
    model, twin, x = nn.Sequential(kind(*args, **options)), make(), IMAGES[:2, :5, :5]
    optimizer = save_torch(file, model, xo.SM3(0.1))
    opt, params, state = xo.load(file, like=twin)

    def run_twin(params):
        if isinstance(twin, keras.Model):
            return twin.stateless_call([params[name] for name in order], [], x)[0]
        return nnx.merge(nnx.graphdef(twin), params)(x)

    order = list(params)  # which JAX would sort
    for _ in range(2):
        y = model(torch.from_numpy(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        np.testing.assert_allclose(run_twin(params), y.detach(), atol=2e-5)
        optimizer.zero_grad()
        y.sin().sum().backward()
        optimizer.step()
        grads = jax.grad(lambda params: jax.numpy.sin(run_twin(params)).sum())(params)
        params, state = opt.step(params, grads, state)


@pytest.mark.parametrize(
    "choose",
    [
        lambda model: xo.for_model(model, xo.SOAP(0.01, eps=0.01)),
        lambda model: xo.Guarded(xo.Clipped(xo.for_model(model, xo.NovoGrad(0.01)), 1.0)),
        lambda model: xo.EMA(xo.NAdam(0.01)),
        lambda model: xo.Prodigy(),
    ],
    ids=["bases", "a scalar for each piece", "an average", "shared slots"],
)
def test_attention_comes_back_with_the_state_that_it_left_with(file, choose):
    model, twin = twins.TorchTransformer(), twins.FlaxTransformer()
    optimizer = save_torch(file, model, choose(model))
    opt, params, state = xo.load(file, like=twin)
    nnx.update(twin, params)
    xo.save(file, opt, twin, state)
    opt, params, state = xo.load(file, like=model)
    back = copy.deepcopy(model)
    back.load_state_dict(params)
    train_torch(back, in_torch.wrap(opt, back, state=state), TEXTS, 2)
    before = weights(model)
    after = weights(train_torch(model, optimizer, TEXTS, 2))
    assert (weights(back) - after).norm() < 1e-4 * (after - before).norm()


def test_q_k_and_v_keep_8_bits_and_their_residuals(file):
    model = nn.ModuleDict({"attn": nn.MultiheadAttention(64, 4)}).bfloat16()
    save_torch(file, model, state_dtype="int8", compensate=True)
    state = xo.load(file)[2]
    twin = nnx.Dict(attn=nnx.MultiHeadAttention(4, 64, param_dtype="bfloat16", rngs=nnx.Rngs(0)))
    _, _, moved = xo.load(file, like=twin)
    assert moved["slots"]["attn.key.kernel"]["exp_avg-int8"].shape == (64, 4, 16)
    keys = state["residuals"]["attn.in_proj_weight"][64:128].T.reshape(64, 4, 16)
    assert np.array_equal(moved["residuals"]["attn.key.kernel"], keys)


def test_the_buffers_of_an_adopted_run_are_never_left_behind(file):
    model, other = twins.TorchConvNet(), twins.TorchConvNet()
    model(torch.from_numpy(IMAGES))
    optimizer = save_torch(file, model)
    with pytest.raises(ValueError, match=r"only the file has 'norm.running_mean'.*skip="):
        xo.load(file, like=dict(other.named_parameters()))
    for like in (other, in_torch.adopt(model, optimizer)[1], other.state_dict()):
        opt, params, state = xo.load(file, like=like)
        torch.testing.assert_close(dict(params), dict(model.state_dict()), rtol=0, atol=0)
        grads = {name: torch.ones_like(x) for name, x in other.named_parameters()}
        assert opt.step(params, grads, state)[0]["norm.running_var"] is params["norm.running_var"]
    assert not other.norm.running_mean.any()  # like is left alone

    trained = dict(model.named_parameters())
    xo.save(file, ADAMW, trained, ADAMW.init(trained))
    with pytest.raises(ValueError, match=r"only like has 'norm.mean', 'norm.var'.*save them"):
        xo.load(file, like=twins.FlaxConvNet())


def test_a_plain_tree_is_read_by_its_names(file):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=True, name="norm")(linen.Dense(3, name="fc")(x))
            return linen.Dense(3, name="last")(x)

    model = nn.Sequential()
    model.fc, model.norm, model.out = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
    x = IMAGES[:, 0, 0]
    model(torch.from_numpy(x))
    save_torch(file, model)
    like = jax.eval_shape(Net().init, jax.random.key(0), x)
    with pytest.raises(
        ValueError, match=r"only like has 'params.last.bias'.*file has 'out.weight'"
    ):
        xo.load(file, like=like)
    opt, params, state = xo.load(file, like=like, rename=lambda x: x.replace("out.", "last."))
    expected = model.eval()(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(Net().apply(params, x), expected, atol=1e-5)
    xo.save(file, opt, params, state)
    back = xo.load(file, like=model, rename=lambda x: x.replace("last", "out"))[1]
    torch.testing.assert_close(back["fc.weight"], model.fc.weight.detach(), rtol=0, atol=0)


def test_images_are_reordered_wherever_they_are_flat(file):
    """Two heads, one with further features and a norm, and a decoder. Convolutions come first."""
    model = nn.Module()
    model.up, model.a, model.b = nn.ConvTranspose2d(2, 3, 3), nn.Conv2d(3, 2, 3), nn.Conv2d(3, 1, 3)
    model.norm, model.fc, model.value = nn.BatchNorm1d(34), nn.Linear(34, 32), nn.Linear(16, 1)
    made = {"padding": "VALID", "rngs": (rngs := nnx.Rngs(0))}
    twin = nnx.Dict(
        up=nnx.ConvTranspose(2, 3, (3, 3), **made),
        a=nnx.Conv(3, 2, (3, 3), **made),
        b=nnx.Conv(3, 1, (3, 3), **made),
        norm=nnx.BatchNorm(34, use_running_average=True, rngs=rngs),
        fc=nnx.Linear(34, 32, rngs=rngs),
        value=nnx.Linear(16, 1, rngs=rngs),
    )
    model.norm(torch.randn(4, 34) * 9)
    save_torch(file, model)
    with pytest.raises(ValueError, match=r"image: 'value' .*, 'fc:out' .*, 'norm' "):
        xo.load(file, like=twin, flattened={"fc": (2, 4, 4)})
    flattened = {"value": None, "fc*": (2, 4, 4), "norm": (2, 4, 4)}
    opt, params, state = xo.load(file, like=twin, flattened=flattened)
    nnx.update(twin, params)

    x, extra = torch.from_numpy(IMAGES).permute(0, 3, 1, 2), TARGETS[:, :2]
    flat = torch.cat([model.a(x).flatten(1), torch.from_numpy(extra)], 1)
    expected = model.up(model.fc(model.eval().norm(flat)).view(-1, 2, 4, 4)).permute(0, 2, 3, 1)
    flat = np.concatenate([twin.a(IMAGES).reshape(-1, 32), extra], 1)
    found = twin.up(twin.fc(twin.norm(flat)).reshape(-1, 4, 4, 2))
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    xo.save(file, opt, twin, state)
    back = xo.load(file, like=model, flattened=flattened)[1]
    assert all(torch.equal(x, back[k]) for k, x in model.state_dict().items() if x.ndim)


@pytest.mark.parametrize("library", ["linen", "equinox"])
def test_a_transposed_convolution_goes_into_a_tree(file, library):
    model = nn.Sequential(nn.ConvTranspose2d(3, 3, 3), nn.ConvTranspose2d(3, 2, 3))
    save_torch(file, model)
    x, key = IMAGES[0].transpose(2, 0, 1), jax.random.key(0)
    if library == "linen":
        net = linen.Sequential([linen.ConvTranspose(n, (3, 3), padding="VALID") for n in (3, 2)])
        params = xo.load(file, like=net.init(key, IMAGES))[1]
        found = net.apply(params, IMAGES[0]).transpose(2, 0, 1)
    else:
        layers = [equinox.nn.ConvTranspose2d(3, n, 3, key=key) for n in (3, 2)]
        found = xo.load(file, like=equinox.nn.Sequential(layers))[1](x)
    np.testing.assert_allclose(found, model(torch.from_numpy(x)).detach(), atol=1e-5)


def test_a_frozen_layer_and_a_mask_and_activations_that_are_no_layers(file):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 5))
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.ones(2))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), IMAGES[:, 0, 0].copy()
    xo.save(file, *in_torch.adopt(train_torch(model, optimizer, x), optimizer))
    dense = [keras.layers.Dense(3, "tanh", trainable=is_trained) for is_trained in (False, True)]
    twin = keras.Sequential([keras.Input((3,)), *dense, keras.layers.Dense(5)])
    with pytest.raises(ValueError, match=r"skip has '2\.\*', which matches no buffer"):
        xo.load(file, like=twin, skip="2.*")
    opt, params, state = xo.load(file, like=twin, skip="mask")
    twin.set_weights(list(params.values()))
    twin.compile(in_keras.wrap(opt, state=state), "mse")
    twin.train_on_batch(x, TARGETS)
    expected = train_torch(model, optimizer, x, 1)(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(twin(x), expected, atol=1e-6)


def language_model(is_tied):
    model = nn.ModuleDict({"head": nn.Linear(4, 4, bias=False), "embed": nn.Embedding(4, 4)})
    if is_tied:
        model.head.weight = model.embed.weight
    return model


def test_a_tied_weight_stays_one(file):
    save_torch(file, model := language_model(True))
    twin = nnx.Dict(embed=nnx.Embed(4, 4, rngs=nnx.Rngs(0)))
    opt, params, state = xo.load(file, like=twin)
    assert np.array_equal(params["embed"]["embedding"][...], model.embed.weight.detach())
    nnx.update(twin, params)
    xo.save(file, opt, twin, state)
    opt, params, state = xo.load(file, like=(back := language_model(True)))
    back.load_state_dict(params)
    in_torch.wrap(opt, back, state=state)
    assert torch.equal(back.head.weight, model.head.weight)
    save_torch(file, model)
    with pytest.raises(ValueError, match="one tied weight in the file alone"):
        xo.load(file, like=language_model(False))


def test_a_flax_model_resumes_with_its_random_state(file):
    model = twins.FlaxTransformer()
    model.drop.rngs()
    xo.save(file, ADAMW, model, ADAMW.init(nnx.state(model, nnx.Param)))
    twin = nnx.eval_shape(twins.FlaxTransformer)
    nnx.update(twin, xo.load(file, like=twin)[1])
    assert twin.drop.rngs() == model.drop.rngs()


def test_what_cannot_be_told_or_followed_is_refused_by_name(file):
    save_torch(file, twins.TorchConvNet(), xo.SOAP())
    with pytest.raises(ValueError, match=r"flattened image: 'hidden' \(24 long\)"):
        xo.load(file, like=twins.FlaxConvNet())
    with pytest.raises(ValueError, match=r"'hidden.kernel', whose elements change places.*basis_0"):
        xo.load(file, like=twins.FlaxConvNet(), flattened=FLATTENED)

    save_torch(file, twins.TorchTransformer(), ADAFACTOR)
    with pytest.raises(ValueError, match=r"cut 'attn.in_proj_weight'.*Adafactor.*for_model"):
        xo.load(file, like=twins.FlaxTransformer())

    save_torch(file, nn.ModuleDict({"fc": nn.Linear(2, 2, bias=False)}))
    twin = nnx.Dict(fc=nnx.Dict(w=nnx.Param(jax.numpy.ones((2, 2)))))
    with pytest.raises(ValueError, match=r"how parameter 'fc.w' moves.*bare array.*permute"):
        xo.load(file, like=twin)
    xo.load(file, like=twin, permute={"fc.w": (1, 0)})

    def attention(heads):
        return nnx.Dict(attn=nnx.MultiHeadAttention(heads, 8, rngs=nnx.Rngs(0)))

    xo.save(file, ADAMW, attention(2), ADAMW.init(nnx.state(attention(2), nnx.Param)))
    with pytest.raises(ValueError, match=r"'attn.key.bias' has shape \(2, 4\), expected \(4, 2\)"):
        xo.load(file, like=attention(4))
