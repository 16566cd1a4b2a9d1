"""Hyperparameters that can still be set once `tf.function` has traced a step."""

import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from xpoptim import Optimizer, schedules
from xpoptim._compat.tensorflow import new_variable, under_xla
from xpoptim._util.typing import Array
from xpoptim.adapters._shared.settings import _Polled
from xpoptim.adapters._shared.tf_function import resource_of
from xpoptim.host import Setting, map_scalars

Parts = Sequence[Optimizer | None]

_ALL = weakref.WeakSet["GraphScalars"]()
_BLANK = schedules.constant(1.0)
_KERAS_SCHEDULE = "LearningRateSchedule"


class GraphScalars:
    """The numbers of some optimizers, in a variable that their graphs read.

    Args:
        parts: Returns the optimizers as they are set now. Of the first, only clipping counts.
        fields: Those that can be set, or None for all.
    """

    def __init__(self, parts: Callable[[], Parts], fields: Container[str] | None) -> None:
        self._parts, self._fields = parts, fields
        self._layout, numbers = self._split()
        with tf.init_scope():
            self.variable = new_variable(numbers, shape=[None], name="settings")
        self.is_stale, self._size = False, len(numbers)
        _ALL.add(self)

    def _mapped(self, change: Callable[[Setting, bool], Any]) -> Parts:
        """Change each scalar that is on, given also whether it is a number that can be set."""

        def changed(setting: Setting) -> Any:
            is_open = self._fields is None or setting.name in self._fields
            return change(setting, is_open and type(setting.value) in (int, float))

        whole, *rules = self._parts()
        whole = whole and map_scalars(
            whole, lambda x: changed(x) if x.name == "max_norm" else x.value
        )
        new = {key: x and map_scalars(x, changed) for key, x in {id(x): x for x in rules}.items()}
        return [whole, *(new[id(rule)] for rule in rules)]

    def _split(self) -> tuple[object, Array]:
        """Return all that a graph holds as constants, and the numbers that it reads."""
        numbers: list[float] = []

        def blank(setting: Setting, is_read: bool) -> Any:
            numbers.extend([setting.value] * is_read)
            return _BLANK if is_read else setting.value

        # One more, so that there is always a number for a stale graph to miss.
        return (self._mapped(blank)[1:], len(numbers)), np.array([*numbers, 0], "float64")

    def traced(self) -> tuple[Parts, list[Array]]:
        """Return the optimizers for the graph being built, and what fails once that is stale."""
        name = "trace_again_since_the_optimizer_has_changed"  # for the error of a stale graph
        numbers = tf.unstack(self.variable, self._size, name=name)
        rest = iter(numbers)
        parts = self._mapped(lambda setting, is_read: next(rest) if is_read else _live(setting))
        return parts, numbers[-1:]

    def _refresh(self) -> None:
        layout, numbers = self._split()
        if layout == self._layout:
            self.variable.assign(numbers)
        else:
            self.expire()

    def expire(self) -> None:
        """Make the graphs that read these numbers fail before they write anything."""
        if not self.is_stale:
            self.is_stale = True
            _ALL.discard(self)
            with tf.init_scope():
                self.variable.assign(np.zeros(0))
            warnings.warn(
                "more than a number has changed in this optimizer, so a tf.function that has "
                "traced it will raise: make that function anew",
                RuntimeWarning,
                stacklevel=2,
            )


def refresh() -> None:
    """Pass a change of settings on to the graphs. One optimizer may follow another's."""
    with tf.init_scope():
        for scalars in list(_ALL):
            scalars._refresh()


def _live(setting: Setting) -> Any:
    """Return a scalar in a form that a trace does not freeze."""
    value = setting.value
    source = value.source if isinstance(value, _Polled) else value
    if type(value) in (int, float) or tf.is_tensor(source):
        return resource_of(source)
    is_keras = any(kind.__name__ == _KERAS_SCHEDULE for kind in type(source).__mro__)
    if is_keras or setting.is_built_in:
        return source
    if not under_xla():
        return partial(_from_python, setting)
    if setting.is_schedule and getattr(value, "arguments", 1) == 1:
        return source
    raise TypeError(
        f"{setting.name} is read in Python, which XLA cannot call: give a number, which can be set "
        "later, a tf.Variable, or a function of the step"
    )


def _from_python(setting: Setting, step: Array) -> Array:
    found = tf.numpy_function(lambda x: np.float64(setting.at(int(x))), [step], tf.float64)
    return tf.ensure_shape(found, ())
