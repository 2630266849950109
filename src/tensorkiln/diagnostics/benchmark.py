"""Interleaved benchmarks of several engines in one process, and the relative error between their results.

A machine's speed drifts, so the engines alternate in many short bursts and are compared by their medians.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

BURST_SECONDS = 0.08
# With four rounds, an engine compared with itself differs by up to 20 %.
MIN_ROUNDS = 8
# Longer than a scheduler's tick, which is how often another thread's CPU time is brought up to date.
PAUSE_SECONDS = 0.02
MAX_PAUSES = 25


@dataclass(frozen=True)
class Timings:
    """The seconds that each timed call of one engine took."""

    calls: NDArray[np.float64]
    bursts: int

    @property
    def median(self) -> float:
        return self.percentile(50)

    def percentile(self, rank: float) -> float:
        return float(np.percentile(self.calls, rank))


def time_interleaved(
    engines: Mapping[str, Callable[[], object]], seconds: float, min_rounds: int = MIN_ROUNDS
) -> dict[str, Timings]:
    """Time the engines in rotation, for `seconds` in all or for `min_rounds` rounds if those take longer."""
    calls: dict[str, list[float]] = {name: [] for name in engines}
    order = list(engines)
    rounds = 0
    deadline = time.perf_counter() + seconds
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name in order:
            let_threads_sleep()
            calls[name] += burst(engines[name])
        order = order[1:] + order[:1]
        rounds += 1
    return {name: Timings(np.array(durations), rounds) for name, durations in calls.items()}


def let_threads_sleep() -> None:
    """Pause until the process is idle: a pool that still spins would slow the next engine."""
    for _ in range(MAX_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 10:
            return


def burst(call: Callable[[], object], seconds: float = BURST_SECONDS) -> list[float]:
    # The first call wakes the engine's threads and takes the caches back from the other engine.
    call()
    durations = []
    now = time.perf_counter()
    deadline = now + seconds
    while now < deadline:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        durations.append(now - start)
    return durations


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The norm of the difference over the norm of `expected`. Infinite if shapes, NaNs or infinities differ."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(wanted)
    if got.shape != wanted.shape or not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    # `np.linalg.norm` would wake the threads of BLAS, which then spin through a benchmark.
    difference, scale = (math.sqrt(np.square(part).sum()) for part in (got[finite] - wanted[finite], wanted[finite]))
    if difference == 0:
        return 0.0
    return difference / scale if scale and math.isfinite(difference) else math.inf


def worst_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """The largest relative error among the outputs that `expected` names."""
    return max((_output_error(actual[name], value) for name, value in expected.items()), default=0.0)


def _output_error(actual: Any, expected: Any) -> float:
    """Of strings, the share that differ. Maps count as their values."""
    if isinstance(expected, list) and expected and isinstance(expected[0], dict):
        actual, expected = ([[row.get(key) for key in expected[0]] for row in maps] for maps in (actual, expected))
    elif isinstance(expected, np.ndarray) and expected.dtype.hasobject:
        is_alike = np.shape(actual) == expected.shape
        return np.count_nonzero(actual != expected) / max(expected.size, 1) if is_alike else math.inf
    return relative_error(actual, expected)
