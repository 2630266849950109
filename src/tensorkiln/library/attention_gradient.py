"""What the backward kernels of attention share on CPUs and GPUs: their operands, and the gradient of one score.

The queries' gradient is a sum over keys, and those of keys and values are sums over rows. No sum is ever shared between
tasks, so there are no atomics and the order is fixed. GQA's packed rows make the sum over a group part of the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Value, math
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Head, Problem, as_stored, within_range
from tensorkiln.library.plan import Accessor, Output, Plan, Read, Store
from tensorkiln.ops.grad.attention import AttentionGradient
from tensorkiln.ops.matching import operator_of, unbroadcast
from tensorkiln.sizes import Index, Size, product

#: From the products of a query with keys and of its result's gradient with values, and from those keys' positions: to
#: their weights after dropout, and to the gradients of their scores.
Derivative = Callable[[Value, Value, Size], tuple[Value, Value]]


def problem_of(node: Node) -> Problem:
    queries, keys, values = node.inputs[:3]
    lengths = queries.shape[-2], keys.shape[-2], keys.shape[-1], values.shape[-1]
    return Problem(
        operator_of(node, AttentionGradient).attention, queries.shape[:2], queries.shape[2:3], *lengths, None
    )


def plan_of(node: Node, read_matrix: Callable[[Tensor], Read], build: Callable[..., None]) -> Plan:
    forward, gradient, *statistics = operator_of(node, AttentionGradient).operands(node.inputs)
    reads = [read_matrix(as_stored(x)) for x in node.inputs[:3]]
    reads += [Read(unbroadcast(x), is_once=True) for x in forward.by_query]
    reads += [Read(x, is_once=True) for x in forward.extras]
    reads += [read_matrix(as_stored(gradient)), *map(Read, statistics)]
    scores, depth, value_depth = product(forward.extras[0].shape), forward.keys.shape[-1], gradient.shape[-1]
    return Plan("attention gradient", reads, build, 2 * scores * (3 * depth + 2 * value_depth))


class GradientHead(Head):
    """`sources` are the node's inputs, and then the outputs for the gradients of keys and values."""

    def __init__(
        self, k: KernelBuilder, problem: Problem, head: Index, store: Store, sources: Sequence[Accessor]
    ) -> None:
        *forward, self.gradient, self._log_sum, self._delta, of_keys, of_values = sources
        super().__init__(k, problem, head, 0, store, forward)
        self._of_keys: Output = of_keys  # type: ignore[assignment]
        self._of_values: Output = of_values  # type: ignore[assignment]

    def derivative(self, index: Index, *, is_inner: bool) -> Derivative:
        """For one row. Inner keys lie inside its range, and no mask changes their scores."""
        k, shift, delta = self.k, online_softmax.shift_for(self._log_sum[*index, 0]), self._delta[*index, 0]
        ends = self.range_of(index) if self.attention.has_ranges and not is_inner else None
        seed = self.seed_of(index) if self.attention.dropout else None

        def derive(product: Value, of_weight: Value, key: Size) -> tuple[Value, Value]:
            score = self.modify(
                product, {n: self.extras[n][*index, key] for n in self.needed_extras(is_inner=is_inner)}
            )
            if ends:
                score = within_range(score, k.value(key, INT32), *ends)
            weight = math.exp_nonpositive(score - shift)
            if seed is None:
                return weight, weight * (of_weight - delta)
            factor = self.dropout_factor(seed, key)
            return weight * factor, weight * (of_weight * factor - delta)

        return derive

    def store_of_queries(self, index: Index, column: Size, total: Value) -> None:
        self.store(index, column, self._scaled(total))

    def store_of_keys(self, key: Size, column: Size, total: Value) -> None:
        self._of_keys[self.batch[0], key, self.batch[1], column] = self._scaled(total)

    def store_of_values(self, key: Size, column: Size, total: Value) -> None:
        self._of_values[self.batch[0], key, self.batch[1], column] = total

    def _scaled(self, total: Value) -> Value:
        """The scale comes last, since it would take small gradients of scores out of fp16's range."""
        return total * self.extras[0][*self.batch, 0, 0].to(FLOAT32)
