"""Pooling on CPUs. Vectors follow memory: along the channels, or along a line of pixels, where a pool is separable."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes
from tensorkiln.library.cpu.partition import TASK_WORK, Chunk, parallel_indices, parallel_vectors
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, Store, innermost, row_major
from tensorkiln.ops.reduction import identity_of, with_axes
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, round_up
from tensorkiln.targets import Target

#: The most elements of a line, and of all its lines, that a task keeps in the first-level cache.
_LINE, _TILE = 2048, 4096
_MAX_UNROLLED_TAPS = 12
#: Beyond this stride a vector holds the taps of one window, and not one tap of several.
_MAX_STRIDE = 4


def plan_pool(node: Node, target: Target) -> Plan:
    pool, (image,), shape = node.operator, node.inputs, node.output.shape
    assert isinstance(pool, ops.Pool)
    cost = pool.cost(image.type)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        order, axis = x.order, innermost(x.order, x.shape)
        if axis is None or (axis < 2 and 2 * guess(shape[axis]) < k.width):
            order = row_major(image.rank)
            axis = max(innermost(order, x.shape) or 0, 2)
        order = (*(each for each in order if shape[each] == 1), *(each for each in order if shape[each] != 1))
        store, order = epilogue(order), (*(each for each in order if each != axis), axis)
        if axis >= 2:
            _SeparablePool(k, pool, x, shape, order).run(store)
            return
        for index in parallel_vectors(k, shape, order, cost + 3):
            store(index, pool.element(k, index, x))

    return Plan("pool", [Read(image)], build, cost * node.output.count)


class _SeparablePool:
    """A task first reduces across lines, into padded lines of scratch memory, and then along those.

    It does the first for a whole tile before the second, so that no load has to wait for a store that it straddles.
    """

    def __init__(self, k: KernelBuilder, pool: ops.Pool, x: Accessor, shape: Shape, order: Order) -> None:
        self._k, self._x, self._shape, self._order = k, x, shape, order
        self._axis, self._windows = order[-1], dict(enumerate(pool.windows, 2))
        self._window, self._dtype = self._windows.pop(self._axis), x.dtype.computed
        self._combine, self._identity = ops.SCALARS[pool.combiner].lower, identity_of(pool.combiner, x.dtype)

    def run(self, store: Store) -> None:
        k, window = self._k, self._window
        *outer, height, width = (self._shape[axis] for axis in self._order)
        longest = round_up(max(_LINE // window.stride, 1), k.width)
        columns = sizes.minimum(width, longest)
        # Whole vectors are read from a line, even where a mask then drops their results.
        pitch = round_up(round_up(columns, k.width) * window.stride + window.span, k.width) + k.width
        work = pitch * (sizes.product(each.size for each in self._windows.values()) + window.size + 4)
        rows = sizes.maximum(sizes.minimum(_TILE // pitch, TASK_WORK // work, height), 1)
        lines = k.scratch(self._dtype, rows * pitch)
        units = (*outer, ceil_divide(height, rows), ceil_divide(width, longest))
        for *position, row_block, column_block in parallel_indices(k, units, rows * work):
            down = Chunk.of(row_block, rows, height)
            along = Chunk(0, width) if columns == width else Chunk.of(column_block, longest, width)
            reach = (along.count - 1) * window.stride + window.span

            def at(row: Size, column: Size) -> Index:
                positions = (*position, k.let(down.start + row, below=height), column)
                return with_axes((0,) * len(positions), self._order, positions)

            start = window.source(along.start, 0)
            first = sizes.clamp(-start, 0, reach)
            end = sizes.clamp(self._x.shape[self._axis] - start, first, reach)
            for row in k.loop(down.count):
                for amount, margin in (window.before, Chunk(0, first)), (window.after, Chunk(end, reach - end)):
                    for step in k.vectors(sizes.minimum(margin.count, sizes.maximum(amount, 0))):
                        lines[row * pitch + margin.start + step] = self._identity
                for step in k.vectors(end - first, lanes=k.width * (1 + k.target.has_masks)):
                    source = k.let(start + first + step, below=self._x.shape[self._axis])
                    lines[row * pitch + first + step] = self._reduce_across(at(row, source))
            for row, column, value in self._reduce_along(lines, pitch, rows, down.count, along.count):
                store(at(row, k.let(along.start + column, below=width)), value)

    def _reduce_across(self, index: Index) -> Value:
        """The index is of the input along the line, and of the result along the other axes."""
        k = self._k

        def sources(at: Index, axes: Sequence[int]) -> Iterator[Index]:
            if not axes:
                yield at
                return
            window, length = self._windows[axes[0]], self._x.shape[axes[0]]
            start = window.source(at[axes[0]], 0)
            first = sizes.maximum(ceil_divide(-start, window.dilation), 0) if window.before != 0 else 0
            end = sizes.minimum(ceil_divide(length - start, window.dilation), window.size)
            end = end if window.after != 0 else window.size
            for tap in k.loop(end, start=first):
                source = k.let(start + tap * window.dilation, below=length)
                yield from sources(ops.with_axis(at, axes[0], source), axes[1:])

        return self._total(map(self._x.__getitem__, sources(index, list(self._windows))))

    def _reduce_along(
        self, lines: Pointer, pitch: Size, capacity: Size, rows: Size, columns: Size
    ) -> Iterator[tuple[Size, Size, Value]]:
        """Each row, column and result."""
        k, (size, stride, dilation, *_) = self._k, self._window
        if stride > _MAX_STRIDE and dilation == 1 and guess(size) >= _MAX_STRIDE:
            for row, column in k.loops((rows, columns)):
                taps = (lines[row * pitch + column * stride + tap] for tap in k.vectors(size))
                yield row, column, fold_lanes(self._total(taps, k.lanes_for(size)), self._combine)
            return

        # Neighbouring windows share the results of blocks of taps, so a long one costs twice its square root.
        block = math.isqrt(size // stride) if isinstance(size, int) and size > _MAX_UNROLLED_TAPS else 1
        blocks = k.scratch(self._dtype, capacity * pitch) if block > 1 else lines
        if (block := max(block, 1)) > 1:
            for row in k.loop(rows):
                count = (columns - 1) * stride + (size - block) * dilation + 1
                for step in k.vectors(round_up(count, k.width)):
                    at = row * pitch + step
                    blocks[at] = self._fold(block, lambda tap: lines[at + tap * dilation])
        for row in k.loop(rows):
            for column in k.vectors(columns, lanes=k.lanes_for(self._shape[self._axis])):
                at = row * pitch + column * stride
                with k.vector(k.lanes):
                    value = self._fold(size // block, lambda tap: blocks[at + tap * block * dilation])
                    if size % block != 0:
                        rest = self._fold(size % block, lambda tap: lines[at + (size - 1 - tap) * dilation])
                        value = self._combine(value, rest)
                yield row, column, value

    def _fold(self, count: Size, term: Callable[[Size], Value]) -> Value:
        if isinstance(count, int) and 0 < count <= _MAX_UNROLLED_TAPS:
            return functools.reduce(self._combine, map(term, range(count)))
        return self._total(map(term, self._k.loop(count)))

    def _total(self, terms: Iterator[Value], lanes: int | None = None) -> Value:
        total = self._k.variable(self._identity, self._dtype, lanes=lanes)
        for term in terms:
            total.set(self._combine(total.get(), term))
        return total.get()
