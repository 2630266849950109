"""The activations of a product by block weights, as its kernels take them: int8 units, or rows in fp16.

An RMS norm in front costs no pass of its own, since its factor is the same for a whole row and can wait for the sums.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, fold_lanes, greater, multiply_add, sqrt
from tensorkiln.library.gpu.blocks.layout import EACH_BYTE, QUADS, UNIT
from tensorkiln.library.gpu.partition import GROUP_ITEMS, gpu_of
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Output, Prologue, row_major
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, less, minimum

#: Of an int8 unit: its quads, its scale, the sum of the squares that it was made from, and the sums of its two halves.
UNIT_WORDS = QUADS + 4
#: A work-item quantises so many neighbours, which fill a sector, and has so many such runs in flight.
_RUN, _RUNS_IN_FLIGHT = 8, 4
_SHARERS = UNIT // _RUN
#: Added to a small float, it leaves that rounded to even, in two's complement, in the last bits.
_ROUNDER = 1.5 * (1 << 23)
#: What a row's largest magnitude becomes in fp16.
_FP16_TOP = 1 << 14


class Int8Unit(NamedTuple):
    quads: list[Value]
    scale: Value
    squares: Value
    half_sums: list[Value]

    @staticmethod
    def at(words: Pointer) -> Int8Unit:
        vectors = [words.load(first, 4) for first in range(0, UNIT_WORDS, 4)]
        *quads, scale, squares, early, late = (vector.lane(lane) for vector in vectors for lane in range(4))
        return Int8Unit(quads, scale.bitcast(FLOAT32), squares.bitcast(FLOAT32), [early, late])


def dot_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    k = total.builder
    return k.call("dp4a" if gpu_of(k.target).has_dp4a else "dot_bytes", unsigned, signed, total, result=Type(INT32))


@dataclass(frozen=True)
class Activations:
    """Rows of `depth` floats, which zeros fill up to whole units. With a norm, a kernel's second source is its gain."""

    rows: Shape
    depth: int
    epsilon: float | None

    @property
    def units(self) -> int:
        return -(-self.depth // UNIT)

    @property
    def source_count(self) -> int:
        return 1 if self.epsilon is None else 2

    def norm_factor(self, squares: Value) -> Value:
        assert self.epsilon is not None
        return 1 / sqrt(squares * (1 / self.depth) + self.epsilon)

    def local_bytes(self) -> int:
        """What `quantize` takes for a whole row."""
        return 4 * self.units * (UNIT_WORDS + _SHARERS * self.source_count)

    def quantize(
        self,
        k: KernelBuilder,
        items: int,
        sources: tuple[Accessor, ...],
        start: tuple[Index, Size],
        count: int,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Pointer:
        """A work-group makes so many int8 units in local memory, from that row and unit on.

        A NaN or an infinity makes its unit's scale one too. `meanwhile` is called once the first loads have started.
        """
        (row, first_unit), item, runs = start, k.items(items), count * _SHARERS
        units, maxima = k.local(INT32, count * UNIT_WORDS), k.local(INT32, runs)
        squares = None if self.epsilon is None else k.local(FLOAT32, runs)
        for first in range(0, runs, items * _RUNS_IN_FLIGHT):
            own = [top + item for top in range(first, min(first + items * _RUNS_IN_FLIGHT, runs), items)]
            loaded = [self._load(k, sources, row, first_unit * _SHARERS + run) for run in own]
            if not first:
                meanwhile()
            for run, (plain, values) in zip(own, loaded, strict=True):
                with k.when(less(run, runs)):
                    maxima[run] = fold_lanes(_magnitude_bits(values), greater)
                    if squares:
                        squares[run] = fold_lanes(plain * plain, operator.add)
            k.barrier()
            for run, (_, values) in zip(own, loaded, strict=True):
                with k.when(less(run, runs)), k.confined():
                    scaled = multiply_add(values, 1 / _scale(maxima, run // _SHARERS), _ROUNDER)
                    codes = scaled.bitcast(UINT32).to(UINT8).bitcast(INT32)
                    units.store(run // _SHARERS * UNIT_WORDS + run % _SHARERS * codes.lanes, codes)
        k.barrier()
        for step in k.loop(ceil_divide(count, items)):
            with k.when(less(unit := step * items + item, count)):
                words = units + unit * UNIT_WORDS
                words[QUADS] = _scale(maxima, unit).bitcast(INT32)
                total = fold_lanes(squares.load(unit * _SHARERS, _SHARERS), operator.add) if squares else None
                words[QUADS + 1] = 0 if total is None else total.bitcast(INT32)
                for half in range(2):
                    words[QUADS + 2 + half] = _sum_of_bytes(words.load(4 * half, 4))
        k.barrier()
        return units

    def _load(self, k: KernelBuilder, sources: tuple[Accessor, ...], row: Index, run: Size) -> tuple[Value, Value]:
        """As they are, and times the gain. Past the end, the last run stands in."""
        runs = self.units * _SHARERS
        with k.vector(_RUN) as lane:
            column = k.let(minimum(run, runs - 1), below=runs) * _RUN + lane
            plain = sources[0][*row, column].splat(_RUN)
            return plain, plain if self.epsilon is None else plain * sources[1][(column,)]

    def as_int8(self, condition: Size) -> Prologue:
        """A dispatch that makes `[rows, units, UNIT_WORDS]`."""

        def build(k: KernelBuilder, sources: tuple[Accessor, ...], quantized: Output) -> None:
            items = min(GROUP_ITEMS, gpu_of(k.target).max_items)
            count, item = min(items // _SHARERS, self.units), k.items(items)
            row, part = k.parallel(sizes.product(self.rows), ceil_divide(self.units, count))
            units = self.quantize(k, items, sources, (sizes.unflatten(row, self.rows), part * count), count)
            unit, vector = item // (UNIT_WORDS // 4), item % (UNIT_WORDS // 4)
            with k.when(less(unit, count) * less(part * count + unit, self.units)):
                quantized.pointer((row, part * count + unit, 0)).store(4 * vector, units.load(4 * item, 4))

        shape = sizes.product(self.rows) * condition, self.units, UNIT_WORDS
        return Prologue("quantize blocks", self.source_count, [TensorType(INT32, shape)], build)

    def as_fp16(self, condition: Size) -> Prologue:
        """A dispatch that makes `[rows, columns]`, and a factor for each row. Scaling fits any row into fp16."""
        count, columns = sizes.product(self.rows), self.units * UNIT

        def build(k: KernelBuilder, sources: tuple[Accessor, ...], result: Output, factors: Output) -> None:
            def plain(at: Index) -> Value:
                return sources[0][*sizes.unflatten(at[0], self.rows), at[1]]

            def value(at: Index) -> Value:
                return plain(at) if self.epsilon is None else plain(at) * sources[1][at[1:]]

            reducer = GpuRowReduction(k, (count, columns), row_major(2), [1])
            for row in reducer.rows():
                largest = reducer.fold(row, lambda at: _magnitude_bits(value(at)), greater, 0, INT32)
                factor = scale = greater(SMALLEST_SCALE, largest.bitcast(FLOAT32) * (1 / _FP16_TOP))
                if self.epsilon is not None:
                    squares = reducer.fold(row, lambda at: plain(at) * plain(at), operator.add, 0, FLOAT32)
                    factor *= self.norm_factor(squares)
                with reducer.as_leader():
                    factors[row[:1]] = factor
                for index in reducer.elements(row):
                    result[index] = value(index) * (1 / scale)

        results = [TensorType(FLOAT16, (count * condition, columns)), TensorType(FLOAT32, (count * condition,))]
        return Prologue("scale rows", self.source_count, results, build)


def _magnitude_bits(x: Value) -> Value:
    """They have the order of the magnitudes, with a NaN above all."""
    return x.bitcast(INT32) & int(INT32.highest)


def _scale(maxima: Pointer, unit: Size) -> Value:
    largest = fold_lanes(maxima.load(unit * _SHARERS, _SHARERS), greater).bitcast(FLOAT32)
    return greater(SMALLEST_SCALE, largest * (1 / INT8.highest))


def _sum_of_bytes(words: Value) -> Value:
    k, lanes = words.builder, [words.lane(lane) for lane in range(words.lanes)]
    ones = k.constant(EACH_BYTE, UINT32)
    return functools.reduce(lambda total, word: dot_bytes(ones, word, total), lanes, k.constant(0, INT32))
