"""Memory with room to spare along one axis, for a tensor that compiled code appends to in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkiln.dtypes import Array
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.artifact import Json
from tensorkiln.runtime.context import Context, Provider, Shape
from tensorkiln.runtime.guards import GUARD_BYTES

_LEAST_SPARE = 32


@dataclass(frozen=True)
class Shelf:
    memory: Array
    axis: int

    @staticmethod
    def of(array: Array, axis: int) -> Shelf:
        """A copy of the array."""
        shelf = Shelf(aligned_empty(roomy_shape(array.shape, axis), array.dtype, GUARD_BYTES), axis)
        shelf.first(array.shape[axis])[...] = array
        return shelf

    @property
    def capacity(self) -> int:
        return int(self.memory.shape[self.axis])

    def first(self, length: int) -> Array:
        return self.memory[(slice(None),) * self.axis + (slice(length),)]

    def holding(self, output: Array) -> Shelf:
        """This shelf if the output was appended in it, and else a larger one with a copy."""
        return self if output.shape[self.axis] <= self.capacity else Shelf.of(output, self.axis)

    def copy(self, length: int) -> Array:
        return self.first(length).copy()


def roomy_shape(shape: Shape, axis: int) -> Shape:
    """With room for half as much again."""
    # With an odd capacity, the starts of neighbouring rows do not compete for the same sets of the cache.
    capacity = (shape[axis] + max(shape[axis] // 2, _LEAST_SPARE)) | 1
    return (*shape[:axis], capacity, *shape[axis + 1 :])


@contextmanager
def shelved(
    context: Context, program: Json, shelves: Mapping[int, Shelf], other: Provider | None
) -> Iterator[Provider]:
    """Tell compiled code of the inputs' shelves. Gives a provider that puts their outputs there, or asks the other."""
    rooms = [(program["inputs"][number]["room"], shelf) for number, shelf in shelves.items()]
    by_output = {room["output"]: shelf for room, shelf in rooms}

    def provide(number: int, shape: Shape) -> Array | None:
        shelf = by_output.get(number)
        if shelf and shape[shelf.axis] <= shelf.capacity:
            return shelf.first(shape[shelf.axis])
        return other(number, shape) if other else None

    try:
        for room, shelf in rooms:
            context.words[room["capacity"]] = shelf.capacity
        yield provide
    finally:
        for room, _ in rooms:
            context.words[room["capacity"]] = 0
