"""Making and comparing checkpoints. `reseal` follows docs/checkpoints.md, not the library."""

import json
import zlib

import numpy as np
from support import BFLOAT16

import xpoptim as xo
from xpoptim._state.tree import flatten

DIGITS = slice(42, 50)


def small_run(opt=None):
    """Return a run on NumPy after two steps, in the second of which "b" had no gradient."""
    opt = opt or xo.Adam(0.1)
    params = {"w": np.arange(6, dtype="float32").reshape(2, 3), "b": np.ones(2, "float32")}
    params, state = opt.step(params, params, opt.init(params))
    return opt, *opt.step(params, {"w": params["w"], "b": None}, state)


def bits(tree):
    """Return the dtype, shape and bytes of each array, by name, whatever its backend."""
    flat = flatten(tree)
    return {name: _bits(x) for name, x in zip(flat.names, flat.leaves, strict=True)}


def _bits(x):
    if hasattr(x, "detach"):
        is_brain = "bfloat16" in str(x.dtype)
        x = x.detach().float().numpy().astype(BFLOAT16) if is_brain else x.detach().numpy()
    elif type(x).__module__.startswith("array_api_strict"):
        x = np.from_dlpack(x)
    x = np.asarray(x)
    return x.dtype.name, x.shape, x.tobytes()


def reseal(path, edit):
    """Let `edit(header, run)` change a file's JSON, and give the result a right checksum."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata, before = header["__metadata__"], header["__metadata__"]["run"]
    run = json.loads(before)
    edit(header, run)
    if metadata["run"] == before:
        metadata["run"] = json.dumps(run)
    text = json.dumps(header, separators=(",", ":")).encode()
    start = bytearray(len(text).to_bytes(8, "little") + text)
    start[DIGITS] = b"%08x" % zlib.crc32(start[: DIGITS.start] + start[DIGITS.stop :])
    path.write_bytes(start + data[end:])
