"""The K loop around a microkernel's steps, as a function that every GEMM of a model shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tensorkiln.dtypes import INT64, UINT8, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer
from tensorkiln.library.cpu.gemm.microkernels.protocol import CACHE_LINE, MULTIPLY_ADD, Accumulators, RegisterTile
from tensorkiln.sizes import Size, equals, less, minimum, round_up
from tensorkiln.targets import Target

#: The K loop is unrolled until one iteration reads about this much of a panel, so that its overhead is small.
_UNROLL_BYTES = 256

#: What to do with the results so far, if anything. Going on from them gives the same sums however the depth is cut.
#: Blocked summation, which adds them at the end, has less rounding error. It is for plain FMAs only.
GO_ON, ADD_AT_THE_END = 1, 2


@cache
def microkernel(target: Target, tile: RegisterTile, panel_dtype: DType, streams: int = 1) -> Function:
    """Multiply up to `tile.rows` rows by a K block of a panel, whose words are of that type.

    rows           how many rows there are
    indirection    for each of `taps` taps, `tile.rows` addresses, from each of which `depth` words are read
    skip           how many words to skip at each of those addresses
    panel          `taps * depth` steps of `tile.columns` words
    results        `rows` rows of `tile.columns` sums, with which it does as `accumulates` says
    prefetch_from  memory to prefetch into L2 meanwhile, `prefetch_step` bytes of it for each step

    With several `streams` it reads the panel at as many places at once, and leaves prefetching to the hardware.
    """
    family = tile.microkernel
    k = Builder(target, f"{family.name}_{tile.rows}x{tile.columns}_{panel_dtype}" + "_in_streams" * (streams > 1))
    rows, taps, skip, depth, accumulates, prefetch_step = (k.size(k.parameter()) for _ in range(6))
    dtypes = (INT64, panel_dtype, tile.dtype, UINT8)
    indirection, panel, results, prefetch_from = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in dtypes)
    step_bytes = tile.columns * panel_dtype.itemsize

    def multiply(subtile: RegisterTile, bytes_per_prefetch: int) -> None:
        is_unrolled = subtile.rows in (1, tile.rows) and family.unrolls(target)
        unroll = streams if streams > 1 else _unroll_factor(step_bytes) if is_unrolled else 1
        length = unroll * family.span
        prefetches = -(-length * step_bytes // bytes_per_prefetch) if streams == 1 else 0
        sums = family.zeros(k, subtile)
        with k.when(equals(accumulates, GO_ON)):
            family.load(k, subtile, sums, results, tile.columns)
        for tap in k.loop(taps):
            # The rows that only fill up the height repeat the last.
            real = subtile.rows - family.row_multiple
            slots = [row if row <= real else minimum(row, rows - 1) for row in range(subtile.rows)]
            left = [k.pointer(indirection[tap * tile.rows + slot], tile.word_of(tile.left)) + skip for slot in slots]
            right, upcoming = panel + tap * depth * tile.columns, prefetch_from + tap * depth * prefetch_step
            *left, right, upcoming = map(_rebased, (*left, right, upcoming))

            for iteration in k.loop(depth // length):
                for number in range(prefetches):
                    upcoming.prefetch(iteration * length * prefetch_step + number * CACHE_LINE, level=2)
                for offset in range(unroll):
                    at = iteration * length + offset if streams == 1 else offset * (depth // streams) + iteration
                    take_steps(k, subtile, sums, left, right, at, family.span)
            for at in k.loop(depth, start=depth // length * length) if length > 1 and not family.packs_rows else ():
                take_steps(k, subtile, sums, left, right, at, 1)
        if family is MULTIPLY_ADD:
            with k.when(equals(accumulates, ADD_AT_THE_END)):
                for row, vector in subtile.cells():
                    earlier = results.load(row * tile.columns + vector * tile.lanes, tile.lanes)
                    sums[row][vector].set(sums[row][vector].get() + earlier)
        family.store(k, subtile, sums, results, tile.columns)

    # A tile with no other beside it has the whole next K block to prefetch. One of several has half of it at most.
    height = round_up(rows, family.row_multiple)
    if streams == 1:
        with k.when(equals(height, tile.rows) * less(prefetch_step, step_bytes)), k.confined():
            multiply(tile, 2 * CACHE_LINE)
            k.leave()
    for each in each_height(k, height, tile.rows, family.row_multiple):
        multiply(replace(tile, rows=each), CACHE_LINE)
    return k.function


def take_steps(
    k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, at: Size, steps: int
) -> None:
    tile.microkernel.accumulate(k, tile, sums, [row + at for row in rows], panel + at * tile.columns, steps)


def each_height(k: Builder, rows: Size, max_rows: int, multiple: int = 1) -> Iterator[int]:
    """Build a version of a microkernel for each number of rows, and return from the one that `rows` selects."""
    for height in range(max_rows, 0, -multiple):
        with k.when(k.value(rows).equals(height)), k.confined():
            yield height
            k.leave()


def _unroll_factor(step_bytes: int) -> int:
    """A power of two, so that an iteration reads whole cache lines."""
    return max(1, _UNROLL_BYTES >> (step_bytes.bit_length() - 1))


def _rebased(pointer: Pointer) -> Pointer:
    """The same pointer with its offset added in, so that a loop starts from one register."""
    return pointer.as_type(pointer.dtype)
