"""The K loop of a block-scaled int8 GEMM: exact integer sums for each group of codes, which are then scaled in fp32.

It unpacks each word of weights in registers, once for all rows of its tile. The tile is two vectors wide and
tall, so that is cheap beside its dot products, and one loop serves a GEMV and a GEMM alike. The integer sums fill the
registers, so the float totals stay in memory. Every row gets the same arithmetic in any tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product

from tensorkiln.dtypes import FLOAT32, INT32, UINT8
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, multiply_add
from tensorkiln.library.cpu.gemm.blocks.packing import WORD, PackedBlock, Packing, prefetch_strip
from tensorkiln.library.cpu.gemm.blocks.rows import Record
from tensorkiln.library.cpu.gemm.microkernels import CodeDot, RegisterTile, code_dot
from tensorkiln.ops.quantized.formats import BlockFormat
from tensorkiln.sizes import less
from tensorkiln.targets import Target

_VECTORS = 2
#: Tiles are built for these heights below the full one. Fewer rows take the next, since memory hides their arithmetic.
_HEIGHTS = (1, 2, 4)


def dot_for(format: BlockFormat, target: Target) -> CodeDot:
    assert format.codes
    return code_dot(target, 8 if format.table else format.codes.bits)


def packing_for(format: BlockFormat, target: Target) -> Packing:
    return Packing(format, _VECTORS * target.vector_bytes // WORD, dot_for(format, target).is_signed)


@cache
def block_microkernel(target: Target, format: BlockFormat) -> Function:
    """Multiply up to `CodeDot.rows` rows by a whole panel.

    rows      how many rows there are
    blocks    how many blocks the panel has
    records   for each strip, a `Record` for each row. A full tile's worth after the last may be read
    panel     the packed blocks
    totals    takes a row of `Packing.columns` floats for each row of a full tile
    """
    dot, packing = dot_for(format, target), packing_for(format, target)
    k = Builder(target, f"{format.name}_{dot.rows}x{packing.columns}")
    rows, blocks = k.size(k.parameter()), k.size(k.parameter())
    records, panel, totals = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in (INT32, UINT8, FLOAT32))
    record, k.function.aligns_stack = Record.of(packing), True

    def strips(height: int, *, prefetches: bool) -> Iterator[tuple[list[Pointer], list[PackedBlock]]]:
        for number, strip in k.loops((blocks, packing.strips)):
            block = (panel + number * packing.block_bytes).as_type(UINT8)
            if prefetches:
                prefetch_strip(packing, block, strip)
            first = (records + (number * packing.strips + strip) * rows * record.words).as_type(INT32)
            weights = [PackedBlock(packing, block, strip, n * k.width, k.width) for n in range(_VECTORS)]
            yield [first + row * record.words for row in range(height)], weights

    for height in [*(each for each in _HEIGHTS if each < dot.rows), dot.rows]:
        with k.when(less(rows, height + 1)), k.confined():
            for start in range(0, height * packing.columns, k.width):
                totals.store(start, k.constant(0, FLOAT32, k.width))
            for own, weights in strips(height, prefetches=True):
                _multiply_strip(k, dot, packing, own, weights, totals)
            if minimum := format.minimum:
                # The minima are a small GEMM of their own. Beside the dot products it would run out of registers.
                tile = RegisterTile(FLOAT32, k.width, height, _VECTORS)
                tile.load(sums := tile.zeros(k), totals, packing.columns)
                for own, weights in strips(height, prefetches=False):
                    for group in range(record.groups):
                        row_sums = [each.as_type(FLOAT32) + record.sums + group for each in own]
                        tile.step(sums, lambda row: row_sums[row][0], lambda n: weights[n].factor(minimum, group))
                tile.store(sums, totals, packing.columns)
            k.leave()
    return k.function


def _multiply_strip(
    k: Builder, dot: CodeDot, packing: Packing, rows: list[Pointer], weights: list[PackedBlock], totals: Pointer
) -> None:
    record, steps, zeros = Record.of(packing), packing.group // WORD, k.constant(0, INT32, k.width)
    cells, run = list(product(range(len(rows)), range(_VECTORS))), min(dot.run or steps, steps)

    def take_steps(sums: dict[tuple[int, int], Value], first: int) -> None:
        for step in range(first, first + run):
            codes = [each.codes(step) for each in weights]
            for row, words in enumerate(rows):
                word = words.load(step - step % dot.words, dot.words).lane(step % dot.words).splat(k.width)
                for vector in range(_VECTORS):
                    sums[row, vector] = dot.add(word, codes[vector], sums[row, vector])

    for group in range(record.groups):
        scales = [each.factor(packing.format.scale, group) for each in weights]
        starts = [each.load(record.starts + group, 1).splat(k.width) if packing.zero else zeros for each in rows]
        sums = {(row, vector): starts[row] for row, vector in cells}
        for first in range(group * steps, (group + 1) * steps, run):
            if dot.widen:
                take_steps(narrow := dict.fromkeys(cells, zeros), first)
                sums = {cell: dot.widen(narrow[cell]) + sums[cell] for cell in cells}
            else:
                take_steps(sums, first)
        for row, words in enumerate(rows):
            scale = words.as_type(FLOAT32).load(record.scale, 1)
            for vector in range(_VECTORS):
                at, scaled = row * packing.columns + vector * k.width, sums[row, vector].to(FLOAT32) * scales[vector]
                totals.store(at, multiply_add(scaled, scale, totals.load(at, k.width)))
