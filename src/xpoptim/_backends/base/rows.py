"""Sparse gradients, and the rows that they list."""

import math
from collections.abc import Sequence

import numpy as np

from xpoptim._backends.base.transfer import TransferMethods
from xpoptim._util.typing import Array


class RowMethods(TransferMethods):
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
