"""The text of `xpoptim inspect`."""

import numpy as np
from checkpoint.files import small_run
from support import SignMomentum

import xpoptim as xo
from xpoptim._checkpoint import describe


def test_summary_and_table(file):
    opt = xo.Groups({"e": None}, default=xo.NAdam(xo.schedules.linear(0.1, 0.0, 5)))
    params = {"w": np.ones((2, 3), "float16"), "b": np.ones(2), "e": np.ones(1000)}
    xo.save(file, opt, *opt.step(params, {"w": params["w"], "b": None}, opt.init(params)))
    assert describe(file).splitlines() == [
        f"file        {file} ({file.stat().st_size:,} bytes, checksums match)",
        f"format      version 1, written by xpoptim {xo.__version__}",
        f"optimizer   {opt!r}",
        "step        1",
        "parameters  3 arrays, 1,008 elements",
        "",
        "name  shape    dtype    updates  slots",
        "w     (2, 3)   float16  1        exp_avg float32, exp_avg_sq float32, "
        "mu_product () float32, (residual) float32",
        "b     (2,)     float64  0        exp_avg, exp_avg_sq, mu_product ()",
        "e     (1000,)  float64  -        -",
    ]


def test_code_is_shown_by_name(file):
    xo.save(file, *small_run(SignMomentum(0.5)))
    assert "SignMomentum(lazy=False, lr=0.5, beta=0.9); it holds code" in describe(file)


def test_a_name_cannot_drive_the_terminal(file):
    params = {"\x1b[2J\udc80": np.ones(1)}
    xo.save(file, xo.SGD(), params, xo.SGD().init(params))
    assert r"\x1b[2J\udc80" in describe(file)
