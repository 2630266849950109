"""The process's thread pool. Its workers are native threads that never enter Python; `host.pool` is their code."""

from __future__ import annotations

import ctypes
import threading
import weakref
from functools import cached_property

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import abi, system
from tensorkiln.runtime.abi import PoolHeader, Team, Worker
from tensorkiln.runtime.addresses import address_of, fresh_pages, function_address, python_function
from tensorkiln.runtime.linking.linker import LinkedCode

# Python's threads and locks are the same on every system.
_start_thread = python_function("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
_new_lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = python_function("PyThread_release_lock", None, ctypes.c_void_p)
_keep_for_ever = python_function("Py_IncRef", None, ctypes.py_object)


class ThreadPool:
    """Every revision of the code is set up alike. Revision 0 takes one job at a time, and ignores the teams."""

    def __init__(self, code: LinkedCode) -> None:
        self._code = code
        self._words = _fresh_words(abi.pool_words(abi.MAX_THREADS))
        self._words[PoolHeader.WAIT], self._words[PoolHeader.WAKE] = (
            function_address(_acquire),
            function_address(_release),
        )
        self._words[PoolHeader.YIELD] = _c_function("sched_yield", "SwitchToThread")
        self._words[PoolHeader.CLOCK] = clock_address()
        self._words[PoolHeader.THREADS] = 1
        self._teams: list[Array] = []
        #: How many threads each context that is alive may use.
        self._callers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.address = address_of(self._words)
        self.share = code.address(abi.POOL_SHARE)
        # The workers are still in this code and this memory while the interpreter shuts down.
        _keep_for_ever(self)

    def serve(self, caller: object, threads: int) -> None:
        """Grow until all the callers could run at once, or would fill the cores."""
        self._callers[caller] = threads
        demands = list(self._callers.values())
        self._words[PoolHeader.CORES] = cores = max(self._cores, *demands) if demands[1:] else threads
        while len(self._teams) < min(len(demands), cores):
            self._add_team()
        self._start_workers(min(1 + sum(demands) - len(demands), cores, abi.MAX_THREADS))

    @cached_property
    def _cores(self) -> int:
        return system.usable_cores()

    def _add_team(self) -> None:
        words, link = (self._teams[-1], Team.NEXT) if self._teams else (self._words, PoolHeader.TEAMS)
        self._teams.append(_fresh_words(abi.team_words(abi.MAX_THREADS)))
        words[link] = address_of(self._teams[-1])

    def _start_workers(self, threads: int) -> None:
        """Until there are that many threads with a caller's, or the system will start no more."""
        while (number := int(self._words[PoolHeader.THREADS])) < threads and (semaphore := _new_lock()):
            _acquire(semaphore, 1)
            worker = self._words[abi.pool_words(number) :]
            worker[Worker.POOL], worker[Worker.NUMBER], worker[Worker.SEMAPHORE] = self.address, number, semaphore
            if _start_thread(self._code.address(abi.POOL_WORK), address_of(worker)) == ctypes.c_ulong(-1).value:
                return
            self._words[PoolHeader.THREADS] += 1


#: By the revision of their code.
_pools: dict[int, ThreadPool] = {}
_lock = threading.Lock()


def shared_pool(code: LinkedCode, revision: int, caller: object, threads: int) -> ThreadPool:
    """A pool that is ready for one more caller.

    The first code to ask serves the process. A pool also serves code of earlier revisions, but never of later ones.
    """
    with _lock:
        if revision > max(_pools, default=-1):
            _pools[revision] = ThreadPool(code)
        pool = _pools[max(_pools)]
        pool.serve(caller, threads)
        return pool


def _fresh_words(count: int) -> Array:
    return fresh_pages(count * abi.WORD).view(np.int64)


def clock_address() -> int:
    return _c_function("timespec_get", "_timespec64_get")


def _c_function(*names: str) -> int:
    """The address of the first that this system has."""
    return next(filter(None, map(system.c_symbol, names)))


def _forget_pools() -> None:
    """A child has no workers, and a pool may have been in the middle of another thread's job."""
    global _pools, _lock
    _pools, _lock = {}, threading.Lock()


system.around_fork(in_child=_forget_pools)
