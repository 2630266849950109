"""What the attention kernels of CPUs and GPUs share: GQA packing, ranges of keys, and the split over keys.

The query heads that share their keys and values are packed as the rows of one matrix, so a shared head is read once for
all of them. A task takes a block of those rows, and visits only the keys that one of them attends to. If that makes few
tasks, each takes one split of the keys, and a second dispatch combines them (Dao et al., "Flash-Decoding for
long-context inference", 2023). The number of splits follows from the sizes alone. On a cache of slots it does not
even follow the batch or the capacity, so a sequence's result is the same in any company.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, HALF_TYPES, INT32, INT64
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, greater, lesser, math, multiply_add, where
from tensorkiln.library import online_softmax
from tensorkiln.library.plan import Accessor, Epilogue, Order, Output, Plan, Read, SplitK, Store, row_major, stacked
from tensorkiln.library.reduction import Combine, RowReduction
from tensorkiln.ops.matching import operator_of, source_of, unbroadcast
from tensorkiln.ops.nn.attention_dropout import dropout_factor
from tensorkiln.ops.nn.key_ranges import KeyRanges
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, product
from tensorkiln.targets import Target

#: A split's sums are followed by their maximum and their total, and by padding that keeps vectors aligned.
_STATISTICS = 8
#: With a likely number of queries above this, there are tasks enough.
_MAX_SPLIT_QUERIES = 256


@dataclass(frozen=True)
class Problem:
    """The sizes of an attention node. Its batch is `heads`, which have keys of their own, and then `group`."""

    attention: ops.Attention
    heads: Shape
    group: Shape
    query_count: Size
    key_count: Size
    depth: Size
    value_depth: Size
    #: The factor of the only step, if that multiplies the scores by a number between 0 and 1.
    scale: float | None
    splits: Size = 1
    #: No split is shorter, unless it is the last. So there may be empty ones.
    min_split_keys: int = 0

    @staticmethod
    def of(node: Node) -> Problem:
        queries, keys, values = node.inputs[:3]
        batch, own = queries.shape[:-2], [unbroadcast(x).shape for x in (keys, values)]
        attention, axis = operator_of(node, ops.Attention), len(batch)
        while (
            axis > attention.has_slots
            and isinstance(batch[axis - 1], int)
            and all(shape[axis - 1] == 1 for shape in own)
        ):
            axis -= 1
        axis = axis if guess(product(batch[axis:])) > 1 else len(batch)
        lengths = queries.shape[-2], keys.shape[-2], keys.shape[-1], values.shape[-1]
        number = ops.number_in(node.inputs[-1]) if [x.operation for x in attention.steps] == ["multiply"] else None
        return Problem(attention, batch[:axis], batch[axis:], *lengths, number if number and 0 < number < 1 else None)

    @property
    def rows(self) -> Shape:
        """Of a head's matrix. Rows at one position are neighbours, so that a block's ranges differ little."""
        return self.query_count, *self.group

    @property
    def row_count(self) -> Size:
        return product(self.rows)

    @property
    def order(self) -> Order:
        """In which a kernel makes its result, or its splits' results."""
        return row_major(len(self.heads) + len(self.group) + 2 + (self.splits != 1))

    @property
    def has_statistics(self) -> bool:
        """Whether each row's maximum and total are stored too."""
        return self.splits != 1 or self.attention.gives_log_sum_exp

    def split_into(self, wanted_tasks: int, task_rows: int, min_keys: int, max_splits: int) -> Problem:
        """With enough splits for so many tasks, if it may ever have few queries and many keys."""
        # A task that has no column of the result to combine could not give a log-sum-exp.
        is_empty = self.attention.gives_log_sum_exp and not sizes.proves_at_most(1, self.value_depth)
        if self.query_count == self.key_count or guess(self.query_count) > _MAX_SPLIT_QUERIES or is_empty:
            return self
        tasks = sizes.maximum(product(self.heads) * ceil_divide(self.row_count, task_rows), 1)
        splits = sizes.maximum(sizes.minimum(wanted_tasks // tasks, self.key_count // min_keys, max_splits), 1)
        return replace(self, splits=splits) if sizes.bounds(splits)[1] > 1 else self

    def plan(
        self,
        kind: str,
        node: Node,
        read_kv: Callable[[Tensor], Read],
        read_queries: Callable[[Tensor], Read],
        build: Callable[..., None],
        combine: Callable[..., None],
    ) -> Plan:
        """`combine` is that of `SplitK`, with the problem in front."""
        queries, keys, values, by_query, extras = self.attention.operands(node.inputs)
        reads = [read_queries(queries), *(read_kv(as_stored(x)) for x in (keys, values))]
        # Computing a range again for each head costs less than the dispatch that would store it.
        reads += [Read(x, is_once=True) for x in (*map(unbroadcast, by_query), *extras)]
        rows = (*self.heads, *self.group, self.query_count)
        partials = TensorType(FLOAT32, (self.splits, *rows, self.value_depth + _STATISTICS))
        flops = 2 * product(rows) * self.key_count * (self.depth + self.value_depth)
        return Plan(kind, reads, build, flops, SplitK(partials, partial(combine, self)) if self.splits != 1 else None)


class Combined:
    """Some columns of a row, from the results of its splits so far. They are merged as blocks of keys are."""

    def __init__(self, k: KernelBuilder, problem: Problem) -> None:
        self._problem, self._sums = problem, k.variable(0, FLOAT32)
        self._max, self._total = (k.variable(start, FLOAT32, lanes=1) for start in (FLOAT32.lowest, 0))

    @property
    def state(self) -> tuple[Value, Value, Value]:
        return self._sums.get(), self._max.get(), self._total.get()

    def add(self, sums: Value, row_max: Value, total: Value) -> None:
        old_max = self._max.get()
        self._max.set(greater(row_max, old_max))
        old, new = (math.exp_nonpositive(x - online_softmax.shift_for(self._max.get())) for x in (old_max, row_max))
        for variable, term in (self._sums, sums), (self._total, total):
            variable.set(multiply_add(variable.get(), old, term * new))

    def add_split(self, partials: Accessor, row: Index, column: Size) -> None:
        width = self._problem.value_depth
        self.add(*(partials[*row, at] for at in (column, width, width + 1)))

    def result(self) -> Value:
        attention = self._problem.attention
        reciprocal = online_softmax.reciprocal(attention, self._total.get(), self._problem.key_count)
        return online_softmax.normalize(attention, self._sums.get(), reciprocal)

    def log_sum_exp(self) -> Value:
        return online_softmax.log_sum_exp(self._max.get(), self._total.get())


def as_stored(x: Tensor) -> Tensor:
    """Undo an upcast from 16 bits, since the kernels upcast as they load."""
    if isinstance(view := x.operator, ops.View):
        source = as_stored(source_of(x))
        return x if source is source_of(x) else ops.apply(view, source)
    is_upcast = x.operator == ops.Cast(FLOAT32) and source_of(x).dtype in HALF_TYPES
    return source_of(x) if is_upcast else x


@dataclass(frozen=True)
class KeySpan:
    """The keys that a block of rows visits."""

    start: Size
    count: Size
    #: Every row attends to the keys between these, and no mask changes their scores.
    inner_start: Size
    inner_stop: Size

    @property
    def stop(self) -> Size:
        return self.start + self.count

    def is_inner(self, first: Size, count: Size) -> Size:
        return sizes.at_most(self.inner_start, first) * sizes.at_most(first + count, self.inner_stop)


class _InSlot:
    """The keys or the values in a cache of slots, as one sequence sees them."""

    def __init__(self, cache: Accessor, slot: Size) -> None:
        self._cache, self._slot = cache, slot

    def __getitem__(self, index: Index) -> Value:
        return self._cache[self._slot, *index[1:]]

    def pointer(self, index: Index) -> Pointer:
        return self._cache.pointer((self._slot, *index[1:]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class Head:
    """One head of keys and values with its rows of queries, as a task sees them."""

    def __init__(
        self,
        k: KernelBuilder,
        problem: Problem,
        head: Index,
        split: Size,
        store: Store,
        sources: Sequence[Accessor],
    ) -> None:
        self.k, self.problem, self.attention, self._head, self._split = k, problem, problem.attention, head, split
        count = len(sources) - (self.attention.gives_log_sum_exp and problem.splits == 1)
        self.queries, self.keys, self.values, self._by_query, self.extras = self.attention.operands(sources[:count])
        self._log_sum_exp: Sequence[Output] = sources[count:]  # type: ignore[assignment]
        self._store, self._sources = store, sources
        #: Where its keys and values are.
        self.batch = (*head, *[0] * len(problem.group))
        if self.attention.has_slots:
            # A device goes on after a bad slot has been reported.
            slots, given = self.keys.shape[0], self._of_query(self.attention.slots_number, (*self.batch, 0))
            slot = k.size(greater(lesser(given, slots - 1), 0), below=slots)
            self.keys, self.values = (cast(Accessor, _InSlot(x, slot)) for x in (self.keys, self.values))

    def following(self) -> Head:
        """The next head in row-major order, or this one if it is the last."""
        heads, count = self.problem.heads, product(self.problem.heads)
        number = self.k.let(sizes.minimum(sizes.flatten(self._head, heads) + 1, count - 1), below=count)
        return Head(self.k, self.problem, sizes.unflatten(number, heads), 0, self._store, self._sources)

    def index_of(self, row: Index) -> Index:
        """From an index into `Problem.rows` to one into the batch and the queries."""
        return *self._head, *row[1:], row[0]

    def index(self, row: Size) -> Index:
        return self.index_of(sizes.unflatten(self.k.let(row, below=self.problem.row_count), self.problem.rows))

    def varies_by_row(self, x: Accessor) -> bool:
        return any(map(x.depends_on, range(len(self._head), len(self.batch) + 1)))

    def _of_query(self, number: int, index: Index) -> Value:
        return ops.Broadcast((*self.queries.shape[:-1], 1)).element(self.k, (*index, 0), self._by_query[number])

    def range_of(self, index: Index) -> tuple[Value, Value]:
        """A row's start and stop, as int32 and clamped to the keys."""
        ends = (self._of_query(number, index).to(INT64) for number in (0, 1))
        start, stop = (lesser(greater(end, 0), self.problem.key_count) for end in ends)
        return start.to(INT32), stop.to(INT32)

    def seed_of(self, index: Index) -> Value:
        return self._of_query(-1, index)

    def dropout_factor(self, seed: Value, key: Size) -> Value:
        """What a weight is multiplied by, once it has been added to its row's total."""
        return dropout_factor(self.attention.dropout, seed, self.k.value(key, INT32), FLOAT32)

    def span_terms(self, index: Index) -> list[Value]:
        """Four numbers, none negative, whose maxima over a block of rows make its `span`."""
        (start, stop), count = self.range_of(index), self.problem.key_count
        unmasked = where(self._of_query(2, index).to(BOOL), 0, stop) if self.attention.has_masks else stop
        return [where(start < stop, count - start, 0), where(start < stop, stop, 0), start, count - unmasked]

    def span(self, maxima: Callable[[], Sequence[Value]], alignment: int, *, is_split: bool = True) -> KeySpan:
        """This task's split of the keys that any of its rows attends to. It starts at a multiple of `alignment`."""
        k, key_count, splits = self.k, self.problem.key_count, self.problem.splits if is_split else 1
        span = KeySpan(0, key_count, 0, key_count)
        if self.attention.has_ranges:
            from_end, stop, inner_start, masked = (k.size(x, below=key_count + 1) for x in maxima())
            start = self._named(sizes.minimum(key_count - from_end, stop) // alignment) * alignment
            span = KeySpan(start, self._named(stop - start), inner_start, key_count - masked)
        if splits == 1:
            return span
        share = ceil_divide(span.count, splits * alignment)
        length = self._named(sizes.maximum(share, self.problem.min_split_keys // alignment)) * alignment
        skipped = self._split * length
        count = self._named(sizes.clamp(span.count - skipped, 0, length))
        return replace(span, start=span.start + self._named(skipped // alignment) * alignment, count=count)

    def _named(self, size: Size) -> Size:
        """As one symbol, which keeps the expressions that follow short."""
        return self.k.let(size, below=sizes.LARGEST_AXIS + 1)

    def needed_extras(self, *, is_inner: bool) -> list[int]:
        """The numbers of the `extras` that the scores of such keys need."""
        steps = zip(self.attention.steps, self.attention.operands_by_step(range(len(self.extras))), strict=True)
        return [number for step, numbers in steps if not (is_inner and step.is_mask) for number in numbers]

    def modify(self, score: Value, extras: Mapping[int, Value]) -> Value:
        """A score after the model's steps, less those whose operands are not given."""

        def apply_step(operation: str, *operands: Value | None) -> Value:
            given = [operand for operand in operands if operand is not None]
            return ops.SCALARS[operation].lower(*given) if len(given) == len(operands) else given[0]

        result = self.attention.modify(score, [extras.get(number) for number in range(len(self.extras))], apply_step)
        assert result is not None
        return result

    def reciprocal(self, total: Value) -> Value:
        """What to multiply a row's sums by. Those of a split wait for the others."""
        if self.problem.splits != 1:
            return self.k.constant(1, FLOAT32, total.lanes)
        return online_softmax.reciprocal(self.attention, total, self.problem.key_count)

    def store_statistics(self, index: Index, row_max: Value, total: Value) -> None:
        if self.problem.splits != 1:
            # A trace reads all that a dispatch writes, and would blame the model for garbage or an empty split's -inf.
            finite_max = where(row_max.equals(FLOAT32.lowest), -FLOAT32.limits.largest, row_max)
            padding = [self.k.value(0, FLOAT32)] * (_STATISTICS - 2)
            for column, value in enumerate((finite_max, total, *padding)):
                self.store(index, self.problem.value_depth + column, value)
        for output in self._log_sum_exp:
            output[index] = online_softmax.log_sum_exp(row_max, total)

    def store(self, index: Index, column: Size, value: Value) -> None:
        self._store((*index, column) if self.problem.splits == 1 else (self._split, *index, column), value)


def within_range(score: Value, key: Value, start: Value, stop: Value) -> Value:
    return where((start <= key) & (key < stop), score, FLOAT32.lowest)


def plan_key_ranges(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    ranges, shape = operator_of(node, KeyRanges), node.inputs[0].shape

    def build(k: KernelBuilder, epilogue: Epilogue, bias: Accessor, is_untouched: Accessor) -> None:
        order = row_major(len(shape))
        store, reducer = epilogue(stacked(order)), kind(k, shape, order, [len(shape) - 1])
        for row in reducer.rows(cost=8):

            def fold(
                terms: Callable[[Index], list[Value]], combine: Combine, count: int, row: Index = row
            ) -> list[Value]:
                return reducer.fold_each(row, terms, combine, [0] * count, INT32)

            results = ranges.scan(k, fold, bias, is_untouched)
            with reducer.as_leader():
                for number, result in enumerate(results):
                    store((number, *row), result)

    return Plan("key ranges", [Read(x, is_once=True) for x in node.inputs], build, 8 * product(shape))
