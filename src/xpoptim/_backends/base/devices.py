"""Where an array is: on which device, and on which processes."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import array_api_compat

from xpoptim._backends.base.dtypes import DtypeMethods
from xpoptim._util.typing import Array, DType, Shape


class Threads(NamedTuple):
    """A library's own thread count and OpenMP entry point, where it has them."""

    limit: int | None
    openmp: Callable[[int, int, int, int], None] | None


class DeviceMethods(DtypeMethods):
    def device(self, x: Array) -> Any:
        """Return what creation functions take as `device`, to make an array that mixes with `x`."""
        return getattr(x, "device", None)

    def same_place(self, x: Array, y: Array) -> bool:
        return bool(self.device(x) == self.device(y))

    def place(self, arrays: Sequence[Array]) -> Hashable:
        """Return a key that is equal for parameters that one compiled call can update together."""
        return str(self.device(arrays[0]))

    def at(self, x: Array) -> dict[str, Any]:
        """Return the keywords that make a creation function put its result beside `x`."""
        device = self.device(x)
        return {} if device is None else {"device": device}

    def beside(self, x: Array, like: Array) -> Array:
        """Return the 0-d array `x` where it can be combined with `like`."""
        return x if self.same_place(x, like) else array_api_compat.to_device(x, self.device(like))

    def are_together(self, arrays: Sequence[Array]) -> bool:
        """Tell that all lie whole on one device, if that is quicker than to ask of each."""
        return False

    def on_device(self, x: Array) -> AbstractContextManager[Any]:
        """Return a context in which operations on `x` may run."""
        return nullcontext()

    def widest_float(self, x: Array) -> DType:
        """Return float64 if the device of `x` has it, else float32."""
        info = getattr(self.xp, "__array_namespace_info__", None)
        has = info is None or "float64" in info().dtypes(device=self.device(x), kind=None)
        return self.dtype("float64" if has else "float32")

    def has_float64(self, x: Array) -> bool:
        return self.name_of(self.widest_float(x)) == "float64"

    def holds(self, dtype: str, like: Array) -> bool:
        """Tell whether an array beside `like` can have this dtype."""
        if dtype == "float64":
            return self.has_float64(like)
        try:
            self.dtype(dtype)
        except AttributeError:
            return False
        return True

    def threads(self) -> Threads:
        """Say how a CPU kernel should spread over cores without fighting this library."""
        return Threads(None, None)

    # NVIDIA GPUs

    def gpu(self, x: Array) -> int | str:
        """Return the number of the NVIDIA GPU that `x` is on, or else say where it is."""
        return f"there is no kernel for {self.name} arrays"

    def stream(self, gpu: int) -> int:
        """Return the handle of the stream on which the library now queues its work there."""
        raise NotImplementedError

    def is_capturing(self, x: Array) -> bool:
        """Tell whether work on `x` goes into a CUDA graph, to be replayed without Python."""
        return False

    # Arrays that are spread over processes

    def any_sharded(self, arrays: Sequence[Array]) -> bool:
        """Tell whether one of `arrays` is spread over processes, which a step must see to."""
        return False

    def laid_out_freely(
        self, function: Callable[..., list[Array]], arrays: Any, likes: Sequence[Array]
    ) -> list[Array]:
        """Return `function(*arrays)`, sharded as `likes` are, however it moves their elements."""
        return function(*arrays)

    def by_parts(
        self, function: Callable[..., list[Array]], arrays: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        """Call `function` on this process's parts of `arrays`, which gives parts of `shapes`."""
        return function(*arrays)

    def deal(self, group: Any, count: int, turn: int) -> Any:
        """Return a `Deal` of `count` arrays among a group of processes that each have them all."""
        raise TypeError(f"processes cannot divide the work on {self.name} arrays")
