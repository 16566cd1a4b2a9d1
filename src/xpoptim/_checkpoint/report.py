"""What is inside a file, as text."""

import math
import os
from pathlib import Path

from xpoptim._checkpoint import values
from xpoptim._checkpoint.container import Reader, Stored
from xpoptim._checkpoint.manifest import Entry, Manifest


def describe(path: str | os.PathLike[str]) -> str:
    """Verify every checksum of a checkpoint, and return a summary and a table of its parameters.

    Raises:
        ValueError: If the file is damaged, foreign or too new.
    """
    with Path(path).open("rb") as file:
        reader = Reader(file)
        manifest = Manifest.read(reader)
        with reader.parsing():
            keys = values.contents(manifest.optimizer)[0]
        arrays = {key: reader.take(key) for key in keys}
        reader.verify_rest()
    with reader.parsing():
        optimizer = values.decode(manifest.optimizer, arrays.get, _Shown)
        other = values.decode(manifest.other, lambda key: None, _Shown)
        needs_code = any(call.kind == "code" for call in values.contents(manifest.optimizer)[1])
        entries, stored = manifest.parameters, reader.tensors
        sizes = [math.prod(stored[e.value].shape) for e in entries.values() if e.value is not None]
        version, writer = reader.metadata["version"], reader.metadata["writer"]
        summary = [
            ("file", f"{os.fspath(path)} ({reader.size:,} bytes, checksums match)"),
            ("format", f"version {version}, written by {writer}"),
            ("optimizer", f"{optimizer!r}" + "; it holds code, so load needs opt=" * needs_code),
            ("step", "-" if manifest.step is None else str(manifest.step)),
            ("parameters", f"{len(sizes):,} arrays, {sum(sizes):,} elements"),
        ]
        if other:
            summary.append(("other state", ", ".join(map(str, other))))
    rows = [_row(name, entry, stored) for name, entry in entries.items()]
    return f"{_table(summary)}\n\n{_table([('name', 'shape', 'dtype', 'updates', 'slots'), *rows])}"


class _Shown:
    """Prints as the call that would make an object, without the fields that have their default."""

    def __init__(self, call: values.Recipe) -> None:
        self._call = call

    def __repr__(self) -> str:
        kind, name, fields = self._call
        if kind == "code" and not fields:
            return f"<{name}>"
        known = getattr(self._call.built_in(), "_fields", {})
        shown = (
            f"{key}={value!r}"
            for key, value in fields.items()
            if key not in known or repr(known[key].default()) != repr(value)
        )
        return f"{name}({', '.join(shown)})"


def _row(name: str, entry: Entry, stored: dict[str, Stored]) -> tuple[str, ...]:
    value = None if entry.value is None else stored[entry.value]

    def slot(label: str, key: str) -> str:
        """Name a slot, with whatever it does not have in common with its parameter."""
        x = stored[key]
        shape = [] if value and x.shape == value.shape else [str(x.shape)]
        return " ".join([label, *shape, *([] if value and x.dtype == value.dtype else [x.dtype])])

    slots = [slot(*item) for item in (entry.slots or {}).items()]
    slots += [] if entry.residual is None else [slot("(residual)", entry.residual)]
    return (
        name or "(array)",
        "-" if value is None else str(value.shape),
        "-" if value is None else value.dtype,
        "-" if entry.updates is None else str(entry.updates),
        ", ".join(slots) or "-",
    )


def _table(rows: list[tuple[str, ...]] | list[tuple[str, str]]) -> str:
    # A name from a file must not reach a terminal as an escape sequence.
    cells = [[c if c.isprintable() else repr(c)[1:-1] for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
