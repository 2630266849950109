"""Bringing a product's operands into local memory, block by block, while the last block is being multiplied."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.dtypes import BOOL, INT32, DType
from tensorkiln.kernel import WIDEST_ACCESS, KernelBuilder, Pointer, Value
from tensorkiln.library.gpu.gemm.mma import Mma, NvidiaUnit, Panel
from tensorkiln.library.gpu.partition import in_vectors, lanes_dividing, with_lane
from tensorkiln.sizes import Index, Shape, Size, less, minimum, product, unflatten


class Matrix(NamedTuple):
    """An operand. Its lines (the left one's rows, the right one's columns) and its steps may each span several axes."""

    lines: Shape
    steps: Shape
    #: From a line and a step to where that element lies, and to whether it is there at all.
    locate: Callable[[Index, Index], tuple[Pointer, Size]]
    dtype: DType
    #: Whether neighbours in memory are neighbouring steps. If not, they are likely to be neighbouring lines.
    is_along_depth: bool
    #: What an element is that is not there.
    fill: Value | int = 0


class _Piece(NamedTuple):
    """One vector of a block, on its way through one work-item."""

    source: Pointer
    is_there: Size
    place: Size
    #: Whether the item has such a piece: a small block has too few for all.
    is_own: Size


@dataclass
class _Side:
    k: KernelBuilder
    item: Size
    multiplier: Mma
    matrix: Matrix
    panel: Panel
    first_line: Size
    #: The step that the product ends before.
    stop: Size

    def __post_init__(self) -> None:
        matrix, tile = self.matrix, self.multiplier.tile
        most = WIDEST_ACCESS // max(matrix.dtype.itemsize, self.panel.dtype.itemsize)
        # Halves that stay halves are moved as they are. Anything else is shared out among all the items, to convert.
        self._is_raw = matrix.dtype.is_narrow and matrix.dtype is self.panel.dtype
        most = most if self._is_raw else min(most, max(self.panel.lines * tile.depth // tile.items, 1))
        self.lanes = lanes_dividing((1, *(matrix.steps if matrix.is_along_depth else matrix.lines))[-1], most)

    def fetch(self, block: Size) -> list[tuple[_Piece, Value]]:
        with self.k.vector(self.lanes):
            return [(piece, self._load(piece)) for piece in self._pieces(block)]

    def put(self, fetched: list[tuple[_Piece, Value]], memory: Pointer) -> None:
        for piece, value in fetched:
            with self.k.when(piece.is_own), self.k.vector(self.lanes):
                (memory.raw if self._is_raw else memory)[piece.place] = value

    def send(self, block: Size, memory: Pointer) -> None:
        """`fetch` and `put`, with no wait for the pieces that can be copied directly."""
        k, waiting = self.k, []
        is_widest = self.lanes * self.matrix.dtype.itemsize == WIDEST_ACCESS
        is_direct = isinstance(self.multiplier, NvidiaUnit) and self._is_raw and is_widest
        with k.vector(self.lanes):
            for piece in self._pieces(block):
                source, place = piece.source.whole_vector(), (memory + piece.place).whole_vector()
                if is_direct and source is not None and place is not None:
                    with k.when(piece.is_own):
                        k.call("start_copy", place, source, k.value(piece.is_there, BOOL))
                else:
                    waiting.append((piece, self._load(piece)))
        self.put(waiting, memory)

    def _load(self, piece: _Piece) -> Value:
        k, source = self.k, piece.source.raw if self._is_raw else piece.source
        dtype = source.dtype if self._is_raw else self.panel.dtype.computed
        fill = k.value(self.matrix.fill, dtype).to(dtype)
        return k.choose(piece.is_there * piece.is_own, lambda: source[0].to(dtype), lambda: fill)

    def _pieces(self, block: Size) -> Iterator[_Piece]:
        k, matrix, tile = self.k, self.matrix, self.multiplier.tile
        line_lanes, step_lanes = (1, self.lanes) if matrix.is_along_depth else (self.lanes, 1)
        lines, steps = in_vectors(matrix.lines, line_lanes), in_vectors(matrix.steps, step_lanes)
        height, depth = self.panel.lines // line_lanes, tile.depth // step_lanes
        for first in range(0, height * depth, tile.items):
            number = first + self.item
            line, step = (
                (number // depth, number % depth) if matrix.is_along_depth else (number % height, number // height)
            )
            # Lines past the end repeat the last one, and their sums are never stored.
            far_line, count = self.first_line // line_lanes + line, product(lines)
            is_whole = count % height == 0 and height * depth >= tile.items
            far_line = k.let(far_line if is_whole else minimum(far_line, count - 1), below=count)
            far_step = block * depth + step
            line_index, step_index = unflatten(far_line, lines), unflatten(far_step, steps)
            lane = k.lane.size if k.lane and self.lanes > 1 else 0
            if matrix.is_along_depth:
                step_index, place = with_lane(k, step_index, matrix.steps), (line, step * self.lanes + lane)
            else:
                line_index, place = with_lane(k, line_index, matrix.lines), (line * self.lanes + lane, step)
            source, is_there = matrix.locate(line_index, step_index)
            is_there *= less(far_step * step_lanes, self.stop)
            yield _Piece(source, is_there, self.panel.offset(*place), less(number, height * depth))


def accumulate(
    k: KernelBuilder,
    item: Size,
    multiplier: Mma,
    memory: Pointer,
    operands: tuple[Matrix, Matrix],
    corner: tuple[Size, Size],
    blocks: tuple[Size, Size],
) -> None:
    """Add to the sums of the tile at that corner. `blocks` are the first block of the depth and how many to take.

    The group must be done with `memory` beforehand, and is so afterwards.
    """
    tile, (first, count) = multiplier.tile, blocks
    panels = multiplier.left, multiplier.right
    stop = minimum(product(operands[0].steps), (first + count) * tile.depth)
    sides = [_Side(k, item, multiplier, *each, stop) for each in zip(operands, panels, corner, strict=True)]
    memory = memory.as_type(panels[0].dtype)

    def stage(turn: Size) -> tuple[Pointer, Pointer]:
        start = memory + turn % tile.stages * (panels[0].elements + panels[1].elements)
        return start, start + panels[0].elements

    def send(turn: Size) -> None:
        for side, place in zip(sides, stage(turn), strict=True):
            side.send(first + turn, place)
        if isinstance(multiplier, NvidiaUnit):
            k.call("close_copies")

    def arrive(but: int = 0) -> None:
        if isinstance(multiplier, NvidiaUnit):
            k.call("await_copies", k.value(but, INT32))
        k.barrier()

    if tile.stages == 1:
        for turn in k.loop(count, unroll=1):
            send(turn)
            arrive()
            multiplier.multiply(k, item, *stage(turn))
            k.barrier()
    elif isinstance(multiplier, NvidiaUnit):
        # Registers are loaded one step ahead too, so the unit has work while the group waits for the next block.
        for turn in k.loop(tile.stages - 1):
            send(turn)
        arrive(but=tile.stages - 2)
        ahead = [k.variable(each) for each in multiplier.fragments(k, item, *stage(0), 0)]
        for turn in k.loop(count, unroll=1):
            for step in range(0, tile.depth, 16):
                fragments, is_last = [each.get() for each in ahead], step + 16 == tile.depth
                if step == 0:
                    send(turn + tile.stages - 1)
                if is_last:
                    arrive(but=tile.stages - 2)
                following = multiplier.fragments(k, item, *stage(turn + is_last), (step + 16) % tile.depth)
                for variable, value in zip(ahead, following, strict=True):
                    variable.set(value)
                multiplier.add(k, fragments)
        arrive()
    else:
        send(0)
        k.barrier()
        for turn in k.loop(count, unroll=1):
            fetched = [side.fetch(first + turn + 1) for side in sides]
            multiplier.multiply(k, item, *stage(turn))
            for side, pieces, place in zip(sides, fetched, stage(turn + 1), strict=True):
                side.put(pieces, place)
            k.barrier()
