"""Counter-based random numbers. Each depends only on a key and its position, so lanes and threads cannot change it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.host.program import CALL
from tensorkiln.kernel import ENTROPY, KernelBuilder, Value, sqrt
from tensorkiln.kernel.math import cos, log
from tensorkiln.ops.forms import Map, Operand, Procedure, Result
from tensorkiln.ops.special.lookup import SearchSorted
from tensorkiln.ops.special.scan import accumulate
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
#: Knuth's multiplier for 64 bits. Keys that are folded with it differ for all small counters.
_KEY_STEP = 0x5851F42D4C957F2D


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds, on uint32 arrays or on a kernel's values.

    Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", SC 2011.
    """
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection
    return a, b


@dataclass(frozen=True)
class Threefry(Map):
    """One word of `threefry`, from the two of a key and the two of a counter. In one kernel, the other is free."""

    word: int

    def infer(self, *words: TensorType) -> TensorType:
        self.expect(set(words) == {TensorType(UINT32, words[0].shape)}, "uint32 of one shape", *words)
        return words[0]

    def reference(self, *words: Array) -> Array:
        return np.asarray(threefry((words[0], words[1]), (words[2], words[3]))[self.word])

    def element(self, k: KernelBuilder, index: Index, *words: Operand) -> Value:
        a, b, c, d = (word[index] for word in words)
        result: Value = threefry((a, b), (c, d))[self.word]
        return result

    def cost(self, *words: TensorType) -> Size:
        return 60


class _FromContext(Procedure):
    """An int64 that no input decides, and that is no constant."""

    has_effect = True

    def infer(self) -> TensorType:
        return TensorType(INT64, ())

    def space(self) -> Shape:
        return ()


@dataclass(frozen=True)
class CallNumber(_FromContext):
    """How many calls the model has had before this one. The reference makes the first."""

    def reference(self) -> Array:
        return np.array(0, np.int64)

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        results[0][()] = k.value(CALL.size).to(INT64)


@dataclass(frozen=True, eq=False)
class FreshKey(_FromContext):
    """A key that differs from node to node, from iteration to iteration of a loop, and from call to call."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def reference(self) -> Array:
        return np.array(np.random.default_rng().integers(1 << 63))

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        counter = k.buffer(ENTROPY)
        results[0][()] = counter[0] = counter[0] + 1


@dataclass(frozen=True)
class Random(Map):
    """Floats for an int64 key: uniform in [0, 1), or standard normal by the Box-Muller transform."""

    shape: Shape
    dtype: DType
    is_normal: bool = False

    def infer(self, key: TensorType) -> TensorType:
        self.expect(key == TensorType(INT64, ()) and self.dtype in (FLOAT32, FLOAT64), "one int64", key)
        return TensorType(self.dtype, self.shape)

    def reference(self, key: Array) -> Array:
        def halves(x: Array) -> tuple[Array, Array]:
            return x.astype(np.uint32), (x >> 32).astype(np.uint32)

        shape = numbers(self.shape)
        a, b = (word.astype(np.int64) for word in threefry(halves(key[None]), halves(np.arange(math.prod(shape)))))
        if self.is_normal:
            result = np.sqrt(-2 * np.log(((a >> 8) + 1) / 2**24)) * np.cos((b >> 8) * (math.tau / 2**24))
        else:
            result = (a >> 8) / 2**24 if self.dtype is FLOAT32 else (a << 21 | b >> 11) / 2**53
        return np.asarray(result).reshape(shape)

    def element(self, k: KernelBuilder, index: Index, key: Operand) -> Value:
        def halves(x: Value) -> tuple[Value, Value]:
            return x.to(UINT32), (x >> 32).to(UINT32)

        def top_bits(word: Value) -> Value:
            return (word >> 8).bitcast(INT32).to(self.dtype)

        a, b = threefry(halves(key[()]), halves(k.value(sizes.flatten(index, self.shape))))
        if self.is_normal:
            radius = sqrt(-2 * log((top_bits(a) + 1) * 2**-24))
            return radius * cos(top_bits(b) * (math.tau / 2**24))
        if self.dtype is FLOAT32:
            return top_bits(a) * 2**-24
        return (a.to(INT64) << 21 | b.to(INT64) >> 11).to(FLOAT64) * 2**-53  # type: ignore[no-any-return]

    def cost(self, key: TensorType) -> Size:
        return 160 if self.is_normal else 110


def random_key(seed: float | None, iterations: Sequence[Size] = ()) -> Tensor:
    """With a seed, the key follows from that, the number of the call, and the iterations of the loops around it."""
    if seed is None:
        return ops.apply(FreshKey())
    key = ops.constant(struct.unpack("<Q", struct.pack("<d", seed))[0], UINT64)
    for counter in (ops.cast(ops.apply(CallNumber()), UINT64), *(ops.scalar(each, UINT64) for each in iterations)):
        key = ops.add(ops.multiply(key, _KEY_STEP), counter)
    return ops.cast(key, INT64)


def random(key: Tensor, shape: Sequence[Size], dtype: DType, *, is_normal: bool = False) -> Tensor:
    """See `Random`. The result is float64 if `dtype` is, and float32 otherwise."""
    return ops.apply(Random(tuple(shape), FLOAT64 if dtype is FLOAT64 else FLOAT32, is_normal), key)


def sample_categorical(key: Tensor, logits: Tensor, count: Size) -> Tensor:
    """For each row of `[batch, classes]` log-probabilities, that many classes, drawn with replacement."""
    batch, classes = logits.shape
    ops.require(sizes.less(0, classes), "needs at least one class to draw from")
    logits = ops.upcast(logits)
    totals = accumulate("add", ops.exp(ops.subtract(logits, ops.reduce("maximum", logits, [1]))), 1)
    marks = ops.multiply(random(key, [batch, count], logits.dtype), ops.narrow(totals, 1, classes - 1, 1))
    return ops.apply(SearchSorted(), ops.narrow(totals, 1, 0, classes - 1), marks)
