"""Matmul of block-scaled int8 activations by weights in block formats: the loops around the microkernel.

Each task quantises its own rows, so an RMS norm, a product and a GLU are one dispatch. A panel is one stream through
memory, and is fetched once for all of a task's rows.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from itertools import accumulate

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer, Value, fold_lanes, multiply_add, sqrt
from tensorkiln.library.cpu.gemm.blocks.microkernel import block_microkernel, dot_for, packing_for
from tensorkiln.library.cpu.gemm.blocks.packing import PREFETCH_DISTANCE, Packing
from tensorkiln.library.cpu.gemm.blocks.rows import Record, row_quantizer
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.library.cpu.partition import TASK_WORK, Chunk, blocks, clear, even_share, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Prefetching, Read, Store, row_major
from tensorkiln.ops.matching import operator_of
from tensorkiln.ops.quantized.blocks import BlockMatMul
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size, ceil_divide, clamp, less, maximum, minimum, round_up, select, unflatten
from tensorkiln.targets import Target

#: A task's rows stay in L2 while its panels pass. With fewer rows than the least, it would wait for those.
_MIN_M_BLOCK, _MAX_M_BLOCK = 48, 192
#: Quantising a row is little beside multiplying it by the second number of columns, or fetching the first.
_COLUMNS_FOR_EACH_ROW, _ENOUGH_COLUMNS = 256, 1024
_TASKS_PER_THREAD = 4


def plan_int8_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, *others) = operator_of(node, BlockMatMul), node.inputs
    matrices, gains = others[: len(product.formats)], others[len(product.formats) :]
    if not product.quantizes or not all(each.is_constant and each.count for each in matrices):
        return None
    packings = [packing_for(format, target) for format in product.formats]
    (depth,), widths = numbers(left.shape[-1:]), numbers([each.shape[0] for each in matrices])
    rows, columns = sizes.product(left.shape[:-1]), packings[0].columns
    first_panels = list(accumulate((-(-width // columns) for width in widths), initial=0))
    # In a GLU, a panel's first vector gates its second.
    packed = [
        ops.apply(replace(each, pairs_halves=bool(product.gate)), x) for each, x in zip(packings, matrices, strict=True)
    ]

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, *sources: Accessor) -> None:
        store, height = epilogue(row_major(left.rank)), dot_for(product.formats[0], target).rows
        downs, acrosses = _task_grid(target, rows, sum(widths), depth, first_panels[-1])
        down, across = k.parallel(downs, acrosses)
        own_rows, share = even_share(k, down, downs, rows, height), even_share(k, across, acrosses, first_panels[-1], 1)
        task = _Task(k, product, x, sources[-1], store, own_rows, round_up(ceil_divide(rows, downs), height))
        for number, packing in enumerate(packings):
            start, stop = first_panels[number : number + 2]
            first = maximum(share.start, start)
            panels = Chunk(first - start, minimum(share.start + share.count, stop) - first)
            with k.when(less(0, panels.count) * less(0, own_rows.count)), k.confined():
                task.multiply(packing, sources[number], panels, Chunk(sum(widths[:number]), widths[number]))

    reads = [Read(left, is_once=True), *map(Read.dense, packed), *map(Read, gains)]
    names = " and ".join(format.name for format in product.formats)
    return Plan(f"int8 matmul by {names} weights", reads, build, 2 * depth * rows * sum(widths))


def _task_grid(target: Target, rows: Size, columns: int, depth: int, panels: int) -> tuple[Size, Size]:
    """In how many shares the rows and the panels are. Rows are cut first, since then no two tasks quantise the same."""
    threads = THREADS.size
    limit = clamp(target.l2_bytes // 2 // depth, 2 * _MIN_M_BLOCK, _MAX_M_BLOCK)
    downs = maximum(ceil_divide(rows, limit), minimum(_TASKS_PER_THREAD * threads, rows // _MIN_M_BLOCK), 1)
    downs = select(less(threads, downs), round_up(downs, threads), downs)
    worthwhile = clamp(rows * _COLUMNS_FOR_EACH_ROW, _COLUMNS_FOR_EACH_ROW, _ENOUGH_COLUMNS)
    tasks = threads * clamp(columns * downs // (worthwhile * threads), 1, _TASKS_PER_THREAD)
    return downs, clamp(minimum(ceil_divide(tasks, downs), rows * columns * depth // TASK_WORK), 1, panels)


@dataclass
class _Task:
    """Some rows, which it quantises and multiplies by some panels of each matrix in turn."""

    k: KernelBuilder
    product: BlockMatMul
    x: Accessor
    gain: Accessor
    store: Store
    rows: Chunk
    #: No task has more rows.
    capacity: Size

    def multiply(self, packing: Packing, packed: Accessor, panels: Chunk, columns: Chunk) -> None:
        k, record, height = self.k, Record.of(packing), dot_for(packing.format, self.k.target).rows
        row_words = self.x.shape[-1] // packing.strip * record.words
        # The quantiser writes whole batches of strips, and the microkernel reads whole tiles.
        records = k.scratch(INT32, self.capacity * row_words + k.width * height * record.words)
        totals, factors = k.scratch(FLOAT32, height * packing.columns), k.scratch(FLOAT32, self.capacity)
        # Each half of a panel, and of the matrix, makes one half of a GLU.
        width, count = (each // (2 if self.product.gate else 1) for each in (packing.columns, columns.count))

        def panel_at(number: Size) -> Pointer:
            return packed.pointer((k.let(panels.start + number, below=packed.shape[0]), 0, 0))

        def result(row: Size, lane: Size, tile: Chunk) -> Value:
            def total(at: Size) -> Value:
                value = totals[row * packing.columns + at]
                return value * factors[tile.start + row] if self.product.norm else value

            gate = self.product.gate
            return ops.SCALARS[gate].lower(total(lane)) * total(width + lane) if gate else total(lane)

        for line in k.loop(PREFETCH_DISTANCE // CACHE_LINE):
            panel_at(0).prefetch(line * CACHE_LINE, level=1)
        for tile in blocks(k, self.rows.count, height):
            for row in k.loop(tile.count):
                own = records + tile.start * row_words + row * record.words
                factors[tile.start + row] = self._quantize(record, tile.start + row, own, tile.count)

        for panel in k.loop(panels.count):
            own_columns = Chunk.of(panels.start + panel, width, count)
            first = columns.start + own_columns.start
            for tile in blocks(k, self.rows.count, height):
                if isinstance(self.store, Prefetching):
                    for row in k.loop(tile.count):
                        for column in range(0, width, CACHE_LINE // FLOAT32.itemsize):
                            self.store.prefetch((*self._index(tile.start + row), first + column))
                arguments = tile.count, packed.shape[1], records + tile.start * row_words, panel_at(panel), totals
                k.call(block_microkernel(k.target, packing.format), *arguments)
                for row in k.loop(tile.count):
                    for lane in k.vectors(width if count % width == 0 else own_columns.count):
                        column = k.let(first + lane, below=columns.start + count)
                        self.store((*self._index(tile.start + row), column), result(row, lane, tile))

    def _index(self, row: Size) -> sizes.Index:
        shape = self.x.shape[:-1]
        return unflatten(self.k.let(self.rows.start + row, below=sizes.product(shape)), shape)

    def _quantize(self, record: Record, row: Size, records: Pointer, height: Size) -> Value:
        """Gives the norm's factor. Codes do not depend on it, so it waits for the results and one pass is enough."""
        k, norm, index, depth = self.k, self.product.norm, self._index(row), self.x.shape[-1]
        batch, lanes = k.width * record.strip, unrolled_lanes(k, depth) if norm else k.width
        staged, squares = k.scratch(FLOAT32, round_up(depth, batch)), k.variable(0, FLOAT32, lanes=lanes)
        for position in k.vectors(depth, lanes=lanes):
            element = self.x[*index, position]
            if norm:
                squares.set(multiply_add(element, element, squares.get()))
            staged[position] = element * self.gain[position,] if norm else element
        clear(k, staged + depth, -depth % batch)
        k.call(row_quantizer(k.target, record), ceil_divide(depth, batch), height * record.words, staged, records)
        if not norm:
            return k.value(1, FLOAT32)
        return 1 / sqrt(fold_lanes(squares.get(), operator.add) / depth + norm.epsilon)
