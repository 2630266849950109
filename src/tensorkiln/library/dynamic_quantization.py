"""The arithmetic of dynamic quantisation to uint8, which the kernels for CPUs and GPUs share."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.kernel import Value, greater, lesser, round_to
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE, UINT8_STEP


class RowQuantizer(NamedTuple):
    scale: Value
    zero_point: Value

    @staticmethod
    def of_range(lowest: Value, highest: Value) -> RowQuantizer:
        scale = greater(SMALLEST_SCALE, highest * UINT8_STEP - lowest * UINT8_STEP)
        return RowQuantizer(scale, _to_code(-lowest * (1 / scale), 0))

    def __call__(self, x: Value) -> Value:
        return _to_code(x * (1 / self.scale), self.zero_point.to(FLOAT32))


def _to_code(scaled: Value, zero_point: Value | float) -> Value:
    return lesser(greater(round_to(scaled, "even") + zero_point, UINT8.lowest), UINT8.highest).to(UINT8)
