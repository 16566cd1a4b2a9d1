"""A rule's refusal of a parameter's shape, and how it comes by that parameter's name."""

from collections.abc import Iterator
from contextlib import contextmanager

from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array


class ShapeError(ValueError):
    """A rule cannot take a parameter of this shape. It raises this in `slots`.

    Args:
        predicate: The message from the parameter's name on. A rule does not know that name.
    """

    def __init__(self, predicate: str, subject: str = "a parameter") -> None:
        super().__init__(predicate, subject)

    def __str__(self) -> str:
        return f"{self.args[1]} {self.args[0]}"


@contextmanager
def name_shape_errors(name: str, param: Array) -> Iterator[None]:
    """Have a `ShapeError` say which parameter it is about."""
    try:
        yield
    except ShapeError as error:
        subject = f"{parameter(name)} of shape {tuple(param.shape)}"
        raise ShapeError(error.args[0], subject) from None
