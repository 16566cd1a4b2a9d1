"""What a host accepts takes effect: patterns, and the keys of a parameter group."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import xpoptim as xo
import xpoptim.adapters.torch as optim
from xpoptim.adapters import mindspore, mxnet, optax, tensorlayer, tvm

FROZEN = xo.Groups({"embed.weight": None}, default=xo.SGD(1.0))


def network(tied=False):
    net = torch.nn.Sequential()
    net.embed, net.head = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8)
    if tied:
        net.head.weight = net.embed.weight
    return net


def moved(net, optimizer):
    before = {name: x.detach().clone() for name, x in net.named_parameters()}
    for x in net.parameters():
        x.grad = torch.ones_like(x)
    optimizer.step()
    changed = (name for name, x in net.named_parameters() if not torch.equal(x, before[name]))
    return {name.replace("_checkpoint_wrapped_module.", "") for name in changed}


def checkpointed(net):
    net.embed = checkpoint_wrapper(net.embed)
    return net


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: torch.compile(net, backend="eager"),
        torch.nn.DataParallel,  # whose names are those of DDP
        checkpointed,
        lambda net: torch.compile(torch.nn.DataParallel(checkpointed(net)), backend="eager"),
    ],
)
def test_a_pattern_sees_through_the_models_wrappers(wrap):
    model = wrap(net := network())
    assert moved(net, optim.wrap(FROZEN, model.named_parameters())) == {"head.weight", "head.bias"}


def test_a_pattern_may_still_spell_out_a_wrappers_prefix():
    model = torch.nn.DataParallel(net := network())
    opt = xo.Groups({"module.head.*": None}, default=xo.SGD(1.0))
    assert moved(net, optim.wrap(opt, model)) == {"embed.weight"}


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_any_name_of_a_tied_weight_matches(name):
    opt, net = xo.Groups({name: None}, default=xo.SGD(1.0)), network(tied=True)
    assert moved(net, optim.wrap(opt, net)) == {"head.bias"}


@pytest.mark.parametrize(
    "start",
    [
        lambda w: optim.wrap(FROZEN, {"w": torch.tensor(w)}),
        lambda w: optim.as_class(FROZEN)([{"params": [torch.tensor(w)]}]),
        lambda w: optax.wrap(FROZEN).init({"w": jnp.array(w)}),
        lambda w: tensorlayer.wrap(FROZEN).apply_gradients([(w + 1, w)]),
        lambda w: mindspore.wrap(FROZEN, [w])([w + 1]),
        lambda w: mxnet.wrap(FROZEN, param_idx2name={0: "w"}),
        lambda w: tvm.wrap(FROZEN).init([w]),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(start):
    with pytest.raises(ValueError, match=r"'embed\.weight' matches no parameter"):
        start(w := np.ones(2))
    assert w.tolist() == [1, 1]


def held_in_torch(make, own, dtype=torch.float32):
    params = [torch.ones(64, 64, dtype=dtype, requires_grad=True) for _ in range(2)]
    optimizer = make([{"params": params[:1]} | own, {"params": params[1:]}])
    for x in params:
        x.grad = torch.ones_like(x)
    optimizer.step()
    return optimizer, [optimizer.state[x] for x in params]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.as_class(xo.AdamW())])
def test_a_group_chooses_its_own_storage(kind):
    def make(groups):
        return kind(groups, state_dtype="int8", compensate=False)

    optimizer, (wide, packed) = held_in_torch(make, {"state_dtype": "float32"})
    assert wide["exp_avg"].dtype is torch.float32
    assert "exp_avg" not in packed
    optimizer.param_groups[1]["state_dtype"] = torch.float32
    optimizer.step()
    assert torch.allclose(packed["exp_avg"], wide["exp_avg"], rtol=0.05)

    _, (carried, rounded) = held_in_torch(make, {"compensate": True}, torch.bfloat16)
    assert ("rounding_residual" in carried, "rounding_residual" in rounded) == (True, False)


@pytest.mark.parametrize("usual", [None, False])
def test_a_group_chooses_its_own_rounding(usual):
    params = [torch.ones(4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    own = False if usual is None else None
    groups = [{"params": params[:1], "compensate": own}, {"params": params[1:]}]
    for x in params:
        x.grad = torch.ones_like(x)
    optim.Adam(groups, lr=1e-3, compensate=usual).step()  # a quarter of the spacing below 1
    nearest, random = params if own is False else params[::-1]
    assert (nearest == 1).all()
    assert 1 - random.double().mean().item() == pytest.approx(1e-3, rel=0.15)


def test_a_group_of_mindspore_chooses_its_own_storage():
    params = {name: np.ones((64, 64), "float32") for name in "ab"}
    groups = [{"params": [params["a"]], "state_dtype": "int8"}, {"params": [params["b"]]}]
    optimizer = mindspore.Adam(groups)
    optimizer([np.ones((64, 64), "float32")] * 2)
    slots = optimizer.state_dict(params)["slots"]
    assert ("exp_avg" in slots["a"], "exp_avg" in slots["b"]) == (False, True)


@pytest.mark.parametrize(
    "change", [{"weight_decay": 0.5}, {"betas": (0.5, 0.6)}, {"maximize": True}, {"lr": 0.3}]
)
def test_a_whole_graph_sees_a_change_to_a_group(change):
    def run(kind, compile_):
        w = torch.nn.Parameter(torch.ones(2))
        optimizer = kind([w], lr=0.1, weight_decay=0)
        w.grad = torch.tensor([1.0, -2.0])
        optimizer.step()

        def step():
            optimizer.param_groups[0].update(change)
            optimizer.step()

        w.grad = torch.tensor([3.0, 0.5])
        compile_(step)()
        return w.detach()

    torch.compiler.reset()
    ours = run(optim.AdamW, lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(ours, run(torch.optim.AdamW, lambda step: step))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"nesterov": None, "weight_decay": False}),
        ("SGD", {"nesterov": 1, "momentum": 0.5, "maximize": None}),
        ("Adam", {"amsgrad": None, "weight_decay": False}),
        ("RMSprop", {"centered": 0, "momentum": False}),
    ],
)
def test_a_class_reads_flags_and_numbers_as_torch_does(name, options):
    found = []
    for module in (optim, torch.optim):
        found.append(w := torch.nn.Parameter(torch.ones(2)))
        w.grad = torch.tensor([1.0, -2.0])
        getattr(module, name)([w], lr=0.1, **options).step()
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "make", [optim.AdamW, optim.as_class(xo.EMA(xo.AdamW())), lambda x: mindspore.AdamW(x)]
)
def test_a_group_s_key_is_refused_only_if_it_is_surely_a_slip(make):
    params = [torch.ones(2, requires_grad=True)]
    for key in "learning_rate", "LR", "weight_decy", "wieght_decay", "weight-decay", "epsilon":
        with pytest.raises(TypeError, match=f"{key}.*Did you mean"):
            make([{"params": params, key: 0.5}])
    own = "name lr_scale initial_lr max_lr max_momentum weight_decay_end weight_decay2 wd_mult etas"
    own = dict.fromkeys([*own.split(), "bias_correction", "max_grad_norm", "minimize", 7], 0.5)
    assert own.items() <= make([{"params": params} | own]).param_groups[0].items()


def test_a_key_beside_the_real_one_is_the_user_s_own():
    group = {"params": [torch.ones(2, requires_grad=True)], "lr": 0.25, "learning_rate": 0.5}
    assert optim.AdamW([group]).param_groups[0]["lr"] == 0.25
