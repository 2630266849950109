"""One head of attention as a work-group sees it: its operands as matrices, and the model's steps on its scores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value, greater, where
from tensorkiln.library.attention import Head, KeySpan, Problem, within_range
from tensorkiln.library.gpu.gemm.mma import FmaMma, MmaKind
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue, innermost
from tensorkiln.sizes import Index, Size, ceil_divide

#: A band of heads has at least so many work-groups for each core.
_BAND_GROUPS = 8
_RADIX = 8
#: A matrix unit takes the weights in 16 bits. Fewer keys than one of its steps gain nothing by it, and are too few for
#: those roundings to average out.
MIN_UNIT_KEYS = 16
PLAIN = MmaKind(FmaMma, FLOAT32)


class GpuHead(Head):
    def __init__(
        self,
        k: KernelBuilder,
        problem: Problem,
        height: int,
        epilogue: Epilogue,
        sources: Sequence[Accessor],
        parts: Size = 1,
    ) -> None:
        """Each block of `height` rows gets so many work-groups, of which this is number `part`."""
        heads, blocks = sizes.product(problem.heads), ceil_divide(problem.row_count, height)
        if problem.attention.has_ranges and blocks != 1:
            position, split, self.part = k.parallel(heads * blocks, problem.splits, parts)
            number, block = _longest_first(k, position, heads, blocks)
            head = sizes.unflatten(number, problem.heads)
        else:
            *index, split, block, self.part = k.parallel(*problem.heads, problem.splits, blocks, parts)
            head = tuple(index)
        super().__init__(k, problem, head, split, epilogue(problem.order), sources)
        self.item, self.height, self.first_row = k.items(GROUP_ITEMS), height, block * height

    @property
    def has_one_range(self) -> bool:
        """Whether all its rows attend to the same keys."""
        group = range(len(self.problem.heads), len(self.batch))
        return self.problem.query_count == 1 and not any(x.depends_on(axis) for x in self._by_query for axis in group)

    def is_along_depth(self, x: Accessor) -> bool:
        return innermost(x.order, x.shape) != len(self.batch)

    def query_matrix(self) -> Matrix:
        return self._matrix(self.queries, self.problem.rows, self.index_of)

    def key_matrix(self) -> Matrix:
        return self._matrix(self.keys, (self.problem.key_count,), lambda key: (*self.batch, *key))

    def _matrix(self, x: Accessor, lines: Index, index_of: Callable[[Index], Index]) -> Matrix:
        def locate(line: Index, step: Index) -> tuple[Pointer, Size]:
            return x.pointer((*index_of(line), *step)), 1

        return Matrix(lines, x.shape[-1:], locate, x.storage, self.is_along_depth(x))

    def block_of_values(self, first_key: Size, keys: int, span: KeySpan) -> Matrix:
        """Zeros follow the span, since the spare capacity of a KV cache may hold anything."""
        values, is_along_keys = self.values, not self.is_along_depth(self.values)
        # One test must serve a whole vector.
        stop = self.problem.key_count if is_along_keys else span.stop

        def locate(column: Index, step: Index) -> tuple[Pointer, Size]:
            key = first_key + step[0]
            return values.pointer((*self.batch, key, *column)), sizes.less(key, stop)

        return Matrix(values.shape[-1:], (keys,), locate, values.storage, is_along_keys)

    def own_span(self, block_keys: int, memory: Pointer) -> KeySpan:
        """`memory` is local, holds four words for each work-item, and is free again afterwards."""
        k, item, terms = self.k, self.item, memory.as_type(INT32)

        def gather(first: Size, count: int, apart: int) -> Value:
            return functools.reduce(greater, [terms.load((first + n * apart) * 4, 4) for n in range(count)])

        def maxima() -> list[Value]:
            with k.when(sizes.less(item, self.height)):
                for number, term in enumerate(self.span_terms(self.clamped_index(item))):
                    terms[item * 4 + number] = term
            k.barrier()
            if self.height > _RADIX:
                with k.when(sizes.less(item, _RADIX)):
                    terms.store(item * 4, gather(item, self.height // _RADIX, _RADIX))
                k.barrier()
            result = gather(0, min(self.height, _RADIX), 1)
            k.barrier()
            return [result.lane(number) for number in range(4)]

        return self.span(maxima, block_keys)

    def clamped_index(self, row: Size) -> Index:
        """Rows of the block that lie past the end repeat the last."""
        return self.index(sizes.minimum(self.first_row + row, self.problem.row_count - 1))

    def cases(self, span: KeySpan, first_key: Size, keys: int) -> Iterator[bool]:
        """Branch on whether a block's keys are inner ones. Nearly all are, and then need no test."""
        k = self.k
        if not self.attention.has_ranges and self.problem.key_count % keys == 0:
            yield True
            return
        with k.when(span.is_inner(first_key, keys)):
            yield True
        with k.otherwise(), k.confined():
            yield False

    def scores(self, products: Value, row: Size, first_key: Size, *, is_inner: bool) -> Value:
        """From neighbouring products, by the model's steps and the row's range."""
        k, key_count, index = self.k, self.problem.key_count, self.clamped_index(row)
        with k.vector(products.lanes) as lane:
            key = k.let(
                first_key + lane if is_inner else sizes.minimum(first_key + lane, key_count - 1), below=key_count
            )
            extras = {n: self.extras[n][*index, key] for n in self.needed_extras(is_inner=is_inner)}
            scores = self.modify(products, extras)
        return scores if is_inner else self.masked(scores, row, first_key)

    def masked(self, scores: Value, row: Size, first_key: Size) -> Value:
        """Those of keys outside the row's range become minus infinity."""
        k = self.k
        with k.vector(scores.lanes) as lane:
            if self.attention.has_ranges:
                return within_range(scores, k.value(first_key + lane, INT32), *self.range_of(self.clamped_index(row)))
            return where(k.value(sizes.less(first_key + lane, self.problem.key_count), BOOL), scores, FLOAT32.lowest)

    def after_dropout(self, weights: Value, row: Size, first_key: Size) -> Value:
        """Those of neighbouring keys."""
        if not self.attention.dropout:
            return weights
        seed = self.seed_of(self.clamped_index(row))
        with self.k.vector(weights.lanes) as lane:
            return weights * self.dropout_factor(seed, first_key + lane)

    def store_row_statistics(self, row: Size, is_leader: Size, row_max: Value, total: Value) -> None:
        if self.problem.has_statistics:
            is_real = sizes.less(self.first_row + row, self.problem.row_count)
            with self.k.when(is_leader * is_real * sizes.less(self.part, 1)):
                self.store_statistics(self.index(self.first_row + row), row_max, total)


def _longest_first(k: KernelBuilder, position: Size, heads: Size, blocks: Size) -> tuple[Size, Size]:
    """A head and a block of rows. Under a causal mask the last blocks take longest, so they start first.

    That order holds within each band of heads, so that the keys of the work-groups that run together fit the cache.
    """
    bands = sizes.maximum(heads * blocks // (_BAND_GROUPS * cores_of(gpu_of(k.target))), 1)
    band = sizes.maximum(ceil_divide(heads, bands), 1)
    first, rest = position // (band * blocks) * band, position % (band * blocks)
    count = k.let(sizes.minimum(heads - first, band) - 1, below=band) + 1
    return k.let(first + rest % count, below=heads), k.let(blocks - 1 - rest // count, below=blocks)
