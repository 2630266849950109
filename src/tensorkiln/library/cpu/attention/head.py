"""One head of attention as a CPU's task sees it."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.dtypes import FLOAT32, HALF_TYPES, INT32
from tensorkiln.graph import Tensor
from tensorkiln.kernel import Value, fold_lanes, greater
from tensorkiln.library.attention import Head, KeySpan
from tensorkiln.library.cpu.attention.products import BLOCK_KEYS, KEY_ALIGNMENT
from tensorkiln.library.cpu.partition import Chunk, blocks
from tensorkiln.library.plan import Read, row_major
from tensorkiln.ops import cast


class CpuHead(Head):
    def span_of(self, rows: Chunk, *, is_split: bool = True) -> KeySpan:
        k = self.k

        def maxima() -> list[Value]:
            results = [k.variable(0, INT32, lanes=k.lanes_for(rows.count)) for _ in range(4)]
            for number in k.vectors(rows.count):
                for result, term in zip(results, self.span_terms(self.index(rows.start + number)), strict=True):
                    result.set(greater(term, result.get()))
            return [fold_lanes(result.get(), greater) for result in results]

        # Under a window, a prompt's blocks of keys would otherwise start where its other rows make them.
        is_fixed = self.attention.has_slots and self.problem.splits == 1
        return self.span(maxima, BLOCK_KEYS if is_fixed else KEY_ALIGNMENT, is_split=is_split)

    def blocks_of(self, span: KeySpan) -> Iterator[Chunk]:
        for block in blocks(self.k, span.count, BLOCK_KEYS):
            yield Chunk(span.start + block.start, block.count)


def read_by_rows(x: Tensor) -> Read:
    return Read(x if x.dtype in HALF_TYPES else cast(x, FLOAT32), order=row_major(x.rank), dense_axes=1)
