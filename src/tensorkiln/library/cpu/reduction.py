"""Vectorised row reductions on CPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.library.cpu.partition import Chunk, blocks, parallel_indices, unrolled_lanes
from tensorkiln.library.plan import Prefetching, Store
from tensorkiln.library.reduction import Combine, RowReduction
from tensorkiln.ops.reduction import with_axes
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess
from tensorkiln.targets import Target

Position = TypeVar("Position")

#: The most terms that are combined one after another.
_MAX_CHAIN = 1024
#: Rows are split until there are so many tasks.
_WANTED_TASKS = 64
#: The fewest elements that a split has in all, and of each row.
_SPLIT_ELEMENTS, _SPLIT_LENGTH = 1 << 14, 1 << 9
#: A term that costs no more than this leaves a loop waiting for memory, so it takes several cache lines at a time.
_CHEAP = 2
#: A row this short is over sooner than the horizontal reduction of a vector.
_TINY = 4
#: A tensor of no more elements is likely to be in a cache.
_CACHED_ELEMENTS = 1 << 20


class CpuRowReduction(RowReduction):
    """Vectors follow memory.

    If that runs along a row, they hold neighbouring elements of it, and a horizontal reduction ends the row. If it runs
    across, each lane is a row of its own.
    """

    _is_cheap = False

    @staticmethod
    def choose_splits(shape: Shape, axes: Sequence[int], target: Target) -> Size:
        """With no layout yet, vectors are taken to run across the rows unless the last axis alone is reduced."""
        length, rows = _length_and_rows(shape, axes)
        task_rows = 1 if list(axes) == [len(shape) - 1] else sizes.clamp(rows, 1, target.vector_bytes)
        tasks = sizes.maximum(ceil_divide(rows, task_rows), 1)
        most = sizes.minimum(_WANTED_TASKS // tasks, length * task_rows // _SPLIT_ELEMENTS, length // _SPLIT_LENGTH)
        is_worthwhile = guess(most) > 2 or (rows == 1 and sizes.bounds(most)[1] > 2)
        return sizes.maximum(most, 1) if is_worthwhile else 1

    @staticmethod
    def prefers_decomposition(shape: Shape, axes: Sequence[int], target: Target) -> bool:
        """Dynamic rows may well be many or short, and then a row's passes had better share the cache."""
        rows, splits = _length_and_rows(shape, axes)[1], CpuRowReduction.choose_splits(shape, axes, target)
        return isinstance(splits, int) and splits > max(guess(rows), 1)

    @cached_property
    def _loops(self) -> list[list[int]]:
        return self._coalesced(self._reduced)

    def _coalesced(self, axes: list[int]) -> list[list[int]]:
        loops: list[list[int]] = []
        for axis in axes:
            if loops and self._source and self._source.can_coalesce(loops[-1][-1], axis):
                loops[-1].append(axis)
            else:
                loops.append([axis])
        return loops

    def _at(self, index: Index, loop: list[int], position: Size) -> Index:
        position = self._k.let(position, below=self._extent(loop))
        return with_axes(index, loop, sizes.unflatten(position, [self._shape[axis] for axis in loop]))

    def _extent(self, loop: list[int]) -> Size:
        return sizes.product(self._shape[axis] for axis in loop)

    def _share(self, loop: list[int]) -> Chunk:
        """This split's part of a loop. Only the longest is cut, and that between vectors."""
        extent = self._extent(loop)
        if self._splits == 1 or loop is not max(self._loops, key=lambda each: guess(self._extent(each))):
            return Chunk(0, extent)
        step = self._lanes_along if self._is_along and loop is self._loops[-1] else 1
        length = sizes.round_up(ceil_divide(extent, self._splits), step)
        start = sizes.minimum(self.split * length, extent)
        return Chunk(start, sizes.minimum(length, extent - start))

    @property
    def _lanes_along(self) -> int:
        return unrolled_lanes(self._k, self._extent(self._loops[-1]))

    @property
    def _has_wide_loop(self) -> bool:
        """Whether cheap terms get a loop of several registers, to hide latency, ahead of one for the rest."""
        loop, wide = self._loops[-1], 4 * self._k.width
        is_long = extent >= 4 * wide if isinstance(extent := self._extent(loop), int) else len(loop) == 1
        return self._is_cheap and is_long and self._lanes_along < wide

    def rows(self, cost: int) -> Iterator[Index]:
        self._is_cheap = cost <= _CHEAP
        k, origin, work = self._k, (0,) * len(self._shape), self.length * cost // self._splits
        extents = [self._shape[axis] for axis in self._kept]
        if self._is_cheap and extents and sizes.proves_at_most(self.length, min(_TINY, k.width - 1)):
            # Loads that are so few elements apart become shuffles.
            self._is_along &= sizes.proves_at_most(extents[-1], k.width - 1)
        if self._is_along or not extents:
            for *kept, split in parallel_indices(k, (*extents, self._splits), work):
                self._enter(split)
                yield with_axes(origin, self._kept, kept)
            return
        # An epilogue may have to divide to tell coalesced axes apart, which only filling the vectors repays.
        is_thin = self._is_cheap and not sizes.proves_at_most(4 * k.width, extents[-1])
        across = self._coalesced(self._kept)[-1] if is_thin else self._kept[-1:]
        width, others = self._extent(across), self._kept[: -len(across)]
        lanes = unrolled_lanes(k, width)
        is_wide = self._is_cheap and lanes == k.width and guess(width) >= 4 * k.width
        lanes *= 4 if is_wide else 1
        units = (*extents[: len(others)], self._splits, ceil_divide(width, lanes))
        for *outer, split, block in parallel_indices(k, units, lanes * work):
            self._enter(split)
            chunk = Chunk.of(block, lanes, width)
            # A mask costs more than a cheap term, so only the last block has one.
            is_full = 1 if width % lanes == 0 else sizes.at_most(lanes, chunk.count) * self._is_cheap
            for holds, count in (is_full, lanes), (1 - is_full, chunk.count):
                if holds != 0:
                    is_narrowed = is_wide and count != lanes and not k.target.has_masks
                    with k.when(holds):
                        for step in k.vectors(count) if is_narrowed else _vector(k, count, lanes):
                            yield self._at(with_axes(origin, others, outer), across, chunk.start + step)

    def _enter(self, split: Size) -> None:
        self.split = split
        self.length = sizes.product(self._share(loop).count for loop in self._loops)

    def elements(self, row: Index) -> Iterator[Index]:
        k, extents = self._k, [self._shape[axis] for axis in self._reduced]
        for outer in k.loops(extents[:-1] if self._is_along else extents):
            if not self._is_along:
                yield with_axes(row, self._reduced, outer)
                continue
            for last in k.vectors(extents[-1]):
                yield with_axes(row, self._reduced, (*outer, last))

    def prefetch(self, index: Index, store: Store) -> None:
        if not self._is_along or sizes.proves_at_most(sizes.product(self._shape), _CACHED_ELEMENTS):
            return
        axis = self._reduced[-1]
        for memory, ahead in (store, 0), (self._source, self.length):
            for lane in range(0, self._k.lanes, CACHE_LINE // FLOAT32.itemsize):
                if isinstance(memory, Prefetching):
                    memory.prefetch(with_axes(index, [axis], [index[axis] + ahead + lane]))

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        """Cascade summation: each loop, and each block of a long one, has its own total, to bound rounding errors."""
        k = self._k
        lanes = self._lanes_along if self._is_along else k.lanes

        def total(
            positions: Iterable[Position], values_at: Callable[[Position], list[Value]], lanes: int
        ) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for position in positions:
                for result, value in zip(results, values_at(position), strict=True):
                    result.set(combine(result.get(), value))
            return [result.get() for result in results]

        def cascade(index: Index, loops: list[list[int]], span: Chunk, lanes: int, *, is_whole: bool) -> list[Value]:
            """Over a part of the first loop, which `is_whole` if it has no tail."""
            is_vector = self._is_along and len(loops) == 1
            length = _MAX_CHAIN * (lanes if is_vector else 1)

            def block(chunk: Chunk) -> list[Value]:
                count = chunk.count // lanes * lanes if is_vector and is_whole else chunk.count
                steps = _vectors(k, count, lanes) if is_vector else k.loop(count)
                indices = (self._at(index, loops[0], span.start + chunk.start + step) for step in steps)
                return total(indices, lambda inner: reduce_loops(inner, loops[1:]), lanes)

            is_short = sizes.proves_at_most(span.count, length)
            return block(Chunk(0, span.count)) if is_short else total(blocks(k, span.count, length), block, lanes)

        def reduce_loops(index: Index, loops: list[list[int]]) -> list[Value]:
            if not loops:
                return terms(index)
            share, is_whole = self._share(loops[0]), self._extent(loops[0]) % lanes == 0
            if not self._is_along or len(loops) > 1 or not self._has_wide_loop:
                return cascade(index, loops, share, lanes, is_whole=is_whole)
            wide = 4 * k.width
            most, rest = share.count // wide * wide, share.count % wide
            totals = cascade(index, loops, Chunk(share.start + most, rest), lanes, is_whole=is_whole)
            results = [k.variable(value) for value in totals]
            with k.when(most):
                totals = cascade(index, loops, Chunk(share.start, most), wide, is_whole=True)
                for result, value in zip(results, totals, strict=True):
                    result.set(combine(fold_lanes(value, combine, lanes), result.get()))
            return [result.get() for result in results]

        def vectorized() -> list[Value]:
            return [fold_lanes(each, combine) if self._is_along else each for each in reduce_loops(row, self._loops)]

        if not self._is_along or len(self._loops) > 1 or len(starts) > 1 or not self._is_cheap:
            return vectorized()
        share = self._share(self._loops[0])
        positions = (self._at(row, self._loops[0], share.start + step) for step in k.loop(share.count))
        is_tiny = sizes.at_most(share.count, _TINY)
        return [k.choose(is_tiny, lambda: total(positions, terms, 1)[0], lambda: vectorized()[0])]


def _vector(k: KernelBuilder, count: Size, lanes: int) -> Iterator[Size]:
    with k.vector(lanes, active=count) as lane:
        yield lane


def _vectors(k: KernelBuilder, count: Size, lanes: int) -> Iterator[Size]:
    """`k.vectors`, with as many lanes as the totals have, even for a short run."""
    is_short = isinstance(count, int) and 0 < count < lanes
    return _vector(k, count, lanes) if is_short else k.vectors(count, lanes=lanes)


def _length_and_rows(shape: Shape, axes: Sequence[int]) -> tuple[Size, Size]:
    kept = (size for axis, size in enumerate(shape) if axis not in axes)
    return sizes.product(shape[axis] for axis in axes), sizes.product(kept)
