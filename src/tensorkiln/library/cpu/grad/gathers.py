"""Gradients of pools and of embeddings, each of which is a gather and so needs no atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32
from tensorkiln.graph import Node, TensorType, add_node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import parallel_for, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last, row_major
from tensorkiln.ops import Operand, Procedure, Result
from tensorkiln.ops.grad.embedding import LinkedSegmentSum
from tensorkiln.sizes import Index, Shape, Size
from tensorkiln.targets import Target


def plan_pooling(node: Node, target: Target) -> Plan | None:
    """Locate maxima, or take a pool's gradient, with channels last. Several registers share each test and address."""
    step, (batch, channels, *outer, width), order = node.operator, node.output.shape, channels_last(node.output.rank)
    assert isinstance(step, ops.Map)
    if sizes.guess(channels) < target.vector_bytes // 8:
        return None
    cost = step.cost(*(tensor.type for tensor in node.inputs))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store = epilogue(order)
        for image, *line in parallel_for(k, (batch, *outer), width * channels * cost):
            for column in k.loop(width):
                for channel in k.vectors(channels, lanes=unrolled_lanes(k, channels)):
                    index = (image, channel, *line, column)
                    store(index, step.element(k, index, *sources))

    return Plan(step.name, [Read(x, order=order, dense_axes=1) for x in node.inputs], build, cost * node.output.count)


@dataclass(frozen=True)
class _Chain(Procedure):
    """From the labels to the heads and the links of `LinkedSegmentSum`."""

    count: Size

    def infer(self, labels: TensorType) -> Sequence[TensorType]:
        return TensorType(INT32, (self.count,)), TensorType(INT32, labels.shape)

    def space(self, labels: TensorType) -> Shape:
        return ()

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (labels,), (heads, links) = operands, results
        for each in results:
            for position in k.vectors(each.shape[0]):
                each[position,] = k.value(INT32.highest, INT32)
        for step in k.loop(labels.shape[0]):
            row = labels.shape[0] - 1 - step
            label = labels[row,]
            with k.when((label >= 0) & (label < k.value(self.count, label.dtype))):
                head = (k.size(label, below=self.count),)
                links[row,], heads[head] = heads[head], k.value(row, INT32)


def plan_segment_sum(node: Node, target: Target) -> Plan:
    """An embedding's gradient. One core links the rows of each label in linear time, where a GPU would search."""
    (rows, labels), (count, width) = node.inputs, node.output.shape
    ops.require(sizes.at_most(labels.count, sizes.LARGEST_AXIS), "cannot sum the gradients of {0} rows", labels.count)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store = epilogue(row_major(2))
        for (row,) in parallel_for(k, (count,), width * (4 + rows.shape[0] // sizes.maximum(count, 1))):
            for column in k.vectors(width):
                store((row, column), LinkedSegmentSum().element(k, (row, column), *sources))

    chains = add_node(_Chain(count), labels).outputs
    return Plan("segment sum", [Read(rows, is_once=True), *map(Read, chains)], build, rows.count)
