"""Reading along one axis while writing along another, without gathers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Value, transpose
from tensorkiln.library.cpu.partition import blocks
from tensorkiln.sizes import Size, bounds
from tensorkiln.targets import Target


def copy_transposed(
    k: KernelBuilder,
    rows: Size,
    columns: Size,
    load: Callable[[Size, Size], Value],
    store: Callable[[Size, Size, Value], None],
) -> None:
    """`store(row, column, load(row, column))` for 32-bit elements: loads run along a row, and stores down a column."""
    side = k.width
    square = k.scratch(FLOAT32, side * side)
    for down in blocks(k, rows, side):
        for across in blocks(k, columns, side):
            dtype = FLOAT32
            for row in k.loop(down.count):
                with k.vector(active=across.count) as lane:
                    value = load(k.let(down.start + row, below=rows), k.let(across.start + lane, below=columns))
                    square.store(row * side, value.splat(side).bitcast(FLOAT32))
                    dtype = value.dtype
            k.call(_transpose_square(k.target), square)
            for column in k.loop(across.count):
                for lane in k.vectors(down.count, lanes=k.lanes_for(bounds(rows)[1])):
                    value = square.load(column * side, k.lanes).bitcast(dtype)
                    store(k.let(down.start + lane, below=rows), k.let(across.start + column, below=columns), value)


@cache
def _transpose_square(target: Target) -> Function:
    k = Builder(target, "transpose_square")
    square = k.pointer(k.parameter(ADDRESS), FLOAT32)
    for row, value in enumerate(transpose([square.load(row * k.width, k.width) for row in range(k.width)])):
        square.store(row * k.width, value)
    return k.function
