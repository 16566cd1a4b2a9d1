"""The part of the header that says what each array is."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from xpoptim._checkpoint import values
from xpoptim._checkpoint.container import Reader, to_json
from xpoptim._state.layout import LARGEST


class Entry(NamedTuple):
    """What a file holds under one parameter's name. Arrays are given by their keys.

    A frozen parameter may have no `updates` and `slots`. One that the state knows, but that was
    not among the parameters, has no `value`.
    """

    value: str | None
    updates: int | None
    slots: dict[str, str] | None
    residual: str | None

    def arrays(self) -> Iterator[str]:
        every = (self.value, *(self.slots or {}).values(), self.residual)
        return (key for key in every if key is not None)


class Manifest(NamedTuple):
    """A run, without its arrays.

    Attributes:
        optimizer: The optimizer, encoded.
        step: The number of steps, or None if the state does not have the usual layout.
        other: The rest of the state, an encoded dict.
    """

    optimizer: Any
    step: int | None
    parameters: dict[str, Entry]
    other: Any

    def text(self) -> str:
        entries = [{"name": name, **entry._asdict()} for name, entry in self.parameters.items()]
        return to_json(self._asdict() | {"parameters": entries})

    @classmethod
    def read(cls, reader: Reader) -> "Manifest":
        with reader.parsing():
            data = json.loads(reader.metadata["run"])
            entries = {entry.pop("name"): Entry(**entry) for entry in data["parameters"]}
            if len(entries) < len(data["parameters"]):
                raise ValueError("a parameter is listed twice")
            manifest = cls(**data | {"parameters": entries})
            manifest._check(reader)
        return manifest

    def _check(self, reader: Reader) -> None:
        other_keys, other_calls = values.contents(self.other)
        if other_calls or "dict" not in self.other:
            raise ValueError("the rest of the state is not a dict of data")
        keys = [*values.contents(self.optimizer)[0], *other_keys]
        for name, entry in self.parameters.items():
            if type(name) is not str or (entry.updates is None) != (entry.slots is None):
                raise ValueError(f"the entry of {name!r} is not valid")
            if self.step is None and (entry.slots, entry.residual) != (None, None):
                raise ValueError(f"{name!r} has a state, but the run has no step")
            keys += entry.arrays()
        if sorted(keys) != sorted(reader.tensors):
            raise ValueError("the run does not use each array of the file once")
        for count in (self.step, *(entry.updates for entry in self.parameters.values())):
            if count is not None and not (type(count) is int and 0 <= count <= LARGEST):
                raise ValueError(f"{count!r} is not a count")
