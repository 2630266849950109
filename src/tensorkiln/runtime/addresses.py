"""Raw memory: the addresses of arrays, aligned allocation, and anonymous pages."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import system

#: Buffers of the arena, weights and scratch memory start at a multiple of this. Inputs and outputs need not.
ALIGNMENT = 64
HUGE_PAGE = 2 << 20

# NumPy's C ABI puts the data pointer right after the object's header. Asking `ctypes.data` takes a microsecond.
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    return _pointer_at(id(array) + _DATA_OFFSET).value


def function_address(function: Any) -> int:
    """Where C finds a function of `ctypes`. A `cast` would tie the function into a cycle of references."""
    return _pointer_at(ctypes.addressof(function)).value


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C API."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def view_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array on memory that it does not keep alive."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * nbytes).from_address(address)))


def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], margin: int = 0, new: Callable[..., Array] = np.empty
) -> Array:
    """An array that starts on a cache line, with `margin` spare bytes on each side."""
    raw = new(math.prod(shape) * dtype.itemsize + ALIGNMENT + 2 * margin, np.uint8)
    return np.ndarray(shape, dtype, raw, margin + -address_of(raw) % ALIGNMENT)


def fresh_pages(nbytes: int, *, is_sparse: bool = False) -> Array:
    """Zeroed bytes straight from the system, which go straight back. A page costs nothing until it is touched.

    They are huge pages, unless most of each would stay unused.
    """
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    try:
        memory = mmap.mmap(-1, nbytes + alignment, access=system.ANONYMOUS_ACCESS)
    except (OSError, OverflowError):
        raise MemoryError from None
    pages = np.frombuffer(memory, np.uint8)
    start = -address_of(pages) % alignment if alignment else 0
    if alignment:
        with suppress(OSError):  # The kernel may have been built without huge pages.
            memory.madvise(
                mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE
            )
    return pages[start : start + nbytes]
