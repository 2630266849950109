"""Guard bytes and poisoned memory, which catch out-of-bounds writes and uninitialised reads in debug mode."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import CompilerError
from tensorkiln.runtime.abi import Field, Job
from tensorkiln.runtime.addresses import address_of, aligned_empty
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.context import Shape, Slots
from tensorkiln.runtime.hooks import Dispatch, Hook

Memory = TypeVar("Memory")

GUARD_BYTES = 256
#: A NaN in every common floating-point type, and -1 as an integer.
POISON = 0xFF
# A NaN as well, but not the one that a kernel would make of poison and write back.
_GUARD = np.frombuffer(b"\xfe\xff" * (GUARD_BYTES // 2), np.uint8)


class GuardedRegion(NamedTuple):
    name: str
    address: int
    nbytes: int
    is_fresh: bool

    @property
    def guards(self) -> dict[str, int]:
        return {"before the start": self.address - GUARD_BYTES, "past the end": self.address + self.nbytes}

    def write_guards(self, slots: Slots) -> None:
        for guard in self.guards.values():
            slots.write(guard, _GUARD)


class _DispatchGuards(Hook):
    def before(self, dispatch: Dispatch) -> None:
        for region in _regions(dispatch):
            region.write_guards(dispatch.slots)
            if region.is_fresh:
                dispatch.slots.fill(region.address, POISON, region.nbytes)

    def after(self, dispatch: Dispatch) -> None:
        for region in _regions(dispatch):
            for side, guard in region.guards.items():
                if dispatch.slots.read(guard, _GUARD.shape, _GUARD.dtype).tobytes() != _GUARD.tobytes():
                    name, origins = dispatch.description["name"], ", ".join(dispatch.description["origins"])
                    raise CompilerError(
                        f"dispatch {dispatch.number} ({name}, for {origins or 'no node'}) wrote {side} "
                        f"of {region.name}, which has {region.nbytes} bytes"
                    )


class Guards(_DispatchGuards, ABC, Generic[Memory]):
    """For one call, which works on copies of the caller's memory. The inputs in `in_place` have guards of their own."""

    def __init__(
        self,
        program: ProgramInfo,
        given: Sequence[Memory],
        in_place: Container[int],
        provider: Callable[[int, Shape], Memory | None] | None,
    ) -> None:
        self._program, self._given, self._provider = program, given, provider
        self._destinations: dict[int, Memory] = {}
        self.inputs = [each if number in in_place else self._guarded_copy(each) for number, each in enumerate(given)]

    def provide(self, number: int, shape: Shape) -> Memory:
        if self._provider and (destination := self._provider(number, shape)) is not None:
            self._destinations[number] = destination
        return self._poisoned(shape, DType.of(self._program["outputs"][number]["dtype"]).numpy)

    def deliver(self, outputs: list[Memory]) -> list[Memory]:
        for port, given, copy in zip(self._program["inputs"], self._given, self.inputs, strict=True):
            if port.get("is_donated"):
                self._assign(given, copy)
            elif given is not copy and self._bytes(given) != self._bytes(copy):
                raise CompilerError(f"a kernel wrote to the input '{port['name']}'")
        for number, destination in self._destinations.items():
            self._assign(destination, outputs[number])
            outputs[number] = destination
        return outputs

    @abstractmethod
    def _guarded_copy(self, source: Memory) -> Memory:
        """Between guards, so that reading past it gives NaN."""

    @abstractmethod
    def _poisoned(self, shape: Shape, dtype: np.dtype[Any]) -> Memory: ...

    @abstractmethod
    def _assign(self, destination: Memory, source: Memory) -> None: ...

    @abstractmethod
    def _bytes(self, source: Memory) -> bytes: ...


class HostGuards(Guards[Array]):
    def _guarded_copy(self, source: Array) -> Array:
        copy = aligned_empty(source.shape, source.dtype, GUARD_BYTES)
        copy[...] = source
        for guard in GuardedRegion("", address_of(copy), copy.nbytes, is_fresh=False).guards.values():
            ctypes.memmove(guard, address_of(_GUARD), GUARD_BYTES)
        return copy

    def _poisoned(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array = aligned_empty(shape, dtype, GUARD_BYTES)
        ctypes.memset(address_of(array), POISON, array.nbytes)
        return array

    def _assign(self, destination: Array, source: Array) -> None:
        destination[...] = source

    def _bytes(self, source: Array) -> bytes:
        return source.tobytes()


def _regions(dispatch: Dispatch) -> Iterator[GuardedRegion]:
    words = dispatch.slots.words
    for name, address, nbytes, is_fresh in dispatch.description["buffers"]:
        yield GuardedRegion(f"'{name}'", words[address], max(words[nbytes], 0), is_fresh)
    job = words[Field.JOB :]
    if stride := job[Job.SCRATCH_STRIDE]:
        nbytes = words[dispatch.description["scratch"]]
        for thread in range(job[Job.THREADS]):
            yield GuardedRegion("its scratch memory", job[Job.SCRATCH] + thread * stride, nbytes, is_fresh=True)
