"""Kernels that decode a packed matrix to floats: the weight-only matmul, and the embedding that shares its panels.

Where activations may not be int8, each K block of a panel is decoded into scratch memory, and the fp32 microkernel
reads it there. It reads plain floats where they lie.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.blocks.microkernel import packing_for
from tensorkiln.library.cpu.gemm.blocks.packing import PackedBlock, Packing, prefetch_strip
from tensorkiln.library.cpu.gemm.matmul import build_matmul
from tensorkiln.library.cpu.gemm.microkernels import choose_tile
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.ops.indexing import checked_index
from tensorkiln.ops.matching import operator_of
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size
from tensorkiln.targets import Target


def plan_float_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, data, *others) = operator_of(node, BlockMatMul), node.inputs
    if others or product.gate or not data.is_constant or not data.count:
        return None
    (format,), (columns, depth) = product.formats, numbers((data.shape[0], left.shape[-1]))
    tile, rows = choose_tile(target, FLOAT32, columns), sizes.product(left.shape[:-1])
    packing, gemm = Packing(format, tile.columns), Gemm(tile, (), rows, columns, depth)
    if format.codes:
        gemm = replace(gemm, is_streamed=False, k_multiple=packing.strip)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, packed: Accessor) -> None:
        def find_k_block(batch: sizes.Index, panel: Size, steps: Chunk) -> Pointer:
            if not format.codes:
                return packed.pointer((panel, steps.start, 0)).as_type(format.scale.dtype)
            floats = k.scratch(FLOAT32, gemm.k_block()[1] * tile.columns)
            for number in k.loop(steps.count // packing.strip):
                strip = k.let(steps.start // packing.strip + number, below=depth // packing.strip)
                block = packed.pointer((panel, strip // packing.strips, 0))
                prefetch_strip(packing, block, strip % packing.strips)
                for vector in k.loop(tile.vectors):
                    source = PackedBlock(packing, block, strip % packing.strips, vector * tile.lanes, tile.lanes)
                    for step, weights in enumerate(source.weights()):
                        floats.store((number * packing.strip + step) * tile.columns + vector * tile.lanes, weights)
            return floats

        build_matmul(k, gemm, a, find_k_block, epilogue(row_major(left.rank)))

    reads = [Read(left, order=row_major(left.rank), dense_axes=1, upcasts=True), Read.dense(ops.apply(packing, data))]
    return Plan(f"matmul by {format.name} weights", reads, build, 2 * depth * node.output.count)


def plan_block_rows(node: Node, target: Target) -> Plan | None:
    """Only for a matrix that a product packs too. An artifact holds equal weights once."""
    format, (data, indices) = operator_of(node, BlockRows).format, node.inputs
    products = [x.operator for x in data.uses if isinstance(x.operator, BlockMatMul) and not x.operator.gate]
    if not products or not data.is_constant or not data.count:
        return None
    rows, depth = data.shape[0], node.output.shape[1]
    if products[0].quantizes:
        packing = packing_for(format, target)
    else:
        packing = Packing(format, choose_tile(target, FLOAT32, rows).columns)

    def build(k: KernelBuilder, epilogue: Epilogue, packed: Accessor, ids: Accessor) -> None:
        store, floats = epilogue(row_major(2)), k.scratch(FLOAT32, depth)
        for at in parallel_for(k, ids.shape, 8 * depth):
            row, is_inside = checked_index(k, ids[at], rows)
            with k.when(is_inside):
                for number, strip in k.loops((packed.shape[1], packing.strips)):
                    block = packed.pointer((row // packing.columns, number, 0))
                    source = PackedBlock(packing, block, strip, row % packing.columns, 1)
                    for step, weight in enumerate(source.weights()):
                        floats.store((number * packing.strips + strip) * packing.strip + step, weight)
            for column in k.vectors(depth):
                store((*at, column), k.choose(is_inside, lambda: floats[column], lambda: 0))

    return Plan(f"rows of {format.name} weights", [Read.dense(ops.apply(packing, data)), Read(indices)], build)
