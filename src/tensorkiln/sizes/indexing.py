"""Linearising and delinearising: between an index and its position in row-major order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.sizes.division import divide_exactly, recombine
from tensorkiln.sizes.polynomial import Index, Shape, Size, product, total


def strides_of(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def offset_of(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(total(position * stride for position, stride in zip(index, strides, strict=True)))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    return offset_of(index, strides_of(shape))


def unflatten(position: Size, shape: Sequence[Size]) -> Index:
    """The index at a position, which must lie inside the shape. Code for a shape with no elements never runs."""
    if 0 in shape:
        return (0,) * len(shape)
    index: list[Size] = []
    for axis in reversed(range(len(shape))):
        is_outermost = all(size == 1 for size in shape[:axis])
        index.append(0 if shape[axis] == 1 else position if is_outermost else position % shape[axis])
        position = position // shape[axis]
    return tuple(reversed(index))


def reshape_index(index: Sequence[Size], shape: Shape, new_shape: Shape) -> Index:
    """Where an element lands when its tensor is reshaped. Axes that the reshape leaves alone keep their index."""
    result: list[Size] = []
    for old, new in reshape_groups(shape, new_shape):
        result += unflatten(flatten(index[old], shape[old]), new_shape[new])
    return tuple(result)


def reshape_groups(shape: Shape, new_shape: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes with equally many elements into the shortest runs of axes that are proven to correspond."""
    start = new_start = 0
    end, new_end = len(shape), len(new_shape)
    while (run := _shortest_run(shape[start:end], new_shape[new_start:new_end])) is not None:
        yield slice(start, start + run[0]), slice(new_start, new_start + run[1])
        start, new_start = start + run[0], new_start + run[1]
    tail = []
    while (run := _shortest_run(shape[start:end][::-1], new_shape[new_start:new_end][::-1])) is not None:
        tail.append((slice(end - run[0], end), slice(new_end - run[1], new_end)))
        end, new_end = end - run[0], new_end - run[1]
    yield slice(start, end), slice(new_start, new_end)
    yield from reversed(tail)


def _shortest_run(left: Shape, right: Shape) -> tuple[int, int] | None:
    if left[:1] == (1,) or right[:1] == (1,):
        return int(left[:1] == (1,)), int(right[:1] == (1,))
    for count in range(1, len(left) + 1):
        elements = product(left[:count])
        for new_count in range(1, len(right) + 1):
            new_elements = product(right[:new_count])
            if new_elements == elements:
                return count, new_count
            if divide_exactly(elements, new_elements) is None:
                break
    return None
