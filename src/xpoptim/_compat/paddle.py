"""All that is used of Paddle's private names."""

from xpoptim._util.typing import Array


def read_selected_rows(x: Array) -> Array:
    """Return the values of a sparse gradient, with a row for each index in `x.rows()`."""
    return x._get_tensor_from_selected_rows()
