"""The process's thread pool. Its workers are native threads that never enter Python; `host.pool` is their code."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import numpy as np

from tensorkiln.runtime import abi, system
from tensorkiln.runtime.abi import PoolHeader, Worker
from tensorkiln.runtime.addresses import address_of, fresh_pages, function_address
from tensorkiln.runtime.linking.linker import LinkedCode


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C API, whose threads and locks are the same on every system."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_start_thread = _python_function("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
_keep_for_ever = _python_function("Py_IncRef", None, ctypes.py_object)


class ThreadPool:
    def __init__(self, code: LinkedCode) -> None:
        self._code = code
        self._words = fresh_pages(abi.pool_words(abi.MAX_THREADS) * abi.WORD).view(np.int64)
        self._words[PoolHeader.WAIT], self._words[PoolHeader.WAKE] = (
            function_address(_acquire),
            function_address(_release),
        )
        self._words[PoolHeader.YIELD] = _c_function("sched_yield", "SwitchToThread")
        self._words[PoolHeader.CLOCK] = clock_address()
        self._threads = 1
        self.address = address_of(self._words)
        self.share = code.address(abi.POOL_SHARE)
        # The workers are still in this code and this memory while the interpreter shuts down.
        _keep_for_ever(self)

    def grow(self, threads: int) -> None:
        """Start workers until there are that many threads with the caller's, or the system will start no more."""
        while self._threads < threads and (semaphore := _new_lock()):
            _acquire(semaphore, 1)
            worker = self._words[abi.pool_words(self._threads) :]
            worker[Worker.POOL], worker[Worker.NUMBER], worker[Worker.SEMAPHORE] = (
                self.address,
                self._threads,
                semaphore,
            )
            if _start_thread(self._code.address(abi.POOL_WORK), address_of(worker)) == ctypes.c_ulong(-1).value:
                return
            self._threads += 1


_pool: ThreadPool | None = None
_lock = threading.Lock()


def shared_pool(code: LinkedCode, threads: int) -> ThreadPool:
    """The pool, with enough workers. The first code to ask serves the process."""
    global _pool
    with _lock:
        _pool = _pool or ThreadPool(code)
        _pool.grow(threads)
        return _pool


def clock_address() -> int:
    return _c_function("timespec_get", "_timespec64_get")


def _c_function(*names: str) -> int:
    """The address of the first that this system has."""
    return next(filter(None, map(system.c_symbol, names)))


def _forget_pool() -> None:
    """A child has no workers, and the pool may have been in the middle of another thread's job."""
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


system.around_fork(in_child=_forget_pool)
