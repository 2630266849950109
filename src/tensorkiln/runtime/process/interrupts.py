"""Keeping Ctrl-C from being lost.

Python raises KeyboardInterrupt in whatever code the main thread is running. If that is a `__del__` or a weakref
callback, the exception is printed and dropped. A compile runs thousands of those, and every import runs one.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

#: How long the main thread may block at a time. On Windows, Ctrl-C does not end a wait for a lock.
POLL_SECONDS = 0.1


@contextmanager
def interruptible() -> Iterator[None]:
    """Meanwhile, a KeyboardInterrupt that a finaliser swallows is raised again in the code that follows it."""
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    previous = sys.unraisablehook

    def hook(report: sys.UnraisableHookArgs) -> object:
        return _interrupter() if report.exc_type is KeyboardInterrupt else previous(report)

    try:
        sys.unraisablehook = hook
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous


def _interrupter() -> object:
    """An object that interrupts this thread when it is dropped, and runs no Python to do so.

    The hook returns it. An interrupt that came any sooner would land in the hook, and be swallowed in its turn.
    """
    thread, exception = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(KeyboardInterrupt)
    interrupt = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, exception)
    return type("Interrupter", (), {"__del__": staticmethod(interrupt)})()
