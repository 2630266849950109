"""Deterministic split-K: a long reduction with few results is split over tasks, and a second dispatch adds the sums.

The number of splits follows from the sizes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.partition import Chunk, copy_transposed, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, SplitK, row_major
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, unflatten

_WANTED_TASKS = 32
#: A task of the second dispatch takes this many elements of a row.
_COMBINE_WIDTH = 1024


@dataclass(frozen=True)
class KSplits:
    """A reduction of so many `terms`, as `count` splits that each leave partial sums."""

    result: TensorType
    terms: Size
    count: int
    #: The result is seen as rows, each of which spans the axes from this one on.
    axis: int

    @staticmethod
    def of(result: TensorType, terms: Size, min_terms: int, tasks: Size, axis: int = 1) -> KSplits:
        """For a kernel that has so many `tasks` for each split."""
        count = max(min(_WANTED_TASKS // max(guess(tasks), 1), guess(terms) // min_terms), 1)
        return KSplits(result, terms, 1 << count.bit_length() - 1, axis)

    @property
    def length(self) -> Size:
        return ceil_divide(self.terms, self.count)

    @property
    def split_k(self) -> SplitK | None:
        partials = TensorType(self.result.dtype.computed, (self.count, *self._rows, self._width))
        return SplitK(partials, self._combine) if self.count > 1 else None

    def chunk(self, split: Size) -> Chunk:
        start = sizes.minimum(split * self.length, self.terms)
        return Chunk(start, sizes.minimum(self.length, self.terms - start))

    def store(self, k: KernelBuilder, epilogue: Epilogue) -> Callable[[Size, Index, Size, Value], None]:
        """`store(split, row, column, sum)`, for vectors that run along a row."""
        keep = epilogue(row_major(self.axis + 2 if self.split_k else self.result.rank))

        def store(split: Size, row: Index, column: Size, total: Value) -> None:
            column = k.let(column, below=self._width)
            keep((split, *row, column) if self.split_k else self._index(row, column), total)

        return store

    def store_transposed(
        self, k: KernelBuilder, epilogue: Epilogue
    ) -> Callable[[Size, Chunk, Chunk, Pointer, Size], None]:
        """`store(split, rows, columns, sums, stride)`, for sums that lie column by column, that far apart."""
        keep = self.store(k, epilogue)

        def store(split: Size, rows: Chunk, columns: Chunk, sums: Pointer, stride: Size) -> None:
            def write(column: Size, row: Size, total: Value) -> None:
                keep(split, (k.let(rows.start + row, below=self._rows[0]),), columns.start + column, total)

            copy_transposed(k, columns.count, rows.count, lambda column, row: sums[column * stride + row], write)

        return store

    @property
    def _rows(self) -> Shape:
        return self.result.shape[: self.axis]

    @property
    def _width(self) -> Size:
        return sizes.product(self.result.shape[self.axis :])

    def _index(self, row: Index, column: Size) -> Index:
        return *row, *unflatten(column, self.result.shape[self.axis :])

    def _combine(self, k: KernelBuilder, epilogue: Epilogue, partials: Accessor) -> None:
        store, width = epilogue(row_major(self.result.rank)), self._width
        work = sizes.minimum(width, _COMBINE_WIDTH) * (self.count + 4)
        for *row, block in parallel_for(k, (*self._rows, ceil_divide(width, _COMBINE_WIDTH)), work):
            chunk = Chunk.of(block, _COMBINE_WIDTH, width)
            for step in k.vectors(chunk.count):
                column, total = k.let(chunk.start + step, below=width), k.variable(0, partials.dtype)
                for split in k.loop(self.count):
                    total.set(total.get() + partials[split, *row, column])
                store(self._index(tuple(row), column), total.get())
