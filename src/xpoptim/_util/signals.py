"""Keeping signal handlers from seeing half a step: preemption is when people save."""

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, and costs ten times as much
from itertools import compress
from threading import get_ident, main_thread
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


Held = tuple[dict[int, Any], dict[int, Any]]
"""The handlers that have been taken off, and the frame of each signal that has come since."""


def hold() -> Held | None:
    """Let no handler run until `release`. They only ever run in the main thread."""
    if get_ident() != main_thread().ident:
        return None
    handlers = {}
    pending: dict[int, Any] = {}
    for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        handlers[number] = _signal.signal(number, pending.__setitem__)
    return handlers, pending


def release(handlers: dict[int, Any], pending: dict[int, Any]) -> None:
    """Put each handler back, and then call those whose signal came, even if another one raises."""
    try:
        while handlers:
            _signal.signal(*handlers.popitem())
        while pending:
            number, frame = pending.popitem()
            if callable(handler := _signal.getsignal(number)):
                handler(number, frame)
    finally:
        if handlers or pending:
            release(handlers, pending)
