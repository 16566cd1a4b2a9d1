"""Keeping signal handlers from seeing half a step: preemption is when people save."""

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, and costs ten times as much
import ctypes
import os
from itertools import compress
from operator import itemgetter
from threading import get_ident, main_thread
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())

# Python cannot set a handler without also resetting what the system does on that signal. That would
# drop a native handler on top of Python's, such as faulthandler's, and flags such as SA_RESTART.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_void_p * 32  # room for any system's `struct sigaction`
_TELLING = itemgetter(0, 1, 17)  # its words that hold the handler, the mask and the flags

_plain_action: object = None  # those words as Python sets them, which need no restoring

Held = tuple[list[tuple[int, Any, Any]], dict[int, Any]]
"""Each signal that is held, with its handler and native action; the frame of each that has come."""


def hold() -> Held | None:
    """Let no handler of Python's run until `release`. They only ever run in the main thread."""
    global _plain_action
    if get_ident() != main_thread().ident:
        return None
    held = []
    pending: dict[int, Any] = {}
    try:
        for number in compress(_SIGNALS, map(_signal.getsignal, _SIGNALS)):  # SIG_DFL is 0
            if not callable(handler := _signal.getsignal(number)):
                continue
            action = _Action()
            _sigaction(number, None, action)
            is_plain = _TELLING(action) == _plain_action
            held.append((number, handler, None if is_plain else action))
            _signal.signal(number, pending.__setitem__)
            if not is_plain:
                _sigaction(number, action, replaced := _Action())
                _plain_action = _TELLING(replaced)
    except BaseException:  # from a handler that was not held yet
        release(held, pending)
        raise
    return held, pending


def release(held: list[tuple[int, Any, Any]], pending: dict[int, Any]) -> None:
    """Put each handler back, and then call those whose signal came, even if another one raises."""
    try:
        while held:
            number, handler, action = held[-1]  # it stays listed until both are back
            _signal.signal(number, handler)
            if action is not None:
                _sigaction(number, action, None)
            del held[-1]
        while pending:
            number, frame = pending.popitem()
            if callable(handler := _signal.getsignal(number)):
                handler(number, frame)
    finally:
        if held or pending:
            release(held, pending)
