"""The backend for any library that follows the standard, and the base of the others."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import array_api_compat
import numpy as np
import numpy.typing as npt

from xpoptim._backends.facade import LackingError
from xpoptim._util.dtypes import COMPLEX, FLOATS, working
from xpoptim._util.typing import Array, DType, Namespace, Shape, Spec

_DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "bool", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_DLPACK_CPU = 1

NO_DERIVATIVE = (
    "a step cannot be differentiated through 8-bit storage or stochastic rounding: use float slots "
    "and compensate=True, or keep the step out of the derivative"
)

NumPyArray = npt.NDArray[Any]
Guard = Callable[..., bool]
"""Takes arrays as its arguments. It may answer no when the answer is yes, never the reverse."""


class MemoryLayout(NamedTuple):
    """Where an array's elements lie, relative to its address. Strides count bytes."""

    shape: Shape
    strides: tuple[int, ...]
    itemsize: int

    def order(self) -> tuple[int, ...] | None:
        """Return the axes from fastest to slowest if the elements fill one block, else None."""
        if 0 in self.shape:
            return ()
        axes = sorted((i for i, n in enumerate(self.shape) if n > 1), key=self.strides.__getitem__)
        expected = self.itemsize
        for axis in axes:
            if self.strides[axis] != expected:
                return None
            expected *= self.shape[axis]
        return tuple(axes)

    def is_row_major(self) -> bool:
        order = self.order()
        return order is not None and list(order) == sorted(order, reverse=True)

    def span(self) -> tuple[int, int]:
        """Return the offsets of the first byte and of the byte after the last."""
        reach = [stride * (n - 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.itemsize

    def repeats(self) -> bool:
        """Tell whether two elements may share an address."""
        covered = self.itemsize
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride < covered:
                return 0 not in self.shape
            covered += stride * max(n - 1, 0)
        return False


class Threads(NamedTuple):
    """A library's own thread count and OpenMP entry point, where it has them."""

    limit: int | None
    openmp: Callable[[int, int, int, int], None] | None


class Backend:
    """One array library. The defaults use nothing but the standard."""

    defers = False
    """Whether its operators give way to an unknown right operand. The standard does not ask it."""

    takes_numpy = False
    """Whether NumPy arrays may stand in for its own in the state."""

    wraps_numpy = False
    """Whether its arrays are NumPy's in disguise, so that the two mix anywhere."""

    donates = False
    """Whether an in-place step uses up its arrays, though it cannot overwrite them."""

    queues = False
    """Whether reading an array waits for a queue of work, even on the CPU."""

    widens_scalars = False
    """Whether scalars that Python cannot read are computed in float64 by the library itself."""

    def __init__(self, name: str, xp: Namespace) -> None:
        self.name = name
        self.xp = xp
        self.overrides: dict[str, Callable[..., Array]] = {}

    # Describing arrays

    def dtype(self, name: str) -> DType:
        return getattr(self.xp, name)

    def name_of(self, dtype: DType) -> str:
        known = (n for n in _DTYPES if hasattr(self.xp, n) and dtype == getattr(self.xp, n))
        return next(known, str(dtype))

    def dtype_name(self, x: Array) -> str:
        return self.name_of(x.dtype)

    def is_real(self, x: Array) -> bool:
        name = self.dtype_name(x)
        return name in FLOATS or name.startswith(("int", "uint"))

    def working_dtype(self, param: Array) -> str:
        """Name the dtype that a parameter is computed in."""
        return working(self.dtype_name(param))

    def spec(self, x: Array) -> Spec:
        return self.dtype_name(x), tuple(map(int, x.shape))

    def widest_float(self, x: Array) -> DType:
        """Return float64 if the device of `x` has it, else float32."""
        info = getattr(self.xp, "__array_namespace_info__", None)
        has = info is None or "float64" in info().dtypes(device=self.device(x), kind=None)
        return self.dtype("float64" if has else "float32")

    def has_float64(self, x: Array) -> bool:
        return self.name_of(self.widest_float(x)) == "float64"

    def device(self, x: Array) -> Any:
        """Return what creation functions take as `device`, to make an array that mixes with `x`."""
        return getattr(x, "device", None)

    def same_place(self, x: Array, y: Array) -> bool:
        return bool(self.device(x) == self.device(y))

    def place(self, arrays: Sequence[Array]) -> Hashable:
        """Return a key that is equal for parameters that one compiled call can update together."""
        return str(self.device(arrays[0]))

    def describe(self, x: Array) -> Hashable:
        """Return all of an array that a plan may depend on, its address apart."""
        return x.__class__, tuple(x.shape), self.dtype_name(x), str(self.device(x))

    def guard(self, arrays: Sequence[Array]) -> Guard | None:
        """Return a test for arrays described like these, if any is quicker than `describe`."""
        return None

    def modes(self) -> Hashable:
        """Return those of the library's present settings that a plan may depend on."""
        return None

    def refusal(self, x: Array) -> str | None:
        """Say what `x` is, if it is a kind of array that no step can take."""
        known = all(isinstance(n, int | np.integer) for n in x.shape)
        return None if known else "an array of unknown shape"

    def targets(self, arrays: Sequence[Array]) -> Sequence[str]:
        """Name the modules of `_targets` that may take one parameter's arrays, the best first."""
        return ()

    def obstacle(self, arrays: Sequence[Array], inplace: bool) -> str | None:
        """Say why no kernel can take one parameter's arrays, if none can."""
        return None

    def any_sharded(self, arrays: Sequence[Array]) -> bool:
        """Tell whether one of `arrays` is spread over processes, which a step must see to."""
        return False

    def splits_blocks(self, x: Array) -> bool:
        """Tell whether `x` is so spread that a process would hold part of a block of 8 bits."""
        return False

    def by_parts(
        self, function: Callable[..., list[Array]], arrays: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        """Call `function` on this process's parts of `arrays`, which gives parts of `shapes`."""
        return function(*arrays)

    # Memory

    def layout(self, x: Array) -> MemoryLayout | None:
        """Return the layout of `x`, or None where its memory cannot be addressed."""
        return None

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Return the address of each array. All must have a layout."""
        raise NotImplementedError

    def comparable_addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Do the same more slowly, even where what passes for an address is only a handle."""
        return self.addresses(arrays)

    def is_freed(self, x: Array) -> bool:
        """Tell whether the memory of a non-empty array has been taken from under it."""
        return False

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

    def beside(self, x: Array, like: Array) -> Array:
        """Return the 0-d array `x` where it can be combined with `like`."""
        return x if self.same_place(x, like) else array_api_compat.to_device(x, self.device(like))

    def at(self, x: Array) -> dict[str, Any]:
        """Return the keywords that make a creation function put its result beside `x`."""
        device = self.device(x)
        return {} if device is None else {"device": device}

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

    def scratch(self, size: int, like: Array) -> Array:
        """Allocate a float64 vector beside `like`."""
        with self.on_device(like):
            return self.xp.empty(size, dtype=self.dtype("float64"), **self.at(like))

    # Computing

    def function(self, name: str) -> Callable[..., Array]:
        """Return one of the standard's functions."""
        found: Callable[..., Array] = self.overrides.get(name) or getattr(self.xp, name)
        return found

    def astype(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def reinterpreted(self, x: Array, dtype: str) -> Array:
        """Return the bits of `x` as another dtype of the same size. The standard cannot."""
        if not hasattr(x, "view"):
            raise LackingError(self.name, "way to take a float's bits for an integer")
        return x.view(self.dtype(dtype)) if x.shape else x[None].view(self.dtype(dtype))[0]

    def as_pairs(self, x: Array) -> Array:
        """Return the real and imaginary parts of `x` along a new last axis."""
        return self.xp.stack([self.xp.real(x), self.xp.imag(x)], axis=-1)

    def views_pairs(self, x: Array) -> bool:
        """Tell whether `as_pairs` shares the memory of `x`."""
        return False

    def from_pairs(self, x: Array) -> Array:
        wide = self.astype(x, self.dtype(COMPLEX[self.dtype_name(x)]))
        return wide[..., 0] + 1j * wide[..., 1]

    def copy(self, x: Array) -> Array:
        return self.xp.astype(x, x.dtype, copy=True)

    def empty_like(self, x: Array) -> Array:
        """Allocate an array with the shape, dtype and memory order of `x`."""
        return self.xp.empty_like(x)

    def row_major(self, x: Array) -> Array:
        """Return `x` itself if its elements fill one block in that order, or else such a copy."""
        return x.astype(x.dtype, order="C", copy=False)

    def add_product(self, x: Array, a: Array, b: Array, beta: Any = 1.0, alpha: Any = 1.0) -> Array:
        """Return βx + α(ab) for stacks of matrices."""
        return beta * x + alpha * (a @ b)

    def sum_of_squares(self, arrays: Sequence[Array], scale: Array = None) -> Array:
        """Return the total over `arrays` times any 0-d `scale`, as a 0-d array beside the first.

        It is in the dtype that they are computed in, or in a wider one if that costs nothing.
        """
        xp, dtype = self.xp, self.dtype(max(map(self.working_dtype, arrays)))
        terms = (self.astype(x, dtype) for x in arrays)
        totals = (
            xp.sum(xp.square(x if scale is None else self.scaled([x], scale)[0])) for x in terms
        )
        return xp.sum(xp.stack([self.beside(total, arrays[0]) for total in totals]))

    def scaled(self, arrays: Sequence[Array], factor: Array) -> list[Array]:
        """Return each of `arrays` times the 0-d `factor`, in its own dtype."""
        products = (x * self.astype(self.beside(factor, x), x.dtype) for x in arrays)
        return [self.astype(product, x.dtype) for product, x in zip(products, arrays, strict=True)]

    def all_finite(self, arrays: Sequence[Array]) -> Array:
        """Return a 0-d boolean array beside the first of `arrays`."""
        xp = self.xp
        verdicts = []
        for x in arrays:
            with self.on_device(x):
                verdicts.append(self.beside(xp.all(xp.isfinite(x)), arrays[0]))
        with self.on_device(arrays[0]):
            return xp.all(xp.stack(verdicts))

    def argument(self, x: Array) -> Array:
        """Return `x` as a rule should get it."""
        return x

    def lent(self, x: Array) -> Array:
        """Return `x` for a rule that may write to it."""
        return self.copy(x) if self.is_mutable(x) else x

    def version(self, x: Array) -> Hashable:
        """Return something that changes when `x` is written to, if the library keeps that."""
        return None

    def exact(self, x: Array) -> AbstractContextManager[Any]:
        """Return a context in which products with `x` keep its precision, whatever the user set."""
        return nullcontext()

    def result(self, x: Array, others: Sequence[Array]) -> Array:
        """Return what a rule made as an array of its own, sharing no memory with `others`."""
        return self.copy(x) if self.is_mutable(x) else x

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Pass `function` this library's namespace first, and compile it if the library can."""
        return partial(function, self.xp)

    def unless_one(self, scale: Any, known: Any, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, or, if that is quicker, `known` where `scale` is all ones."""
        return compute()

    def cond(
        self, predicate: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        """Return what one branch does, given a 0-d array that is being traced."""
        holds, where = self.astype(predicate, self.dtype("bool")), self.function("where")

        def chosen(yes: Any, no: Any) -> Any:
            return tuple(map(chosen, yes, no)) if isinstance(yes, tuple) else where(holds, yes, no)

        return chosen(if_true(), if_false())

    def pin(self, x: Array) -> Array:
        """Keep a compiler from skipping the rounding that produced `x`."""
        return x

    def on_device(self, x: Array) -> AbstractContextManager[Any]:
        """Return a context in which operations on `x` may run."""
        return nullcontext()

    def untracked(self) -> AbstractContextManager[Any]:
        """Return a context in which operations record no autograd graph."""
        return nullcontext()

    # Writing

    def is_mutable(self, x: Array) -> bool:
        """Tell whether an in-place step overwrites arrays of this kind."""
        if hasattr(x, "__dask_graph__"):
            return False
        try:
            self.xp.zeros((1,), **self.at(x))[...] = 0
        except (TypeError, ValueError, NotImplementedError):
            return False
        return True

    def write_refusal(self, x: Array) -> str | None:
        """Say why this array of a mutable kind cannot be overwritten, if it cannot."""
        return None

    def write(self, target: Array, value: Array) -> None:
        target[...] = value

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Tell the library that a kernel wrote to these arrays behind its back."""

    # Moving whole arrays, as a checkpoint must. A step never does this.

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

    def holds(self, dtype: str, like: Array) -> bool:
        """Tell whether an array beside `like` can have this dtype."""
        if dtype == "float64":
            return self.has_float64(like)
        try:
            self.dtype(dtype)
        except AttributeError:
            return False
        return True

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

    # Rows

    def all_dense(self, arrays: Sequence[Array]) -> bool:
        return True

    def sparse_rows(self, x: Array) -> tuple[Array, Array] | Array:
        """Return the library's own sparse array as (indices, values), or else as a dense array."""
        raise NotImplementedError

    def as_indices(self, indices: Array, values: Array) -> Array:
        """Return integers of this library or of NumPy as an index for arrays beside `values`."""
        if isinstance(indices, np.ndarray):
            return self.from_numpy(indices.astype(np.int32), values)
        return indices

    def add_rows(self, table: Array, indices: Array, values: Array) -> Array:
        """Return `table`, which may be overwritten, with `values` added to its listed rows."""
        xp = self.xp
        rows = xp.arange(table.shape[0], dtype=indices.dtype, **self.at(table))
        hits = xp.astype(rows[:, None] == indices[None, :], values.dtype)
        flat = xp.reshape(values, (values.shape[0], math.prod(values.shape[1:])))
        return table + xp.reshape(hits @ flat, table.shape)

    def take_rows(self, table: Array, indices: Array) -> Array:
        return table[indices]

    def put_rows(self, table: Array, indices: Array, values: Array) -> Array:
        """Return `table`, which may be overwritten, with its listed rows set to `values`."""
        table[indices] = values
        return table
