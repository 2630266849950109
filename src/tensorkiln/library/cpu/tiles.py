"""The register tile that every product is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from tensorkiln.dtypes import INT64, UINT8, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, Variable
from tensorkiln.library.cpu.dots import MULTIPLY_ADD, Dot
from tensorkiln.sizes import Size, equals, guess, less, round_up
from tensorkiln.targets import Target

CACHE_LINE = 64
#: One turn of the innermost loop takes about this much of a panel, so that its overhead is small on any target.
_TURN_BYTES = 256

Sums = list[list[Variable]]


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators. Each step broadcasts one element for each row, and loads each vector once."""

    dtype: DType
    lanes: int
    rows: int
    vectors: int
    dot: Dot = MULTIPLY_ADD

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cells(self) -> Iterator[tuple[int, int]]:
        return ((row, vector) for row in range(self.rows) for vector in range(self.vectors))

    def zeros(self, k: Builder) -> Sums:
        return [[k.variable(0, self.dtype, lanes=self.lanes) for _ in range(self.vectors)] for _ in range(self.rows)]

    def step(self, sums: Sums, load_left: Callable[[int], Value], load_right: Callable[[int], Value]) -> None:
        """Add one outer product. The loaders hide the layout, so matmul, conv and attention share this."""
        right = [load_right(vector) for vector in range(self.vectors)]
        for row, row_sums in enumerate(sums):
            left = load_left(row).splat(self.lanes)
            for total, vector in zip(row_sums, right, strict=True):
                total.set(self.dot.add(left, vector, total.get()))


def choose_tile(target: Target, dtype: DType, columns: Size, dot: Dot = MULTIPLY_ADD) -> Tile:
    """The tile that wastes least on a result of this width."""
    # Rows, vectors, and the share of peak speed that their ratio of loads to arithmetic allows.
    # Each row takes a general register for its address, which is why narrow tiles are no taller.
    if target.vector_registers >= 32:
        shapes = [(6, 4, 1.0), (8, 3, 0.99), (8, 2, 0.92), (8, 1, 0.65)]
    elif target.has_fma:
        shapes = [(4, 3, 1.0), (6, 2, 0.98), (8, 1, 0.65)]
    else:  # Each product needs a register on its way to the sum.
        shapes = [(6, 2, 1.0), (4, 3, 0.99), (8, 1, 0.65)]
    shapes = [shape for shape in shapes if (shape[0] + dot.spares) * shape[1] + dot.spares < target.vector_registers]
    lanes, likely = target.vector_bytes // dtype.itemsize, max(guess(columns), 1)
    rows, vectors, _ = max(shapes, key=lambda shape: shape[2] / guess(round_up(likely, shape[1] * lanes)))
    return Tile(dtype, lanes, rows, vectors, dot)


@cache
def tile_routine(target: Target, tile: Tile, panel_dtype: DType, streams: int = 1) -> Function:
    """Multiply up to `tile.rows` rows by a stretch of a panel. One copy of it serves every product of a model.

    rows      how many rows there are
    table     for each of `taps` taps, `tile.rows` addresses, from each of which `depth` elements are read
    skip      how many elements to skip at each of those addresses
    panel     `taps * depth` rows of `tile.columns` elements
    results   `rows` rows of `tile.columns` sums, which are added to if `resumes` is not zero
    ahead     memory to bring into the second-level cache meanwhile, `pace` bytes of it for each step

    With several `streams` it walks as many parts of the depth side by side, and leaves the fetching to the hardware.
    """
    k = Builder(target, f"{tile.dot.name}_{tile.rows}x{tile.columns}_{panel_dtype}" + "_in_streams" * (streams > 1))
    rows, taps, skip, depth, resumes, pace = (k.size(k.parameter()) for _ in range(6))
    dtypes = (INT64, panel_dtype, tile.dtype, UINT8)
    table, panel, results, ahead = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in dtypes)

    step_bytes = tile.columns * panel_dtype.itemsize

    def multiply(part: Tile, bytes_per_prefetch: int) -> None:
        sums = part.zeros(k)
        with k.when(resumes):
            for row, vector in part.cells():
                sums[row][vector].set(results.load(row * tile.columns + vector * tile.lanes, tile.lanes))
        for tap in k.loop(taps):
            sources = [k.pointer(table[tap * tile.rows + row], tile.dtype) + skip for row in range(part.rows)]
            weights, upcoming = panel + tap * depth * tile.columns, ahead + tap * depth * pace
            accumulate(part, sums, sources, weights, upcoming, bytes_per_prefetch)
        for row, vector in part.cells():
            results.store(row * tile.columns + vector * tile.lanes, sums[row][vector].get())

    def accumulate(
        part: Tile, sums: Sums, sources: list[Pointer], weights: Pointer, upcoming: Pointer, bytes_per_prefetch: int
    ) -> None:
        sources, (weights, upcoming) = [_settled(p) for p in sources], map(_settled, (weights, upcoming))
        # LLVM regroups the additions of unrolled integer steps, and then runs out of registers.
        unroll = _steps_in_a_turn(step_bytes) if part.rows in (1, tile.rows) and not tile.dot.spares else 1
        unroll = streams if streams > 1 else unroll
        prefetches = -(-unroll * step_bytes // bytes_per_prefetch)

        def step(at: Size) -> None:
            row_of_panel = weights + at * tile.columns
            part.step(sums, lambda row: sources[row][at], lambda v: row_of_panel.load(v * tile.lanes, tile.lanes))

        for turn in k.loop(depth // unroll):
            for number in range(prefetches if streams == 1 else 0):
                upcoming.prefetch(turn * unroll * pace + number * (unroll * pace // prefetches), level=2)
            for offset in range(unroll):
                step(turn * unroll + offset if streams == 1 else offset * (depth // streams) + turn)
        for at in k.loop(depth, start=depth // unroll * unroll) if unroll > 1 else ():
            step(at)

    # A tile with no other beside it has the whole next stretch to fetch. One of several has half of it at most.
    if streams == 1:
        with k.when(equals(rows, tile.rows) * less(pace, step_bytes)), k.confined():
            multiply(tile, 2 * CACHE_LINE)
            k.leave()
    for height in range(tile.rows, 0, -1):
        with k.when(equals(rows, height)), k.confined():
            multiply(replace(tile, rows=height), CACHE_LINE)
            k.leave()
    return k.function


def _steps_in_a_turn(step_bytes: int) -> int:
    """A power of two, so that a turn takes whole lines of the cache."""
    return max(1, _TURN_BYTES >> (step_bytes.bit_length() - 1))


def _settled(pointer: Pointer) -> Pointer:
    """The same pointer with its offset added in, so that a loop starts from one register."""
    return pointer.as_type(pointer.dtype)
