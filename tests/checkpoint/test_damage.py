"""A file that is not what was saved raises ValueError, with the cause."""

import io
import pickle

import numpy as np
import pytest
from checkpoint.files import reseal, small_run
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file

import xpoptim as xo
from xpoptim._checkpoint import container, describe


@pytest.fixture
def whole(file):
    """The bytes of a file with an array of every role."""
    opt, w = xo.SGD(np.array(0.1), momentum=0.9), np.ones(3, "float16")
    xo.save(file, opt, w, opt.init(w) | {"epoch": np.array(1)})
    return file.read_bytes()


@pytest.mark.parametrize(
    "read",
    [xo.load, lambda file: xo.load(file, opt=xo.SGD()), describe],
    ids=["load", "load with opt", "describe"],
)
def test_every_changed_byte_is_caught(file, whole, read):
    with file.open("r+b", buffering=0) as opened:
        for position, byte in enumerate(whole):
            # 0x20 changes a hex digit's case, and 0x29 turns the padding's spaces into tabs.
            for flip in (0x01, 0x20, 0x29):
                opened.seek(position)
                opened.write(bytes([byte ^ flip]))
                with pytest.raises(ValueError, match=r"damaged|not an xpoptim checkpoint"):
                    read(file)
            opened.seek(position)
            opened.write(bytes([byte]))
    assert read(file)


def test_every_truncation_is_caught(file, whole):
    with file.open("r+b", buffering=0) as opened:
        for length in reversed(range(len(whole))):
            opened.truncate(length)
            with pytest.raises(ValueError, match=r"run\.safetensors is truncated"):
                xo.load(file)


def test_an_added_byte_is_caught(file, whole):
    file.write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match=f"{len(whole) + 1} bytes, expected {len(whole)}"):
        xo.load(file)


def test_the_damaged_array_is_named(saved):
    saved.write_bytes(saved.read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match="checksum of 'slots/b/exp_avg_sq'"):
        xo.load(saved)


def npz():
    np.savez(buffer := io.BytesIO(), w=np.ones(2))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [b"epoch,loss\n" * 9, pickle.dumps({"w": [1.0] * 9}), npz(), save({"w": np.ones(2)}), save({})],
    ids=["text", "pickle", "npz", "safetensors", "empty safetensors"],
)
def test_a_foreign_file(file, content):
    file.write_bytes(content)
    with pytest.raises(ValueError, match="is not an xpoptim checkpoint"):
        xo.load(file)


def test_a_file_that_another_tool_rewrote(saved):
    with safe_open(saved, "numpy") as opened:
        metadata = opened.metadata()
    save_file({key: x + 1 for key, x in load_file(saved).items()}, saved, metadata)
    with pytest.raises(ValueError, match=r"another tool|damaged"):
        xo.load(saved)


def test_a_missing_file(file):
    with pytest.raises(FileNotFoundError):
        xo.load(file)


def test_a_newer_format(saved):
    reseal(saved, lambda header, run: header["__metadata__"].update(version="2", run="new"))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        xo.load(saved)


@pytest.mark.parametrize("length", [100_000_001, 2**64 - 1])
def test_an_absurd_header_is_refused_unread(saved, length):
    saved.write_bytes(length.to_bytes(8, "little") + saved.read_bytes()[8:])
    with pytest.raises(ValueError, match="the limit is 100000000"):
        xo.load(saved)


def test_a_file_over_the_limit_is_never_written(file, monkeypatch):
    monkeypatch.setattr(container, "HEADER_LIMIT", 500)
    with pytest.raises(ValueError, match="the limit is 500"):
        xo.save(file, *small_run())
    assert not list(file.parent.iterdir())


MALFORMED = {
    "huge shape": lambda header, run: header["params/w"].update(shape=[2**40, 2**40]),
    "negative shape": lambda header, run: header["params/w"].update(shape=[-2, -3]),
    "unknown dtype": lambda header, run: header["params/w"].update(dtype="object"),
    "overlap": lambda header, run: header["params/b"].update(data_offsets=[0, 8]),
    "no checksums": lambda header, run: header["__metadata__"].update(crc32=""),
    "no version": lambda header, run: header["__metadata__"].pop("version"),
    "deep nest": lambda header, run: header["__metadata__"].update(run="[" * 100_000),
    "array used twice": lambda header, run: run["parameters"][1].update(value="params/w"),
    "no such array": lambda header, run: run["parameters"][1].update(residual="nothing"),
    "name used twice": lambda header, run: run["parameters"][1].update(name="w"),
    "name is a number": lambda header, run: run["parameters"][1].update(name=1),
    "negative count": lambda header, run: run["parameters"][1].update(updates=-1),
    "step past int32": lambda header, run: run.update(step=2**31),
    "no step": lambda header, run: run.update(step=None),
    "no optimizer": lambda header, run: run.update(optimizer=3),
    "unknown value": lambda header, run: run.update(optimizer={"pickle": "..."}),
    "bad field": lambda header, run: run["optimizer"]["fields"].update(beta1=2),
    "code in state": lambda header, run: run.update(other={"dict": [["f", {"code": "print"}]]}),
}


@pytest.mark.parametrize("edit", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_header_with_a_right_checksum(saved, edit):
    reseal(saved, lambda header, run: None)
    assert xo.load(saved)
    reseal(saved, edit)
    with pytest.raises(ValueError, match="malformed header"):
        xo.load(saved)
