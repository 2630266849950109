"""The main loop of a GPU's GEMM: K blocks are staged in local memory, and loaded while earlier ones are multiplied.

That is double buffering through registers, or on NVIDIA's matrix units a software pipeline of several stages over
asynchronous copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.dtypes import BOOL, INT32, DType
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Pointer, Value
from tensorkiln.library.gpu.gemm.mma import Mma, NvidiaMma, Panel
from tensorkiln.library.gpu.partition import in_vectors, lanes_dividing, with_lane
from tensorkiln.sizes import Index, Shape, Size, less, minimum, product, unflatten


class Matrix(NamedTuple):
    """An operand. Its lines (the left one's rows, the right one's columns) and its steps may each span several axes."""

    lines: Shape
    steps: Shape
    #: From a line and a step to where that element lies, and to whether it is in bounds.
    locate: Callable[[Index, Index], tuple[Pointer, Size]]
    dtype: DType
    #: Whether neighbours in memory are neighbouring steps. If not, they are likely to be neighbouring lines.
    is_along_depth: bool
    #: The value of an element that is out of bounds.
    fill: Value | int = 0


class _Piece(NamedTuple):
    """One vector of a block, on its way through one work-item."""

    source: Pointer
    is_in_bounds: Size
    destination: Size
    #: Whether the item has such a piece: a small block has too few for all.
    is_own: Size


@dataclass
class _Stager:
    k: KernelBuilder
    item: Size
    mma: Mma
    matrix: Matrix
    panel: Panel
    first_line: Size
    #: The step that the product ends before.
    stop: Size

    def __post_init__(self) -> None:
        matrix, tile = self.matrix, self.mma.tile
        max_lanes = MAX_ACCESS_BYTES // max(matrix.dtype.itemsize, self.panel.dtype.itemsize)
        # fp16 that stays fp16 is moved as it is. Anything else is shared out among all the items, to convert.
        self._is_raw = matrix.dtype.is_storage and matrix.dtype is self.panel.dtype
        max_lanes = max_lanes if self._is_raw else min(max_lanes, max(self.panel.lines * tile.depth // tile.items, 1))
        self.lanes = lanes_dividing((1, *(matrix.steps if matrix.is_along_depth else matrix.lines))[-1], max_lanes)

    def load(self, block: Size) -> list[tuple[_Piece, Value]]:
        with self.k.vector(self.lanes):
            return [(piece, self._load(piece)) for piece in self._pieces(block)]

    def store(self, loaded: list[tuple[_Piece, Value]], memory: Pointer) -> None:
        for piece, value in loaded:
            with self.k.when(piece.is_own), self.k.vector(self.lanes):
                (memory.raw if self._is_raw else memory)[piece.destination] = value

    def copy(self, block: Size, memory: Pointer) -> None:
        """`load` and `store`, as an asynchronous copy for the pieces that allow one."""
        k, waiting = self.k, []
        is_widest = self.lanes * self.matrix.dtype.itemsize == MAX_ACCESS_BYTES
        is_direct = isinstance(self.mma, NvidiaMma) and self._is_raw and is_widest
        with k.vector(self.lanes):
            for piece in self._pieces(block):
                source, destination = piece.source.whole_vector(), (memory + piece.destination).whole_vector()
                if is_direct and source is not None and destination is not None:
                    with k.when(piece.is_own):
                        k.call("start_copy", destination, source, k.value(piece.is_in_bounds, BOOL))
                else:
                    waiting.append((piece, self._load(piece)))
        self.store(waiting, memory)

    def _load(self, piece: _Piece) -> Value:
        k, source = self.k, piece.source.raw if self._is_raw else piece.source
        dtype = source.dtype if self._is_raw else self.panel.dtype.computed
        fill = k.value(self.matrix.fill, dtype).to(dtype)
        return k.choose(piece.is_in_bounds * piece.is_own, lambda: source[0].to(dtype), lambda: fill)

    def _pieces(self, block: Size) -> Iterator[_Piece]:
        k, matrix, tile = self.k, self.matrix, self.mma.tile
        line_lanes, step_lanes = (1, self.lanes) if matrix.is_along_depth else (self.lanes, 1)
        lines, steps = in_vectors(matrix.lines, line_lanes), in_vectors(matrix.steps, step_lanes)
        height, depth = self.panel.lines // line_lanes, tile.depth // step_lanes
        for first in range(0, height * depth, tile.items):
            number = first + self.item
            line, step = (
                (number // depth, number % depth) if matrix.is_along_depth else (number % height, number // height)
            )
            # Lines past the end repeat the last one, and their sums are never stored.
            global_line, count = self.first_line // line_lanes + line, product(lines)
            is_whole = count % height == 0 and height * depth >= tile.items
            global_line = k.let(global_line if is_whole else minimum(global_line, count - 1), below=count)
            global_step = block * depth + step
            line_index, step_index = unflatten(global_line, lines), unflatten(global_step, steps)
            lane = k.lane.size if k.lane and self.lanes > 1 else 0
            if matrix.is_along_depth:
                step_index, destination = with_lane(k, step_index, matrix.steps), (line, step * self.lanes + lane)
            else:
                line_index, destination = with_lane(k, line_index, matrix.lines), (line * self.lanes + lane, step)
            source, is_in_bounds = matrix.locate(line_index, step_index)
            is_in_bounds *= less(global_step * step_lanes, self.stop)
            yield _Piece(source, is_in_bounds, self.panel.offset(*destination), less(number, height * depth))


def accumulate(
    k: KernelBuilder,
    item: Size,
    mma: Mma,
    memory: Pointer,
    operands: tuple[Matrix, Matrix],
    corner: tuple[Size, Size],
    blocks: tuple[Size, Size],
) -> None:
    """Add to the sums of the tile at that corner. `blocks` are the first K block and how many to take.

    The group must be done with `memory` beforehand, and is so afterwards.
    """
    tile, (first, count) = mma.tile, blocks
    panels = mma.left, mma.right
    stop = minimum(product(operands[0].steps), (first + count) * tile.depth)
    stagers = [_Stager(k, item, mma, *each, stop) for each in zip(operands, panels, corner, strict=True)]
    memory = memory.as_type(panels[0].dtype)

    def stage(iteration: Size) -> tuple[Pointer, Pointer]:
        start = memory + iteration % tile.stages * (panels[0].elements + panels[1].elements)
        return start, start + panels[0].elements

    def copy(iteration: Size) -> None:
        for stager, destination in zip(stagers, stage(iteration), strict=True):
            stager.copy(first + iteration, destination)
        if isinstance(mma, NvidiaMma):
            k.call("close_copies")

    def wait(in_flight: int = 0) -> None:
        if isinstance(mma, NvidiaMma):
            k.call("await_copies", k.value(in_flight, INT32))
        k.barrier()

    if tile.stages == 1:
        for iteration in k.loop(count, unroll=1):
            copy(iteration)
            wait()
            mma.multiply(k, item, *stage(iteration))
            k.barrier()
    elif isinstance(mma, NvidiaMma):
        # Registers are loaded one step ahead too, so the matrix unit has work while the group waits for the next block.
        for iteration in k.loop(tile.stages - 1):
            copy(iteration)
        wait(in_flight=tile.stages - 2)
        ahead = [k.variable(each) for each in mma.fragments(k, item, *stage(0), 0)]
        for iteration in k.loop(count, unroll=1):
            for step in range(0, tile.depth, 16):
                fragments, is_last = [each.get() for each in ahead], step + 16 == tile.depth
                if step == 0:
                    copy(iteration + tile.stages - 1)
                if is_last:
                    wait(in_flight=tile.stages - 2)
                following = mma.fragments(k, item, *stage(iteration + is_last), (step + 16) % tile.depth)
                for variable, value in zip(ahead, following, strict=True):
                    variable.set(value)
                mma.add(k, fragments)
        wait()
    else:  # Double buffering: the next block waits in registers while this one is multiplied.
        copy(0)
        k.barrier()
        for iteration in k.loop(count, unroll=1):
            loaded = [stager.load(first + iteration + 1) for stager in stagers]
            mma.multiply(k, item, *stage(iteration))
            for stager, pieces, destination in zip(stagers, loaded, stage(iteration + 1), strict=True):
                stager.store(pieces, destination)
            k.barrier()
