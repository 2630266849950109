"""Long sums with few results are taken in parts. How many follows from the sizes, and never from the threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.partition import Span, share_out
from tensorkiln.library.cpu.transpose import copy_transposed
from tensorkiln.library.plan import Epilogue, Source, SplitK, row_major
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, unflatten

_WANTED_TASKS = 32
#: A task of the second dispatch takes this many elements of a row.
_PIECE = 1024


@dataclass(frozen=True)
class Parts:
    result: TensorType
    terms: Size
    count: int
    #: The result is seen as rows, each of which spans the axes from this one on.
    axis: int

    @staticmethod
    def of(result: TensorType, terms: Size, fewest_terms: int, tasks: Size, axis: int = 1) -> Parts:
        """For a kernel that has so many `tasks` for each part."""
        count = max(min(_WANTED_TASKS // max(guess(tasks), 1), guess(terms) // fewest_terms), 1)
        return Parts(result, terms, 1 << count.bit_length() - 1, axis)

    @property
    def length(self) -> Size:
        return ceil_divide(self.terms, self.count)

    @property
    def split(self) -> SplitK | None:
        partials = TensorType(self.result.dtype.computed, (self.count, *self._rows, self._width))
        return SplitK(partials, self._join) if self.count > 1 else None

    def span(self, part: Size) -> Span:
        start = sizes.minimum(part * self.length, self.terms)
        return Span(start, sizes.minimum(self.length, self.terms - start))

    def store(self, k: KernelBuilder, epilogue: Epilogue) -> Callable[[Size, Index, Size, Value], None]:
        """`store(part, row, column, sum)`, for vectors that run along a row."""
        keep = epilogue(row_major(self.axis + 2 if self.split else self.result.rank))

        def store(part: Size, row: Index, column: Size, total: Value) -> None:
            column = k.let(column, below=self._width)
            keep((part, *row, column) if self.split else self._index(row, column), total)

        return store

    def store_transposed(
        self, k: KernelBuilder, epilogue: Epilogue
    ) -> Callable[[Size, Span, Span, Pointer, Size], None]:
        """`store(part, rows, columns, sums, stride)`, for sums that lie column by column, that far apart."""
        keep = self.store(k, epilogue)

        def store(part: Size, rows: Span, columns: Span, sums: Pointer, stride: Size) -> None:
            def write(column: Size, row: Size, total: Value) -> None:
                keep(part, (k.let(rows.start + row, below=self._rows[0]),), columns.start + column, total)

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

    def _join(self, k: KernelBuilder, epilogue: Epilogue, partials: Source) -> None:
        store, width = epilogue(row_major(self.result.rank)), self._width
        units, work = (*self._rows, ceil_divide(width, _PIECE)), sizes.minimum(width, _PIECE) * (self.count + 4)
        for *row, piece in share_out(k, units, work):
            span = Span.of(piece, _PIECE, width)
            for step in k.vectors(span.count):
                column, total = k.let(span.start + step, below=width), k.variable(0, partials.dtype)
                for part in k.loop(self.count):
                    total.set(total.get() + partials[part, *row, column])
                store(self._index(tuple(row), column), total.get())
