"""Dynamic quantisation of activations by block: int8 codes with a scale for each strip of a row.

A scale for a whole row would not do, since a language model's few outlying channels would leave the others no bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.dtypes import FLOAT32, INT8, INT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, multiply_add, pick, shuffle
from tensorkiln.library.cpu.gemm.blocks.packing import WORD, Packing
from tensorkiln.sizes import Size

#: A small float plus this has the nearest integer in its lowest bits, above those of the second.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B40_0000
#: The bits of 2⁻¹²⁰, the least peak whose reciprocal can be scaled to int8.
_LEAST_PEAK = 7 << 23


@dataclass(frozen=True)
class Record:
    """What a microkernel reads of one strip of one row. Places count words.

    The codes come first, and then their scale. If the weights have a zero, each group's sums start from `starts`, which
    makes up for it. If they have minima, those are multiplied by `sums`, which holds each group's rounded elements'.
    """

    packing: Packing

    @property
    def groups(self) -> int:
        return self.packing.strip // self.packing.group

    @property
    def scale(self) -> int:
        return self.packing.strip // WORD

    @property
    def starts(self) -> int:
        return self.scale + 1

    @property
    def sums(self) -> int:
        return self.starts + self.groups * bool(self.packing.zero)

    @property
    def words(self) -> int:
        return self.sums + self.groups * bool(self.packing.format.minimum)

    def quantize(self, k: KernelBuilder, load: Callable[[Size], Value], record: Pointer) -> None:
        """Fill a record from `load(position in the strip)`. A NaN or an infinity becomes the scale."""
        packing, floats = self.packing, record.as_type(FLOAT32)
        vectors = []
        for start in range(0, packing.strip, k.width):
            with k.vector() as lane:
                vectors.append(load(start + lane).splat(k.width))
        whole = pick(vectors, range(packing.strip)) if len(vectors) > 1 else vectors[0]
        # As integers, magnitudes keep their order, and a NaN is the greatest.
        peak = greater(fold_lanes(abs(whole).bitcast(INT32), greater), _LEAST_PEAK).bitcast(FLOAT32)
        codes = multiply_add(whole, INT8.highest / peak, _ROUNDER).bitcast(INT32)
        record.as_type(INT8).store(0, codes.to(INT8))
        floats.store(self.scale, scale := peak * (1 / INT8.highest))
        for group in range(self.groups):
            own = shuffle(codes, codes, range(group * packing.group, (group + 1) * packing.group))
            total = fold_lanes(own - _ROUNDER_BITS, operator.add)
            if packing.zero:
                record.store(self.starts + group, total * -packing.zero)
            if packing.format.minimum:
                floats.store(self.sums + group, total.to(FLOAT32) * scale)
