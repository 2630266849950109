"""A guard against overcommit: refusing memory that Linux would grant, and the OOM killer later take back.

Linux promises more than it has, and heeds a cgroup's limit only when a page is first touched. So a large request is
held against what is free, less what has been granted before and not touched yet.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import system
from tensorkiln.runtime.addresses import address_of, aligned_empty

#: Asking the system takes a small part of the time that touching this many new bytes does.
CHECKED_FROM = 32 << 20
#: Aligning a smaller output costs more than it saves.
ALIGNED_FROM = 32 * 1024
#: The memory of a larger output is too much to keep for the next call.
RECYCLED_BELOW = 256 << 20

_promised: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def obtainable_bytes() -> int | None:
    """How much more this process can touch. None where the system refuses what it cannot give, or does not say."""
    spare = system.spare_bytes()
    if spare is None:
        return None
    for address, array in list(_promised.items()):
        spare -= (untouched := system.untouched_bytes(address, array.nbytes))
        if not untouched:
            _promised.pop(address, None)
    return max(spare, 0)


def without_overcommit(nbytes: int, allocate: Callable[[], Array]) -> Array:
    """What `allocate` gives, or `MemoryError` if that many bytes could not all be used."""
    if nbytes < CHECKED_FROM:
        return allocate()
    with _lock:
        if (obtainable := obtainable_bytes()) is not None and nbytes > obtainable:
            raise MemoryError
        array = allocate()
        _promised[address_of(array)] = array
    return array


def large_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return without_overcommit(math.prod(shape) * dtype.itemsize, lambda: aligned_empty(shape, dtype))


def allocator(nbytes: int) -> Callable[[tuple[int, ...], np.dtype[Any]], Array]:
    """For an output of that size."""
    if nbytes >= CHECKED_FROM:
        return large_empty
    return aligned_empty if nbytes >= ALIGNED_FROM else np.empty


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


system.around_fork(in_child=_renew_lock)
