"""Threads for compiling, importing and linking: stacks of a known size, and a Ctrl-C that is never lost.

Python raises KeyboardInterrupt in whatever code the main thread is running. If that is a `__del__` or a weakref
callback, the exception is printed and dropped. A compile runs thousands of those, and every import runs one.
"""

from __future__ import annotations

import _thread
import contextvars
import ctypes
import functools
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ParamSpec, TypeVar

from tensorkiln.runtime.process import forks

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

#: That of a main thread on Linux and macOS.
_LARGE_STACK_BYTES = 8 << 20
#: For a new thread's first frames and its thread-local data. The C library aborts if it cannot have the latter.
_START_BYTES = 2 << 20

_setting = threading.RLock()
#: The sizes that `stack_size` has yet to put back.
_replaced: list[int] = []
_this_thread = threading.local()


def require_address_space(nbytes: int, action: str) -> None:
    """Raises MemoryError now, for native code that would abort the process if an allocation failed."""
    try:
        mmap.mmap(-1, nbytes).close()
    except OSError:
        raise MemoryError(
            f"cannot {action}: that needs {nbytes >> 20} MiB, which this process cannot have.\n"
            "Free some memory, or raise the limit (`ulimit -v`)."
        ) from None


@contextmanager
def stack_size(nbytes: int = _LARGE_STACK_BYTES) -> Iterator[None]:
    """For threads that start meanwhile. Python has only one setting, which the program may have made small."""
    require_address_space(nbytes + _START_BYTES, "start a thread")
    with _setting:
        _replaced.append(threading.stack_size(nbytes))
        try:
            yield
        finally:
            threading.stack_size(_replaced.pop())


def start_thread(function: Callable[[], object], stack_bytes: int) -> None:
    """A daemon thread. `Thread.start` would wait for it, under a lock that a KeyboardInterrupt can leave held."""
    with stack_size(stack_bytes):
        _thread.start_new_thread(function, ())


def on_large_stack(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A call from any thread but the main one moves to a new thread, since its own stack may be as small as 32 KiB.

    The function must need neither its caller's locks nor its thread-local state. Context variables go with it.
    """

    @functools.wraps(function)
    def moved(*positional: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        if threading.get_ident() == threading.main_thread().ident or vars(_this_thread):
            return function(*positional, **named)
        context = contextvars.copy_context()
        results: list[_Result] = []
        errors: list[BaseException] = []

        def call() -> None:
            _this_thread.has_large_stack = True
            try:
                results.append(context.run(function, *positional, **named))
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=call, name="tensorkiln-large-stack")
        try:
            with stack_size():
                thread.start()
        except RuntimeError:  # The process may have no more threads, and most stacks are large enough.
            return function(*positional, **named)
        thread.join()
        if errors:
            raise errors.pop()
        return results.pop()

    return moved


def _restore_setting() -> None:
    """In a forked child. The fork cannot wait for the lock: its holder may need one that the fork has taken already."""
    global _setting
    _setting = threading.RLock()
    while _replaced:
        threading.stack_size(_replaced.pop())


forks.in_child(_restore_setting)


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
