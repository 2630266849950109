"""Kernels that decode a packed matrix to floats: the weight-only matmul, and the embedding that shares its panels.

Where activations may not be int8, each K block of a panel is decoded into scratch memory, and the fp32 microkernel
reads it there.
"""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.blocks.microkernel import PREFETCH_DISTANCE, packing_for
from tensorkiln.library.cpu.gemm.blocks.packing import PackedBlock, Packing
from tensorkiln.library.cpu.gemm.matmul import build_matmul
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, choose_tile
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.ops.indexing import checked_index
from tensorkiln.ops.matching import operator_of
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.quantized.formats import BlockFormat
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size
from tensorkiln.targets import Target


def plan_float_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, data, *others) = operator_of(node, BlockMatMul), node.inputs
    if others or product.gate or not data.is_constant:
        return None
    packing, (columns, depth) = _packing_of(node, target), numbers((data.shape[0], left.shape[-1]))
    tile, rows = choose_tile(target, FLOAT32, columns), sizes.product(left.shape[:-1])
    gemm = Gemm(tile, (), rows, columns, depth, is_streamed=False, k_multiple=packing.strip)
    strips = packing.format.elements // packing.strip
    strip_bytes = -(-packing.block_bytes // strips)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, packed: Accessor) -> None:
        floats = k.scratch(FLOAT32, gemm.k_block()[1] * tile.columns)

        def decode(batch: sizes.Index, panel: Size, steps: Chunk) -> Pointer:
            for number in k.loop(steps.count // packing.strip):
                strip = k.let(steps.start // packing.strip + number, below=depth // packing.strip)
                block = packed.pointer((panel, strip // strips, 0))
                for line in range(0, strip_bytes, CACHE_LINE):
                    block.prefetch(strip % strips * strip_bytes + PREFETCH_DISTANCE + line, level=1)
                for vector in k.loop(tile.vectors):
                    source = PackedBlock(packing, block, strip % strips, vector * tile.lanes, tile.lanes)
                    for step, weights in enumerate(source.weights()):
                        floats.store((number * packing.strip + step) * tile.columns + vector * tile.lanes, weights)
            return floats

        build_matmul(k, gemm, a, decode, epilogue(row_major(left.rank)))

    reads = [Read(left, order=row_major(left.rank), dense_axes=1, upcasts=True), Read.dense(packing.pack(data))]
    return Plan(f"matmul by {product.formats[0].name} weights", reads, build, 2 * depth * node.output.count)


def plan_block_rows(node: Node, target: Target) -> Plan | None:
    """Only for a matrix that a product packs too. An artifact holds equal weights once."""
    format, (data, indices) = operator_of(node, BlockRows).format, node.inputs
    products = [reader for reader in data.uses if isinstance(reader.operator, BlockMatMul) and not reader.operator.gate]
    if not products or not data.is_constant:
        return None
    packing, rows = _packing_of(products[0], target, format), data.shape[0]
    strips = format.elements // packing.strip

    def build(k: KernelBuilder, epilogue: Epilogue, packed: Accessor, ids: Accessor) -> None:
        store, depth = epilogue(row_major(2)), packed.shape[1] * format.elements
        floats = k.scratch(FLOAT32, depth)
        for at in parallel_for(k, ids.shape, 8 * depth):
            row, is_inside = checked_index(k, ids[at], rows)
            with k.when(is_inside):
                for number, strip in k.loops((packed.shape[1], strips)):
                    block = packed.pointer((row // packing.columns, number, 0))
                    for step, weight in enumerate(
                        PackedBlock(packing, block, strip, row % packing.columns, 1).weights()
                    ):
                        floats.store((number * strips + strip) * packing.strip + step, weight)
            for column in k.vectors(depth):
                store((*at, column), k.choose(is_inside, lambda: floats[column], lambda: 0))

    return Plan(f"rows of {format.name} weights", [Read.dense(packing.pack(data)), Read(indices)], build)


def _packing_of(node: Node, target: Target, format: BlockFormat | None = None) -> Packing:
    product = operator_of(node, BlockMatMul)
    format = format or product.formats[0]
    if product.quantizes:
        return packing_for(format, target)
    return Packing(format, choose_tile(target, FLOAT32, node.output.shape[-1]).columns)
