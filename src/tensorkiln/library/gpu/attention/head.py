"""One head of attention as a work-group sees it: its operands as matrices, and the model's steps on its scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value, where
from tensorkiln.library import online_softmax
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.plan import Accessor, innermost
from tensorkiln.sizes import Index, Size


@dataclass
class Head:
    k: KernelBuilder
    item: Size
    attention: ops.Attention
    batch: Index
    first_query: Size
    queries: Accessor
    keys: Accessor
    values: Accessor
    extras: Sequence[Accessor]

    def is_along_depth(self, x: Accessor) -> bool:
        return innermost(x.order, x.shape) != len(self.batch)

    def rows_of(self, x: Accessor) -> Matrix:
        def locate(row: Index, step: Index) -> tuple[Pointer, Size]:
            return x.pointer((*self.batch, *row, *step)), 1

        return Matrix(x.shape[-2:-1], x.shape[-1:], locate, x.storage, self.is_along_depth(x))

    def block_of_values(self, first_key: Size, keys: int) -> Matrix:
        values = self.values
        key_count, columns = values.shape[-2:]

        def locate(column: Index, step: Index) -> tuple[Pointer, Size]:
            key = first_key + step[0]
            return values.pointer((*self.batch, key, *column)), sizes.less(key, key_count)

        return Matrix((columns,), (keys,), locate, values.storage, not self.is_along_depth(values))

    def modify(self, scores: Value, row: Size, first_key: Size) -> Value:
        """Neighbouring scores after the model's steps. Those of keys past the end are minus infinity."""
        k, length, key_count = self.k, self.queries.shape[-2], self.keys.shape[-2]
        with k.vector(scores.lanes) as lane:
            query = k.let(sizes.minimum(self.first_query + row, length - 1), below=length)
            key = k.let(sizes.minimum(first_key + lane, key_count - 1), below=key_count)
            operands = [extra[*self.batch, query, key] for extra in self.extras]
            scores = online_softmax.modify_score(self.attention, scores, operands)
            is_real = sizes.less(first_key + lane, key_count)
            return scores if is_real == 1 else where(k.value(is_real, BOOL), scores, FLOAT32.lowest)
