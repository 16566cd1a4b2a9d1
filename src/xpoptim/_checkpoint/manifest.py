"""The part of the header that says what each array is."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from xpoptim._checkpoint import values
from xpoptim._checkpoint.container import Reader, to_json
from xpoptim._models.forms import Form
from xpoptim._state.layout import LARGEST

_FORMS = {"forms": "model", "guesses": "tree"}  # each field with its key in the header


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
        forms: How a model stored each parameter. A plain tree has none.
        guesses: The forms of a plain tree, where its library tells more than its names do.
    """

    optimizer: Any
    step: int | None
    parameters: dict[str, Entry]
    other: Any
    forms: dict[str, Form] | None = None
    guesses: dict[str, Form] | None = None

    def write(self) -> dict[str, str]:
        """Return its entries in the metadata."""
        entries = [{"name": name, **entry._asdict()} for name, entry in self.parameters.items()]
        run = self._asdict() | {"parameters": entries}
        beside = {}  # the run, so that a reader which knows no forms can ignore them
        for field, key in _FORMS.items():
            del run[field]
            if forms := getattr(self, field):
                beside[key] = to_json({name: form._asdict() for name, form in forms.items()})
        return {"run": to_json(run)} | beside

    @classmethod
    def read(cls, reader: Reader) -> "Manifest":
        with reader.parsing():
            data = json.loads(reader.metadata["run"])
            entries = {entry.pop("name"): Entry(**entry) for entry in data["parameters"]}
            if len(entries) < len(data["parameters"]):
                raise ValueError("a parameter is listed twice")
            for field, key in _FORMS.items():
                described = json.loads(reader.metadata.get(key, "{}"))
                data[field] = {name: _read_form(x) for name, x in described.items()} or None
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


def _read_form(fields: dict[str, Any]) -> Form:
    def freeze(x: Any) -> Any:
        return tuple(map(freeze, x)) if isinstance(x, list) else x

    form = Form(**{key: freeze(x) for key, x in fields.items()})
    has_each_axis = sorted(sum(form.axes, ())) == list(range(len(form.shape)))
    has_labels = form.paths and all(type(label) is str for path in form.paths for label in path)
    if not (has_each_axis and has_labels):
        raise ValueError(f"{fields} does not describe an array")
    return form
