"""Other packages' runs and arguments, in our classes. Those packages wrote the files."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from foreign_runs import FOLDER, RUNS, STEPS, make_params, train
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import xpoptim as xo
from xpoptim.adapters import torch as optim

OURS = {
    "prodigy": optim.Prodigy,
    "prodigy-coupled": optim.Prodigy,
    "adamw-free": optim.ScheduleFreeAdamW,
    "adamw-free-eval": optim.ScheduleFreeAdamW,
    "sgd-free-eval": optim.ScheduleFreeSGD,
    "adamw-32": optim.AdamW,
    "adamw-8": optim.AdamW,
    "lion-32": optim.Lion,
    "lion-8": optim.Lion,
}


def resume(run, make):
    saved, params = torch.load(FOLDER / f"{run}.pt"), make_params(run)
    optimizer = make(params)
    optimizer.load_state_dict(saved["optimizer"])
    for param, weights in zip(params, saved["weights"], strict=True):  # after the optimizer
        param.data.copy_(weights)
    return saved, params, optimizer


def miss(found, saved):
    """Return how far `found` is from where their run went, as a share of the way."""
    rows = found, saved["later"], saved["weights"]
    found, later, start = (torch.cat([x.flatten() for x in row]) for row in rows)
    return float((found - later).norm() / (later - start).norm())


def allowed(run):
    # Their later steps round the moments to 8 bits. Their 32-bit AdamW decays after the update.
    return 0.03 if run.endswith("-8") else 1e-3 if run.endswith("-32") else 1e-4


@pytest.mark.parametrize("run", OURS)
def test_a_run_goes_on(run):
    saved, params, optimizer = resume(run, OURS[run])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # as Accelerate does
    optimizer.train()
    assert miss(train(optimizer, params, STEPS), saved) < allowed(run)
    assert optimizer.param_groups[0].get("d", 0) == pytest.approx(saved["d"] or 0, rel=1e-4)


def test_in_a_wrapped_rule():
    saved, params, optimizer = resume("adamw-8", partial(optim.wrap, xo.Guarded(xo.AdamW())))
    assert miss(train(optimizer, params, STEPS), saved) < allowed("adamw-8")


def test_8_bits_go_into_8_bits():
    _, params, wide = resume("adamw-8", partial(optim.AdamW, optim_bits=32))
    narrow = resume("adamw-8", partial(optim.AdamW, optim_bits=8))[2]
    assert narrow.state_dict()["state"][0]["exp_avg-int8"].dtype is torch.int8
    expected = wide.state[params[0]]["exp_avg"]
    wide.load_state_dict(narrow.state_dict())
    found = wide.state[params[0]]["exp_avg"]
    assert (found - expected).norm() < expected.norm() / 16  # half a code of three bits


def test_averaged_weights_take_no_step():
    _, params, optimizer = resume("adamw-free-eval", optim.ScheduleFreeAdamW)
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        train(optimizer, params, STEPS)


@pytest.mark.parametrize(
    ("run", "kind", "message"),
    [
        ("prodigy", optim.AdamW, "only in Prodigy"),
        ("prodigy-sliced", optim.Prodigy, "slice_p=11"),
        ("radam-free", optim.ScheduleFreeAdamW, "run of schedulefree"),
        ("sgd-free-eval", optim.ScheduleFreeAdamW, "run of schedulefree"),
        ("lamb-32", optim.AdamW, "run of bitsandbytes"),
        ("lion-8", optim.AdamW, "run of bitsandbytes"),
        ("adamw-32", optim.Lion, "run of bitsandbytes"),
        ("lion-32", optim.SGD, "run of bitsandbytes"),
    ],
)
def test_what_cannot_go_on_is_refused(run, kind, message):
    with pytest.raises(ValueError, match=message):
        resume(run, kind)


@pytest.mark.parametrize("run", [x for x in OURS if not x.endswith(("-8", "-eval"))])
def test_their_arguments_give_their_run(run):
    saved, params = torch.load(FOLDER / f"{run}.pt"), make_params(run)
    others = {"fsdp_in_use": False, "slice_p": 1} if "prodigy" in run else {}
    others |= {"optim_bits": 32, "is_paged": False} if run.endswith("-32") else {}
    start = [x.detach().clone() for x in params]
    found = train(OURS[run](params, **RUNS[run][1], **others), params, 0)
    assert miss(found, {"weights": start, "later": saved["weights"]}) < allowed(run)


def test_storage_arguments():
    params = make_params("adamw-8")
    optimizer = optim.AdamW(params, optim_bits=8, min_8bit_size=4096)
    train(optimizer, params, 0)
    assert "exp_avg-int8" in optimizer.state[params[0]]
    with pytest.raises(ValueError, match="is_paged=True"):
        optim.Lion(params, is_paged=True)


def test_d_is_shown_from_the_start():
    assert optim.Prodigy(make_params("prodigy"), d0=0.25).param_groups[0]["d"] == 0.25


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_resumes_prodigy_and_needs_no_d_in_its_groups(flat, tmp_path):
    def step(model, optimizer):
        for _ in range(3):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    options = {"options": StateDictOptions(flatten_optimizer_state_dict=flat)}
    first = (model := torch.nn.Linear(3, 3)), optim.Prodigy(model.parameters())
    step(*first)
    dcp.save(get_optimizer_state_dict(*first, **options), checkpoint_id=tmp_path)
    keys = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert not [key for key in keys if key.startswith("param_groups") and key.endswith(".d")]

    second = (twin := copy.deepcopy(model)), optim.Prodigy(twin.parameters())
    saved = get_optimizer_state_dict(*second, **options)
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(*second, saved, **options)
    assert second[1].param_groups[0]["d"] == first[1].param_groups[0]["d"] > 1e-6
    step(*first)
    step(*second)
    assert torch.equal(twin.weight, model.weight)
