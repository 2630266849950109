"""Pausing Python's cycle collector. A compile makes a great many objects and frees few, so searching them is wasted."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkiln.runtime.process import forks

#: The thread that has turned the collector off, if any.
_pausing: set[int] = set()


@contextmanager
def collector_paused() -> Iterator[Callable[[], object]]:
    """Gives a function that frees the cycles made meanwhile. It spares the older heap, which may be PyTorch's."""
    was_enabled, before = gc.isenabled(), gc.get_stats()
    try:
        if was_enabled:
            _pausing.add(threading.get_ident())
            gc.disable()
        # A collection in between, by another thread, moves objects out of the youngest generation.
        yield lambda: gc.collect(0 if gc.get_stats() == before else 2)
    finally:
        if was_enabled:
            gc.enable()
            _pausing.discard(threading.get_ident())


def _resume() -> None:
    """In a forked child, which lacks the thread that would have."""
    if _pausing:
        gc.enable()
        _pausing.clear()


forks.in_child(_resume)
