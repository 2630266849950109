"""The state of a model's counter-based random operators: a seed and the number of a call decide each draw."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.runtime.process.locks import Lock

#: Odd, with bits that look random, so that neighbouring seeds and calls count on from places far apart.
_SEED_STEP, _CALL_STEP = 0x5851F42D4C957F2D, 0x9E3779B97F4A7C15
_ENTROPY_BYTES = 7


class RandomState:
    """Numbers a model's calls, whichever thread, stream or specialisation makes them."""

    def __init__(self, seed: int | None = None, calls: int = 0) -> None:
        #: For the operators that have no seed of their own. With None, they take the system's entropy at each call.
        self.seed = seed
        self._calls = calls
        self._lock = Lock()

    def __reduce__(self) -> tuple[type[RandomState], tuple[int | None, int]]:
        return RandomState, (self.seed, self._calls)

    @contextmanager
    def next_call(self) -> Iterator[int]:
        """A call that fails gives its number back, unless another thread has taken the next one."""
        with self._lock:
            number = self._calls
            self._calls += 1
        try:
            yield number
        except BaseException:
            with self._lock:
                if self._calls == number + 1:
                    self._calls = number
            raise

    def entropy(self, call: int) -> int:
        if self.seed is None:
            return system_entropy()
        return (self.seed * _SEED_STEP + call * _CALL_STEP) % (1 << 8 * _ENTROPY_BYTES)


class FrozenRandomState(RandomState):
    """Every call draws what a first call does, so that two runs can be compared."""

    def __init__(self) -> None:
        super().__init__(seed=0)

    @contextmanager
    def next_call(self) -> Iterator[int]:
        yield 0


def system_entropy() -> int:
    return int.from_bytes(os.urandom(_ENTROPY_BYTES))
