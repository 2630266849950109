"""State buffers: memory that an input shares with the output that updates it, with spare capacity if that grows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.context import Context, Provider, Shape
from tensorkiln.runtime.guards import GUARD_BYTES

_MIN_SPARE = 32


@dataclass(frozen=True)
class StateBuffer:
    memory: Array
    axis: int

    @staticmethod
    def of(array: Array, axis: int, grows: bool = True) -> StateBuffer:
        """A copy of the array."""
        shape = with_spare_capacity(array.shape, axis) if grows else array.shape
        state_buffer = StateBuffer(aligned_empty(shape, array.dtype, GUARD_BYTES, np.zeros), axis)
        state_buffer.first(array.shape[axis])[...] = array
        return state_buffer

    @cached_property
    def capacity(self) -> int:
        return int(self.memory.shape[self.axis])

    def first(self, length: int) -> Array:
        return self.memory[(slice(None),) * self.axis + (slice(length),)]

    def holding(self, output: Array) -> StateBuffer:
        """This buffer if the output was appended in it, and else a larger one with a copy."""
        return self if output.shape[self.axis] <= self.capacity else StateBuffer.of(output, self.axis)

    def copy(self, length: int) -> Array:
        return self.first(length).copy()


def with_spare_capacity(shape: Shape, axis: int) -> Shape:
    """With a capacity of half as much again, so that appending takes amortised constant time."""
    # With an odd capacity, the starts of neighbouring rows do not compete for the same sets of the cache.
    capacity = (shape[axis] + max(shape[axis] // 2, _MIN_SPARE)) | 1
    return (*shape[:axis], capacity, *shape[axis + 1 :])


@contextmanager
def bind_state_buffers(
    context: Context, program: ProgramInfo, state_buffers: Mapping[int, StateBuffer], other: Provider | None
) -> Iterator[Provider]:
    """Gives a provider that puts outputs in the buffers, or asks the other."""
    by_output = {program["inputs"][number]["room"]["output"]: each for number, each in state_buffers.items()}

    def provide(number: int, shape: Shape) -> Array | None:
        state_buffer = by_output.get(number)
        if state_buffer and shape[state_buffer.axis] <= state_buffer.capacity:
            return state_buffer.first(shape[state_buffer.axis])
        return other(number, shape) if other else None

    with spare_capacity(context, program, state_buffers):
        yield provide


@contextmanager
def spare_capacity(context: Context, program: ProgramInfo, state_buffers: Mapping[int, StateBuffer]) -> Iterator[None]:
    """Tell compiled code the buffers' capacities."""
    words, inputs = context.words, program["inputs"]
    slots = [inputs[number]["room"]["capacity"] for number in state_buffers]
    try:
        for slot, state_buffer in zip(slots, state_buffers.values(), strict=True):
            words[slot] = state_buffer.capacity
        yield
    finally:
        for slot in slots:
            words[slot] = 0
