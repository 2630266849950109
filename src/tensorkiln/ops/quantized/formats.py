"""GGUF's blocks of quantised weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.nn.resize import Ruler, stretch

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Blocks:
    """Reads the fields of `[blocks, bytes]`. Each comes out as `[blocks, numbers]`."""

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def _bytes(self, start: int, count: int) -> Tensor:
        return ops.narrow(self._data, 1, start, count)

    def signed(self, start: int, count: int) -> Tensor:
        return ops.cast(self._bytes(start, count), INT8)

    def half(self, start: int) -> Tensor:
        low, high = (ops.cast(self._bytes(place, 1), UINT16) for place in (start, start + 1))
        return bitcast(ops.add(low, ops.multiply(high, 256)), FLOAT16)

    def codes(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        """`count` codes. Each run of bytes gives its lowest bits first, then the next, and so on."""
        blocks, planes = self._data.shape[0], 8 // bits
        runs = ops.reshape(self._bytes(start, count // planes), [blocks, count // planes // run, 1, run])
        shifted = ops.elementwise("shift_right", runs, ops.constant(np.arange(0, 8, bits)[:, None], UINT8))
        return ops.cast(ops.reshape(ops.elementwise("and", shifted, (1 << bits) - 1), [blocks, count]), INT32)


def _joined(low: Tensor, high: Tensor, bits: int, zero: int = 0) -> Tensor:
    return ops.subtract(ops.add(low, ops.multiply(high, 1 << bits)), zero)


def _repeated(x: Tensor, like: Tensor) -> Tensor:
    return stretch(x, 1, Ruler(like.shape[1], x.shape[1], 0, like.shape[1]), "floor")


def _times(scales: Tensor, levels: Tensor) -> Tensor:
    return ops.multiply(_repeated(ops.cast(scales, FLOAT32), levels), ops.cast(levels, FLOAT32))


def _plus(x: Tensor, offsets: Tensor, sign: int = 1) -> Tensor:
    return ops.add(x, ops.multiply(_repeated(ops.cast(offsets, FLOAT32), x), sign))


def _non_linear(codes: Tensor) -> Tensor:
    return ops.take(ops.constant(_NON_LINEAR, FLOAT32), codes, 0)


def _q2_k(b: Blocks) -> Tensor:
    scales, minima = (ops.narrow(b.codes(0, 32, 4, 16), 1, start, 16) for start in (0, 16))
    return _plus(_times(_times(b.half(80), scales), b.codes(16, 256, 2, 32)), _times(b.half(82), minima), -1)


def _q3_k(b: Blocks) -> Tensor:
    scales = _joined(b.codes(96, 16, 4, 8), b.codes(104, 16, 2, 4), 4, 32)
    return _times(_times(b.half(108), scales), _joined(b.codes(32, 256, 2, 32), b.codes(0, 256, 1, 32), 2, 4))


def _with_six_bit_scales(b: Blocks, levels: Tensor) -> Tensor:
    def field(which: int) -> Tensor:
        whole, rest = b.codes(4 + 4 * which, 4, 8), ops.narrow(b.codes(12, 8, 4, 4), 1, 4 * which, 4)
        front, back = ops.elementwise("and", whole, 63), _joined(rest, ops.elementwise("shift_right", whole, 6), 4)
        return _times(b.half(2 * which), ops.concat([front, back], 1))

    return _plus(_times(field(0), levels), field(1), -1)


def _q6_k(b: Blocks) -> Tensor:
    levels = _joined(b.codes(0, 256, 4, 64), b.codes(128, 256, 2, 32), 4, 32)
    return _times(_times(b.half(208), b.signed(192, 16)), levels)


def _iq4_xs(b: Blocks) -> Tensor:
    scales = _joined(b.codes(4, 8, 4), b.codes(2, 8, 2), 4, 32)
    return _times(_times(b.half(0), scales), _non_linear(b.codes(8, 256, 4, 16)))


def _mxfp4(b: Blocks) -> Tensor:
    doubled = np.array([0, 1, 2, 3, 4, 6, 8, 12])
    scale = ops.take(ops.constant(2.0 ** np.arange(-128, 128), FLOAT32), b.codes(0, 1, 8), 0)
    return _times(scale, ops.take(ops.constant([*doubled, *-doubled], FLOAT32), b.codes(1, 32, 4, 16), 0))


class Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Blocks], Tensor]


GGUF_FORMATS = {
    "q4_0": Format(32, 18, lambda b: _times(b.half(0), ops.subtract(b.codes(2, 32, 4, 16), 8))),
    "q4_1": Format(32, 20, lambda b: _plus(_times(b.half(0), b.codes(4, 32, 4, 16)), b.half(2))),
    "q5_0": Format(32, 22, lambda b: _times(b.half(0), _joined(b.codes(6, 32, 4, 16), b.codes(2, 32, 1), 4, 16))),
    "q5_1": Format(
        32, 24, lambda b: _plus(_times(b.half(0), _joined(b.codes(8, 32, 4, 16), b.codes(4, 32, 1), 4)), b.half(2))
    ),
    "q8_0": Format(32, 34, lambda b: _times(b.half(0), b.signed(2, 32))),
    "q8_1": Format(32, 36, lambda b: _times(b.half(0), b.signed(4, 32))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 256, 4, 32))),
    "q5_k": Format(
        256, 176, lambda b: _with_six_bit_scales(b, _joined(b.codes(48, 256, 4, 32), b.codes(16, 256, 1, 32), 4))
    ),
    "q6_k": Format(256, 210, _q6_k),
    "iq4_nl": Format(32, 18, lambda b: _times(b.half(0), _non_linear(b.codes(2, 32, 4, 16)))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq2_0": Format(256, 66, lambda b: _times(b.half(64), ops.subtract(b.codes(0, 256, 2, 32), 1))),
    "mxfp4": Format(32, 17, _mxfp4),
}
