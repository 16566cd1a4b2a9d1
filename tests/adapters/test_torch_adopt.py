"""A run leaves torch through `adopt`, and comes back through `wrap(..., state=...)`."""

import copy

import pytest
import torch
from support import host, needs_newer, on, peer
from torch.optim import lr_scheduler
from torch_support import (
    TWINS,
    assert_same,
    drive,
    error,
    float64,  # noqa: F401
    give_gradients,
    network,
    snapshot,
)

import xpoptim as xo
import xpoptim.adapters.torch as optim

pytestmark = pytest.mark.usefixtures("float64")


def on_numpy(tree):
    if isinstance(tree, dict):
        return {key: on_numpy(item) for key, item in tree.items()}
    return tree.detach().numpy().copy()


def there_and_back(model, opt, params, state):
    """Take steps 4 to 7 on NumPy and 8 to 11 in torch again."""
    arrays, state = on_numpy(params), on_numpy(state)
    for step in range(4, 8):
        give_gradients(params.values(), step)
        arrays, state = opt.step(arrays, host({n: p.grad for n, p in params.items()}), state)
    model.load_state_dict(on("torch", arrays))
    drive(optim.wrap(opt, model.named_parameters(), state=state), model.parameters(), range(8, 12))


def assert_exact(make):
    model, unbroken = network(), network()
    reference, optimizer = make(unbroken), make(model)
    drive(reference, unbroken.parameters(), 12)
    drive(optimizer, model.parameters(), 4)
    there_and_back(model, *optim.adopt(model, optimizer))
    for found, expected, start in zip(
        *(m.parameters() for m in (model, unbroken, network())), strict=True
    ):
        if torch.equal(expected, start):
            assert_same(found, start)
        else:
            assert error([found], [expected], [start]) < 1e-9


@pytest.mark.parametrize("name", TWINS)
def test_a_native_run_goes_on_exactly(name):
    assert_exact(lambda model: getattr(torch.optim, name)(model.parameters(), **TWINS[name]))


def test_muon_keeps_its_buffer():
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = peer(torch.optim, "Muon")(model.parameters(), momentum=0.5)
    drive(optimizer, model.parameters(), 2)
    opt, _, state = optim.adopt(model, optimizer)
    assert opt == xo.Muon(momentum=0.5, ns_dtype="bfloat16")
    assert_same(state["slots"]["weight"], optimizer.state[model.weight])


def reversed_groups(model):
    a, b, c, d = model.parameters()
    return torch.optim.AdamW([{"params": [d, b], "weight_decay": 0}, {"params": [c, a], "lr": 0.1}])


def unequal_counts(model):
    optimizer = torch.optim.Adam(model[0].parameters())
    drive(optimizer, model[0].parameters(), 3)
    optimizer.add_param_group({"params": model[2].parameters()})
    return optimizer


def clipped_with_a_changed_group(model):
    groups = [
        {"params": model[0].named_parameters(), "lr": 0.1},
        {"params": model[2].named_parameters()},
    ]
    return optim.wrap(xo.Clipped(xo.SGD(momentum=0.9), 0.5), groups)


@pytest.mark.parametrize(
    "make",
    [
        reversed_groups,
        unequal_counts,
        lambda model: torch.optim.Adam(model[2].parameters()),
        lambda model: torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1), fused=True),
        lambda model: optim.LAMB(model.parameters()),
        lambda model: optim.wrap(xo.Adam(xo.schedules.cosine(0.1, steps=12)), model.parameters()),
        clipped_with_a_changed_group,
    ],
)
def test_groups_counts_and_this_modules_own_optimizers(make):
    assert_exact(make)


def test_a_parameter_that_needs_no_gradient_is_frozen_whatever_its_name():
    model = torch.nn.ParameterDict({"w[0]": torch.ones(1), "w0": torch.ones(1)})
    model["w[0]"].requires_grad_(False)
    opt, params, state = optim.adopt(model, torch.optim.Adam(model.parameters(), 0.1))
    opt.step(params, {name: torch.ones(1) for name in params}, state, inplace=True)
    assert (model["w[0]"].item(), model["w0"].item()) == (1.0, pytest.approx(0.9))
    assert list(state["slots"]) == ["w0"]


def test_neither_direction_shares_state():
    model = network()
    native = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
    drive(native, model.parameters(), 2)
    before = snapshot(native)[1]
    opt, params, state = optim.adopt(model, native)
    opt.step(params, {name: param.grad for name, param in params.items()}, state, inplace=True)
    assert_same(snapshot(native)[1], before)
    native.param_groups[0]["lr"].fill_(0.5)
    assert opt == xo.Adam(0.1)
    before = copy.deepcopy(state)
    drive(optim.wrap(opt, params, state=state), model.parameters(), 2)
    assert_same(state, before)


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_schedule_goes_on_from_the_schedulers_position(name):
    def run(steps):
        model = network()
        optimizer = getattr(torch.optim, name)(model.parameters(), **TWINS[name])
        scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 12)
        drive(optimizer, model.parameters(), steps, scheduler)
        return model, optimizer, scheduler

    model, optimizer, scheduler = run(4)
    with pytest.raises(ValueError, match=r"step=scheduler\.last_epoch"):
        optim.adopt(model, optimizer)
    opt, params, state = optim.adopt(model, optimizer, step=scheduler.last_epoch)
    there_and_back(model, opt.replace(lr=xo.schedules.linear(0.05, 0.0, steps=12)), params, state)
    assert error(model.parameters(), run(12)[0].parameters(), network().parameters()) < 1e-9


def test_a_bfloat16_state_from_jax_resumes_with_its_residuals():
    import jax

    opt, model = xo.Adam(), torch.nn.Linear(2, 2, bias=False).bfloat16()
    params = {"weight": on("jax", host(model.weight), "bfloat16")}
    state = opt.step(params, params, opt.init(params))[1]
    entry = optim.wrap(opt, model.named_parameters(), state=state).state[model.weight]
    expected = state["slots"]["weight"] | {"rounding_residual": state["residuals"]["weight"]}
    assert expected["rounding_residual"].any()
    assert_same(entry, on("torch", jax.device_get(expected)) | {"step": torch.tensor(1.0)})


class Tweaked(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: torch.optim.LBFGS(m.parameters()), "cannot adopt torch.LBFGS"),
        (lambda m: Tweaked(m.parameters()), "step is unknown"),
        (lambda m: torch.optim.Adam([*m.parameters(), torch.ones(7)]), "not in the model"),
        (lambda m: torch.optim.Adafactor(m.bfloat16().parameters()), "eps"),
    ],
)
def test_what_cannot_be_exact_raises(make, message):
    model = network()
    optimizer = make(model)
    with pytest.raises((TypeError, ValueError), match=message):
        optim.adopt(model, optimizer)


@pytest.mark.parametrize(
    ("opt", "params", "message"),
    [
        (xo.Adam(), lambda m: m.parameters(), "named_parameters"),
        (xo.Adam(), lambda m: m[:1].named_parameters(), "params does not"),
        (xo.Adam(), lambda m: m.append(torch.nn.Linear(2, 1)).named_parameters(), "'3.weight'"),
        (xo.Adam(), lambda m: {n: p.detach().t() for n, p in m.named_parameters()}, "shape"),
        (xo.Adamax(), lambda m: m.named_parameters(), "exp_inf"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(opt, params, message):
    model = network()
    state = xo.Adam().init(dict(model.named_parameters()))
    with pytest.raises(ValueError, match=message):
        optim.wrap(opt, params(model), state=state)


@pytest.mark.parametrize("opt", [xo.Adam(), xo.Lion(), xo.SGD()])
def test_a_slot_that_would_be_lost_is_refused(opt):
    params = dict(network().named_parameters())
    with pytest.raises(ValueError, match="would lose"):
        optim.wrap(opt, params, state=xo.Adam(amsgrad=True).init(params))


def test_adagrad_starts_a_late_group_as_torch_does():
    needs_newer("torch", "cannot step a late group of Adagrad")
    model = network()
    native = torch.optim.Adagrad(model[0].parameters(), initial_accumulator_value=0.25)
    native.add_param_group({"params": model[2].parameters(), "initial_accumulator_value": 5.0})
    state = optim.adopt(model, native)[2]
    drive(native, model.parameters(), 1, scale=0.0)
    assert_same(state["slots"]["2.bias"]["sum"], native.state[model[2].bias]["sum"])
