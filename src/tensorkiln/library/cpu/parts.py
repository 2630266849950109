"""Long sums with few results are taken in parts. How many follows from the sizes, and never from the threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.library.cpu.work import Span, share_out
from tensorkiln.library.plan import Epilogue, Source, Split, row_major
from tensorkiln.sizes import Index, Size, ceil_divide, guess, unflatten

_WANTED_TASKS = 32
#: A task of the second dispatch takes this many elements of a row.
_PIECE = 1024


@dataclass(frozen=True)
class Parts:
    """The result is seen as a matrix, whose rows are its first axis."""

    result: TensorType
    terms: Size
    count: int

    @staticmethod
    def of(result: TensorType, terms: Size, fewest_terms: int, tasks: Size) -> Parts:
        """For a kernel that has so many `tasks` for each part."""
        count = max(min(_WANTED_TASKS // max(guess(tasks), 1), guess(terms) // fewest_terms), 1)
        return Parts(result, terms, 1 << count.bit_length() - 1)

    @property
    def length(self) -> Size:
        return ceil_divide(self.terms, self.count)

    @property
    def width(self) -> Size:
        return sizes.product(self.result.shape[1:])

    @property
    def split(self) -> Split | None:
        partials = TensorType(self.result.dtype.computed, (self.count, self.result.shape[0], self.width))
        return Split(partials, self._join) if self.count > 1 else None

    def span(self, part: Size) -> Span:
        start = sizes.minimum(part * self.length, self.terms)
        return Span(start, sizes.minimum(self.length, self.terms - start))

    def store(self, epilogue: Epilogue) -> Callable[[Size, Size, Size, Value], None]:
        """`store(part, row, column, sum)`, for vectors that run along a row."""
        keep = epilogue(row_major(3 if self.split else self.result.rank))

        def store(part: Size, row: Size, column: Size, total: Value) -> None:
            k = total.builder
            at = k.let(row, below=self.result.shape[0]), k.let(column, below=self.width)
            keep((part, *at) if self.split else self._index(*at), total)

        return store

    def _index(self, row: Size, column: Size) -> Index:
        return row, *unflatten(column, self.result.shape[1:])

    def _join(self, k: KernelBuilder, epilogue: Epilogue, partials: Source) -> None:
        store, work = epilogue(row_major(self.result.rank)), sizes.minimum(self.width, _PIECE) * (self.count + 4)
        for row, piece in share_out(k, (self.result.shape[0], ceil_divide(self.width, _PIECE)), work):
            span = Span.of(piece, _PIECE, self.width)
            for step in k.vectors(span.count):
                column, total = k.let(span.start + step, below=self.width), k.variable(0, partials.dtype)
                for part in k.loop(self.count):
                    total.set(total.get() + partials[part, row, column])
                store(self._index(row, column), total.get())
