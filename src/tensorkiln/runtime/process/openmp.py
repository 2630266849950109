"""Keeping PyTorch's OpenMP threads off the cores during a call. Only a process that has imported PyTorch needs this."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable
from functools import cache

_SOFT_PAUSE = 1
#: PyTorch has to restart its threads afterwards, so shorter graphs do not pause them.
_MIN_SECONDS_PER_THREAD = 1e-3


@cache
def pause_function() -> Callable[[int], int] | None:
    """OpenMP 5's call, from whichever library PyTorch is linked with."""
    from tensorkiln.torch_internals.dispatcher import EXTENSION_PATH

    return getattr(ctypes.CDLL(EXTENSION_PATH), "omp_pause_resource_all", None)


class PauseOpenMP:
    """Stops PyTorch's OpenMP threads before a call of a graph whose last call was long enough to repay that.

    After each parallel operator, such as an optimiser's, they spin for milliseconds. A compiled graph that starts
    meanwhile would have only the calling thread's core.
    """

    def __init__(self, threads: int) -> None:
        self._is_shared, self._min_seconds = threads > 1, threads * _MIN_SECONDS_PER_THREAD
        self._start = self._seconds = 0.0

    def begin_call(self) -> None:
        is_repaid = self._is_shared and self._seconds > self._min_seconds
        # A pickled session may have come to a process without PyTorch.
        if is_repaid and "torch" in sys.modules and (pause := pause_function()):
            pause(_SOFT_PAUSE)
        self._start = time.perf_counter()

    def end_call(self, *exception: object) -> None:
        self._seconds = time.perf_counter() - self._start

    __enter__, __exit__ = begin_call, end_call
