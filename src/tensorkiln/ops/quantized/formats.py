"""The block quantisation formats of GGUF, as ggml lays them out, each with a decoder to fp32."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.nn.resize import CoordinateMap, resize_nearest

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
        low, high = (ops.cast(self._bytes(index, 1), UINT16) for index in (start, start + 1))
        return bitcast(ops.add(low, ops.multiply(high, 256)), FLOAT16)

    def codes(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        """`count` codes. Each run of bytes gives its lowest bits first, then the next, and so on."""
        blocks, planes = self._data.shape[0], 8 // bits
        runs = ops.reshape(self._bytes(start, count // planes), [blocks, count // planes // run, 1, run])
        shifted = ops.elementwise("shift_right", runs, ops.constant(np.arange(0, 8, bits)[:, None], UINT8))
        return ops.cast(ops.reshape(ops.elementwise("and", shifted, (1 << bits) - 1), [blocks, count]), INT32)


def _combined(low: Tensor, high: Tensor, bits: int, zero: int = 0) -> Tensor:
    return ops.subtract(ops.add(low, ops.multiply(high, 1 << bits)), zero)


def _repeated(x: Tensor, like: Tensor) -> Tensor:
    return resize_nearest(x, 1, CoordinateMap(like.shape[1], x.shape[1], 0, like.shape[1]), "floor")


def _scaled(scales: Tensor, codes: Tensor) -> Tensor:
    return ops.multiply(_repeated(ops.cast(scales, FLOAT32), codes), ops.cast(codes, FLOAT32))


def _shifted(x: Tensor, offsets: Tensor, sign: int = 1) -> Tensor:
    return ops.add(x, ops.multiply(_repeated(ops.cast(offsets, FLOAT32), x), sign))


def _non_linear(codes: Tensor) -> Tensor:
    return ops.take(ops.constant(_NON_LINEAR, FLOAT32), codes, 0)


def _q5_1(b: Blocks) -> Tensor:
    return _shifted(_scaled(b.half(0), _combined(b.codes(8, 32, 4, 16), b.codes(4, 32, 1), 4)), b.half(2))


def _q2_k(b: Blocks) -> Tensor:
    scales, minima = (ops.narrow(b.codes(0, 32, 4, 16), 1, start, 16) for start in (0, 16))
    return _shifted(_scaled(_scaled(b.half(80), scales), b.codes(16, 256, 2, 32)), _scaled(b.half(82), minima), -1)


def _q3_k(b: Blocks) -> Tensor:
    scales = _combined(b.codes(96, 16, 4, 8), b.codes(104, 16, 2, 4), 4, 32)
    return _scaled(_scaled(b.half(108), scales), _combined(b.codes(32, 256, 2, 32), b.codes(0, 256, 1, 32), 2, 4))


def _with_six_bit_scales(b: Blocks, codes: Tensor) -> Tensor:
    """The super-block of `q4_k` and `q5_k`: eight sub-blocks, each with a 6-bit scale and a 6-bit minimum."""

    def field(which: int) -> Tensor:
        whole, rest = b.codes(4 + 4 * which, 4, 8), ops.narrow(b.codes(12, 8, 4, 4), 1, 4 * which, 4)
        front, back = ops.elementwise("and", whole, 63), _combined(rest, ops.elementwise("shift_right", whole, 6), 4)
        return _scaled(b.half(2 * which), ops.concat([front, back], 1))

    return _shifted(_scaled(field(0), codes), field(1), -1)


def _q5_k(b: Blocks) -> Tensor:
    return _with_six_bit_scales(b, _combined(b.codes(48, 256, 4, 32), b.codes(16, 256, 1, 32), 4))


def _q6_k(b: Blocks) -> Tensor:
    codes = _combined(b.codes(0, 256, 4, 64), b.codes(128, 256, 2, 32), 4, 32)
    return _scaled(_scaled(b.half(208), b.signed(192, 16)), codes)


def _iq4_xs(b: Blocks) -> Tensor:
    scales = _combined(b.codes(4, 8, 4), b.codes(2, 8, 2), 4, 32)
    return _scaled(_scaled(b.half(0), scales), _non_linear(b.codes(8, 256, 4, 16)))


def _mxfp4(b: Blocks) -> Tensor:
    doubled = np.array([0, 1, 2, 3, 4, 6, 8, 12])
    scale = ops.take(ops.constant(2.0 ** np.arange(-128, 128), FLOAT32), b.codes(0, 1, 8), 0)
    return _scaled(scale, ops.take(ops.constant([*doubled, *-doubled], FLOAT32), b.codes(1, 32, 4, 16), 0))


class Format(NamedTuple):
    #: The weights and the bytes in one block.
    elements: int
    size: int
    decode: Callable[[Blocks], Tensor]


GGUF_FORMATS = {
    "q4_0": Format(32, 18, lambda b: _scaled(b.half(0), ops.subtract(b.codes(2, 32, 4, 16), 8))),
    "q4_1": Format(32, 20, lambda b: _shifted(_scaled(b.half(0), b.codes(4, 32, 4, 16)), b.half(2))),
    "q5_0": Format(32, 22, lambda b: _scaled(b.half(0), _combined(b.codes(6, 32, 4, 16), b.codes(2, 32, 1), 4, 16))),
    "q5_1": Format(32, 24, _q5_1),
    "q8_0": Format(32, 34, lambda b: _scaled(b.half(0), b.signed(2, 32))),
    "q8_1": Format(32, 36, lambda b: _scaled(b.half(0), b.signed(4, 32))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 256, 4, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "iq4_nl": Format(32, 18, lambda b: _scaled(b.half(0), _non_linear(b.codes(2, 32, 4, 16)))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq2_0": Format(256, 66, lambda b: _scaled(b.half(64), ops.subtract(b.codes(0, 256, 2, 32), 1))),
    "mxfp4": Format(32, 17, _mxfp4),
}
