"""Memory with room to spare along one axis, for a tensor that compiled code appends to in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkiln.dtypes import Array
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.context import Context, Provider, Shape
from tensorkiln.runtime.guards import GUARD_BYTES

_LEAST_SPARE = 32


@dataclass(frozen=True)
class StateBuffer:
    memory: Array
    axis: int

    @staticmethod
    def of(array: Array, axis: int) -> StateBuffer:
        """A copy of the array."""
        state_buffer = StateBuffer(aligned_empty(roomy_shape(array.shape, axis), array.dtype, GUARD_BYTES), axis)
        state_buffer.first(array.shape[axis])[...] = array
        return state_buffer

    @property
    def capacity(self) -> int:
        return int(self.memory.shape[self.axis])

    def first(self, length: int) -> Array:
        return self.memory[(slice(None),) * self.axis + (slice(length),)]

    def holding(self, output: Array) -> StateBuffer:
        """This shelf if the output was appended in it, and else a larger one with a copy."""
        return self if output.shape[self.axis] <= self.capacity else StateBuffer.of(output, self.axis)

    def copy(self, length: int) -> Array:
        return self.first(length).copy()


def roomy_shape(shape: Shape, axis: int) -> Shape:
    """With room for half as much again."""
    # With an odd capacity, the starts of neighbouring rows do not compete for the same sets of the cache.
    capacity = (shape[axis] + max(shape[axis] // 2, _LEAST_SPARE)) | 1
    return (*shape[:axis], capacity, *shape[axis + 1 :])


@contextmanager
def shelved(
    context: Context, program: ProgramInfo, state_buffers: Mapping[int, StateBuffer], other: Provider | None
) -> Iterator[Provider]:
    """Tell compiled code of the inputs' shelves. Gives a provider that puts their outputs there, or asks the other."""
    rooms = [(program["inputs"][number]["room"], state_buffer) for number, state_buffer in state_buffers.items()]
    by_output = {room["output"]: state_buffer for room, state_buffer in rooms}

    def provide(number: int, shape: Shape) -> Array | None:
        state_buffer = by_output.get(number)
        if state_buffer and shape[state_buffer.axis] <= state_buffer.capacity:
            return state_buffer.first(shape[state_buffer.axis])
        return other(number, shape) if other else None

    try:
        for room, state_buffer in rooms:
            context.words[room["capacity"]] = state_buffer.capacity
        yield provide
    finally:
        for room, _ in rooms:
            context.words[room["capacity"]] = 0
