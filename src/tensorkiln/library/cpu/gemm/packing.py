"""Packing of a GEMM's right operand into panels: at compile time for weights, and into scratch memory otherwise."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, INT16
from tensorkiln.graph import Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value, shuffle
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile
from tensorkiln.library.cpu.partition import Chunk, clear, copy_transposed
from tensorkiln.library.plan import Accessor, innermost
from tensorkiln.sizes import Index, Size, ceil_divide, round_up


def pack_panels(matrices: Tensor, tile: RegisterTile) -> Tensor:
    """`[..., depth, columns]` as `[..., panels, steps, what a step reads]`."""
    *batch, depth, columns = matrices.shape
    word = tile.microkernel.word
    steps, panels = packed_steps(tile, ceil_divide(depth, word)), ceil_divide(columns, tile.columns)
    padded = pad_axis(pad_axis(matrices, -1, tile.columns), -2, packed_multiple(tile))
    words = ops.move_axis(ops.reshape(padded, (*batch, steps, word, panels, tile.columns)), -3, -1)
    return ops.reshape(ops.move_axis(words, -3, -4), (*batch, panels, steps, tile.columns * word))


def pad_axis(x: Tensor, axis: int, multiple: int) -> Tensor:
    """With zeros at the end of an axis, up to a multiple."""
    zeros = (0,) * x.rank
    return ops.pad(x, zeros, ops.with_axis(zeros, axis, -x.shape[axis] % multiple))


def packed_steps(tile: RegisterTile, steps: Size) -> Size:
    """With the steps of zeros that the microkernel needs at the end."""
    return round_up(steps, packed_multiple(tile) // tile.microkernel.word)


def packed_multiple(tile: RegisterTile) -> int:
    """The elements of a packed row are a multiple of this."""
    return tile.microkernel.word * (tile.microkernel.span if tile.microkernel.packs_rows else 1)


def store_words(panel: Pointer, places: Sequence[Value]) -> None:
    """Make words of vectors of 16-bit codes, one vector for each of a word's places along the depth."""
    lanes, joined = places[0].lanes, list(places)
    while len(joined) > 1:
        joined = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(joined[::2], joined[1::2], strict=True)]
    interleaved = [place * lanes + lane for lane in range(lanes) for place in range(len(places))]
    panel.raw.store(0, shuffle(joined[0], joined[0], interleaved).bitcast(panel.dtype.raw))


def pack_k_block(
    k: KernelBuilder, tile: RegisterTile, b: Accessor, batch: Index, columns: Chunk, steps: Chunk, capacity: Size
) -> Pointer:
    """Pack a K block of a panel of a run-time operand into scratch memory, which holds `capacity` steps."""
    is_of_words = b.dtype is INT16
    word = 1 if is_of_words else tile.microkernel.word
    depth = b.shape[-2] // 2 if is_of_words else b.shape[-2]
    start, length = steps.start * word, steps.count * word
    count = length if word == 1 else sizes.minimum(length, depth - start)
    packed = k.scratch(tile.dtype, capacity * word * tile.columns)

    def load(column: Size, step: Size) -> Value:
        at, column = k.let(start + step, below=depth), k.let(columns.start + column, below=b.shape[-1])
        return tile.words(b.pointer((*batch, 0, column)))[at] if is_of_words else b[*batch, at, column]

    def keep(column: Size, step: Size, value: Value) -> None:
        packed[step * tile.columns + column] = value

    # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
    with k.when(sizes.less(columns.count, tile.columns) + sizes.less(count, length)):
        clear(k, packed, length * tile.columns, tile.lanes)
    if innermost(b.order, b.shape) == len(batch) and tile.dtype.bits == 32:
        copy_transposed(k, columns.count, count, load, keep)
    else:
        for step in k.loop(count):
            for column in k.vectors(columns.count, lanes=tile.lanes):
                keep(column, step, load(column, step))
    if word == 1:
        return packed.as_type(INT16) if is_of_words else packed

    words = k.scratch(BFLOAT16, capacity * word * tile.columns)
    for step in k.loop(steps.count):
        floats = packed + step * word * tile.columns
        for column in range(0, tile.columns, tile.lanes):
            vectors = [floats.load(place * tile.columns + column, tile.lanes) for place in range(word)]
            store_words(words + (step * tile.columns + column) * word, list(map(round_to_bf16, vectors)))
    return words
