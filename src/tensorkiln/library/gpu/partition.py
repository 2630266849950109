"""Mapping an index space onto work-groups and work-items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.kernel import KernelBuilder
from tensorkiln.sizes import Index, Shape, Size, bounds, ceil_divide, guess, less, product, unflatten
from tensorkiln.targets import Gpu, Target

#: A work-group of this many keeps a core busy, and small enough work still spreads over all the cores.
GROUP_ITEMS = 128
#: Of the L2 cache.
LINE_BYTES = 128


def gpu_of(target: Target) -> Gpu:
    assert target.gpu
    return target.gpu


def can_prefetch(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia"


def cores_of(gpu: Gpu) -> int:
    """As if each had 128 lanes."""
    return max(gpu.lanes // 128, 1)


def is_filled_by(target: Target, items: Size) -> bool:
    """Whether so many work-items are likely to leave no lane of the device idle."""
    return guess(items) >= gpu_of(target).lanes


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def lanes_dividing(extent: Size, max_lanes: int = 4) -> int:
    """How many neighbours one access can take, with none left over."""
    return next(lanes for lanes in (16, 8, 4, 2, 1) if lanes <= max_lanes and extent % lanes == 0)


def parallel_for(k: KernelBuilder, units: Sequence[Size]) -> Iterator[Index]:
    """Give each index of a shape a work-item. Neighbouring items are neighbours along the last axis."""
    count = product(units)
    items = min(GROUP_ITEMS, gpu_of(k.target).max_items, power_of_two(bounds(count)[1]))
    (group,) = k.parallel(ceil_divide(count, items))
    position = group * items + k.items(items)
    with k.when(1 if count % items == 0 else less(position, count)):
        yield unflatten(k.let(position, below=count), units)


def in_vectors(shape: Shape, lanes: int) -> Shape:
    """The shape whose elements are vectors along the last axis."""
    return (*shape[:-1], shape[-1] // lanes) if shape else ()


def with_lane(k: KernelBuilder, vector: Index, shape: Shape) -> Index:
    """From an index into `in_vectors` to that of the current lane's element."""
    if k.lane is None or k.lanes == 1:
        return vector
    return (*vector[:-1], k.let(vector[-1] * k.lanes + k.lane.size, below=shape[-1]))
