"""The MMAs of AMD's RDNA 3 and RDNA 4, by WMMA (wave matrix multiply-accumulate). A subgroup is a wave of 32.

An instruction gives each work-item eight rows of one column. So the operands are exchanged, which transposes that into
eight neighbouring columns of one row.
"""

from __future__ import annotations

import itertools
from typing import ClassVar

from tensorkiln.kernel import KernelBuilder, Pointer, Value, shuffle
from tensorkiln.library.gpu.gemm.mma import Fragment, Mma, Panel, concatenate, words_at
from tensorkiln.sizes import Size
from tensorkiln.targets.gpus import MatrixUnit


class Rdna4Mma(Mma):
    """On 16 rows, 16 columns and 32 bytes of depth. Each half of a wave holds half the depth of every line."""

    subgroup_size, min_shape, step_bytes = 32, (16, 16), 32
    _unit: ClassVar[MatrixUnit] = "wmma12"

    def arrange_runs(self, lanes: int) -> bool:
        return lanes in (4, 8)

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self.corner(item)
        top, left = top + item % 16, left + item // 16 % 2 * 8
        self.cells = [
            Fragment(top + row, left + column + half, k.variable(0, self.dtype, lanes=4))
            for row in range(0, self.subgroup_tile[0], 16)
            for column in range(0, self.subgroup_tile[1], 16)
            for half in (0, 4)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (top, start), (rows, columns) = self.corner(item), self.subgroup_tile
        top, start = top + item % 16, start + self._column_of(item % 16)
        for block in k.loop(self.tile.depth // self.min_depth):
            step = block * self.min_depth
            down = [self._operand(item, left, self.left, top + row, step) for row in range(0, rows, 16)]
            across = [self._operand(item, right, self.right, start + first, step) for first in range(0, columns, 16)]
            for number, (a, b) in enumerate(itertools.product(down, across)):
                halves = [cell.sums for cell in self.cells[2 * number : 2 * number + 2]]
                sums = concatenate([half.get() for half in halves])
                sums = k.call(f"{self._unit}_{self.operand}", b, a, sums, result=sums.type)
                for half, first in zip(halves, (0, 4), strict=True):
                    half.set(shuffle(sums, sums, range(first, first + 4)))

    def _operand(self, item: Size, memory: Pointer, panel: Panel, line: Size, step: Size) -> Value:
        return words_at(memory + panel.offset(line, step + item // 16 % 2 * (self.min_depth // 2)), 4)

    def _column_of(self, lane: Size) -> Size:
        """Which of 16 a lane loads."""
        return lane


class Rdna3Mma(Rdna4Mma):
    """Both halves of a wave hold the whole depth."""

    _unit = "wmma11"

    def _operand(self, item: Size, memory: Pointer, panel: Panel, line: Size, step: Size) -> Value:
        return words_at(memory + panel.offset(line, step), 8)

    def _column_of(self, lane: Size) -> Size:
        """The first half of a wave gets the sums of the even lanes' lines, so those lanes load the first eight."""
        return lane % 2 * 8 + lane // 2
