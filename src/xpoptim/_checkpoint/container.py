"""A safetensors file in which a checksum covers every byte.

The safetensors library reads these files but cannot write them: it wants every array on the host
at once, and gives no control over the bytes of the header, which the checksum needs.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from xpoptim._backends import NUMPY, Host
from xpoptim._util.typing import Shape

VERSION = 1
HEADER_LIMIT = 100_000_000  # bytes; the safetensors library refuses more

DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in DTYPES.items()}
# safetensors lacks this dtype. Such an array is written as pairs, and the metadata lists its key.
_PAIRED = "complex128"
DTYPES[_PAIRED] = "F64"

# The header of every version starts with this and its own checksum, so that a damaged version
# number is told apart from a newer one.
_MAGIC = b'{"__metadata__":{"xpoptim_crc32":"'
_DIGITS = slice(8 + len(_MAGIC), 8 + len(_MAGIC) + 8)
_CHUNK = 1 << 20


class Tensor(NamedTuple):
    """An array to write. Its values are fetched only when its turn comes."""

    dtype: str
    shape: Shape
    fetch: Callable[[], Host]


class Stored(NamedTuple):
    """An array in a file."""

    dtype: str
    shape: Shape
    offset: int
    checksum: int

    @property
    def size(self) -> int:
        return _size(self.dtype, self.shape)


def _size(dtype: str, shape: Shape) -> int:
    return int(NUMPY.dtype(dtype).itemsize) * math.prod(shape)


def _little_endian(dtype: str) -> Any:
    return NUMPY.dtype(dtype) if dtype == "bfloat16" else np.dtype(dtype).newbyteorder("<")


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def write(file: BinaryIO, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    """Write the arrays a chunk at a time, and then the header that vouches for them."""
    # Widest first, so that every array is aligned for readers that map the file.
    tensors = dict(sorted(tensors.items(), key=lambda item: -_size(item[1].dtype, ())))
    length = len(_header(metadata, tensors, [0] * len(tensors)))
    if length - 8 > HEADER_LIMIT:
        raise ValueError(
            f"cannot save {len(tensors)} arrays in one file: the header would have "
            f"{length - 8} bytes, and the limit is {HEADER_LIMIT}"
        )
    file.seek(length)
    checksums = [_write_array(file, key, tensor) for key, tensor in tensors.items()]
    file.seek(0)
    file.write(_header(metadata, tensors, checksums))


def _write_array(file: BinaryIO, key: str, tensor: Tensor) -> int:
    values, checksum = tensor.fetch(), 0
    if values.shape != tensor.shape:
        raise ValueError(f"{key} claims the shape {tensor.shape}, but has {values.shape}")
    for chunk in _chunks(values):
        # A copy, so that the checksum is of what is written even if another thread is stepping.
        data = np.asarray(chunk, _little_endian(tensor.dtype), order="C").tobytes()
        checksum = zlib.crc32(data, checksum)
        file.write(data)
    return checksum


def _chunks(x: Host) -> Iterator[Host]:
    """Cut an array of any layout into small views, in row-major order."""
    if x.nbytes <= _CHUNK:
        yield x
    elif rows := _CHUNK * len(x) // x.nbytes:
        yield from (x[start : start + rows] for start in range(0, len(x), rows))
    else:
        for row in x:
            yield from _chunks(row)


def _header(metadata: Mapping[str, str], tensors: Mapping[str, Tensor], sums: list[int]) -> bytes:
    own = {"xpoptim_crc32": "0" * 8, "version": str(VERSION), **metadata}
    paired = [key for key, tensor in tensors.items() if tensor.dtype == _PAIRED]
    own |= {_PAIRED: to_json(paired)} if paired else {}
    entries: dict[str, Any] = {"__metadata__": own | {"crc32": " ".join(f"{s:08x}" for s in sums)}}
    end = 0
    for key, (dtype, shape, _) in tensors.items():
        start, end = end, end + _size(dtype, shape)
        shape = (*shape, 2) if dtype == _PAIRED else shape
        entries[key] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = to_json(entries).encode()
    text += b" " * (-len(text) % 8)
    header = bytearray(len(text).to_bytes(8, "little") + text)
    header[_DIGITS] = _seal(header)
    return bytes(header)


def _seal(header: bytes | bytearray) -> bytes:
    """Return the checksum of the length and the header, without the checksum's own digits."""
    return b"%08x" % zlib.crc32(header[_DIGITS.stop :], zlib.crc32(header[: _DIGITS.start]))


class Reader:
    """An open file whose header has been checked. It hands out each array once.

    Attributes:
        metadata: The strings that were given to `write`, and the version.
        tensors: The arrays by key.
    """

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self.size = os.fstat(file.fileno()).st_size
        header = self._read_header()
        with self.parsing():
            entries = json.loads(header[8:])
            self.metadata: dict[str, str] = entries.pop("__metadata__")
            version = int(self.metadata["version"])
        if version != VERSION:
            raise self.error(
                f"has format version {version}, and this xpoptim reads version {VERSION}: "
                "upgrade xpoptim to load a newer format"
            )
        self.tensors: dict[str, Stored] = {}
        end = len(header)
        with self.parsing():
            checksums = self.metadata["crc32"].split()
            for (key, entry), checksum in zip(entries.items(), checksums, strict=True):
                self.tensors[key] = _stored(key, entry, len(header), end, int(checksum, 16))
                end += self.tensors[key].size
            for key in json.loads(self.metadata.get(_PAIRED, "[]")):
                dtype, shape, *place = self.tensors[key]
                if (dtype, shape[-1:]) != ("float64", (2,)):
                    raise ValueError(f"{key} does not hold pairs")
                self.tensors[key] = Stored(_PAIRED, shape[:-1], *place)
        if end != self.size:
            cause = "truncated" if self.size < end else "damaged"
            raise self.error(f"is {cause}: it has {self.size} bytes, expected {end}")
        self._unread = dict(self.tensors)

    def _read_header(self) -> bytes:
        start = self._file.read(_DIGITS.start)
        length = int.from_bytes(start[:8], "little")
        is_ours = _MAGIC.startswith(start[8:])
        if not is_ours and start[8:9] != b"{":
            raise self.error("is not an xpoptim checkpoint, nor any safetensors file")
        if len(start) < _DIGITS.start and is_ours:
            raise self.error(f"is truncated, or not a checkpoint: it has only {self.size} bytes")
        if length > HEADER_LIMIT:
            raise self.error(
                f"is damaged: it claims a header of {length} bytes, and the limit is {HEADER_LIMIT}"
            )
        if not is_ours:
            raise self.error(
                "is not an xpoptim checkpoint: another tool wrote or rewrote this safetensors "
                "file, or its first bytes are damaged"
            )
        if 8 + length > self.size:
            raise self.error(
                f"is truncated or damaged: it has {self.size} bytes, and a header of {length}"
            )
        self._file.seek(0)
        header = self._file.read(8 + length)
        if header[_DIGITS] != _seal(header):
            raise self.error("is damaged: the checksum of its header does not match")
        return header

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self._file.name} {problem}")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report whatever goes wrong with a header that has a right checksum as a bad file."""
        try:
            yield
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise self.error(f"has a malformed header: {error!r:.300}") from error

    def take(self, key: str) -> Host:
        """Read an array and verify it."""
        with self.parsing():
            # Only once, so that a small file cannot ask for much memory.
            stored = self._unread.pop(key)
            values = np.empty(stored.shape, _little_endian(stored.dtype))
        data = values.reshape(-1).view(np.uint8).data
        self._file.seek(stored.offset)
        self._file.readinto(data)
        self._verify(key, zlib.crc32(data))
        return values.astype(NUMPY.dtype(stored.dtype), copy=False)

    def verify_rest(self) -> None:
        """Verify the arrays that nobody took."""
        for key, stored in self._unread.items():
            self._file.seek(stored.offset)
            checksum = 0
            for done in range(0, stored.size, _CHUNK):
                checksum = zlib.crc32(self._file.read(min(_CHUNK, stored.size - done)), checksum)
            self._verify(key, checksum)

    def _verify(self, key: str, checksum: int) -> None:
        if checksum != self.tensors[key].checksum:
            raise self.error(f"is damaged: the checksum of {key!r} does not match")


def _stored(key: str, entry: dict[str, Any], data: int, offset: int, checksum: int) -> Stored:
    shape = tuple(entry["shape"])
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError(f"{key} has no valid shape")
    stored = Stored(_NAMES[entry["dtype"]], shape, offset, checksum)
    if entry["data_offsets"] != [offset - data, offset - data + stored.size]:
        raise ValueError(f"the offsets of {key} do not fit its shape and place")
    return stored
