"""Catching kernels that read memory that holds nothing yet, or write outside their own. `TENSORKILN_DEBUG` turns it on."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.dtypes import Array
from tensorkiln.errors import CompilerError
from tensorkiln.runtime.abi import Field, Job
from tensorkiln.runtime.addresses import address_of, aligned_empty
from tensorkiln.runtime.watching import Dispatch, Hook

GUARD_BYTES = 256
#: A NaN in every common floating-point type, and -1 as an integer.
_POISON = 0xFF
# A NaN as well, but not the one that a kernel would make of poison and write back.
_GUARD = b"\xfe\xff" * (GUARD_BYTES // 2)


class _Region(NamedTuple):
    name: str
    address: int
    nbytes: int
    is_fresh: bool

    @property
    def guards(self) -> dict[str, int]:
        return {"before the start": self.address - GUARD_BYTES, "past the end": self.address + self.nbytes}

    def fence(self) -> None:
        for guard in self.guards.values():
            ctypes.memmove(guard, _GUARD, GUARD_BYTES)


class Guards(Hook):
    def before(self, dispatch: Dispatch) -> None:
        for region in _regions(dispatch):
            region.fence()
            if region.is_fresh:
                ctypes.memset(region.address, _POISON, region.nbytes)

    def after(self, dispatch: Dispatch) -> None:
        for region in _regions(dispatch):
            for side, guard in region.guards.items():
                if ctypes.string_at(guard, GUARD_BYTES) != _GUARD:
                    name, origins = dispatch.description["name"], ", ".join(dispatch.description["origins"])
                    raise CompilerError(
                        f"dispatch {dispatch.number} ({name}, for {origins or 'no node'}) wrote {side} "
                        f"of {region.name}, which has {region.nbytes} bytes"
                    )


def guarded_copy(array: Array) -> Array:
    """The array between guards, so that reading past it gives NaN."""
    copy = aligned_empty(array.shape, array.dtype, GUARD_BYTES)
    copy[...] = array
    _Region("", address_of(copy), copy.nbytes, is_fresh=False).fence()
    return copy


def _regions(dispatch: Dispatch) -> Iterator[_Region]:
    words = dispatch.slots.words
    for name, address, nbytes, is_fresh in dispatch.description["buffers"]:
        yield _Region(f"'{name}'", words[address], max(words[nbytes], 0), is_fresh)
    job = words[Field.JOB :]
    if stride := job[Job.SCRATCH_STRIDE]:
        nbytes = words[dispatch.description["scratch"]]
        for thread in range(job[Job.THREADS]):
            yield _Region("its scratch memory", job[Job.SCRATCH] + thread * stride, nbytes, is_fresh=True)
