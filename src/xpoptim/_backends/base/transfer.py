"""Moving values between a library and NumPy."""

import array_api_compat
import numpy as np
import numpy.typing as npt

from xpoptim._backends.base.memory import MemoryMethods
from xpoptim._backends.base.planning import PlanningMethods
from xpoptim._util.typing import Array, DType, NumPyArray, Spec

_DLPACK_CPU = 1


class TransferMethods(MemoryMethods, PlanningMethods):
    queues = False
    """Whether reading an array waits for a queue of work, even on the CPU."""

    # Small arrays, and new state

    def numpy_view(self, x: Array) -> NumPyArray | None:
        """Return `x` as a NumPy array, or None if that would wait for a device or cut a trace."""
        try:
            if x.__dlpack_device__()[0] != _DLPACK_CPU:
                return None
        except (AttributeError, BufferError, ValueError):  # the standard lets a lazy library raise
            return None
        if self.device(x) != self.device(self.xp.zeros(())):
            return None
        return np.from_dlpack(x)

    def from_numpy(self, values: NumPyArray, like: Array) -> Array:
        """Copy a NumPy array to the device of `like`."""
        made = self.xp.asarray(
            values.tolist(), dtype=self.dtype(values.dtype.name), **self.at(like)
        )
        return self.xp.reshape(made, values.shape)

    def counter(self, values: npt.NDArray[np.int32], like: Array) -> Array:
        """Make the array that counts steps for parameters such as `like`."""
        return self.from_numpy(values, like)

    def as_state(self, x: Array, like: Array) -> Array:
        """Return a new array as the kind that goes with the parameter `like`."""
        return x

    # Whole arrays, as a checkpoint must. A step never does this.

    def fetched_spec(self, x: Array) -> Spec:
        """Return the dtype and shape of `fetch(x)`."""
        return self.spec(x)

    def fetch_refusal(self, x: Array) -> str | None:
        """Say what `x` is, if its values cannot be fetched."""
        return self.refusal(x)

    def fetch(self, x: Array) -> NumPyArray:
        """Return the values of `x`, without a copy if they are on the CPU."""
        if not hasattr(x, "__dlpack__"):
            return np.asarray(x.todense() if hasattr(x, "todense") else x)
        return np.from_dlpack(array_api_compat.to_device(x, self.device(self.xp.zeros(()))))

    def put(self, values: NumPyArray, like: Array) -> Array:
        """Put `values` where `like` is, and lay them out like it if they have its shape.

        A kernel needs one memory order for a parameter and its slots. The result may share memory
        with `values`.
        """
        return self.xp.asarray(values, **self.at(like))

    def put_parameter(self, values: NumPyArray, like: Array) -> Array:
        """Return `values` as an array that can take the place of the parameter `like`."""
        return self.put(values, like)

    def copy_beside(self, x: Array, like: Array, dtype: DType) -> Array:
        """Do as `put` does with a copy of one of this library's own arrays."""
        x = self.astype(self.beside(x, like), dtype)
        layout = self.layout(like)
        if layout is None or layout.shape != x.shape or layout.repeats():
            return self.copy(x)
        with self.on_device(like):
            ordered = self.xp.empty_like(like, dtype=dtype)
        self.write(ordered, x)
        return ordered
