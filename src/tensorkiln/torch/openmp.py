"""Taking the cores over from PyTorch.

After each parallel operator, such as an optimiser's, its OpenMP threads spin for milliseconds. A compiled graph that
starts meanwhile would have only the calling thread's core.
"""

from __future__ import annotations

import ctypes
import time

import torch

_SOFT_PAUSE = 1
#: PyTorch has to start its threads again afterwards, so shorter graphs leave them be.
_SHORTEST_SECONDS_FOR_A_THREAD = 1e-3

# OpenMP 5's own call, from whichever library PyTorch is linked with.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


class PauseOpenMP:
    """A context for each call of one graph, whose last call says whether it is long enough."""

    def __init__(self, threads: int) -> None:
        self._is_shared, self._shortest = threads > 1, threads * _SHORTEST_SECONDS_FOR_A_THREAD
        self._start = self._seconds = 0.0

    def __enter__(self) -> None:
        if self._seconds > self._shortest and self._is_shared and _pause:
            _pause(_SOFT_PAUSE)
        self._start = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._seconds = time.perf_counter() - self._start
