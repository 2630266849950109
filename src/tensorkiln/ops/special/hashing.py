"""MurmurHash3 in 32 bits (Appleby, 2011), which scikit-learn's feature hashing uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import INT64, UINT32, Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


@dataclass(frozen=True)
class MurmurHash(Map):
    """The hash of each of several messages, given their words, and each one's first word and its length in bytes.

    A word follows a message's whole ones, with its last bytes and then zeros. The caller guarantees for all of them.
    """

    is_heavy = True

    seed: int

    def infer(self, words: TensorType, starts: TensorType, lengths: TensorType) -> TensorType:
        self.expect(words.dtype is UINT32 and starts == lengths and starts.dtype is INT64, "messages", words, starts)
        return TensorType(UINT32, starts.shape)

    def reference(self, words: Array, starts: Array, lengths: Array) -> Array:
        states = np.full(starts.shape, self.seed, np.uint32)
        for step in range(lengths.max(initial=0) // 4):
            is_going = step < lengths // 4
            states[is_going] = _absorbed(states[is_going], words[starts[is_going] + step])
        return np.asarray(_finished(states, words[starts + lengths // 4], lengths.astype(np.uint32)))

    def element(self, k: KernelBuilder, index: Index, words: Operand, starts: Operand, lengths: Operand) -> Value:
        state, at = k.variable(self.seed, UINT32), k.variable(starts[index])
        last = starts[index] + (lengths[index] >> 2)
        with k.repeat(lambda: at.get() < last), k.when(at.get() < last):
            state.set(_absorbed(state.get(), words[k.size(at.get(), below=words.shape[0]),]))
            at.set(at.get() + 1)
        result: Value = _finished(state.get(), words[k.size(last, below=words.shape[0]),], lengths[index].to(UINT32))
        return result

    def cost(self, *inputs: TensorType) -> Size:
        return 64


# These serve arrays and a kernel's values alike.


def _rotated(x: Any, bits: int) -> Any:
    return x << bits | x >> 32 - bits


def _scrambled(word: Any) -> Any:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _absorbed(state: Any, word: Any) -> Any:
    return _rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64


def _finished(state: Any, tail: Any, length: Any) -> Any:
    state = state ^ _scrambled(tail) ^ length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16
