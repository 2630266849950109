"""Dropout of attention's weights, with no stored mask: each query has a seed, which is hashed with a key's position.

The forward and the backward kernels both make the mask as they go. Threefry for each weight would cost about as much
as its matmuls, so only the seeds are drawn, and the hash is the finaliser of Appleby's MurmurHash3.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import INT32, UINT32, Array, DType
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.arithmetic import cast
from tensorkiln.ops.constants import iota
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.views import broadcast_to
from tensorkiln.sizes import Index, Size


def _is_kept(rate: float, seeds: Any, positions: Any) -> Any:
    """On uint32 arrays, or on a kernel's values."""
    bits = seeds ^ (positions * 0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits ^ (bits >> 16)) >> 8 >= round(rate * 2**24)


def _gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0


def dropout_factor(rate: float, seed: Value, position: Value, dtype: DType) -> Value:
    """What a kernel multiplies a weight by."""
    return where(_is_kept(rate, seed.to(UINT32), position.to(UINT32)), seed.builder.constant(_gain(rate), dtype), 0)


def reference_factors(rate: float, seeds: Array, key_count: int) -> Array:
    """From `[..., queries, 1]` to `[..., queries, keys]`."""
    return np.where(_is_kept(rate, seeds.astype(np.uint32), np.arange(key_count, dtype=np.uint32)), _gain(rate), 0.0)


@dataclass(frozen=True)
class DropoutFactor(Map):
    """`dropout_factor` of each seed and position."""

    rate: float
    dtype: DType

    def infer(self, seeds: TensorType, positions: TensorType) -> TensorType:
        self.expect(seeds == positions and seeds.dtype is INT32, "int32 of one shape", seeds, positions)
        return TensorType(self.dtype, seeds.shape)

    def reference(self, seeds: Array, positions: Array) -> Array:
        return np.where(
            _is_kept(self.rate, seeds.astype(np.uint32), positions.astype(np.uint32)), _gain(self.rate), 0.0
        )

    def element(self, k: KernelBuilder, index: Index, seeds: Operand, positions: Operand) -> Value:
        return dropout_factor(self.rate, seeds[index], positions[index], self.dtype)

    def cost(self, *inputs: TensorType) -> Size:
        return 12


def dropout_factors(rate: float, seeds: Tensor, weights: Tensor) -> Tensor:
    """Materialised, with the type and the shape of the weights."""
    operands = (broadcast_to(x, weights.shape) for x in (seeds, cast(iota(weights.shape[-1]), INT32)))
    return add_node(DropoutFactor(rate, weights.dtype), *operands).output
