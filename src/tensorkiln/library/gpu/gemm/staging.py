"""The main loop of a GPU's GEMM: K blocks are staged in local memory, and loaded while earlier ones are multiplied.

That is double buffering through registers, or on NVIDIA's matrix units a software pipeline of several stages over
asynchronous copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorkiln.dtypes import BOOL, INT8, INT32, DType
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Pointer, Value, conversions, where
from tensorkiln.library.gpu.gemm.mma import FmaMma, GroupTile, Mma, Panel
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma
from tensorkiln.library.gpu.partition import LINE_BYTES, in_vectors, lanes_dividing, with_lane
from tensorkiln.sizes import (
    Index,
    Shape,
    Size,
    Symbol,
    ceil_divide,
    less,
    maximum,
    minimum,
    product,
    split_linear,
    symbols_of,
    unflatten,
)

#: The sizes of an asynchronous copy.
_COPY_BYTES = (4, 8, 16)

#: Where the left and the right block lie in local memory.
Stage: TypeAlias = tuple[Pointer, Pointer]


class Decoder(Protocol):
    def element(self, k: KernelBuilder, line: Index, step: Index) -> Value: ...

    @property
    def stager(self) -> Callable[..., Any]:
        """It takes a `Stager`'s arguments, and has its `can_copy`, `load` and `store`."""


class Matrix(NamedTuple):
    """An operand. Its lines (the left one's rows, the right one's columns) and its steps may each span several axes."""

    lines: Shape
    steps: Shape
    #: From a line and a step to where that element lies, and to whether it is in bounds.
    locate: Callable[[Index, Index], tuple[Pointer, Size]]
    dtype: DType
    #: Whether neighbours in memory are neighbouring steps. If not, they are likely to be neighbouring lines.
    is_along_depth: bool
    #: The bits of an element that is out of bounds.
    fill: Value | int = 0
    #: For elements that are encoded, and that `locate` cannot point to. `dtype` is then what they are decoded to.
    decoder: Decoder | None = None

    def load(self, k: KernelBuilder, source: Pointer, is_in_bounds: Size) -> Value:
        """Bits as they lie in memory. Nothing here waits for them, so that many such loads can be in flight."""
        return k.choose(is_in_bounds, lambda: source.raw[0], lambda: k.value(self.fill, source.raw.dtype))

    def element(self, k: KernelBuilder, line: Index, step: Index) -> Value:
        if self.decoder:
            return self.decoder.element(k, line, step)
        return conversions.from_bits(self.load(k, *self.locate(line, step)), self.dtype)

    def coalesced(self) -> Matrix:
        """With one axis of lines and one of steps, if each has a constant stride. Its pieces then share one address."""
        line, step = (Symbol("position", below=product(shape)) for shape in (self.lines, self.steps))
        first, is_in_bounds = self.locate(unflatten(0, self.lines), unflatten(0, self.steps))
        source, is_each_in_bounds = self.locate(unflatten(line.size, self.lines), unflatten(step.size, self.steps))
        if is_each_in_bounds != is_in_bounds or (distance := source.distance_from(first)) is None:
            return self
        pitch, rest = split_linear(distance, line)
        stride, rest = split_linear(rest, step)
        if rest != 0 or not symbols_of(pitch, stride).isdisjoint((line, step)):
            return self
        return self._replace(
            lines=(product(self.lines),),
            steps=(product(self.steps),),
            locate=lambda line, step: (first + (line[0] * pitch + step[0] * stride), is_in_bounds),
        )


class _Piece(NamedTuple):
    """One vector of a block, on its way through one work-item."""

    source: Pointer
    is_in_bounds: Size
    destination: Size
    #: Whether the item has such a piece: a small block has too few for all.
    is_own: Size


@dataclass
class Stager:
    """Moves one operand's K blocks to local memory."""

    k: KernelBuilder
    item: Size
    mma: Mma
    matrix: Matrix
    panel: Panel
    first_line: Size
    #: The step that the product ends before.
    stop: Size

    def __post_init__(self) -> None:
        self.matrix = self.matrix.coalesced()
        matrix, tile, operand = self.matrix, self.mma.tile, self.mma.operand
        max_lanes = MAX_ACCESS_BYTES // max(matrix.dtype.itemsize, operand.itemsize)
        # What keeps its type, and lies as it did, is moved as it is. The rest is shared out among all the items.
        is_kept = matrix.dtype is operand and not isinstance(self.mma, FmaMma)
        self._is_raw = is_kept or operand is INT8
        max_lanes = max_lanes if self._is_raw else min(max_lanes, max(self.panel.lines * tile.depth // tile.items, 1))
        # Each block's pieces come from the same lines and go to the same places, which take long to work out.
        self._route = cache(self._route_of)
        self.lanes = lanes_dividing((1, *(matrix.steps if matrix.is_along_depth else matrix.lines))[-1], max_lanes)

    def load(self, block: Size) -> list[tuple[_Piece, Value]]:
        k, load = self.k, self.matrix.load
        with k.vector(self.lanes):
            return [(piece, load(k, piece.source, piece.is_in_bounds * piece.is_own)) for piece in self._pieces(block)]

    def store(self, loaded: list[tuple[_Piece, Value]], memory: Pointer) -> None:
        k = self.k
        for piece, bits in loaded:
            with k.when(piece.is_own), k.vector(self.lanes):
                if self._is_raw:
                    memory.raw[piece.destination] = bits
                else:
                    memory[piece.destination] = conversions.from_bits(bits, self.matrix.dtype).to(self.mma.dtype)

    def fetch(self, block: Size, memory: Pointer) -> None:
        """By asynchronous copies if it can, which the caller must close and await."""
        if self.can_copy(memory):
            self.copy(block, memory)
        else:
            self.store(self.load(block), memory)

    def can_copy(self, memory: Pointer) -> bool:
        """Whether each piece is one run of bytes, at both its ends, that an asynchronous copy can take."""
        if not (isinstance(self.mma, NvidiaMma) and self._is_raw and self._piece_bytes in _COPY_BYTES):
            return False
        # Any piece of any block, since what holds for the first may not hold for the others.
        counts = int(INT32.highest), self.panel.lines * self.mma.tile.depth // self.lanes
        block, number = (self.k.size(self.k.variable(0, INT32, lanes=1).get(), below=count) for count in counts)
        with self.k.vector(self.lanes):
            (piece,) = self._pieces(block, [number])
            return self.lanes == 1 or (piece.source.is_whole_vector and (memory + piece.destination).is_whole_vector)

    def copy(self, block: Size, memory: Pointer, is_wanted: Size = 1) -> None:
        """`load` and `store`, as asynchronous copies. `is_wanted` is their predicate, so it costs no branch."""
        k, fill = self.k, self.matrix.fill
        for piece in self._pieces(block):
            # A copy can fill with nothing but zeros.
            is_copied, destination = piece.is_in_bounds if isinstance(fill, Value) else 1, memory + piece.destination
            conditions = (k.value(each, BOOL) for each in (piece.is_in_bounds, is_wanted * piece.is_own * is_copied))
            k.call(f"start_copy_{self._piece_bytes}", destination, piece.source, *conditions)
            if is_copied != 1:
                with k.when(is_wanted * piece.is_own * (1 - is_copied)), k.vector(self.lanes) as lane:
                    destination.raw[lane] = fill

    @property
    def _piece_bytes(self) -> int:
        return self.lanes * self.matrix.dtype.itemsize

    def _pieces(self, block: Size, numbers: Sequence[Size] = ()) -> Iterator[_Piece]:
        """Outside a vector, each is given by its first element."""
        k, matrix, tile = self.k, self.matrix, self.mma.tile
        count, lane = self.panel.lines * tile.depth // self.lanes, k.lane.size if k.lane and k.lanes > 1 else 0
        step_lanes = self.lanes if matrix.is_along_depth else 1
        for number in numbers or [first + self.item for first in range(0, count, tile.items)]:
            line, has_line, step, destination = self._route(number, lane)
            step += block * (tile.depth // step_lanes)
            steps = self._element(unflatten(step, in_vectors(matrix.steps, step_lanes)), matrix.steps, step_lanes, lane)
            source, is_in_bounds = matrix.locate(line, steps)
            is_in_bounds *= has_line * less(step * step_lanes, self.stop)
            yield _Piece(source, is_in_bounds, destination, less(number, count))

    def _route_of(self, number: Size, lane: Size) -> tuple[Index, Size, Size, Size]:
        """A piece's line, whether that exists, its step in the block in vectors, and its place in local memory."""
        matrix = self.matrix
        if matrix.is_along_depth:
            line_lanes, depth = 1, self.mma.tile.depth // self.lanes
            line, step = number // depth, number % depth
            destination = self.panel.offset(line, step * self.lanes + lane)
        else:
            line_lanes, height = self.lanes, self.panel.lines // self.lanes
            line, step = number % height, number // height
            destination = self.panel.offset(line * self.lanes + lane, step)
        lines, line = in_vectors(matrix.lines, line_lanes), self.first_line // line_lanes + line
        # Lines past the end are not read. Repeating the last one would have every group queue for one cache line.
        has_line = 1 if product(lines) % (self.panel.lines // line_lanes) == 0 else less(line, product(lines))
        # A plain matrix needs no promise, and its pieces then share one address.
        line = self.k.let(line, below=product(lines)) if len(lines) > 1 else line
        return self._element(unflatten(line, lines), matrix.lines, line_lanes, lane), has_line, step, destination

    def _element(self, vector: Index, shape: Shape, lanes: int, lane: Size) -> Index:
        if lanes == 1:
            return vector
        return (*vector[:-1], vector[-1] * lanes) if lane == 0 else with_lane(self.k, vector, shape)


class _Ring:
    """The stages of local memory. An operand gets there by asynchronous copies if it can, or else through registers."""

    def __init__(
        self, k: KernelBuilder, mma: Mma, memory: Pointer, stagers: list[Stager], blocks: tuple[Size, Size]
    ) -> None:
        self._k, self._mma, self._memory, self._stagers = k, mma, memory, stagers
        self._first, self._count = blocks
        self._copied = [side for side in (0, 1) if stagers[side].can_copy(self.stage(0)[side])]

    def stage(self, number: Size) -> Stage:
        mma = self._mma
        start = (self._memory + number * (mma.left.elements + mma.right.elements)).as_type(mma.operand)
        return start, start + mma.left.elements

    def iterations(self, count: Size) -> Iterator[tuple[Size, Stage, Stage]]:
        """Each with its stage and the next. They are counted round, since a remainder would delay every load."""
        k, stages = self._k, self._mma.tile.stages
        number = k.variable(0, INT32, lanes=1)
        for iteration in k.loop(count, unroll=1):
            current = number.get()
            following = where(current.equals(stages - 1), 0, current + 1)
            number.set(following)
            yield iteration, self.stage(k.size(current, below=stages)), self.stage(k.size(following, below=stages))

    def start_copies(self, iteration: Size, stage: Stage) -> None:
        """None past the last block, where even filling with zeros would take the bandwidth of local memory."""
        block, is_wanted = self._first + self._k.let(iteration, below=self._count), less(iteration, self._count)
        for side in self._copied:
            self._stagers[side].copy(block, stage[side], is_wanted)
        if self._copied:
            self._k.call("close_copies")

    def load(self, iteration: Size) -> dict[int, list[tuple[_Piece, Value]]]:
        return {side: self._stagers[side].load(self._first + iteration) for side in (0, 1) if side not in self._copied}

    def store(self, loaded: dict[int, list[tuple[_Piece, Value]]], stage: Stage) -> None:
        for side, pieces in loaded.items():
            self._stagers[side].store(pieces, stage[side])

    def wait(self, in_flight: int = 0) -> None:
        """For the whole group's stores, and for the copies of all blocks but the latest few."""
        if self._copied:
            self._k.call("await_copies", self._k.value(in_flight, INT32))
        self._k.barrier()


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
    stagers = [
        (x.decoder.stager if x.decoder else Stager)(k, item, mma, x, panel, first, stop)
        for x, panel, first in zip(operands, panels, corner, strict=True)
    ]
    ring = _Ring(k, mma, memory.as_type(mma.operand), stagers, blocks)
    if tile.stages == 1:
        for iteration in k.loop(count, unroll=1):
            ring.start_copies(iteration, ring.stage(0))
            ring.store(ring.load(iteration), ring.stage(0))
            ring.wait()
            mma.multiply(k, item, *ring.stage(0))
            k.barrier()
        return
    for iteration in k.loop(tile.stages):
        ring.start_copies(iteration, ring.stage(iteration))
    ring.store(ring.load(0), ring.stage(0))
    ring.wait(in_flight=tile.stages - 1)
    if isinstance(mma, NvidiaMma) and mma.loads_ahead:
        _multiply_ahead(k, item, mma, ring, count)
    else:
        for iteration, stage, following in ring.iterations(count):
            loaded = ring.load(iteration + 1)
            mma.multiply(k, item, *stage)
            ring.store(loaded, following)
            ring.wait(in_flight=tile.stages - 2)
            ring.start_copies(iteration + tile.stages, stage)
    ring.wait()


def _multiply_ahead(k: KernelBuilder, item: Size, mma: NvidiaMma, ring: _Ring, count: Size) -> None:
    """Fragments are loaded a step ahead, so the matrix unit has work while the group waits for the next block.

    By then all of this block is in registers, and so its stage can be filled again at once.
    """
    depth, stages = mma.tile.depth, mma.tile.stages
    ahead = [k.variable(each) for each in mma.fragments(k, item, *ring.stage(0), 0)]
    for iteration, stage, following in ring.iterations(count):
        loaded = ring.load(iteration + 1)
        for step in range(0, depth, mma.min_depth):
            fragments, is_last = [each.get() for each in ahead], step + mma.min_depth == depth
            if is_last:
                ring.store(loaded, following)
                ring.wait(in_flight=stages - 2)
            coming = mma.fragments(k, item, *(following if is_last else stage), (step + mma.min_depth) % depth)
            for variable, value in zip(ahead, coming, strict=True):
                variable.set(value)
            if is_last:
                ring.start_copies(iteration + stages, stage)
            mma.add(k, fragments)


def prefetch_panel(
    k: KernelBuilder,
    item: Size,
    tile: GroupTile,
    weights: Matrix,
    first_column: Size,
    steps: tuple[Size, Size],
    share: tuple[Size, Size],
) -> None:
    """Have L2 fetch all of a tile's weights at once. Of the groups that need them, this one takes its `share`.

    With few rows, the blocks in the pipelines are too few bytes to hide the latency of the device's memory.
    """
    if not weights.is_along_depth or weights.decoder:
        return
    (number, groups), pitch = share, LINE_BYTES // weights.dtype.itemsize
    stop, lines = minimum(steps[1], product(weights.steps)), tile.columns * ceil_divide(steps[1] - steps[0], pitch)
    for iteration in k.loop(ceil_divide(lines, tile.items * maximum(groups, 1)), unroll=1):
        position = (iteration * groups + number) * tile.items + item
        column, step = first_column + position % tile.columns, steps[0] + position // tile.columns * pitch
        with k.when(less(column, product(weights.lines)) * less(step, stop)):
            weights.locate(unflatten(column, weights.lines), unflatten(step, weights.steps))[0].prefetch(0, level=2)
