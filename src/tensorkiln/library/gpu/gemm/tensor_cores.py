"""The MMAs of NVIDIA's tensor cores, by `mma.sync`. A subgroup is a warp.

Counted in bytes, every type has the same fragments: an instruction takes 16 rows, 8 columns and 32 bytes of depth.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import ClassVar

from tensorkiln.dtypes import FLOAT32, INT8, UINT32
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Pointer, Type, Value, shuffle
from tensorkiln.library.gpu.gemm.mma import Fragment, Mma, Panel, concatenate
from tensorkiln.sizes import Size
from tensorkiln.sizes.polynomial import memoized

#: How many chunks of 16 bytes span the banks of local memory once.
_CHUNKS_ACROSS_BANKS = 8
_HALVES = (0, 1), (2, 3)
#: The bits of an fp32 that TF32 lacks.
_DROPPED_BITS = 13


class NvidiaMma(Mma):
    """For fp16, bf16 and int8. Blocks lie as they do in global memory, if they can be transposed as they are read."""

    subgroup_size, min_shape, column_multiple, step_bytes = 32, (16, 16), 32, 32
    #: Whether there are registers to spare for the fragments of the next step.
    loads_ahead: ClassVar[bool] = True
    #: How many neighbouring columns a work-item holds.
    _run = 2
    #: Whether, of each 16 columns, one instruction takes the even ones and another the odd ones.
    _is_interleaved = False

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        is_transposed, chunk = self._is_transposed(is_along_depth), MAX_ACCESS_BYTES // self.operand.itemsize
        chunks = (lines if is_transposed else self.tile.depth) // chunk
        # One access takes a chunk from each of eight rows, or, to transpose fp32, two from each of four.
        taken = 2 if is_transposed and self.operand is FLOAT32 else 1
        period = math.gcd(chunks, _CHUNKS_ACROSS_BANKS)

        def offset(line: Size, step: Size) -> Size:
            row, column = (step, line) if is_transposed else (line, step)
            # A swizzle, so that the chunks of an access lie in different banks. A rotation would do that too, but it
            # parts the halves of a 32-byte sector, which an asynchronous copy then fetches twice.
            key = row % (_CHUNKS_ACROSS_BANKS // taken) * taken // (_CHUNKS_ACROSS_BANKS // period)
            swizzled = _xor(column // chunk, key, below=period)
            return (row * chunks + swizzled) * chunk + column % chunk

        return Panel(lines, lines * self.tile.depth, offset)

    def arrange_runs(self, lanes: int) -> bool:
        """An instruction gives a work-item 2 columns in 8. So columns are permuted on their way to local memory."""
        if self.subgroup_tile[1] % (4 * lanes) or lanes < 2:
            return False
        if self._is_transposed(self.are_along_depth[1]):
            # A copy keeps its columns together. But fp32 is transposed by plain loads, and those can take two at once.
            if self.operand is FLOAT32 and lanes == 4:
                self._run, self._is_interleaved = lanes, True
            return self._is_interleaved
        self._run, plain = lanes, self.right.offset

        def offset(line: Size, step: Size) -> Size:
            owner, pair = line // lanes % 4, line % lanes // 2
            return plain(line // (4 * lanes) * 4 * lanes + pair * 8 + owner * 2 + line % 2, step)

        self.right = self.right._replace(offset=offset)
        return True

    def line_to_store(self, number: Size) -> Size:
        span = 4 * self._run
        return number // span * span + number % 8 // 2 * self._run + number % span // 8 * 2 + number % 2

    def complete_runs(self) -> None:
        for first in range(0, len(self.cells), 4) if self._is_interleaved else ():
            for left, right in zip(self.cells[first : first + 2], self.cells[first + 2 : first + 4], strict=True):
                even, odd = left.sums.get(), right.sums.get()
                left.sums.set(shuffle(even, odd, (0, 2)))
                right.sums.set(shuffle(even, odd, (1, 3)))

    def start(self, k: KernelBuilder, item: Size) -> None:
        (top, left), span = self.corner(item), 4 * self._run
        top, left = top + item % 32 // 4, left + item % 4 * self._run
        self.cells = [
            Fragment(top + row + half, left + first + column, k.variable(0, self.dtype, lanes=2))
            for row in range(0, self.subgroup_tile[0], 16)
            for first in range(0, self.subgroup_tile[1], span)
            for column in range(0, self._run, 2)
            for half in (0, 8)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        steps = range(0, self.tile.depth, self.min_depth)
        self.add_steps(k, (self.fragments(k, item, left, right, step) for step in steps))

    def fragments(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer, step: int) -> list[Value]:
        """The registers for `min_depth` steps from this one: those of each 16 rows, then those of each 16 columns."""
        return [*self.fragments_of(k, item, 0, left, step), *self.fragments_of(k, item, 1, right, step)]

    def fragments_of(self, k: KernelBuilder, item: Size, side: int, memory: Pointer, step: int) -> list[Value]:
        """Those of one operand. Side 0 is the left."""
        panel = self.panel(self.tile[side], self.are_along_depth[side])
        start, chunk = self.corner(item)[side], self.min_depth // 2

        def load(first: int) -> Value:
            def quarter(number: Size, line: Size, steps: Size) -> Pointer:
                """A fragment is four matrices of 8 lines and 16 bytes, a register for each."""
                is_lower, is_late = (number // 2, number % 2) if side else (number % 2, number // 2)
                return memory + panel.offset(start + first + is_lower * 8 + line, step + is_late * chunk + steps)

            if not self._is_transposed(self.are_along_depth[side]):
                return k.call("load_matrices", quarter(item // 8 % 4, item % 8, 0), result=Type(UINT32, 4))
            if side and self._is_interleaved:
                early, late = (quarter(number, item % 32 // 4 * 2, item % 4).raw.load(0, 2) for number in range(2))
                return shuffle(early, late, (0, 2, 1, 3))
            if self.operand is FLOAT32:
                return concatenate([quarter(number, item % 32 // 4, item % 4).raw.load(0, 1) for number in range(4)])
            return k.call("load_transposed", quarter(item // 8 % 4, 0, item % 8), result=Type(UINT32, 4))

        return [load(first) for first in range(0, self.subgroup_tile[side], 16)]

    def add(self, k: KernelBuilder, fragments: list[Value]) -> None:
        """In serpentine order, so that each instruction shares an operand with the one before."""
        down, across = self._operands(fragments)
        for column, b in enumerate(across):
            for row in reversed(range(len(down))) if column % 2 else range(len(down)):
                sums = self._sums(number := row * len(across) + column)
                self._set_sums(number, k.call(f"mma_{self.operand}", down[row], b, sums, result=sums.type))

    def add_steps(self, k: KernelBuilder, steps: Iterable[list[Value]]) -> None:
        """`add`, for the fragments of each step of one K block."""
        for fragments in steps:
            self.add(k, fragments)

    def _operands(self, fragments: list[Value]) -> tuple[list[Value], list[Value]]:
        """Those of an instruction: for each 16 rows, and for each 8 columns."""
        count = self.subgroup_tile[0] // 16
        return fragments[:count], [shuffle(pair, pair, half) for pair in fragments[count:] for half in _HALVES]

    def _sums(self, number: int) -> Value:
        return concatenate([cell.sums.get() for cell in self.cells[2 * number : 2 * number + 2]])

    def _set_sums(self, number: int, sums: Value) -> None:
        for cell, half in zip(self.cells[2 * number : 2 * number + 2], _HALVES, strict=True):
            cell.sums.set(shuffle(sums, sums, half))

    def _is_transposed(self, is_along_depth: bool) -> bool:
        """Whether a block's lines are neighbours in local memory. No load can transpose bytes."""
        return not is_along_depth and self.operand is not INT8


class Tf32Mma(NvidiaMma):
    """3xTF32: fp32 as three TF32 products of high and low parts, at the accuracy of fp32.

    Ootomo and Yokota, "Recovering single precision accuracy from Tensor Cores while surpassing the FP32 theoretical
    peak performance", 2022.
    """

    # The low part of an infinity is NaN.
    needs_finite_operands, loads_ahead = True, False
    #: So many chains of instructions, in which each waits for the one before, take turns.
    interleaved = 1

    def add_steps(self, k: KernelBuilder, steps: Iterable[list[Value]]) -> None:
        """A tensor core rounds its sums towards zero, and that bias would pile up. So it sums only one K block."""
        pairs = [itertools.product(*self._operands(fragments)) for fragments in steps]
        chains = list(enumerate(zip(*pairs, strict=True)))
        for first in range(0, len(chains), self.interleaved):
            products = {number: _three_products(own) for number, own in chains[first : first + self.interleaved]}
            terms = dict.fromkeys(products, k.constant(0, FLOAT32, 4))
            for operands in zip(*products.values(), strict=True):
                for number, (a, b) in zip(products, operands, strict=True):
                    terms[number] = k.call("mma_tf32", a, b, terms[number], result=terms[number].type)
            for number, own in terms.items():
                self._set_sums(number, self._sums(number) + own)


def _three_products(pairs: Iterable[tuple[Value, Value]]) -> list[tuple[Value, Value]]:
    """The small terms go first, while the sum's last bit is small too."""
    parts = [(*_split(a), *_split(b)) for a, b in pairs]
    corrections = [pair for a, a_low, b, b_low in parts for pair in ((a, b_low), (a_low, b))]
    return [*corrections, *((a, b) for a, _, b, _ in parts)]


@memoized
def _xor(a: Size, b: Size, below: int) -> Size:
    """For a `b` that is below that power of two."""
    bits = (1 << bit for bit in range(below.bit_length() - 1))
    return a // below * below + sum((a // bit + b // bit) % 2 * bit for bit in bits)


def _split(bits: Value) -> tuple[Value, Value]:
    """The nearest TF32 and the rest, of which the tensor core ignores at most the last bit."""
    high = (bits + (1 << _DROPPED_BITS - 1)) & (1 << 32) - (1 << _DROPPED_BITS)
    return high, (bits.bitcast(FLOAT32) - high.bitcast(FLOAT32)).bitcast(UINT32)
