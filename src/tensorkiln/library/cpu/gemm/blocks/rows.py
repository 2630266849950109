"""Dynamic quantisation of activations by block: int8 codes with a scale for each strip of a row.

A scale for a whole row would not do, since a language model's few outlying channels would leave the others no bits.
"""

from __future__ import annotations

import operator
from functools import cache, reduce
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32, INT8, INT32
from tensorkiln.kernel import ADDRESS, Builder, Function, Value, fold_each, greater, multiply_add
from tensorkiln.library.cpu.gemm.blocks.packing import WORD, Packing
from tensorkiln.targets import Target

#: A small float plus this has the nearest integer in its lowest bits.
_ROUNDER = 1.5 * 2**23
#: The bits of 2⁻¹²⁰, the least peak whose reciprocal can be scaled to int8.
_LEAST_PEAK = 7 << 23


class Record(NamedTuple):
    """What a microkernel reads of one strip of one row. Places count words.

    The codes come first, and then their scale. If the weights have a zero, each group's sums begin from `starts`, which
    makes up for it. If they have minima, those are multiplied by `sums`: of each group's elements, as rounded.
    """

    strip: int
    groups: int
    zero: int
    has_sums: bool

    @staticmethod
    def of(packing: Packing) -> Record:
        return Record(packing.strip, packing.strip // packing.group, packing.zero, bool(packing.format.minimum))

    @property
    def scale(self) -> int:
        return self.strip // WORD

    @property
    def starts(self) -> int:
        return self.scale + 1

    @property
    def sums(self) -> int:
        return self.starts + self.groups * bool(self.zero)

    @property
    def words(self) -> int:
        return self.sums + self.groups * self.has_sums


@cache
def row_quantizer(target: Target, record: Record) -> Function:
    """Quantise a row, as many strips at a time as a vector has lanes. A NaN or an infinity becomes its strip's scale.

    batches   how many times to do so
    row       the floats
    records   where the first strip's goes. Each next one is `stride` words further on
    """
    k = Builder(target, "quantize_strips")
    batches, stride, lanes = k.size(k.parameter()), k.size(k.parameter()), k.width
    row, records = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in (FLOAT32, INT32))
    starts, per_group = range(0, record.strip, lanes), record.strip // lanes // record.groups

    for batch in k.loop(batches):
        sources = [row + (batch * lanes + strip) * record.strip for strip in range(lanes)]
        own = [records + (batch * lanes + strip) * stride for strip in range(lanes)]

        def scatter(place: int, values: Value) -> None:
            for strip, each in enumerate(own):
                each.store(place, values.bitcast(INT32).lane(strip))

        # As integers, magnitudes keep their order, and a NaN is the greatest.
        peaks = [reduce(greater, (abs(x.load(start, lanes)).bitcast(INT32) for start in starts)) for x in sources]
        peak = greater(fold_each(peaks, greater), _LEAST_PEAK).bitcast(FLOAT32)
        scatter(record.scale, INT8.highest / peak)
        sums: list[list[Value]] = [[] for _ in range(record.groups)]
        for source, each in zip(sources, own, strict=True):
            # A broadcast from memory takes no shuffle, so the reciprocal has borrowed the scale's place.
            reciprocal = each.load(record.scale, 1).bitcast(FLOAT32)
            codes = [multiply_add(source.load(start, lanes), reciprocal, _ROUNDER).bitcast(INT32) for start in starts]
            for start, vector in zip(starts, codes, strict=True):
                each.as_type(INT8).store(start, vector.to(INT8))
            for group, terms in enumerate(sums):
                terms.append(reduce(operator.add, codes[group * per_group : (group + 1) * per_group]))
        scatter(record.scale, scale := peak * (1 / INT8.highest))
        for group, terms in enumerate(sums):
            # The rounder's bits have added up too, but not to the lowest 16.
            total = fold_each(terms, operator.add) << 16 >> 16
            if record.zero:
                scatter(record.starts + group, total * -record.zero)
            if record.has_sums:
                scatter(record.sums + group, total.to(FLOAT32) * scale)
    return k.function
