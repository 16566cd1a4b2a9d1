"""From the description of an optimizer in a file to the optimizer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from xpoptim._checkpoint import values
from xpoptim._checkpoint.container import Reader
from xpoptim._checkpoint.regrouping import regroup
from xpoptim._core.optimizer import Optimizer


class Rebuilder:
    """Makes the saved optimizer. It refuses early if it cannot."""

    def __init__(self, reader: Reader, data: Any) -> None:
        self._reader, self._data = reader, data
        keys, calls = values.contents(data)
        self._arrays = {key: reader.take(key) for key in keys}
        for call in calls:
            if call.kind == "code":
                raise reader.error(
                    f"was saved with {call.name}, which is code, and a file holds none: "
                    "pass the optimizer as load(..., opt=...)"
                )
            if (unknown := _unknown_part(call)) is not None:
                raise reader.error(
                    f"uses {unknown}, which this xpoptim lacks: upgrade to a newer one, "
                    "or pass another optimizer as load(..., opt=...)"
                )

    def __call__(self, sources: Mapping[str, str]) -> Optimizer:
        """Return it for parameters with new names, given the old one for each."""

        def build(call: values.Recipe) -> Any:
            return regroup(call.built_in()(**call.fields), sources)

        with self._reader.parsing():
            opt = values.decode(self._data, self._arrays.__getitem__, build)
            if not isinstance(opt, Optimizer):
                raise TypeError("the run has no optimizer")
        return opt


def _unknown_part(call: values.Recipe) -> str | None:
    if call.built_in() is None:
        return f"the {call.kind} {call.name!r}"
    known = {field.name for field in dataclasses.fields(call.built_in())}
    return next((f"{call.name}'s field {key!r}" for key in call.fields if key not in known), None)
