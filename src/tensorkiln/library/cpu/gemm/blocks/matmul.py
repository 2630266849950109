"""Matmul by weights in block formats, and the embedding that shares its panels.

Where activations may be int8, each task quantises its own rows, so a norm and its product are one dispatch. Where they
may not, each K block of a panel is decoded into scratch memory, and the fp32 microkernel reads it there.
"""

from __future__ import annotations

import operator
from itertools import accumulate

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer, Value, fold_lanes, multiply_add, sqrt
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.blocks.microkernel import PREFETCH_DISTANCE, block_microkernel, dot_for, packing_for
from tensorkiln.library.cpu.gemm.blocks.packing import PackedBlock, Packing
from tensorkiln.library.cpu.gemm.blocks.rows import Record
from tensorkiln.library.cpu.gemm.matmul import build_matmul
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, choose_tile
from tensorkiln.library.cpu.partition import TASK_WORK, Chunk, blocks, even_share, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Prefetching, Read, Store, row_major
from tensorkiln.ops.indexing import checked_index
from tensorkiln.ops.matching import operator_of
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.quantized.formats import BlockFormat
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size, ceil_divide, clamp, less, maximum, minimum, round_up, select, unflatten
from tensorkiln.targets import Target

#: A task's rows stay in L2 while its panels pass. With fewer rows than the least, it would wait for those.
_MIN_M_BLOCK, _MAX_M_BLOCK = 48, 192
#: Quantising a row is little beside multiplying it by the second number of columns, or fetching the first.
_COLUMNS_FOR_EACH_ROW, _ENOUGH_COLUMNS = 96, 1024
_TASKS_PER_THREAD = 4


def plan_int8_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, *others) = operator_of(node, BlockMatMul), node.inputs
    matrices, gains = others[: len(product.formats)], others[len(product.formats) :]
    if not product.quantizes or not all(each.is_constant for each in matrices):
        return None
    packings = [packing_for(format, target) for format in product.formats]
    (depth,), widths = numbers(left.shape[-1:]), numbers([each.shape[0] for each in matrices])
    rows, norm = sizes.product(left.shape[:-1]), product.norm
    first_panels = list(accumulate((-(-width // packings[0].columns) for width in widths), initial=0))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, *sources: Accessor) -> None:
        store, height = epilogue(row_major(left.rank)), max(dot_for(each.format, target).rows for each in packings)
        downs, acrosses = _task_grid(target, rows, sum(widths), depth, first_panels[-1])
        down, across = k.parallel(downs, acrosses)
        task = _Task(k, x, even_share(k, down, downs, rows, height), round_up(ceil_divide(rows, downs), height))
        share = even_share(k, across, acrosses, first_panels[-1], 1)
        for number, packing in enumerate(packings):
            start, stop = first_panels[number : number + 2]
            first = maximum(share.start, start)
            panels = Chunk(first - start, minimum(share.start + share.count, stop) - first)
            with k.when(less(0, panels.count) * less(0, task.rows.count)), k.confined():
                columns = Chunk(sum(widths[:number]), widths[number])
                task.multiply(packing, sources[number], panels, columns, store, norm and (norm.epsilon, sources[-1]))

    reads = [Read(left, is_once=True), *map(Read.dense, map(Packing.pack, packings, matrices)), *map(Read, gains)]
    return Plan(f"int8 matmul by {_names(product)} weights", reads, build, 2 * depth * node.output.count)


def _task_grid(target: Target, rows: Size, columns: int, depth: int, panels: int) -> tuple[Size, Size]:
    """In how many shares the rows and the panels are. Rows are cut first, since then no two tasks quantise the same."""
    threads = THREADS.size
    limit = clamp(target.l2_bytes // 2 // depth, 2 * _MIN_M_BLOCK, _MAX_M_BLOCK)
    downs = maximum(ceil_divide(rows, limit), minimum(_TASKS_PER_THREAD * threads, rows // _MIN_M_BLOCK), 1)
    downs = select(less(threads, downs), round_up(downs, threads), downs)
    worthwhile = clamp(rows * _COLUMNS_FOR_EACH_ROW, _COLUMNS_FOR_EACH_ROW, _ENOUGH_COLUMNS)
    tasks = threads * clamp(columns * downs // (worthwhile * threads), 1, _TASKS_PER_THREAD)
    return downs, clamp(minimum(ceil_divide(tasks, downs), rows * columns * depth // TASK_WORK), 1, panels)


class _Task:
    """Some rows, which it quantises and multiplies by some panels of each matrix in turn."""

    def __init__(self, k: KernelBuilder, x: Accessor, rows: Chunk, capacity: Size) -> None:
        self._k, self._x, self.rows, self._capacity = k, x, rows, capacity

    def multiply(
        self,
        packing: Packing,
        packed: Accessor,
        panels: Chunk,
        columns: Chunk,
        store: Store,
        norm: tuple[float, Accessor] | None,
    ) -> None:
        k, record, height = self._k, Record(packing), dot_for(packing.format, self._k.target).rows
        row_words = self._x.shape[-1] // packing.strip * record.words
        records = k.scratch(INT32, self._capacity * row_words + height * record.words)
        totals, factors = k.scratch(FLOAT32, height * packing.columns), k.scratch(FLOAT32, self._capacity)

        def panel_at(number: Size) -> Pointer:
            return packed.pointer((k.let(panels.start + number, below=packed.shape[0]), 0, 0))

        for line in k.loop(PREFETCH_DISTANCE // CACHE_LINE):
            panel_at(0).prefetch(line * CACHE_LINE, level=1)
        for tile in blocks(k, self.rows.count, height):
            for row in k.loop(tile.count):
                own = records + tile.start * row_words + row * record.words
                factors[tile.start + row] = self._quantize(record, tile.start + row, own, tile.count, norm)

        for panel in k.loop(panels.count):
            own_columns = Chunk.of(panels.start + panel, packing.columns, columns.count)
            first = columns.start + own_columns.start
            for tile in blocks(k, self.rows.count, height):
                if isinstance(store, Prefetching):
                    for row in k.loop(tile.count):
                        for column in range(0, packing.columns, CACHE_LINE // FLOAT32.itemsize):
                            store.prefetch((*self._index(tile.start + row), first + column))
                arguments = tile.count, packed.shape[1], records + tile.start * row_words, panel_at(panel), totals
                k.call(block_microkernel(k.target, packing.format), *arguments)
                count = packing.columns if columns.count % packing.columns == 0 else own_columns.count
                for row in k.loop(tile.count):
                    for lane in k.vectors(count):
                        total = totals[row * packing.columns + lane]
                        column = k.let(first + lane, below=columns.start + columns.count)
                        store(
                            (*self._index(tile.start + row), column),
                            total * factors[tile.start + row] if norm else total,
                        )

    def _index(self, row: Size) -> sizes.Index:
        shape = self._x.shape[:-1]
        return unflatten(self._k.let(self.rows.start + row, below=sizes.product(shape)), shape)

    def _quantize(
        self, record: Record, row: Size, records: Pointer, height: Size, norm: tuple[float, Accessor] | None
    ) -> Value:
        """Gives the norm's factor. Codes do not depend on it, so it waits for the results and one pass is enough."""
        k, x, index, depth = self._k, self._x, self._index(row), self._x.shape[-1]
        squares = k.variable(0, FLOAT32, lanes=k.width)
        for strip in k.loop(depth // record.packing.strip):

            def load(offset: Size) -> Value:
                position = k.let(strip * record.packing.strip + offset, below=depth)
                element = x[*index, position]
                if not norm:
                    return element
                squares.set(multiply_add(element, element, squares.get()))
                return element * norm[1][position,]

            record.quantize(k, load, records + strip * height * record.words)
        return 1 / sqrt(fold_lanes(squares.get(), operator.add) / depth + norm[0]) if norm else k.value(1, FLOAT32)


def plan_float_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, data, *others) = operator_of(node, BlockMatMul), node.inputs
    if others or not data.is_constant:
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
    return Plan(f"matmul by {_names(product)} weights", reads, build, 2 * depth * node.output.count)


def plan_block_rows(node: Node, target: Target) -> Plan | None:
    """Only for a matrix that a product packs too. An artifact holds equal weights once."""
    format, (data, indices) = operator_of(node, BlockRows).format, node.inputs
    products = [reader for reader in data.uses if isinstance(reader.operator, BlockMatMul)]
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


def _names(product: BlockMatMul) -> str:
    return " and ".join(dict.fromkeys(format.name for format in product.formats))
