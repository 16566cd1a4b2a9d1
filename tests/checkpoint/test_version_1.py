"""version_1.safetensors was written by xpoptim 0.1.0. It stays as it is, and must always load.

It names every built-in rule and schedule with all their fields, so renaming one fails here.
"""

import hashlib
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
from checkpoint.files import DIGITS, bits
from support import BFLOAT16, host, on

import xpoptim as xo
from xpoptim import schedules as s

FILE = Path(__file__).with_name("version_1.safetensors")

RULES = {
    "SGD": xo.SGD(s.linear(0.2, 0.0, 14), momentum=0.5),
    "Adam": xo.Adam(s.constant(0.1), amsgrad=True),
    "AdamW": xo.AdamW(s.warmup(s.cosine(0.1, 100), 10)),
    "NAdam": xo.NAdam(s.cosine_restarts(0.1, 5, growth=2.0)),
    "Adamax": xo.Adamax(s.exponential(0.1, 5, 0.5, staircase=True)),
    "RAdam": xo.RAdam(s.polynomial(0.1, 0.0, 2.0, 100)),
    "Adagrad": xo.Adagrad(s.inverse_sqrt(0.1)),
    "Adadelta": xo.Adadelta(s.piecewise([1.0, 0.1], [5])),
    "RMSprop": xo.RMSprop(s.table([0.1, 0.01]), centered=True),
    "Rprop": xo.Rprop(np.array(0.25, "float32")),
    "ASGD": xo.ASGD(s.one_cycle(0.1, 100)),
    "Adafactor": xo.Adafactor(s.join([0.1, s.constant(0.01)], [5])),
    "FTRL": xo.FTRL(),
    "LAMB": xo.LAMB(),
    "LARS": xo.LARS(inner=xo.SGD(0.1)),
    "Lion": xo.Lion(),
}
MUON = xo.Muon(any_rank=True, ns_dtype=None, momentum_encoding="float")  # as it was then
OPT = xo.Clipped(xo.Groups(RULES | {"冻结/*": None}, by_ndim={2: MUON}), math.inf)
VALUES = np.arange(1.0, 7.0).reshape(2, 3)
PARAMS = dict.fromkeys([*RULES, "Muon"], VALUES.astype("float32")) | {
    "AdamW": VALUES.astype(BFLOAT16),
    "Lion": VALUES.astype("float16"),
    "冻结/a.b": np.array(3, "int32"),
}


def test_the_file_is_untouched():
    assert hashlib.sha256(FILE.read_bytes()).hexdigest() == (
        "f25e7fa942e6b77d28dc4a9f5691257ebb7379ef4997992edf9e60f717accfdc"
    )


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_it_loads(backend):
    opt, params, state = xo.load(FILE, like=on(backend, PARAMS))
    assert opt == OPT
    assert bits(params) == bits(PARAMS)
    assert (state["step"], state["epoch"]) == (7, 2)
    assert sorted(state["residuals"]) == ["AdamW", "Lion"]
    assert all((x == 2.0**-12).all() for x in host(state["residuals"]).values())
    assert all((x == 0.5).all() for held in host(state["slots"]).values() for x in held.values())


def test_it_goes_on():
    opt, params, state = xo.load(FILE)
    grads = {name: np.ones((2, 3), "float32") for name in [*RULES, "Muon"]}
    params = host(opt.step(params, grads, state)[0])
    # Every slot holds 0.5. The schedule is at step 7, and Adam's parameter at its third update.
    np.testing.assert_allclose(VALUES - params["SGD"], 0.1 * (0.5 * 0.5 + 1), rtol=1e-5)
    adam = 0.1 * (0.55 / (1 - 0.9**3)) / math.sqrt(0.5005 / (1 - 0.999**3))
    np.testing.assert_allclose(VALUES - params["Adam"], adam, rtol=0, atol=2.0**-22)


def test_the_documented_format_is_enough_to_read_it():
    data = FILE.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    assert int(data[DIGITS], 16) == zlib.crc32(data[: DIGITS.start] + data[DIGITS.stop : start])
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__")
    arrays = {key: data[start:][slice(*entry["data_offsets"])] for key, entry in header.items()}
    assert metadata["version"] == "1"
    assert metadata["crc32"].split() == [f"{zlib.crc32(x):08x}" for x in arrays.values()]
    adam = json.loads(metadata["run"])["parameters"][1]
    assert (adam["name"], adam["updates"]) == ("Adam", 2)
    assert arrays[adam["value"]] == VALUES.astype("<f4").tobytes()
