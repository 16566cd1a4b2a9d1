"""Putting the arrays of a run where a model's own arrays are."""

from collections.abc import Mapping

import numpy as np

from xpoptim._backends import NUMPY, Backend, Host, backend_of_template
from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.moving import Held
from xpoptim._state.layout import Record
from xpoptim._state.storage import USUAL
from xpoptim._util.dtypes import FLOATS
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array, Spec

_ON_HOST = np.zeros(())


def find_spec(like: Array) -> Spec:
    return _backend(like).fetched_spec(like)


def check_dtype(name: str, saved: str, like: Array) -> None:
    dtype = find_spec(like)[0]
    if dtype != saved and not FLOATS.get(saved, 8) < FLOATS.get(dtype, 0):
        raise MisfitError(
            f"does not fit like: {parameter(name)} was saved as {saved} and like has {dtype}. "
            "A float can be widened, but load will not narrow or convert a dtype"
        )


class Placer:
    """Collects a run. Each parameter's arrays go to its device before the next are read."""

    def __init__(self, templates: Mapping[str, Array]) -> None:
        self._templates = templates
        self._anywhere = next(iter(templates.values()), _ON_HOST)
        self.params: dict[str, Array] = {}
        self.records: dict[str, Record] = {}
        self.residuals: dict[str, Array] = {}

    def add(self, name: str, held: Held) -> None:
        like = self._templates.get(name, self._anywhere)
        value, residual, doubled = held.value, held.residual, False
        if value is not None:
            dtype = find_spec(like)[0] if name in self._templates else value.dtype.name
            if dtype != value.dtype.name:
                # A wider parameter has room for its residual, and is computed in its own dtype.
                if residual is not None and residual.shape == value.shape:
                    if residual.dtype.name == "int8":
                        residual = USUAL.residual(value, residual)
                    value, residual = value.astype(NUMPY.dtype(dtype)) + residual, None
                value, doubled = np.asarray(value, NUMPY.dtype(dtype)), dtype == "float64"
            self.params[name] = _holder(f"params/{name}", value, like).put_parameter(value, like)
        if held.updates is not None:
            self.records[name] = Record(held.updates, {})
            for slot, x in held.slots.items():
                x = x.astype("float64") if doubled and x.dtype.name == "float32" else x
                self.records[name].slots[slot] = self.place(f"slots/{name}/{slot}", x, like)
        if residual is not None:
            self.residuals[name] = self.place(f"residuals/{name}", residual, like)

    def place(self, key: str, x: Host, like: Array = None) -> Array:
        like = self._anywhere if like is None else like
        return _holder(key, x, like).put(x, like)


def _backend(like: Array) -> Backend:
    backend = backend_of_template(like)
    assert backend is not None
    return backend


def _holder(key: str, x: Host, like: Array) -> Backend:
    backend = _backend(like)
    if not backend.holds(x.dtype.name, like):
        raise MisfitError(
            f"does not fit like: {key!r} is {x.dtype.name}, which {backend.name} "
            "cannot hold there, and load will not narrow a dtype"
        )
    return backend
