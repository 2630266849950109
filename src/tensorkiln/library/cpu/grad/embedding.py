"""The gradient of an embedding. One core chains the rows in linear time, where a GPU's many would search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32
from tensorkiln.graph import Node, TensorType, add_node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, row_major
from tensorkiln.ops import Operand, Procedure, Result
from tensorkiln.ops.grad.embedding import SumChains
from tensorkiln.sizes import Index, Shape, Size
from tensorkiln.targets import Target


@dataclass(frozen=True)
class _Chain(Procedure):
    """From the labels to the heads and the links of `SumChains`."""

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


def plan_sum_rows(node: Node, target: Target) -> Plan:
    (rows, labels), (count, width) = node.inputs, node.output.shape
    ops.require(sizes.at_most(labels.count, sizes.LARGEST_AXIS), "cannot sum the gradients of {0} rows", labels.count)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Source) -> None:
        store = epilogue(row_major(2))
        for (row,) in share_out(k, (count,), width * (4 + rows.shape[0] // sizes.maximum(count, 1))):
            for column in k.vectors(width):
                store((row, column), SumChains().element(k, (row, column), *sources))

    chains = add_node(_Chain(count), labels).outputs
    return Plan("sum of rows", [Read(rows, is_once=True), *map(Read, chains)], build, rows.count)
