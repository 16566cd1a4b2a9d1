"""The state of the torch adapter: saved, loaded, pickled and edited."""

import copy
import io
import pickle
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import peer
from torch_support import (
    NAMED,
    TWINS,
    assert_as_torch,
    assert_same,
    drive,
    error,
    float64,  # noqa: F401
    snapshot,
    weights,
)

import xpoptim as xo
import xpoptim.adapters.torch as optim


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("first", "second"), [(optim, torch.optim), (torch.optim, optim)])
@pytest.mark.parametrize("name", TWINS)
def test_loads_to_and_from_torch(name, first, second):
    params, unbroken = weights(), weights()
    drive(getattr(torch.optim, name)(unbroken, **TWINS[name]), unbroken, 8)
    saver, loader = getattr(first, name)(params, **TWINS[name]), getattr(second, name)(params)
    drive(saver, params, 4)
    loader.load_state_dict(through_a_file(saver.state_dict()))
    drive(loader, params, range(4, 8))
    assert error(params, unbroken, weights()) < 1e-9


@pytest.mark.parametrize("flag", ["foreach", "fused"])
def test_torchs_faster_implementations_accept_the_state(flag):
    params, unbroken = weights(torch.float32), weights(torch.float32)
    drive(torch.optim.AdamW(unbroken, 0.1), unbroken, 4)
    saver, loader = optim.AdamW(params, 0.1, **{flag: True}), torch.optim.AdamW(params)
    drive(saver, params, 2)
    loader.load_state_dict(saver.state_dict())
    drive(loader, params, range(2, 4))
    assert error(params, unbroken, weights(torch.float32)) < 1e-5


def test_muon_loads_to_and_from_torch():
    params = weights(torch.float32)
    theirs = peer(torch.optim, "Muon")(params)
    ours, again = optim.Muon(params), optim.Muon(params, 0.5)
    drive(ours, params, 2)
    theirs.load_state_dict(ours.state_dict())
    again.load_state_dict(theirs.state_dict())
    assert_same(again.state_dict(), ours.state_dict())


def compensated(params):
    return optim.wrap(xo.NAdam(xo.schedules.cosine(0.01, steps=9)), params)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        *((getattr(optim, name), torch.float64) for name in NAMED),
        *((make, t) for make in (optim.NAdam, compensated) for t in (torch.bfloat16, torch.half)),
    ],
)
def test_a_resumed_run_is_bit_equal(make, dtype):
    params = weights(dtype)
    optimizer = make(params)
    drive(optimizer, params, 3)
    loaded = make(copy.deepcopy(params))
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for one in [optimizer, *copies]:
        drive(one, one.param_groups[0]["params"], range(3, 6))
    for one in copies:
        assert_same(snapshot(one), snapshot(optimizer))


@pytest.mark.parametrize("module", [optim, torch.optim])
def test_loading_copies(module):
    params = weights()
    source, target = module.AdamW(params), optim.AdamW(others := weights())
    drive(source, params, 2)
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    drive(target, others, 2)
    assert_same(snapshot(source), before)


def test_loading_keeps_what_torch_would_round_garble_or_drop():
    params = weights(torch.bfloat16)
    source = optim.AdamW(params, state_dtype="float32", compensate=True)
    drive(source, params, 2)
    source.state[params[0]].update(note="warm", seen=torch.tensor(1001), log=[torch.tensor(0.1)])
    target = optim.AdamW([{"params": params, "layer": 3}])
    target.load_state_dict(source.state_dict())
    assert_same(target.state_dict()["state"], source.state_dict()["state"])
    assert target.state[params[0]]["exp_avg"].dtype is torch.float32
    assert target.param_groups[0]["layer"] == 3


def test_loaded_slots_take_the_parameters_layout_and_at_least_the_usual_precision():
    params = weights(torch.float16)
    source = torch.optim.SGD(params, momentum=0.9)
    drive(source, params, 1)
    params[0].data = params[0].data.T.contiguous().T
    target = optim.SGD(params)
    target.load_state_dict(source.state_dict())
    buffer = target.state[params[0]]["momentum_buffer"]
    assert (buffer.dtype, buffer.stride()) == (torch.float32, params[0].stride())
    assert_same(buffer, params[0].grad.float())


def loaded_into(saver, loader):
    def script(module, params):
        source = getattr(torch.optim, saver)(params, 0.05, weight_decay=0.5)
        drive(source, params, 2)
        target = getattr(module, loader)(params)
        target.load_state_dict(source.state_dict())
        drive(target, params, range(2, 5))

    return script


def from_an_old_torch(module, params):
    optimizer = module.Adam(params)
    drive(optimizer, params, 3)
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        entry["step"] = 3
    for key in "maximize", "foreach", "decoupled_weight_decay":
        saved["param_groups"][0].pop(key, None)
    optimizer.load_state_dict(saved)
    drive(optimizer, params, 2)


def with_scalars_as_numbers(name):
    def script(module, params):
        source = getattr(torch.optim, name)(params)
        drive(source, params, 3)
        saved = copy.deepcopy(source.state_dict())
        for entry in saved["state"].values():
            entry.update({key: x.item() for key, x in entry.items() if not x.ndim})
        target = getattr(module, name)(params)
        target.load_state_dict(saved)
        drive(target, params, 2)

    return script


def after_a_whole_cycle(module, params):
    optimizer = module.Adam(params)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    drive(optimizer, params, 10, cycle)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.param_groups[0]["lr"] = 0.01
    drive(optimizer, params, 2)


def through_adamw_and_out(module, params):
    between, last = module.AdamW(params), torch.optim.Adam(params)
    between.load_state_dict(torch.optim.Adam(params, weight_decay=0.5).state_dict())
    last.load_state_dict(between.state_dict())
    drive(last, params, 2)


def with_another_initial_sum(module, params):
    optimizer = module.Adagrad(params, initial_accumulator_value=0.2)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["initial_accumulator_value"] = 5.0
    optimizer.load_state_dict(saved)
    drive(optimizer, params, 2)


def from_a_sparse_buffer(module, params):
    source = torch.optim.SGD(params, 0.1, 0.9)
    for param in params:
        param.grad = torch.ones_like(param).to_sparse(1)
    source.step()
    target = module.SGD(params)
    target.load_state_dict(source.state_dict())
    for _ in range(2):
        target.step()


def with_hooks(module, params):
    optimizer, seen = module.Adam(params), []
    drive(optimizer, params, 2)

    def forget_one(_, saved):
        return saved | {"state": {1: saved["state"][1]}}

    optimizer.register_load_state_dict_pre_hook(forget_one)
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1]
    drive(optimizer, params, 2)


@pytest.mark.parametrize(
    "script",
    [
        loaded_into("AdamW", "Adam"),  # the saved `decoupled_weight_decay` decides
        loaded_into("Adam", "AdamW"),
        from_an_old_torch,
        from_a_sparse_buffer,
        with_hooks,
        with_scalars_as_numbers("NAdam"),
        with_scalars_as_numbers("ASGD"),
        after_a_whole_cycle,
        through_adamw_and_out,
        with_another_initial_sum,
    ],
)
@pytest.mark.usefixtures("float64")
def test_loading_means_what_it_means_in_torch(script):
    assert_as_torch(script)


@pytest.mark.parametrize("loader", [optim.Lion, optim.SGD])
def test_a_state_with_more_slots_from_another_rule_is_refused(loader):
    params = weights()
    source = torch.optim.Adam(params)
    drive(source, params, 1)
    with pytest.raises(ValueError, match=r"'exp_avg_sq'.*would lose"):
        loader(params).load_state_dict(source.state_dict())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("Rprop", {"etas": (0.3, 1.5), "step_sizes": (0.005, 0.02)}),
        ("Adafactor", {"eps": (0.5, 2.0)}),
    ],
)
def test_wrap_reads_torchs_pairs(name, pairs, loaded):
    params, expected = weights(), weights()
    native = getattr(torch.optim, name)(expected, **pairs)
    wrapped = optim.wrap(getattr(xo, name)(), [{"params": params} | ({} if loaded else pairs)])
    if loaded:
        wrapped.load_state_dict(native.state_dict())
    assert error(drive(wrapped, params, 6), drive(native, expected, 6), weights()) < 1e-9


def test_a_schedule_goes_on_after_a_stretch_without_one():
    params, saved = weights(), None
    for lr in xo.schedules.cosine(0.1, 10), 0.1, xo.schedules.cosine(0.1, 10):
        optimizer = optim.wrap(xo.Adam(lr), params)
        if saved is not None:
            optimizer.load_state_dict(saved)
        drive(optimizer, params, 2)
        saved = optimizer.state_dict()
    assert optimizer.param_groups[0]["step"] == 6


def test_a_rate_from_jax_does_not_break_torch_load():
    optimizer = optim.wrap(xo.Adam(jnp.array(0.5)), weights())
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["lr"] == 0.5


def test_a_checkpoint_of_a_capturable_optimizer_loads():
    params = weights()
    optimizer = optim.Adam(params)
    optimizer.load_state_dict(torch.optim.Adam(params, 0.5, capturable=True).state_dict())
    drive(optimizer, params, 1)
    assert (optimizer.param_groups[0]["lr"], optimizer.state[params[0]]["step"]) == (0.5, 1)


def test_numpy_numbers_in_a_group_do_not_break_torch_load():
    optimizer = optim.Adam(weights(), lr=np.float64(0.1), betas=(np.float32(0.5), 0.9))
    optimizer.param_groups[0]["eps"] = np.float64(0.25)
    (group,) = through_a_file(optimizer.state_dict())["param_groups"]
    assert (group["lr"], group["betas"], group["eps"]) == (0.1, (0.5, 0.9), 0.25)


def new_data(x):
    x.data = x.data + 7


EDITS = {
    "count replaced": lambda o, p: o.state[p].update(step=torch.tensor(50.0)),
    "count written": lambda o, p: o.state[p]["step"].zero_(),
    "count's memory replaced": lambda o, p: new_data(o.state[p]["step"]),
    "slot replaced": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "slot written": lambda o, p: o.state[p]["exp_avg"].mul_(-3),
    "slot's memory replaced": lambda o, p: new_data(o.state[p]["exp_avg_sq"]),
    "slots reordered": lambda o, p: o.state[p].update(exp_avg=o.state[p].pop("exp_avg")),
    "entry replaced": lambda o, p: o.state.update({p: copy.deepcopy(o.state.pop(p))}),
    "entry deleted": lambda o, p: o.state.pop(p),
    "entry cleared": lambda o, p: o.state[p].clear(),
    "key added": lambda o, p: o.state[p].update(old=p.detach().clone(), note="kept"),
    "value beside the entries": lambda o, p: o.state.update(epoch=3),
    "state cleared": lambda o, p: o.state.clear(),
    "state replaced": lambda o, p: setattr(o, "state", type(o.state)(dict)),
    "memory shared": lambda o, p: [x.share_memory_() for x in o.state[p].values()],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_means_what_it_means_in_torch(edit):
    counts = []

    def script(module, params):
        optimizer = module.AdamW(params)
        drive(optimizer, params, 3)
        EDITS[edit](optimizer, params[1])
        drive(optimizer, params, range(3, 6))
        counts.append([optimizer.state[param]["step"].item() for param in params])

    assert_as_torch(script)
    assert counts[0] == counts[1]


def test_a_buffer_reset_to_none_starts_again():
    def script(module, params):
        optimizer = module.SGD(params, 0.1, momentum=0.9, dampening=0.5)
        drive(optimizer, params, 2)
        optimizer.state[params[0]]["momentum_buffer"] = None
        drive(optimizer, params, 2)

    assert_as_torch(script)


@pytest.mark.parametrize("edit", ["slot replaced", "entry deleted", "state replaced"])
def test_an_offloaded_or_dropped_slot_is_freed_at_once(edit):
    params = weights()
    optimizer = optim.AdamW(params)
    drive(optimizer, params, 3)
    slot = weakref.ref(optimizer.state[params[0]]["exp_avg"])
    EDITS[edit](optimizer, params[0])
    assert slot() is None


def test_a_parameter_without_a_gradient_has_no_state():
    params = weights()
    optimizer = optim.Adam([*params, torch.ones(3, dtype=torch.int8)])
    drive(optimizer, params[1:], 2)
    assert list(optimizer.state_dict()["state"]) == [1]


@pytest.mark.parametrize(("start", "end"), [(2**24 - 2, 2**24 + 3), (2**31 - 3, 2**31 - 1)])
def test_counts_stay_exact_and_then_stick(start, end):
    params = weights(torch.float32)
    optimizer = optim.Adam(params)
    drive(optimizer, params, 1)
    optimizer.state[params[0]]["step"] = start
    drive(optimizer, params, 5)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert [optimizer.state[param]["step"].item() for param in params] == [end, 6]


def test_counts_do_not_follow_a_narrow_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        param = torch.ones(1, requires_grad=True)
        optimizer = optim.Adam([param])
        drive(optimizer, [param], 259)
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[param]["step"].item() == 259


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.bfloat16, {}, {"exp_avg": torch.bfloat16}),
        (torch.float16, {}, {"exp_avg": torch.float32}),
        (torch.float32, {"state_dtype": "bfloat16"}, {"exp_avg": torch.bfloat16}),
        (
            torch.bfloat16,
            {"state_dtype": torch.float32, "compensate": True},
            {"exp_avg": torch.float32, "rounding_residual": torch.float32},
        ),
    ],
)
def test_named_classes_keep_torchs_memory_unless_asked(dtype, options, expected):
    params = weights(dtype)
    optimizer = optim.Adam(params, **options)
    drive(optimizer, params, 2)
    found = {key: x.dtype for key, x in optimizer.state[params[0]].items()}
    assert found == expected | {"exp_avg_sq": expected["exp_avg"], "step": torch.float32}
