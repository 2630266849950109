"""The MMA of Intel's XMX engines, by the extension `cl_intel_subgroup_matrix_multiply_accumulate`."""

from __future__ import annotations

import itertools

from tensorkiln.dtypes import INT16, INT32
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value
from tensorkiln.library.gpu.gemm.mma import Fragment, Mma, concatenate, words_at
from tensorkiln.sizes import Size


class IntelMma(Mma):
    """DPAS on 8 rows, 32 bytes of depth, and a column for each work-item. Each holds a piece of every left row."""

    subgroup_size, min_shape, step_bytes = 8, (8, 8), 32

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self.corner(item)
        self.cells = [
            Fragment(top + first + row, left + column + item % self.subgroup_size, k.variable(0, self.dtype, lanes=1))
            for first in range(0, self.subgroup_tile[0], 8)
            for column in range(0, self.subgroup_tile[1], self.subgroup_size)
            for row in range(8)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (top, start), member = self.corner(item), item % self.subgroup_size
        instruction = f"dpas{self.subgroup_size}_{self.operand}"

        def piece(row: Size, step: Size) -> Value:
            own = step + member * (self.min_depth // self.subgroup_size)
            return words_at(left + self.left.offset(row, own), 1, INT32 if self.subgroup_size == 8 else INT16)

        for block in k.loop(self.tile.depth // self.min_depth):
            step = block * self.min_depth
            down = [
                concatenate([piece(top + first + row, step) for row in range(8)])
                for first in range(0, self.subgroup_tile[0], 8)
            ]
            across = [
                words_at(right + self.right.offset(start + first + member, step), 8)
                for first in range(0, self.subgroup_tile[1], self.subgroup_size)
            ]
            for number, (a, b) in enumerate(itertools.product(down, across)):
                rows = [cell.sums for cell in self.cells[8 * number : 8 * number + 8]]
                sums = k.call(instruction, a, b, concatenate([row.get() for row in rows]), result=Type(self.dtype, 8))
                for lane, row in enumerate(rows):
                    row.set(sums.lane(lane))


class IntelMma16(IntelMma):
    subgroup_size, min_shape = 16, (8, 16)
