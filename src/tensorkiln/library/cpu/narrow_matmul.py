"""A tall-and-skinny matmul, as of points or colours by a small matrix. Each lane is a row."""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.kernel.interleaving import MAX_STRIDE
from tensorkiln.library.cpu.partition import Chunk, copy_interleaved, parallel_indices
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.sizes import Size
from tensorkiln.targets import Target

#: The rows that a task takes at a time. A matrix of fewer has little to gain.
_ROWS = 256


def plan_narrow_matmul(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    (*batches, rows, depth), columns = left.shape, right.shape[-1]
    if not isinstance(depth, int) or not isinstance(columns, int) or left.dtype is not FLOAT32 or right.rank != 2:
        return None
    most = min(MAX_STRIDE, target.vector_bytes // FLOAT32.itemsize // 2)
    if not 0 < depth <= most or not 0 < columns <= most or sizes.proves_at_most(rows, _ROWS - 1):
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor) -> None:
        store, units = epilogue(row_major(left.rank)), (*batches, sizes.ceil_divide(rows, _ROWS))
        for *batch, block in parallel_indices(k, units, sizes.minimum(rows, _ROWS) * (depth + 3) * columns):

            def element(row: Size, column: Size) -> Value:
                total, at = k.constant(0, FLOAT32), k.let(row, below=rows)
                for step in range(depth):
                    total = multiply_add(a[*batch, at, step], b[step, column], total)
                return total

            def finish(row: Size, column: Size, total: Value) -> None:
                store((*batch, k.let(row, below=rows), column), total)

            copy_interleaved(k, Chunk.of(block, _ROWS, rows), columns, element, finish)

    reads = [Read(left, order=row_major(left.rank), dense_axes=2, upcasts=True), Read.dense(right)]
    return Plan("matmul", reads, build, 2 * depth * node.output.count)
