"""`identify`, `check(like=...)` and `diff` on optimizers that are not ours."""

import json
import re
import shlex
from functools import partial

import keras
import numpy as np
import optax
import pytest
import textbook
import torch
from textbook import BUGS, RIGHT, planted

import xpoptim as xo
from xpoptim._cli import main
from xpoptim.conformance import _subjects, check, identify
from xpoptim.conformance._foreign import search


@pytest.fixture
def brief(monkeypatch):
    """Cut short a search that is to find nothing."""
    monkeypatch.setattr(search, "_WORK", 8000)


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(line):
        return main(shlex.split(line)), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("kind", RIGHT)
def test_no_right_optimizer_is_accused(kind):
    check(kind, like=f"torch.{kind.__name__}")
    assert identify(kind).opt == getattr(xo, kind.__name__)()


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    kind = planted(*BUGS[bug])
    with pytest.raises(AssertionError, match=r"step \d+, parameter .* of PyTorch|is not finite"):
        check(kind, like=f"torch.{kind.__name__}")


@pytest.mark.parametrize(
    ("bug", "meant"),
    [
        ("eps under the root", xo.Adam(eps=0.0, eps_root=1e-8)),
        ("no bias correction", xo.Adam(debias_mean=False, debias_square=False)),
        ("betas swapped", xo.Adam(beta1=0.999, beta2=0.9)),
        ("decay lacks the rate", xo.AdamW(decay_mode="unscaled")),
        ("the mean square starts at one", xo.RMSprop(initial_square_avg=1.0)),
    ],
)
def test_a_bug_that_is_a_switch_is_named(bug, meant):
    found = identify(planted(*BUGS[bug]))
    assert found.opt == meant == eval(found.code)
    assert found.error < 1e-9


@pytest.mark.parametrize(
    ("bug", "step", "words"),
    [
        ("the correction has no power", 2, "on ordinary gradients\n"),
        ("decay has the wrong sign", 1, "that leave the arguments as they are"),
        ("the maximum has a sign", 1, "not finite"),
    ],
)
def test_without_a_match_the_nearest_rule_and_the_step_are_given(bug, step, words, brief):
    found = identify(kind := planted(*BUGS[bug]))
    assert (found.opt, found.step, type(found.nearest).__name__) == (None, step, kind.__name__)
    assert found.error > 0.01
    assert words in str(found)


@pytest.mark.parametrize(
    "instead",
    [
        "np.where(abs(g) < 1e-12, 0, g)",
        "np.clip(g, -np.inf, 1000)",
        "g * (self.t < 100)",
        "g * (1.01 if g.size > 4096 else 1)",
        "0 * g",
    ],
)
def test_what_ordinary_gradients_hide_is_no_match(instead, brief):
    assert identify(planted(textbook.SGD, "g + self.decay", f"{instead} + self.decay")).opt is None


def test_what_an_argument_puts_off_until_later_is_no_match(brief):
    class Later(textbook.SGD):
        def __init__(self, lr=0.1, switch_at=1000):
            super().__init__(lr)
            self.switch_at = switch_at

        def update(self, w, g, s):
            return w - self.lr * (g if self.t < self.switch_at else np.sign(g))

    assert identify(Later).opt is None


def test_an_argument_that_is_ignored_is_reported():
    assert "No field follows its betas[1]" in str(identify(planted(*BUGS["beta2 is ignored"])))


def test_numbers_in_the_code_are_fitted():
    found = identify(lambda: textbook.Adam(0.003, (0.85, 0.98), 1e-6))
    assert found.opt == xo.Adam(0.003, beta1=0.85, beta2=0.98, eps=1e-6)
    # Shampoo takes these very steps at first, and is chaotic afterwards.
    assert identify(lambda: textbook.SGD(0.05, 0.9)).opt == xo.SGD(0.05, momentum=0.9)


class Returns:
    def __init__(self, step_size):
        self.rate = step_size

    def apply_gradients(self, grads, params):
        return {name: params[name] - self.rate * grads[name] for name in params}


class Writes(Returns):
    def apply_gradients(self, params, grads):
        for param, grad in zip(params, grads, strict=True):
            param -= self.rate * grad


class Sign(xo.Rule):
    lr: xo.Scalar = 0.1

    def update(self, xp, param, grad, t):
        return -self.lr * xp.sign(grad), {}


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))


@pytest.mark.parametrize(
    ("subject", "arguments", "meant"),
    [
        (torch.optim.AdamW, {"lr": 0.01, "amsgrad": True}, xo.AdamW(0.01, amsgrad=True)),
        (partial(torch.optim.SGD, momentum=0.8), {}, xo.SGD(momentum=0.8)),
        (lambda params: torch.optim.SGD(params, 0.5), {}, xo.SGD(0.5)),
        (torch.optim.Muon, {}, xo.Muon(ns_dtype="bfloat16")),
        (keras.optimizers.RMSprop, {}, xo.like.keras.RMSprop()),
        (optax.sgd, {"learning_rate": 0.01, "momentum": 0.5}, xo.SGD(0.01, momentum=0.5)),
        (CLIPPED, {}, xo.Clipped(xo.SGD(0.1), 1.0)),
        (Returns, {"step_size": 0.25}, xo.SGD(0.25)),
        (Writes, {}, xo.SGD(0.001)),
        (Sign, {}, xo.Signum(0.1, beta=None)),
        (xo.Cautious(xo.Lion()), {}, xo.Cautious(xo.Lion())),
    ],
)
def test_each_kind_of_subject_is_identified(subject, arguments, meant):
    found = identify(subject, **arguments)
    assert found.opt == meant == eval(found.code)


def test_a_new_rule_needs_no_new_code(monkeypatch):
    class Power(xo.Descent):
        power: xo.Scalar = 0.5
        halved: bool = False

        def descend(self, xp, param, grad, t):
            return -self.lr * xp.sign(grad) * xp.abs(grad) ** self.power / (1 + self.halved), {}

    monkeypatch.setitem(_subjects.RULES, "Power", Power)

    class Theirs(textbook.Textbook):
        def __init__(self, lr, power):
            super().__init__(lr)
            self.power = power

        def update(self, w, g, s):
            return w - self.lr * np.sign(g) * abs(g) ** self.power / 2

    assert identify(Theirs, lr=0.01, power=0.7).opt == Power(0.01, power=0.7, halved=True)


@pytest.mark.parametrize(
    ("subject", "like"),
    [
        (torch.optim.NAdam, "torch.NAdam"),
        (keras.optimizers.SGD, "keras.SGD"),
        (optax.adam, "torch.Adam"),
        (Returns, "torch.SGD"),
        (xo.Adamax, "torch.Adamax"),
    ],
)
def test_each_kind_of_subject_is_replayed(subject, like):
    check(subject, like=like)


class Bridge(xo.Optimizer):
    """The same on every backend, and no Adam."""

    lr: xo.Scalar = 1e-3

    def init(self, params, **options):
        return xo.Adam(self.lr).init(params, **options)

    def step(self, params, grads, state, *, inplace=False):
        return xo.Adam(self.lr, debias_square=False).step(params, grads, state, inplace=inplace)


def test_a_wrong_adam_behind_a_bridge_fails(command):
    with pytest.raises(AssertionError, match="step 1"):
        check(Bridge(), like="torch.Adam")
    line = "conformance --optimizer xpoptim:LBFGS --backend numpy --check recordings"
    status, text = command(line)
    assert status == 1
    assert "no recording applies to LBFGS" in text


def test_recordings_that_do_not_apply_are_listed_and_none_at_all_is_a_failure(capsys):
    check(textbook.Adam, like="torch.Adam")
    assert "torch.Adam/training-none (it cannot be given sparse" in capsys.readouterr().out
    with pytest.raises(AssertionError, match=r"(?s)nothing was checked.*it takes no learning_rate"):
        check(lambda: textbook.Adam(), like="optax.adam")


def test_a_default_that_differs_is_told_from_a_formula_that_does():
    kind = planted(textbook.RMSprop, "alpha=0.99", "alpha=0.9")
    with pytest.raises(AssertionError, match=r"agrees when given alpha=0\.99"):
        check(kind, like="torch.RMSprop")
    check(kind, like="torch.RMSprop", alpha=0.99)


def test_a_torch_class_must_follow_its_groups_rate():
    class Stuck(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = self.defaults["lr"]
            super().step()

    with pytest.raises(AssertionError, match=r"step 1.*with the arguments in several"):
        check(Stuck, like="torch.SGD")


def test_the_commands(command, tmp_path):
    status, text = command("identify 'textbook:AdamW(0.01, b2=0.95)'")
    assert (status, "\n  xo.AdamW(lr=0.01, beta2=0.95)\n" in text) == (0, True)
    files = f"--json {tmp_path}/a.json --html {tmp_path}/a.html"
    assert command(f"conformance --optimizer textbook:Adam --like torch.Adam {files}")[0] == 0
    assert json.loads((tmp_path / "a.json").read_text())["counts"]["passed"] == 9
    status, text = command("conformance --optimizer textbook:Adam --like keras.Adam")
    assert status == 1
    assert "0 passed, 1 failed" in command(re.search("xpoptim (conformance .*)", text)[1])[1]


def test_diff_reads_a_foreign_optimizer_as_it_does_a_dialects(command):
    text = command("diff textbook:RMSprop keras.RMSprop")[1]
    assert re.search(r"alpha=0.99 +rho=0.9", text)
    assert re.search(r"under the root +none +epsilon=1e-07", text)
    row = partial(re.search, "as they are(.*)")
    assert row(text)[1].split() == row(command("diff torch.RMSprop keras.RMSprop")[1])[1].split()


def test_diff_measures_what_is_no_rule(command, brief, monkeypatch):
    monkeypatch.setattr(textbook, "Late", planted(*BUGS["the correction has no power"]), False)
    text = command("diff xo.Adam 'textbook:Late(lr=0.01)'")[1]
    assert "No rule matches" in text
    assert "With the same arguments, they part at step 2" in text
    assert command("identify textbook:Late")[0] == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("identify torch.optim.Adam", "as in torch.optim:Adam"),
        ("identify torch.optim:LBFGS", "takes no step"),
        ("identify 'textbook:Adam(lrr=1)'", "Did you mean 'lr'"),
        ("identify textbook:BUGS", "expected a torch, Keras"),
        ("identify textbook:planted", "has no default kind"),
        ("conformance --optimizer torch.optim:Adam", "--like torch.Adam"),
        ("conformance --like torch.Adam", "needs an --optimizer"),
        ("conformance --optimizer textbook:Adam --like torch.Adan", "no torch optimizer"),
        ("conformance --optimizer textbook:Adam --like torch.Adam --backend jax", "not on jax"),
        ("conformance --optimizer textbook:Adam --like torch.Adam --check resume", "only replays"),
    ],
)
def test_bad_input_is_refused(command, line, words):
    status, text = command(line)
    assert (status, words in text) == (2, True)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="pass its class"):
        identify(textbook.Adam())


GRADS = [[1.0, -2.0], [0.5, 3.0], [0.0, 0.0], [-4.0, 0.25], [2.0, 1.0], [0.125, -0.5], [1.5, 1.0]]
LARS = {"weight_decay": 0.5, "decay_mode": "trust", "trust_coefficient": 0.5, "eps": 1e-8}


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        # timm 1.0.32
        (
            xo.Adan(weight_decay=0.5, eps_root=None, weight_diff_by_beta2=True, proximal=True),
            [0.6463916865649246, -1.5535299389159936],
        ),
        (
            xo.LARS(**LARS, ratio_guard="grad", lr_in_momentum=False),
            [0.5646524151255026, -1.3937055760717063],
        ),
        # pytorch-optimizer 4.1.0
        (xo.RAdam(rest_at_first=True), [0.9998623373132023, -2.0007260362096884]),
        (xo.ADOPT(clip_counts_first=True), [0.9839566996903985, -2.0536491568927]),
        (
            xo.Yogi(initial_accumulator_value=0.1, fill_mean=True),
            [0.9599466241295228, -2.0424227654319034],
        ),
        # Paddle 3.3.1
        (
            xo.Adamax(beta1=0.5, beta2=0.75, eps=0.25, eps_on_old_max=True),
            [0.8342727964247226, -2.026976042512191],
        ),
    ],
)
def test_a_switch_gives_the_numbers_of_the_library_that_has_it(opt, expected):
    opt, start = opt.replace(lr=xo.schedules.piecewise([0.1, 0.05], [4])), np.array([1.0, -2.0])
    weight, state = start, opt.init(start)
    for grad in GRADS:
        weight, state = opt.step(weight, np.array(grad), state)
    np.testing.assert_allclose(weight - start, expected - start, rtol=1e-7)


@pytest.mark.parametrize("stale", ["lr", "weight_decay", "betas"])
def test_a_torch_optimizer_that_ignores_its_groups_is_caught(stale, brief):
    class AdamW(torch.optim.AdamW):
        def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
            super().__init__(params, lr, betas, eps, weight_decay)

        def step(self):
            for group in self.param_groups:
                group[stale] = self.defaults[stale]
            super().step()

    assert identify(AdamW).opt is None
    with pytest.raises(AssertionError, match=r"in several|changing rate"):
        check(AdamW, like="torch.AdamW")
