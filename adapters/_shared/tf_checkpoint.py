"""What a TensorFlow checkpoint holds of an optimizer, beside state that is in variables."""

import json
import tempfile
import weakref
from pathlib import Path
from typing import Any

import tensorflow as tf

import xpoptim as xo
from xpoptim import host
from xpoptim._compat.tensorflow import InPython, new_variable
from xpoptim._util.typing import State
from xpoptim.adapters._shared.store import Rules, Store
from xpoptim.adapters._shared.tf_function import are_variables, resource_of
from xpoptim.adapters._shared.variables import Variable

POSITION = "position"


class _Part(InPython):
    """A child of an optimizer in a checkpoint, which does not keep that optimizer alive."""

    def __init__(self, optimizer: Any) -> None:
        self._owner = weakref.ref(optimizer)


class Settings(_Part):
    """The rate, and a named class's other arguments, as far as they are data and not code."""

    def _now(self) -> dict[str, Any]:
        optimizer: Any = self._owner()
        arguments = vars(optimizer).get("_arguments", {}).items()
        now: dict[str, Any] = {k: x for k, x in arguments if isinstance(x, int | float)}
        now.pop("learning_rate", None)
        group = optimizer._current()
        rate = group.settings.get("lr")
        if rate and rate.is_shared and (rate.is_built_in or isinstance(rate.value, int | float)):
            now["learning_rate"] = host.to_json(xo.SGD(rate.value))
        if windows := host.list_windows(group.opt):
            now[host.WINDOWS] = windows
        return now

    def to_bytes(self) -> bytes:
        return json.dumps(self._now()).encode()

    def from_bytes(self, data: bytes) -> None:
        saved, now = json.loads(data), self._now()
        optimizer: Any = self._owner()
        if host.WINDOWS in saved:
            host.check_windows(optimizer._current().opt, saved.pop(host.WINDOWS))
        for name, value in saved.items():
            if value != now.get(name):
                if name == "learning_rate":
                    value = vars(host.from_json(value, str))["lr"]
                setattr(optimizer, name, value)


class Veto(_Part):
    """Stops a save. No checkpoint has it, so restoring one never asks it for its value."""

    def to_bytes(self) -> bytes:
        optimizer: Any = self._owner()
        optimizer._store.refuse_to_save()
        return b""


class PythonState(_Part):
    """A state that is kept in Python, as one value. It names its variables by their positions.

    Each variable has its position as a slot, through which a checkpoint hands that variable back:
    before the state, or after it if the variable is made later.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._slots: dict[int, Any] = {}
        self._arrived: dict[str, weakref.ref[Variable]] = {}
        self._waiting: tuple[int, State] | None = None

    def _open(self) -> tuple[Store, Rules]:
        optimizer: Any = self._owner()
        return optimizer._store, optimizer._rules()

    def number_variables(self) -> None:
        """Give each of the store's variables its position, in the slot that it had if any."""
        variables, self._slots, old = self._open()[0].variables, {}, self._slots
        for position, variable in enumerate(variables):
            self._set_slot(variable, position, old.get(id(resource_of(variable))))

    def _set_slot(self, variable: Variable, position: Any, slot: Any) -> Any:
        with tf.init_scope():
            slot = new_variable(0, name=POSITION) if slot is None else slot
            slot.assign(position)
        self._slots[id(resource_of(variable))] = slot
        return slot

    def slot(self, variable: Variable) -> Any:
        return self._slots.get(id(resource_of(variable)))

    def restore_slot(self, variable: Variable, position: Any) -> Any:
        self._arrived[name := str(int(position))] = weakref.ref(variable)
        self._load([name])
        return self._set_slot(variable, position, self.slot(variable))

    def to_bytes(self) -> bytes:
        store, rules = self._open()
        if not store.variables:  # TensorFlow also asks a new optimizer, before it restores that
            return b""
        if host.needs_whole_model(rules.group.opt) and not are_variables(store.variables):
            raise TypeError(
                "a checkpoint cannot hold this optimizer's state, which spans arrays that are not "
                "TensorFlow's variables: leave it out, and save its state_dict"
            )
        named = {str(position): x for position, x in enumerate(store.variables)}
        held = {"size": len(named), "state": store.export(rules, named)}
        with tempfile.TemporaryDirectory() as folder:
            # A method of the whole model may have any state, and so stands in for the optimizer.
            xo.save(path := Path(folder, "state"), xo.LBFGS(), {}, held)
            return path.read_bytes()

    def from_bytes(self, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "state")).write_bytes(data)
            held = xo.load(path)[2]
        self._waiting = held["size"], held["state"]
        self._load(list(self._arrived))

    def _load(self, names: list[str]) -> None:
        """Give these variables their state. A method of the whole model waits for all of them."""
        if self._waiting is None:
            return
        (store, rules), (size, state) = self._open(), self._waiting
        is_complete = len(self._arrived) >= size
        if host.needs_whole_model(rules.group.opt):
            names = list(self._arrived) if is_complete else []
        named = {name: x for name in names if (x := self._arrived[name]()) is not None}
        if named:
            share = host.rename_state(rules.group.opt, state, {name: name for name in named})
            store.load(rules, named, share)
        if is_complete:
            self._waiting, self._arrived = None, {}
