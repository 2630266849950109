"""Matmul with weight-only quantisation: float activations times block-quantised weights of eight bits or four.

Each K block of a panel is dequantised into scratch memory as it is needed, and the fp32 microkernel reads it there.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, multiply_add
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.matmul import build_matmul
from tensorkiln.library.cpu.gemm.microkernels import choose_tile
from tensorkiln.library.cpu.gemm.packing import pack_panels
from tensorkiln.library.cpu.partition import Chunk
from tensorkiln.library.packed_codes import codes_per_byte, pack_codes
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

#: How many rows of bytes ahead a panel is prefetched.
_PREFETCH_DISTANCE = 64


def plan_weight_only_matmul(node: Node, target: Target) -> Plan | None:
    left, codes, scales, zero_points = node.inputs
    if left.dtype.computed is not FLOAT32 or not all(x.is_constant for x in node.inputs[1:]):
        return None
    blocks, block, columns = numbers(codes.shape)
    # K blocks start at even steps, so the two nibbles of a byte are never parted.
    per_byte = codes_per_byte(codes)
    bits, tile = 8 // per_byte, choose_tile(target, FLOAT32, columns)
    gemm = Gemm(tile, (), sizes.product(left.shape[:-1]), columns, blocks * block, is_streamed=False)

    def build(
        k: KernelBuilder, epilogue: Epilogue, a: Accessor, packed: Accessor, slopes: Accessor, bases: Accessor
    ) -> None:
        floats = k.scratch(FLOAT32, gemm.k_block()[1] * tile.columns)

        def dequantize(batch: Index, panel: Size, steps: Chunk) -> Pointer:
            for step in k.loop(steps.count // per_byte):
                row = k.let(steps.start // per_byte + step, below=gemm.depth // per_byte)
                source = packed.pointer((panel, row, 0))
                source.prefetch(_PREFETCH_DISTANCE * tile.columns, level=1)
                for start in range(0, tile.columns, tile.lanes):
                    at = (panel, row // (block // per_byte), start)
                    slope, base = (each.pointer(at).load(0, tile.lanes) for each in (slopes, bases))
                    byte = source.load(start, tile.lanes).to(INT32)
                    for nibble, code in enumerate([byte & 15, byte >> bits] if per_byte == 2 else [byte]):
                        weight = multiply_add(code.to(FLOAT32), slope, base)
                        floats.store((step * per_byte + nibble) * tile.columns + start, weight)
            return floats

        build_matmul(k, gemm, a, dequantize, epilogue(row_major(left.rank)))

    slopes = ops.reshape(ops.cast(scales, FLOAT32), (blocks, columns))
    zeros = ops.reshape(ops.cast(zero_points, FLOAT32), slopes.shape)
    bases = ops.multiply(ops.subtract(zero_points.dtype.lowest, zeros), slopes)
    reads = [
        Read(ops.cast(left, FLOAT32), order=row_major(left.rank), dense_axes=1),
        *(Read.dense(pack_panels(matrix, tile)) for matrix in (pack_codes(codes, per_byte), slopes, bases)),
    ]
    return Plan(f"matmul by int{bits} weights", reads, build, 2 * gemm.depth * node.output.count)
