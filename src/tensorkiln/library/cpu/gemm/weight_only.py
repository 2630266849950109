"""Floats times weights of eight bits or four. Each stretch of a panel becomes floats in the cache, as it is needed."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, multiply_add
from tensorkiln.library.cpu.gemm.loops import Gemm, pack_panels
from tensorkiln.library.cpu.gemm.matmul import multiply_rows
from tensorkiln.library.cpu.gemm.microkernels import choose_tile
from tensorkiln.library.cpu.partition import Span
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, row_major
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

#: How many rows of bytes ahead a panel is fetched.
_LOOKAHEAD = 64


def plan_weight_only_matmul(node: Node, target: Target) -> Plan | None:
    left, levels, scales, zeros = node.inputs
    if left.dtype.computed is not FLOAT32 or not all(x.is_constant for x in node.inputs[1:]):
        return None
    blocks, block, columns = numbers(levels.shape)
    # Stretches start at even steps, so the two halves of a byte are never parted.
    per_byte = 2 if levels.dtype.bits <= 4 and block % 2 == 0 else 1
    bits, tile = 8 // per_byte, choose_tile(target, FLOAT32, columns)
    product = Gemm(tile, (), sizes.product(left.shape[:-1]), columns, blocks * block, is_streamed=False)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Source, packed: Source, slopes: Source, bases: Source) -> None:
        floats = k.scratch(FLOAT32, product.stretch()[1] * tile.columns)

        def unpack(batch: Index, panel: Size, steps: Span) -> Pointer:
            for step in k.loop(steps.count // per_byte):
                row = k.let(steps.start // per_byte + step, below=product.depth // per_byte)
                source = packed.pointer((panel, row, 0))
                source.prefetch(_LOOKAHEAD * tile.columns, level=1)
                for start in range(0, tile.columns, tile.lanes):
                    at = (panel, row // (block // per_byte), start)
                    slope, base = (each.pointer(at).load(0, tile.lanes) for each in (slopes, bases))
                    byte = source.load(start, tile.lanes).to(INT32)
                    for part, level in enumerate([byte & 15, byte >> bits] if per_byte == 2 else [byte]):
                        weight = multiply_add(level.to(FLOAT32), slope, base)
                        floats.store((step * per_byte + part) * tile.columns + start, weight)
            return floats

        multiply_rows(k, product, a, unpack, epilogue(row_major(left.rank)))

    slopes = ops.reshape(ops.cast(scales, FLOAT32), (blocks, columns))
    bases = ops.multiply(ops.subtract(zeros.dtype.lowest, ops.reshape(ops.cast(zeros, FLOAT32), slopes.shape)), slopes)
    reads = [
        Read(ops.cast(left, FLOAT32), order=row_major(left.rank), dense_axes=1),
        *(Read.dense(pack_panels(matrix, tile)) for matrix in (_as_bytes(levels, per_byte), slopes, bases)),
    ]
    return Plan(f"matmul by int{bits} weights", reads, build, 2 * product.depth * node.output.count)


def _as_bytes(levels: Tensor, per_byte: int) -> Tensor:
    """Counted from the lowest level, as a matrix in whose bytes `per_byte` neighbouring rows lie, the first lowest."""
    blocks, block, columns = levels.shape
    rows = blocks * block // per_byte
    counts = ops.reshape(ops.add(ops.cast(levels, UINT8), -levels.dtype.lowest), (rows, per_byte, columns))
    if per_byte == 2:
        counts = ops.add(ops.narrow(counts, 1, 0, 1), ops.multiply(ops.narrow(counts, 1, 1, 1), 16))
    return ops.reshape(counts, (rows, columns))
