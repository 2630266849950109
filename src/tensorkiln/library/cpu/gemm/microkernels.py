"""GEMM microkernels: the register tile, and the dot-product instructions that accumulate into it.

A microkernel keeps a tile of the result in registers and adds one outer product to it for each step along K, which is
called the depth here (Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication", ACM TOMS, 2008; Van
Zee and van de Geijn, "BLIS", ACM TOMS, 2015). `microkernel` reads rows of the left operand, and `add_outer_products`
reads a transposed one, as weight gradients have.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, HALF_TYPES, INT8, INT16, INT32, INT64, UINT8, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import (
    ADDRESS,
    Builder,
    Function,
    KernelBuilder,
    Opcode,
    Pointer,
    Type,
    Value,
    Variable,
    multiply_add,
)
from tensorkiln.library.cpu.partition import blocks
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR, IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import with_sign
from tensorkiln.sizes import Size, ceil_divide, equals, guess, less, round_up
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Dot:
    """The multiply-accumulate of one step: an FMA, or an instruction set's integer dot product.

    It takes `depth` neighbouring elements of a row, as one word that is broadcast, and as many elements of each lane's
    column, which a panel holds side by side. Every integer step is exact. x86's `pmaddubsw` saturates, so it serves
    only for weights that are too small to make it.
    """

    name: str
    #: `add(row, columns, sums)`, on whole registers.
    add: Callable[[Value, Value, Value], Value]
    #: What a left operand of uint8 is converted to. With None, both operands are of the sums' own type.
    left: DType | None = None
    #: If it takes several instructions: their temporary registers, and as many again for each vector of the panel.
    temporaries: int = 0

    @property
    def depth(self) -> int:
        return INT32.itemsize // self.left.itemsize if self.left else 1

    def convert(self, left: Tensor) -> Tensor:
        """The left operand as the step reads it. The conversion fuses behind whatever makes the operand."""
        if left.dtype in HALF_TYPES:
            return left
        return with_sign(left, INT8) if self.left is INT8 else ops.cast(left, self.left or left.dtype.computed)

    def zero_point_compensation(self, matrices: Tensor) -> list[Tensor]:
        """What to add to each column's sums, if `convert` has shifted uint8 to int8."""
        if self.left is not INT8:
            return []
        return [ops.multiply(ops.reduce("add", ops.cast(matrices, INT32), [-2]), -INT8.lowest)]

    def words(self, panel: Pointer) -> Pointer:
        """A panel as one element for each step and column."""
        return panel.as_type(DType.of(f"int{8 * self.depth}")) if self.left else panel

    def label(self, kind: str) -> str:
        return f"int8 {kind}" if self.left else kind


def _intrinsic(name: str, result: Type, *operands: Value) -> Value:
    return operands[0].builder.pure(Opcode.INTRINSIC, result, *operands, detail=f"llvm.{name}")


def _add_quads_x86(row: Value, columns: Value, sums: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * sums.lanes}"
    return _intrinsic(name, sums.type, sums, row.bitcast(UINT8), columns.bitcast(INT8))


def _add_quads_arm(row: Value, columns: Value, sums: Value) -> Value:
    return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, row.bitcast(INT8), columns.bitcast(INT8))


def _multiply_pairs_x86(a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return _intrinsic(f"x86.{name}", Type(INT32, a.lanes // 2), a, b)


def _add_pairs_x86(row: Value, columns: Value, sums: Value) -> Value:
    return sums + _multiply_pairs_x86(row.bitcast(INT16), columns.bitcast(INT8).to(INT16))


def _add_small_quads_x86(row: Value, columns: Value, sums: Value) -> Value:
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[sums.lanes]
    pairs = _intrinsic(f"x86.{name}", Type(INT16, 2 * sums.lanes), row.bitcast(UINT8), columns.bitcast(INT8))
    return sums + _multiply_pairs_x86(pairs, sums.builder.constant(1, INT16, pairs.lanes))


def _add_pairs(row: Value, columns: Value, sums: Value) -> Value:
    """In a form that becomes widening multiply-adds, on a target that has them."""
    first = row.to(INT16).to(INT32) * ((columns << 8) >> 8).to(INT32)
    second = (row >> 16).to(INT16).to(INT32) * (columns >> 8).to(INT32)
    return sums + first + second


MULTIPLY_ADD = Dot("multiply", multiply_add)
_QUADS = {"vnni": Dot("vnni", _add_quads_x86, UINT8), "dotprod": Dot("sdot", _add_quads_arm, INT8)}
_PAIRS_X86 = Dot("pmaddwd", _add_pairs_x86, INT16, temporaries=1)
_PAIRS = Dot("pairs", _add_pairs, INT16, temporaries=2)
_SMALL_QUADS_X86 = Dot("pmaddubsw", _add_small_quads_x86, UINT8, temporaries=1)


def _cannot_saturate(weights: Tensor, axis: int) -> bool:
    """Whether each pair of neighbours along the depth is small enough for `pmaddubsw`, whatever it is multiplied by."""
    if not weights.is_constant:
        return False
    codes = np.moveaxis(ops.value_of(weights), axis, 0)
    pairs = codes[:-1:2].astype(np.int16) + codes[1::2]
    return bool(np.abs(pairs).max(initial=0) <= LARGEST_SAFE_PAIR)


def integer_dot(target: Target, weights: Tensor, depth_axis: int) -> Dot:
    if target.integer_dot:
        return _QUADS[target.integer_dot]
    if "+avx2" in target.features and _cannot_saturate(weights, depth_axis):
        return _SMALL_QUADS_X86
    return _PAIRS_X86 if target.architecture == "x86-64" else _PAIRS


def dot_for(node: Node, target: Target) -> Dot:
    if not isinstance(node.operator, IntegerMatMul | IntegerConv):
        return MULTIPLY_ADD
    return integer_dot(target, node.inputs[1], 1 if isinstance(node.operator, IntegerConv) else -2)


CACHE_LINE = 64
#: The K loop is unrolled until one iteration reads about this much of a panel, so that its overhead is small.
_UNROLL_BYTES = 256

Accumulators = list[list[Variable]]
_Loader = Callable[..., Value]


@dataclass(frozen=True)
class RegisterTile:
    """`rows` by `vectors` accumulators: MR by NR, in BLIS's terms. A step broadcasts a row's element to each vector."""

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

    def zeros(self, k: Builder) -> Accumulators:
        return [[k.variable(0, self.dtype, lanes=self.lanes) for _ in range(self.vectors)] for _ in range(self.rows)]

    def load(self, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for row, vector in self.cells():
            sums[row][vector].set(memory.load(row * stride + vector * self.lanes, self.lanes))

    def store(self, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for row, vector in self.cells():
            memory.store(row * stride + vector * self.lanes, sums[row][vector].get())

    def step(self, sums: Accumulators, load_left: Callable[[int], Value], load_right: Callable[[int], Value]) -> None:
        """Add one outer product. The loaders hide the layout, so matmul, conv and attention share this."""
        right = [load_right(vector) for vector in range(self.vectors)]
        for row, row_sums in enumerate(sums):
            left = load_left(row).splat(self.lanes)
            for total, vector in zip(row_sums, right, strict=True):
                total.set(self.dot.add(left, vector, total.get()))

    def multiply(self, k: Builder, depth: Size, load_left: _Loader, load_right: _Loader) -> Accumulators:
        """The whole K loop, over `load_left(row, step)` and `load_right(step, vector)`."""
        sums = self.zeros(k)
        for step in k.loop(depth):
            self.step(sums, lambda row: load_left(row, step), lambda vector: load_right(step, vector))
        return sums


def choose_tile(target: Target, dtype: DType, columns: Size, dot: Dot = MULTIPLY_ADD) -> RegisterTile:
    """The tile that wastes least on a result of this width."""
    # Rows, vectors, and the share of peak speed that their ratio of loads to arithmetic allows.
    # Each row takes a general register for its address, which is why tiles of few vectors are no taller.
    if target.vector_registers >= 32:
        shapes = [(6, 4, 1.0), (8, 3, 0.99), (8, 2, 0.92), (8, 1, 0.65)]
    elif target.has_fma:
        shapes = [(4, 3, 1.0), (6, 2, 0.98), (8, 1, 0.65)]
    else:  # Each product needs a register on its way to the sum.
        shapes = [(6, 2, 1.0), (4, 3, 0.99), (8, 1, 0.65)]
    spare = dot.temporaries
    shapes = [shape for shape in shapes if (shape[0] + spare) * shape[1] + spare < target.vector_registers]
    lanes, likely = target.vector_bytes // dtype.itemsize, max(guess(columns), 1)
    rows, vectors, _ = max(shapes, key=lambda shape: shape[2] / guess(round_up(likely, shape[1] * lanes)))
    return RegisterTile(dtype, lanes, rows, vectors, dot)


def each_height(k: Builder, rows: Size, max_rows: int) -> Iterator[int]:
    """Build a version of a microkernel for each number of rows, and return from the one that `rows` selects."""
    for height in range(max_rows, 0, -1):
        with k.when(k.value(rows).equals(height)), k.confined():
            yield height
            k.leave()


@cache
def microkernel(target: Target, tile: RegisterTile, panel_dtype: DType, streams: int = 1) -> Function:
    """Multiply up to `tile.rows` rows by a K block of a panel. One copy of it serves every GEMM of a model.

    rows           how many rows there are
    indirection    for each of `taps` taps, `tile.rows` addresses, from each of which `depth` elements are read
    skip           how many elements to skip at each of those addresses
    panel          `taps * depth` rows of `tile.columns` elements
    results        `rows` rows of `tile.columns` sums, which are added to if `accumulates` is not zero
    prefetch_from  memory to prefetch into L2 meanwhile, `prefetch_step` bytes of it for each step

    With several `streams` it reads the panel at as many places at once, and leaves prefetching to the hardware.
    """
    k = Builder(target, f"{tile.dot.name}_{tile.rows}x{tile.columns}_{panel_dtype}" + "_in_streams" * (streams > 1))
    rows, taps, skip, depth, accumulates, prefetch_step = (k.size(k.parameter()) for _ in range(6))
    dtypes = (INT64, panel_dtype, tile.dtype, UINT8)
    indirection, panel, results, prefetch_from = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in dtypes)

    step_bytes = tile.columns * panel_dtype.itemsize

    def multiply(subtile: RegisterTile, bytes_per_prefetch: int) -> None:
        # LLVM regroups the additions of unrolled integer steps, and then runs out of registers.
        unroll = _unroll_factor(step_bytes) if subtile.rows in (1, tile.rows) and not tile.dot.temporaries else 1
        unroll = streams if streams > 1 else unroll
        prefetches = -(-unroll * step_bytes // bytes_per_prefetch) if streams == 1 else 0
        sums = subtile.zeros(k)
        for tap in k.loop(taps):
            left = [k.pointer(indirection[tap * tile.rows + row], tile.dtype) + skip for row in range(subtile.rows)]
            right, upcoming = panel + tap * depth * tile.columns, prefetch_from + tap * depth * prefetch_step
            *left, right, upcoming = map(_rebased, (*left, right, upcoming))

            def step(at: Size) -> None:
                row_of_panel = right + at * tile.columns
                subtile.step(sums, lambda row: left[row][at], lambda v: row_of_panel.load(v * tile.lanes, tile.lanes))

            for iteration in k.loop(depth // unroll):
                for number in range(prefetches):
                    share = unroll * prefetch_step
                    upcoming.prefetch(iteration * share + number * (share // prefetches), level=2)
                for offset in range(unroll):
                    step(iteration * unroll + offset if streams == 1 else offset * (depth // streams) + iteration)
            for at in k.loop(depth, start=depth // unroll * unroll) if unroll > 1 else ():
                step(at)
        # Blocked summation: a K block is summed before it is added, so rounding errors do not pile up.
        with k.when(accumulates):
            for row, vector in subtile.cells():
                earlier = results.load(row * tile.columns + vector * tile.lanes, tile.lanes)
                sums[row][vector].set(sums[row][vector].get() + earlier)
        subtile.store(sums, results, tile.columns)

    # A tile with no other beside it has the whole next K block to prefetch. One of several has half of it at most.
    if streams == 1:
        with k.when(equals(rows, tile.rows) * less(prefetch_step, step_bytes)), k.confined():
            multiply(tile, 2 * CACHE_LINE)
            k.leave()
    for height in range(tile.rows, 0, -1):
        with k.when(equals(rows, height)), k.confined():
            multiply(replace(tile, rows=height), CACHE_LINE)
            k.leave()
    return k.function


def _unroll_factor(step_bytes: int) -> int:
    """A power of two, so that an iteration reads whole cache lines."""
    return max(1, _UNROLL_BYTES >> (step_bytes.bit_length() - 1))


def _rebased(pointer: Pointer) -> Pointer:
    """The same pointer with its offset added in, so that a loop starts from one register."""
    return pointer.as_type(pointer.dtype)


#: For `add_outer_products`: a packed K block of the right operand stays in L1, and a task's sums in L2.
_K_BLOCK_BYTES = 24 * 1024
_SUM_BYTES = 160 * 1024
_MAX_K_BLOCK = 256


def k_block_for(tile: RegisterTile) -> int:
    """How many outer products to add in one call."""
    return min(_K_BLOCK_BYTES // (tile.columns * FLOAT32.itemsize), _MAX_K_BLOCK)


def m_block_for(tile: RegisterTile, count: int, rows_each: int = 1, nbytes: int = _SUM_BYTES) -> int:
    """How many of `count` items a task takes, if each has that many rows of sums."""
    limit = max(nbytes // (rows_each * tile.columns * FLOAT32.itemsize), tile.rows)
    return guess(ceil_divide(count, ceil_divide(count, limit)))


def add_outer_products(
    k: KernelBuilder,
    tile: RegisterTile,
    rows: Size,
    steps: Size,
    left: tuple[Pointer, Pointer],
    panel: Pointer,
    sums: Pointer,
    stride: Size,
) -> None:
    """`sums[row * stride + column] += left[step, row] * panel[step * tile.columns + column]`.

    The left operand is given as an address for each step, and an offset from those for each row.
    """
    indirection, offsets = left
    for tile_rows in blocks(k, rows, tile.rows):
        pointers = indirection, offsets + tile_rows.start, panel, sums + tile_rows.start * stride
        k.call(_outer_product_microkernel(k.target, tile), tile_rows.count, steps, stride, *pointers)


@cache
def _outer_product_microkernel(target: Target, tile: RegisterTile) -> Function:
    """One register tile. A K block is summed before it is added to the results, so rounding errors do not pile up."""
    k = Builder(target, f"outer_products_{tile.rows}x{tile.columns}")
    rows, steps, stride = (k.size(k.parameter()) for _ in range(3))
    dtypes = (INT64, INT64, FLOAT32, FLOAT32)
    indirection, offsets, panel, results = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in dtypes)

    for height in each_height(k, rows, tile.rows):
        subtile = replace(tile, rows=height)
        sums, distances = subtile.zeros(k), [k.size(offsets[row]) for row in range(subtile.rows)]
        for step in k.loop(steps):
            left, right = k.pointer(indirection[step], FLOAT32), panel + step * tile.columns
            # There is a stream for each step, which is more than the hardware follows.
            left.prefetch(distances[0] + 2 * CACHE_LINE // FLOAT32.itemsize, level=2)
            subtile.step(sums, lambda row: left[distances[row]], lambda v: right.load(v * tile.lanes, tile.lanes))
        for row, vector in subtile.cells():
            at = row * stride + vector * tile.lanes
            results.store(at, results.load(at, tile.lanes) + sums[row][vector].get())
    return k.function
