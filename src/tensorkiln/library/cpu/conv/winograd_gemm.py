"""The batched GEMM of Winograd convolution: one product of a block of tiles by a panel of filters for each point.

There are three loop nests, by where the transformed filters come from. Points are taken in lines along the last axis,
because one line of filter points is what a pass of the filter transform gives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32, INT64, UINT8
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer
from tensorkiln.library.cpu.conv.toom_cook import Algorithm
from tensorkiln.library.cpu.conv.winograd_cost import L1_K_BLOCK, Filters
from tensorkiln.library.cpu.conv.winograd_tiling import Tiling
from tensorkiln.library.cpu.conv.winograd_transforms import filter_transform, input_slots, skewed
from tensorkiln.library.cpu.gemm.microkernels import ADD_AT_THE_END, CACHE_LINE, RegisterTile, choose_tile, microkernel
from tensorkiln.library.cpu.partition import Chunk, blocks, clear
from tensorkiln.sizes import Size, ceil_divide, differs, guess, less, minimum, product, round_up
from tensorkiln.targets import Target

#: The K block: the channels whose filters are read or transformed at a time. Each is summed apart, so a short one
#: has less rounding error for the output transform to magnify.
_K_BLOCKS = {Filters.STORED: 64, Filters.IN_L2: 128, Filters.IN_L1: L1_K_BLOCK}


def tile_for(target: Target, mode: Filters, filters: int, tiles: Size) -> RegisterTile:
    """In L1 the smallest tile that keeps two multiply-add units busy is best, since all else must fit there too."""
    tile = choose_tile(target, FLOAT32, filters)
    return replace(tile, rows=3 if tiles % 12 in (3, 6, 9) else 4, vectors=2) if mode is Filters.IN_L1 else tile


class Points(NamedTuple):
    """Scratch with a row for each point and tile: the points are `stride` apart, and the tiles `pitch`."""

    start: Pointer
    stride: int
    pitch: int

    @staticmethod
    def allocate(k: KernelBuilder, points: Size, tiles: int, length: int) -> Points:
        pitch = guess(round_up(length, k.width))
        return Points(k.scratch(FLOAT32, points * skewed(tiles * pitch)), skewed(tiles * pitch), pitch)

    def row(self, point: Size, tile: Size) -> Pointer:
        return self.start + (point * self.stride + tile * self.pitch)


@dataclass(frozen=True)
class BatchedGemm:
    """`products[point] = inputs[point] @ filters[point]`, for so many tiles."""

    k: KernelBuilder
    tile: RegisterTile
    tiling: Tiling
    mode: Filters
    depth: int
    tiles: Size
    inputs: Points
    products: Points
    #: The address of each tile's row of the first point of the inputs.
    indirection: Pointer
    #: Prefetches something else before each call of the GEMM microkernel, given the call's number in a K block.
    meanwhile: Callable[[Size], None] | None = None

    @staticmethod
    def allocate(
        k: KernelBuilder, tile: RegisterTile, tiling: Tiling, mode: Filters, depth: int, tiles: Size, max_tiles: int
    ) -> BatchedGemm:
        inputs = Points.allocate(k, product(input_slots(tiling.algorithms)), max_tiles, depth)
        products = Points.allocate(k, tiling.points, max_tiles, tile.columns)
        indirection = k.scratch(INT64, max_tiles)
        for number in k.loop(tiles):
            indirection[number] = inputs.row(0, number).integer
        return BatchedGemm(k, tile, tiling, mode, depth, tiles, inputs, products, indirection)

    def multiply(self, panel: Pointer) -> None:
        """The panel is `[points, depth, columns]` if it is stored transformed, and `[depth, taps, columns]` if not."""
        if self.mode is Filters.STORED:
            self._multiply_stored(panel)
        elif self.mode is Filters.IN_L2:
            self._multiply_in_l2(panel)
        else:
            self._multiply_in_l1(panel)

    def _multiply_stored(self, points: Pointer) -> None:
        (lines, filter_lines), across, columns = self.tiling.lines, self.tiling.algorithms[-1], self.tile.columns
        for line, column in self.k.loops((lines, across.points)):
            own = minimum(line, filter_lines - 1) * across.filter_points + minimum(column, across.filter_points - 1)
            for steps in self._k_blocks():
                weights = points + (own * self.depth + steps.start) * columns
                upcoming = weights + steps.count * columns
                self._multiply_point(line, column, steps, weights, upcoming, columns)

    def _multiply_in_l2(self, filters: Pointer) -> None:
        tiling, across = self.tiling, self.tiling.algorithms[-1]
        share = guess(ceil_divide(tiling.taps * self.tile.columns, tiling.points))
        for steps, line, points, next_block in self._transformed_lines(filters):
            for column in self.k.loop(across.points):
                weights = points.row(minimum(column, across.filter_points - 1), 0)
                upcoming = next_block + (line * across.points + column) * steps.count * share
                self._multiply_point(line, column, steps, weights, upcoming, share)

    def _multiply_in_l1(self, filters: Pointer) -> None:
        k, tile, tiling, across = self.k, self.tile, self.tiling, self.tiling.algorithms[-1]
        whole, left = self.tiles // tile.rows, self.tiles % tile.rows
        block_bytes = L1_K_BLOCK * tiling.taps * tile.columns * filters.dtype.itemsize
        prefetches = -(-block_bytes // (tiling.points * CACHE_LINE))
        share = ceil_divide(block_bytes, tiling.points * (whole + left))
        clear(k, self.products.start, tiling.points * self.products.stride)
        for steps, line, points, next_block in self._transformed_lines(filters):
            layout = _LineLayout(self.inputs.pitch, self.inputs.stride, points.stride, self.products.stride)
            for height, before, count in (tile.rows, 0, whole), (1, whole, left):
                for number in k.loop(count):
                    first, call = before * tile.rows + number * height, line * (whole + left) + before + number
                    k.call(
                        _line_microkernel(k.target, replace(tile, rows=height), across, layout, prefetches),
                        self.inputs.row(self._slot(line, 0), first) + steps.start,
                        points.start,
                        self.products.row(line * across.points, first),
                        # A K block takes less time than memory does to answer, so this is the one after the next.
                        next_block.as_type(UINT8) + (block_bytes + call * across.points * share),
                        share,
                    )

    def _k_blocks(self) -> Iterator[Chunk]:
        count = ceil_divide(self.depth, _K_BLOCKS[self.mode])
        return blocks(self.k, self.depth, round_up(ceil_divide(self.depth, count), 4))

    def _slot(self, line: Size, column: Size) -> Size:
        return line * input_slots(self.tiling.algorithms)[-1] + column

    def _transformed_lines(self, filters: Pointer) -> Iterator[tuple[Chunk, Size, Points, Pointer]]:
        """Each K block and line, with the line's filter points and the next K block's taps."""
        k, tiling, columns = self.k, self.tiling, self.tile.columns
        lines, filter_lines = tiling.lines
        points = Points.allocate(k, tiling.algorithms[-1].filter_points, 1, _K_BLOCKS[self.mode] * columns)
        transform = filter_transform(k.target, tiling.algorithms, filters.dtype, columns, points.stride)
        for steps in self._k_blocks():
            taps = filters + steps.start * tiling.taps * columns
            for line in k.loop(lines):
                with k.when(less(line, filter_lines)):
                    k.call(transform, line, steps.count, taps, points.start)
                yield steps, line, points, taps + steps.count * tiling.taps * columns

    def _multiply_point(
        self, line: Size, column: Size, steps: Chunk, weights: Pointer, upcoming: Pointer, share: int
    ) -> None:
        """One GEMM over one K block, which prefetches `share` upcoming elements a step."""
        k, tile, count = self.k, self.tile, ceil_divide(self.tiles, self.tile.rows)
        prefetch_step = ceil_divide(share * upcoming.dtype.itemsize, count)
        point = line * self.tiling.algorithms[-1].points + column
        skip = self._slot(line, column) * self.inputs.stride + steps.start
        for number in k.loop(count):
            if self.meanwhile:
                self.meanwhile(point * count + number)
            rows = Chunk.of(number, tile.rows, self.tiles)
            k.call(
                microkernel(k.target, tile, FLOAT32),
                *(rows.count, 1, skip, steps.count, ADD_AT_THE_END * differs(steps.start, 0), prefetch_step),
                self.indirection + rows.start,
                weights,
                self.products.row(point, rows.start),
                upcoming.as_type(UINT8) + number * steps.count * prefetch_step,
            )


class _LineLayout(NamedTuple):
    """The distances between the rows of the inputs, and between the points of each operand."""

    pitch: int
    inputs: int
    filters: int
    products: int


@cache
def _line_microkernel(
    target: Target, tile: RegisterTile, algorithm: Algorithm, layout: _LineLayout, prefetches: int
) -> Function:
    """`(inputs, filters, products, upcoming, share)`: add one K block for a line of points.

    One point's product is too short to pay for a call, or for looking up its rows. Each prefetches `share` upcoming
    bytes, with so many instructions.
    """
    k = Builder(target, f"winograd_multiply_{algorithm.name}_{tile.rows}x{tile.columns}")
    inputs, filters, results = (k.pointer(k.parameter(ADDRESS), FLOAT32) for _ in range(3))
    upcoming, share, pitch = k.pointer(k.parameter(ADDRESS), UINT8), k.size(k.parameter()), layout.pitch
    for point in k.loop(algorithm.points):
        left, products = inputs + point * layout.inputs, results + point * layout.products
        right = filters + minimum(point, algorithm.filter_points - 1) * layout.filters
        for number in range(prefetches):
            upcoming.prefetch(point * share + number * (share // prefetches), level=1)
        sums = tile.zeros(k)
        for step in range(L1_K_BLOCK):
            weights = right + step * tile.columns
            tile.step(sums, lambda row: left[row * pitch + step], lambda v: weights.load(v * tile.lanes, tile.lanes))
        for row, vector in tile.cells():
            at = row * tile.columns + vector * tile.lanes
            products.store(at, products.load(at, tile.lanes) + sums[row][vector].get())
    return k.function
