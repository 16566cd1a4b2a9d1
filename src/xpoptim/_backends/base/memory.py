"""An array's memory: finding it, allocating it and writing to it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xpoptim._backends.base.devices import DeviceMethods
from xpoptim._util.typing import Array, Shape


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


class MemoryMethods(DeviceMethods):
    donates = False
    """Whether an in-place step uses up its arrays, though it cannot overwrite them."""

    # Addresses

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

    # Allocating

    def copy(self, x: Array) -> Array:
        return self.xp.astype(x, x.dtype, copy=True)

    def empty_like(self, x: Array) -> Array:
        """Allocate an array with the shape, dtype and memory order of `x`."""
        return self.xp.empty_like(x)

    def row_major(self, x: Array) -> Array:
        """Return `x` itself if its elements fill one block in that order, or else such a copy."""
        return x.astype(x.dtype, order="C", copy=False)

    def scratch(self, size: int, like: Array) -> Array:
        """Allocate a float64 vector beside `like`."""
        with self.on_device(like):
            return self.xp.empty(size, dtype=self.dtype("float64"), **self.at(like))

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

    def version(self, x: Array) -> Hashable:
        """Return something that changes when `x` is written to, if the library keeps that."""
        return None
