"""What `for_model` makes of models and trees. `tests/hosts/trainers` has real architectures."""

import gc
import subprocess
import sys
import weakref

import jax
import keras
import numpy as np
import pytest
import torch
from flax import linen, nnx
from support import displacement_error, host
from torch import nn

import xpoptim as xo
from xpoptim.adapters import keras as in_keras
from xpoptim.adapters import torch as optim

MUON, REST = xo.Muon(0.02), xo.AdamW(3e-4)
VECTOR = REST.replace(weight_decay=0.0)


def hidden(outputs, **axes):
    return xo.Layout(MUON, outputs=outputs, **axes)


def read(model, **options):
    members = dict(xo.for_model(model, MUON, rest=REST, **options).members)
    assert members.pop("(as given)") == MUON
    return members


def module(**parts):
    return nn.ModuleDict(parts)


def count_halvings(model):
    """Return how often `layer_decay=0.5` halves the rate of each matrix."""
    members = xo.for_model(model, xo.SGD(1.0), layer_decay=0.5).members
    matrices = [name for name in members if "weight" in name or name.endswith(("kernel", "ding"))]
    return {name: round(-np.log2(members[name].lr)) for name in matrices}


def assert_has(members, expected):
    assert {name: members[name] for name in expected} == expected


class Experts(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.gate = nn.Linear(8, 3, bias=False)
        self.w1 = nn.Parameter(torch.ones(3, 12, 8).permute(order))
        self.w2 = nn.Parameter(torch.ones(3, 8, 12).permute(order))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 50, bias=False)  # before the rest, and with no telling name
        self.words, self.pos_embed = nn.Embedding(50, 8), nn.Parameter(torch.ones(1, 5, 8))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))
        self.norm = nn.LayerNorm(8)


def test_a_torch_transformer():
    expected = {
        "out.weight": REST,
        "words.weight": REST,
        "pos_embed": REST,
        "blocks.1.self_attn.in_proj_weight": hidden(0, split=(8, 8, 8)),
        "blocks.1.self_attn.in_proj_bias": VECTOR,
        "blocks.1.linear2.weight": hidden(0),
        "norm.weight": VECTOR,
    }
    with torch.device("meta"):
        assert_has(read(Language()), expected)
    assert read(torch.compile(Language())) == read(Language())
    assert read(Language().state_dict())["blocks.1.linear2.weight"] == hidden(0)


@pytest.mark.parametrize(("order", "outputs"), [((0, 1, 2), 1), ((0, 2, 1), 2)])
def test_the_router_tells_how_experts_are_stored(order, outputs):
    each = hidden(outputs, stack=0)
    assert read(Experts(order)) == {"gate.weight": REST, "w1": each, "w2": each}


def test_convolutions_and_recurrent_layers():
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose1d(8, 4, 2)]
    layers += [nn.LSTM(4, 6), nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))]
    expected = {
        "0.weight": hidden(0),
        "1.weight": VECTOR,
        "2.weight": hidden(1),
        "3.weight_hh_l0": hidden(0, split=(6,) * 4),
        "4.parametrizations.weight.original0": VECTOR,
        "4.parametrizations.weight.original1": hidden(0),
        "5.weight": REST,
    }
    assert_has(read(nn.Sequential(*layers, nn.Linear(6, 6))), expected)


def test_a_tied_weight_answers_to_every_name():
    model = Language()
    model.out.weight = model.words.weight
    assert_has(read(model), {"out.weight": REST, "words.weight": REST})
    assert_has(read(model, override={"words.*": None}), {"out.weight": None, "words.weight": None})


def test_layer_decay_counts_blocks_and_keeps_a_schedule_savable(tmp_path):
    model = Language()
    opt = xo.for_model(model, xo.AdamW(xo.schedules.linear(1.0, 0, 10)), layer_decay=0.5)
    rates = {name: x.lr(0) for name, x in opt.members.items()}
    expected = {"words.weight": 1 / 8, "pos_embed": 1 / 8, "blocks.0.norm1.bias": 1 / 4}
    assert_has(
        rates, expected | {"blocks.1.linear1.weight": 1 / 2, "norm.bias": 1, "out.weight": 1}
    )
    params = dict(model.named_parameters())
    xo.save(tmp_path / "run", opt, params, opt.init(params))
    assert xo.load(tmp_path / "run")[0] == opt


def test_the_default_for_the_rest():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))

    def head(opt):
        return xo.for_model(model, opt).members["1.weight"]

    assert head(xo.Lion()) == xo.Lion()
    assert head(xo.EMA(xo.Muon(0.02, maximize=True))) == xo.EMA(xo.AdamW(maximize=True))
    rate = xo.schedules.cosine(0.01, 10)
    assert head(xo.Muon(rate, adjust_lr_fn="match_rms_adamw")) == xo.AdamW(rate, weight_decay=0.1)
    with pytest.raises(ValueError, match=r"Pass rest=xo\.AdamW"):
        head(xo.Muon(rate))


def test_it_keeps_no_model_and_imports_no_framework():
    model = Language()
    opt, alive = xo.for_model(model, MUON), weakref.ref(model.words.weight)
    del model
    gc.collect()
    assert opt.members
    assert alive() is None
    code = "import sys, numpy as n, xpoptim as xo; xo.for_model({'w': n.ones(2)}, xo.SGD());"
    code += "sys.exit(any(x in sys.modules for x in ('torch', 'jax', 'keras', 'flax', 'mlx')))"
    subprocess.run([sys.executable, "-c", code], check=True)


def with_bare(shape):
    model = Language()
    model.blocks[0].mixer = nn.Parameter(torch.ones(shape))
    return model


@pytest.mark.parametrize(
    ("model", "opt", "options", "message"),
    [
        (with_bare((8, 8)), MUON, {}, r"blocks.0.mixer \(8, 8\). Add override=.'blocks.\*.mixer'"),
        (with_bare((2, 8, 8)), xo.LAMB(), {}, "blocks.0.mixer .* stacked="),
        (Language(), MUON, {"override": {"*.bais": None}}, "'\\*.bais' matches no parameter"),
        (Language(), MUON, {"stacked": "layers.*"}, "matches no parameter"),
        (Language(), MUON, {"layer_decay": 1.5}, r"must be in \(0, 1\]"),
        (Language(), xo.Clipped(MUON, 1.0), {}, "Put it around the result"),
        (Language(), xo.Muon(row_axes=1), {}, "finds each parameter's axes itself"),
        (nn.Sequential(nn.LazyLinear(2)), MUON, {}, "'0.weight' has no shape yet"),
        (nn.LayerNorm(2), MUON, {}, "no hidden matrix"),
    ],
)
def test_refusals(model, opt, options, message):
    with pytest.raises(ValueError, match=message):
        xo.for_model(model, opt, **options)


def test_what_cannot_be_read_needs_an_override_only_where_that_matters():
    assert read(with_bare((8, 8)), override={"*.mixer": hidden(1)})["blocks.0.mixer"] == hidden(1)
    assert xo.for_model(with_bare((2, 8, 8)), REST).members["blocks.0.mixer"] == REST


# Flax and Keras


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.norm, self.mlp = nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 12, rngs=rngs)


class Scanned(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Embed(50, 8, rngs=rngs), nnx.Linear(8, 7, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 3))


def test_a_scanned_nnx_model_and_its_tree():
    model = Scanned()
    expected = {
        "embed.embedding": REST,
        "head.kernel": REST,
        "layers.attention.query.kernel": hidden((2, 3), stack=0),
        "layers.attention.query.bias": VECTOR,
        "layers.attention.out.kernel": hidden(3, stack=0),
        "layers.mlp.kernel": hidden(2, stack=0),
        "layers.norm.scale": VECTOR,
    }
    assert_has(read(model), expected)
    assert read(nnx.eval_shape(Scanned)) == read(model)
    assert read(nnx.state(model), stacked="layers.*") == read(model)
    with pytest.raises(ValueError, match=r"layers.mlp.kernel \(3, 8, 12\).* stacked="):
        read(nnx.state(model))
    with pytest.raises(ValueError, match="an array for each layer"):
        read(model, layer_decay=0.9)


@pytest.mark.parametrize("rule", [xo.LAMB(0.1), xo.Adafactor(), xo.SOAP(eps=0.1), MUON], ids=repr)
def test_scanned_layers_equal_unrolled_ones(rule):
    model, rng = Scanned(), np.random.default_rng(0)
    shapes = {k: x.shape for k, x in xo.host.flatten(nnx.state(model)).by_name().items()}
    start, *grads = ({k: rng.normal(size=shape) for k, shape in shapes.items()} for _ in range(4))

    def unrolled(tree):
        layers = {k: x for k, x in tree.items() if k.startswith("layers")}
        each = {k.replace(".", f".{i}.", 1): x[i] for k, x in layers.items() for i in range(3)}
        return each | {k: x for k, x in tree.items() if k not in layers}

    ends = []
    for view, source in ((dict, model), (unrolled, unrolled(start))):
        opt, params = xo.for_model(source, rule), view(start)
        state = opt.init(params)
        for grad in grads:
            params, state = opt.step(params, view(grad), state)
        ends.append(params)
    assert displacement_error(unrolled(start), unrolled(ends[0]), ends[1]) < 1e-9


def test_a_linen_tree_of_shapes():
    model = linen.Sequential([linen.Conv(4, (3, 3)), linen.Dense(6), linen.Dense(2)])
    tree = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 5, 5, 3)))["params"]
    expected = {"layers_0.kernel": hidden(3), "layers_1.kernel": hidden(1), "layers_2.kernel": REST}
    assert_has(read(tree), expected)
    assert "In all: 156 parameters, 720 bytes" in xo.explain(xo.for_model(tree, MUON), tree)


@keras.saving.register_keras_serializable("tests")
class Encoder(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.table = keras.layers.Embedding(20, 8)
        self.attention, self.mix = keras.layers.MultiHeadAttention(2, 3), keras.layers.Conv1D(6, 2)
        self.last = keras.layers.Dense(3)

    def call(self, x):
        x = self.table(x)
        return self.last(self.mix(self.attention(x, x)))[:, 0]


def test_a_keras_model_trains_and_resumes_though_its_layers_are_renamed(tmp_path):
    model, x = Encoder(), np.arange(20).reshape(4, 5)
    model(x)
    opt = xo.for_model(model, MUON, rest=REST)
    found = [opt.members[v.path.replace("/", ".")] for v in model.weights if v.name != "bias"]
    assert found == [REST, *[hidden((1, 2))] * 3, hidden(2), hidden(2), REST]
    model.compile(in_keras.wrap(opt), "mse")
    model.train_on_batch(x, x[:, :3])
    assert "hidden     Muon[outputs=(1,2)]" in xo.explain(model.optimizer, model)
    model.save(tmp_path / "run.keras")
    loaded = keras.models.load_model(tmp_path / "run.keras")
    assert loaded.weights[0].path != model.weights[0].path
    for one in (model, loaded):
        one.train_on_batch(x, x[:, :3])
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    adopted, params, state = in_keras.adopt(loaded)
    assert adopted.step(params, params, state)[1]["step"] == 3


@pytest.mark.parametrize(
    ("name", "shape", "inputs"),
    [("kernel", (3, 3, 2, 40), 18), ("kernel", (6, 24), 6), ("query/kernel", (6, 2, 12), 6)],
)
def test_kerass_wrap_knows_kerass_layouts(name, shape, inputs):
    grad = np.random.default_rng(0).normal(size=shape).astype("float32")
    with keras.name_scope(name.split("/")[0]):
        kernel = keras.Variable(0 * grad, name="kernel")
    in_keras.wrap(MUON).apply([keras.ops.convert_to_tensor(grad)], [kernel])
    start = np.zeros((grad.size // inputs, inputs))
    expected = MUON.step(start, grad.reshape(inputs, -1).T, MUON.init(start))[0]
    np.testing.assert_allclose(kernel.numpy().reshape(inputs, -1).T, expected, atol=1e-6)


# explain


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"state_dtype": "int8", "compensate": "stochastic"}),
    ],
)
def test_explain_counts_the_bytes_that_init_will_take(dtype, storage):
    def build():
        return nn.Sequential(nn.Linear(70, 90), nn.Linear(90, 5)).to(dtype)

    model = build()
    opt = xo.for_model(model, xo.NorMuon(), rest=xo.SOAP())
    state = opt.init(dict(model.named_parameters()), **storage)
    arrays = xo.host.flatten([state["slots"], state.get("residuals", {})]).leaves
    total = f"In all: 6,845 parameters, {sum(x.nbytes for x in arrays):,} bytes of state"
    with torch.device("meta"):
        hollow = build()
    assert xo.explain(opt, hollow, **storage).endswith(total)
    assert xo.explain(optim.wrap(opt, model, **storage), model).endswith(total)


def test_explain_shows_what_each_parameter_got():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    model[1].bias.requires_grad_(False)
    before = host(list(model.parameters()))
    assert xo.explain(xo.for_model(model, MUON, rest=REST), model).splitlines()[:5] == [
        "Name      Shape  Role    Rule             Rate    Decay  State  Path",
        "0.weight  6×4    hidden  Muon[outputs=0]  0.02    0.1       96  staged",
        "0.bias    6      vector  AdamW            0.0003  0         48  fused",
        "1.weight  2×6    head    AdamW            0.0003  0.01      96  fused",
        "1.bias    2      vector  -                -       -          0  frozen",
    ]
    np.testing.assert_equal(host(list(model.parameters())), before)


def test_explain_guesses_no_role_for_a_tree_whose_module_was_read():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    text = xo.explain(xo.for_model(model, MUON, rest=REST), dict(model.named_parameters()))
    assert text.splitlines()[1].split() == [
        "0.weight",
        "9×4",
        "AdamW",
        "0.0003",
        "0.01",
        "288",
        "fused",
    ]


def test_an_image_of_one_channel_is_read_by_a_hidden_layer():
    assert read(nn.Sequential(nn.Conv2d(1, 8, 3), nn.Linear(8, 3)))["0.weight"] == hidden(0)


def test_output_layers_that_no_name_gives_away():
    sizes = {"fc1": (4, 16), "fc2": (16, 16), "mu": (16, 4), "value": (16, 1)}
    agent = read(module(**{name: nn.Linear(*x) for name, x in sizes.items()}))
    assert_has(agent, {"fc2.weight": hidden(0), "mu.weight": REST})
    blocks = nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 16)])
    early = module(embed=nn.Embedding(50, 8), fc=nn.Linear(8, 3), blocks=blocks)
    assert read(early)["fc.weight"] == REST
    x = keras.layers.Dense(16, name="body")(given := keras.Input((16,)))
    ends = [keras.layers.Dense(n, name=f"end_{n}")(x) for n in (16, 3)]
    both = read(keras.Model(given, [keras.layers.Softmax()(ends[0]), ends[1]]))
    assert_has(both, {"body.kernel": hidden(1), "end_16.kernel": REST, "end_3.kernel": REST})


def test_a_tree_is_read_in_the_order_of_its_definition():
    shapes = {"first": (8, 32), "narrow": (32, 16), "back": (16, 32), "end": (32, 8)}
    tree = {name: {"kernel": np.ones(shape)} for name, shape in shapes.items()}
    assert_has(read(tree), {"narrow.kernel": hidden(1), "end.kernel": REST})
    assert [count_halvings(tree)[f"{name}.kernel"] for name in shapes] == [3, 2, 1, 0]


def test_layer_decay_on_a_tree_that_jax_has_sorted():
    block = {"Dense_0": {"kernel": np.ones((8, 16))}, "Dense_1": {"kernel": np.ones((16, 8))}}
    tree = {"Embed_0": {"embedding": np.ones((50, 8))}, "LayerNorm_0": {"scale": np.ones(8)}}
    tree |= {"encoder_0": block, "decoder_0": block, "Dense_0": {"kernel": np.ones((8, 50))}}
    found = count_halvings(jax.tree.map(np.array, tree))
    names = "Embed_0.embedding", "encoder_0.Dense_1.kernel", "decoder_0.Dense_0.kernel"
    assert [found[name] for name in (*names, "Dense_0.kernel")] == [3, 2, 1, 0]


def test_layer_decay_counts_towers_apart_and_recurrent_layers_once():
    def tower(width):
        return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, width))

    assert [*count_halvings(module(actor=tower(4), critic=tower(1))).values()] == [2, 1, 0] * 2
    recurrent = module(embed=nn.Embedding(50, 8), rnn=nn.LSTM(8, 8, 2), out=nn.Linear(8, 50))
    assert [*count_halvings(recurrent).values()] == [3, 2, 2, 1, 1, 0]


def test_the_rest_shares_wrappers_and_the_way_to_decay():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3))
    wrapped = xo.for_model(model, xo.EMA(xo.Accumulate(MUON, 4)), rest=REST)
    assert wrapped.members["1.weight"] == xo.EMA(xo.Accumulate(REST, 4))
    for options in ({"weight_decay": 0.0}, {"decay_mode": "cautious"}):
        assert xo.for_model(model, xo.Muon(**options)).members["1.weight"] == xo.AdamW(**options)


def test_keras_shows_and_drives_the_rate_that_was_given():
    layers = keras.layers.Embedding(20, 8), keras.layers.Dense(16), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    optimizer = in_keras.wrap(xo.for_model(model, MUON, layer_decay=0.5))
    assert float(optimizer.learning_rate) == pytest.approx(0.02)
    optimizer.learning_rate = 0.04
    rates = [row.split()[4] for row in xo.explain(optimizer, model).splitlines()[1:5]]
    assert rates == ["0.0005", "0.02", "0.001", "0.002"]


def test_a_scheduler_that_would_undo_the_rates_is_refused_at_the_first_step():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3))
    model(torch.ones(8)).sum().backward()
    one_cycle = torch.optim.lr_scheduler.OneCycleLR
    optimizer = optim.wrap(xo.for_model(model, MUON), model)
    one_cycle(optimizer, 0.02, total_steps=10)
    with pytest.raises(ValueError, match="2 different rates"):
        optimizer.step()
    optimizer = optim.wrap(xo.for_model(model, MUON), model)
    one_cycle(optimizer, [group["lr"] for group in optimizer.param_groups], total_steps=10)
    optimizer.step()
    rate = xo.schedules.warmup_stable_decay(0.1, 100, warmup_steps=0, decay_steps=10)
    optimizer = optim.wrap(xo.SGD(rate), model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    with pytest.raises(ValueError, match="its own schedule"):
        optimizer.step()


def small():
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))


@pytest.mark.parametrize("around", [lambda x: x, lambda x: xo.Clipped(xo.EMA(x), 1.0)])
def test_replace_keeps_the_ratios_of_rates_and_decays(around):
    def make(lr, rest, decay):
        muon, adamw = xo.Muon(lr, weight_decay=decay), xo.AdamW(rest, weight_decay=decay / 2)
        return around(xo.for_model(small(), muon, rest=adamw))

    opt, curve = make(2**-5, 2**-10, 0.25), xo.schedules.cosine(0.02, 10)
    assert opt.replace(lr=2**-7, weight_decay=0.5) == make(2**-7, 2**-12, 0.5)
    scheduled = opt.replace(lr=curve)
    assert scheduled == make(curve, xo.schedules.product([curve, 2**-5]), 0.25)
    assert scheduled.replace(lr=2**-5) == opt

    optimizer = optim.as_class(opt)(small().named_parameters(), lr=2**-7)
    assert {group["lr"] for group in optimizer.param_groups} == {2**-7, 2**-12}
    group = xo.host.Group(opt)
    for rate in (1.0, 0.0, 2**-7):
        group.update(lr=rate)
    assert group.opt == make(2**-7, 2**-12, 0.25)


def test_a_traced_rate_keeps_the_ratios():
    shapes = {"embed.embedding": (50, 8), "mlp.kernel": (8, 8), "head.kernel": (8, 50)}
    params = {name: jax.numpy.zeros(shape) for name, shape in shapes.items()}
    opt = xo.for_model(params, xo.SGD(1.0), rest=xo.SGD(0.25))
    grads, state = jax.tree.map(jax.numpy.ones_like, params), opt.init(params)
    stepped = jax.jit(lambda lr: opt.replace(lr=lr).step(params, grads, state)[0])(2.0)
    assert [float(stepped[name][0, 0]) for name in shapes] == [-0.5, -2.0, -0.5]


def test_replace_refuses_where_the_ratios_are_unknown():
    cosine = xo.schedules.cosine
    apart = xo.for_model(small(), xo.Muon(cosine(0.02, 9)), rest=xo.AdamW(cosine(3e-4, 9)))
    with pytest.raises(ValueError, match="Call for_model again with the new lr"):
        apart.replace(lr=0.01)
    with pytest.raises(ValueError, match="weight_decay of its first optimizer is 0"):
        xo.for_model(small(), xo.Adam()).replace(weight_decay=0.1)  # vectors would get it too


def test_the_ratios_last_through_adopt_and_the_dialects_schedulers():
    def list_rates(opt):
        return sorted({group["lr"] for group in optim.wrap(opt, model).param_groups})

    model, like = small(), xo.like.torch.lr_scheduler
    opt = xo.Clipped(xo.for_model(model, xo.SGD(0.5), rest=xo.AdamW(0.125)), 1.0)
    optimizer = optim.wrap(opt, model)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.25)
    adopted = optim.adopt(model, optimizer, step=0)[0]
    assert list_rates(adopted) == [0.125 / 4, 0.5 / 4]
    assert list_rates(adopted.replace(lr=2.0)) == [0.5, 2.0]
    assert list_rates(like.CyclicLR(opt, 2.0, 4.0, cycle_momentum=False)) == [0.5, 2.0]
    assert list_rates(like.OneCycleLR(opt, 50.0, 9, cycle_momentum=False)) == [0.5, 2.0]
    with pytest.raises(TypeError, match="max_lr must be one number"):
        like.OneCycleLR(opt, [1.0, 2.0], 9)
    with pytest.raises(TypeError, match="Keras cannot set the learning rate"):
        in_keras.wrap(opt.replace(lr=0.0)).learning_rate = 0.5
