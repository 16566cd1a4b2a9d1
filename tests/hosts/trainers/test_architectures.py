"""`for_model` on real architectures: against their forward pass, compiled, and in two processes."""

import os
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import xpoptim as xo
from benchmarks.models.causal import EXPERTS, VOCABULARY, build_small
from benchmarks.models.watch import find_faults
from xpoptim.adapters import torch as optim

TEXT = {"input_ids": torch.arange(1, 201).view(8, 25), "labels": torch.arange(2, 202).view(8, 25)}
PIXELS = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
IMAGES = {"pixel_values": PIXELS, "labels": torch.arange(8)}
WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


def llama():
    return build_small(hf.LlamaForCausalLM, hf.LlamaConfig())


def t5():
    sizes = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def vit():
    sizes = {"image_size": 16, "patch_size": 4, "num_hidden_layers": 2, **WIDTHS}
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=VOCABULARY, **sizes))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=VOCABULARY, **sizes))


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


# What builds each, its batch, and one hidden matrix with its axes.
MODELS = {
    "Llama": (llama, TEXT, "model.layers.0.mlp.up_proj.weight", {"outputs": 0}),
    "GPT-2": (
        partial(build_small, hf.GPT2LMHeadModel, hf.GPT2Config()),
        TEXT,
        "transformer.h.0.attn.c_attn.weight",
        {"outputs": 1, "split": (64, 64, 64)},
    ),
    "Qwen3-MoE": (
        partial(build_small, hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig()),
        TEXT,
        "model.layers.0.mlp.experts.gate_up_proj",
        {"stack": 0, "outputs": 1, "split": (48, 48)},
    ),
    "T5": (t5, TEXT, "decoder.block.0.layer.1.EncDecAttention.k.weight", {"outputs": 0}),
    "ViT": (vit, IMAGES, None, {"outputs": 0}),
    "ResNet": (resnet, IMAGES, None, {"outputs": 0}),
    "LoRA": (
        lora,
        TEXT,
        "base_model.model.model.layers.0.mlp.up_proj.lora_B.default.weight",
        {"outputs": 0},
    ),
}
MUON = xo.Muon(0.01)


def build(name):
    torch.manual_seed(0)
    return MODELS[name][0]().double().eval()  # with no dropout


def flat(model):
    whole = (getattr(x, "full_tensor", x.detach)() for x in model.parameters())
    return torch.cat([x.detach().flatten() for x in whole])


def train(name, prepare=lambda model: model, connect=lambda optimizer: None):
    """Return how far two steps have moved the weights."""
    model = build(name)
    start, model = flat(model), prepare(model)
    # A tiny eps would make whole steps of the rounding in a gradient that is really 0.
    optimizer = optim.wrap(xo.for_model(model, MUON, rest=xo.AdamW(eps=1e-3)), model)
    connect(optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        model(**MODELS[name][1]).loss.backward()
        optimizer.step()
    assert {"eager:", "gathered:"}.isdisjoint(xo.explain(optimizer).split())
    return flat(model) - start


def assert_same(found, expected, name):
    assert (found - expected).norm() < 1e-5 * expected.norm(), name  # norms are taken in float32


@pytest.mark.parametrize("name", MODELS)
def test_is_read_as_its_forward_pass_uses_it(name):
    model, (_, batch, matrix, axes) = build(name), MODELS[name]
    opt, wanted = xo.for_model(model, MUON), xo.Layout(MUON, **axes)
    assert find_faults(model, opt, partial(model, **batch), [VOCABULARY], [EXPERTS]) == []
    assert opt.members[matrix] == wanted if matrix else wanted in opt.members.values()
    adamw = xo.for_model(model, xo.AdamW())
    assert find_faults(model, adamw, partial(model, **batch), [VOCABULARY], [EXPERTS])


@pytest.mark.parametrize("name", MODELS)
def test_compiled(name):
    assert_same(train(name, partial(torch.compile, backend="eager")), train(name), name)


def in_each_process(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    for name in MODELS:
        alone = train(name)
        split = train(name, DistributedDataParallel, lambda x: x.split_work(dist.group.WORLD))
        assert_same(split, alone, name)
        assert_same(train(name, fully_shard), alone, name)
    flattened = FullyShardedDataParallel(
        llama(), device_id=torch.device("cpu"), use_orig_params=True
    )
    with pytest.raises(ValueError, match="call it before the model is sharded"):
        xo.for_model(flattened, MUON)
    dist.destroy_process_group()


def test_under_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.multiprocessing.spawn(in_each_process, (tmp_path,), nprocs=2)


def test_the_pretraining_example():
    from examples.pretrain import main

    losses = main(["--steps", "48"])
    assert len(losses) == 6
    assert max(losses.values()) < 3.2  # a guess among the 128 characters costs 4.85


@pytest.mark.parametrize(("shape", "power"), [("linear", 1), ("1-sqrt", 0.5)])
def test_warmup_stable_decay_is_transformers(shape, power):
    optimizer = torch.optim.SGD([torch.ones(1)], 0.5)
    theirs = hf.get_wsd_schedule(optimizer, 4, 8, 20, decay_type=shape).lr_lambdas[0]
    ours = xo.schedules.warmup_stable_decay(0.5, 20, warmup_steps=4, decay_steps=8, power=power)
    assert list(map(ours, range(25))) == pytest.approx([0.5 * theirs(t) for t in range(25)])
