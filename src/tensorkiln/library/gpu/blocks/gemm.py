"""Block weights as the right operand of the tiled GEMM: each K block is dequantised on its way to local memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Pointer, Value
from tensorkiln.library.gpu.blocks.layout import UNIT
from tensorkiln.library.gpu.blocks.units import Group, Registers, Segment, in_own_segment, select
from tensorkiln.library.gpu.gemm.mma import Mma, Panel, concatenate
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma
from tensorkiln.library.gpu.partition import can_prefetch, gpu_of
from tensorkiln.sizes import Index, Size, less, minimum, substitute

#: By so many units do prefetches run ahead. The loads run ahead by one K block, which hides only a cache's latency.
_AHEAD = 8


def right_matrix(segments: Sequence[Segment], dtype: DType) -> Matrix:
    outputs, depth = sum(each.layout.rows for each in segments), segments[0].layout.units * UNIT
    return Matrix((outputs,), (depth,), lambda *_: (segments[0].memory, 1), dtype, True, decoder=_Decoder(segments))


class _Decoder(NamedTuple):
    segments: Sequence[Segment]

    @property
    def stager(self) -> Callable[..., _Dequantizer]:
        return partial(_Dequantizer, self.segments)

    def element(self, k: KernelBuilder, line: Index, step: Index) -> Value:
        """Only for the rare sum that 3xTF32 computes again."""
        weights = [k.variable(0, FLOAT32, lanes=1) for _ in range(k.lanes)]
        for lane, weight in enumerate(weights):
            output = substitute(k.indices.expand(line[0]), {k.lane: lane}) if k.lane else line[0]
            with k.vector(1):
                for segment, row in in_own_segment(k, self.segments, output):
                    weight.set(segment.weight(row, step[0]))
        return concatenate([weight.get() for weight in weights])


class _Piece(NamedTuple):
    """A unit of one line of a K block, or as much of a unit as a K block has."""

    line: Size
    step: Size
    is_own: Size


class _Dequantizer:
    """Takes the place of a `Stager`. Past the last line or unit it repeats those, which meet zeros or are dropped."""

    def __init__(
        self,
        segments: Sequence[Segment],
        k: KernelBuilder,
        item: Size,
        mma: Mma,
        matrix: Matrix,
        panel: Panel,
        first_line: Size,
        stop: Size,
    ) -> None:
        self._k, self._segments, self._tile, self._panel = k, segments, mma.tile, panel
        self._mma, self._first, self._outputs = mma, first_line, matrix.lines[0]
        self._length, self._lanes = min(mma.tile.depth, UNIT), MAX_ACCESS_BYTES // mma.operand.itemsize
        count = panel.lines * mma.tile.depth // self._length
        self._pieces = [
            _Piece(mma.line_to_store(number % panel.lines), number // panel.lines * self._length, less(number, count))
            for number in (first + item for first in range(0, count, mma.tile.items))
        ]

    def can_copy(self, memory: Pointer) -> bool:
        return False

    def load(self, block: Size) -> list[tuple[Size, Registers]]:
        k, units, loaded = self._k, self._segments[0].layout.units, []
        for piece in self._pieces:
            step = block * self._tile.depth + piece.step
            loaded.append((step, registers := Registers(k, self._segments)))
            with k.when(piece.is_own):
                for segment, row in in_own_segment(k, self._segments, self._output(piece)):
                    registers.load(segment, row, minimum(step // UNIT, units - 1))
                    if can_prefetch(gpu_of(k.target)):
                        segment.prefetch(row, step // UNIT + _AHEAD)
        return loaded

    def store(self, loaded: list[tuple[Size, Registers]], memory: Pointer) -> None:
        for piece, (step, registers) in zip(self._pieces, loaded, strict=True):
            with self._k.when(piece.is_own):
                for segment, _ in in_own_segment(self._k, self._segments, self._output(piece)):
                    if self._takes_pairs(segment):
                        self._store_pairs(piece, segment.groups(registers.words(segment)), memory)
                    else:
                        self._store_floats(piece, step % UNIT, segment.weights(registers.words(segment)), memory)

    def _store_pairs(self, piece: _Piece, groups: list[Group], memory: Pointer) -> None:
        quads = [quad for group in groups for quad in group.fp16_pairs()]
        for first in range(0, len(quads), 2):
            place = memory + self._panel.offset(piece.line, piece.step + 4 * first)
            place.as_type(UINT32).store(0, concatenate(quads[first : first + 2]))

    def _store_floats(self, piece: _Piece, start: Size, quads: list[Value], memory: Pointer) -> None:
        """Of a unit's weights, those from `start` on."""
        k, count, run = self._k, self._length // 4, self._lanes // 4
        own = [select(k.value(start // self._length, INT32), quads[number::count]) for number in range(count)]
        for first in range(0, count, run):
            with k.vector(self._lanes) as lane:
                place = self._panel.offset(piece.line, piece.step + 4 * first + lane)
                memory[place] = concatenate(own[first : first + run])

    def _takes_pairs(self, segment: Segment) -> bool:
        """Whether it can be dequantised in fp16, two weights at a time."""
        format = segment.layout.format
        is_native = isinstance(self._mma, NvidiaMma) and self._mma.operand is FLOAT16 and self._length == UNIT
        return is_native and bool(format.codes) and format.scale.dtype is FLOAT16

    def _output(self, piece: _Piece) -> Size:
        output = self._first + piece.line
        nearest = minimum(output, self._outputs - 1) if self._outputs % self._panel.lines else output
        return self._k.let(nearest, below=self._outputs)
