"""What wrappers are told about a gradient, beside its values.

Those that keep the run's time go on for every element at every call.
Only the rule inside them waits for a gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Feed(NamedTuple):
    """What one parameter has been given at this call.

    Attributes:
        has_gradient: A bool, or a scalar if that depends on the state.
        windows: Without one, whether each `Accumulate` from here inwards has had any in its window.
        rows: Of a lazy gradient, a mask of the rows that it lists.
        clipped_by: What a clip has multiplied it by, if a wrapper around that clip must know.
    """

    has_gradient: Any = True
    windows: tuple[Any, ...] = ()
    rows: Any = None
    clipped_by: Any = 1.0


_DENSE = Feed()
FEED = ContextVar("feed", default=_DENSE)


@contextmanager
def feeding(feed: Feed) -> Iterator[None]:
    token = FEED.set(feed)
    try:
        yield
    finally:
        FEED.reset(token)
