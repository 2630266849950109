"""KV caches: attention on a cache of slots, and a cache that grows. The schedule updates both in place."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.arithmetic import add, cast
from tensorkiln.ops.checks import divide_evenly, require
from tensorkiln.ops.constants import apply, iota
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.nn.attention import attention_of, scale_step, softcap_steps, window_steps
from tensorkiln.ops.views import along, broadcast_to, reshape, unsqueeze, with_axis, with_shape
from tensorkiln.sizes import Index, Size


@dataclass(frozen=True)
class Extend(Map):
    """A cache at a length that is no shorter, with the entries that are in use: those in front of `counts`.

    Nothing may depend on the others. They are zeros, but in a donated cache they stay as they were.
    """

    moves_only = True

    axis: int
    length: Size

    def infer(self, cache: TensorType, counts: TensorType) -> TensorType:
        shape = with_axis(cache.shape, self.axis, self.length)
        self.expect(counts == TensorType(INT64, shape), "a count for each element", cache, counts)
        return TensorType(cache.dtype, shape)

    def reference(self, cache: Array, counts: Array) -> Array:
        result = np.zeros(counts.shape, cache.dtype)
        result[tuple(map(slice, cache.shape))] = cache
        result[np.indices(counts.shape, sparse=True)[self.axis] >= counts] = 0
        return result

    def element(self, k: KernelBuilder, index: Index, cache: Operand, counts: Operand) -> Value:
        position, held = index[self.axis], cache.shape[self.axis]
        is_used = (k.value(position) < counts[index]) & (k.value(position) < held)
        return k.choose(is_used, lambda: cache[with_axis(index, self.axis, k.let(position, below=held))], lambda: 0)


def extend(cache: Tensor, axis: int, length: Size, counts: Tensor) -> Tensor:
    """See `Extend`. The counts are broadcast to the result."""
    return apply(Extend(axis, length), cache, broadcast_to(counts, with_axis(cache.shape, axis, length)))


def write_entries(cache: Tensor, new: Tensor, starts: Tensor, slots: Tensor | None = None) -> Tensor:
    """The cache with each sequence's new keys or values from its start on. The caller has checked that they fit.

    `starts` and `slots` are `[batch, 1, 1, 1]`. Without slots, the cache's first axis is the batch.
    """
    positions = add(along(iota(new.shape[2]), 2, 4), starts)
    follows, indices = ([0, 1, None, 3], [positions]) if slots is None else ([None, 1, None, 3], [slots, positions])
    return scatter(cache, follows, indices, new, drops_outside=True, is_unique=True)


def cached_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    starts: Tensor,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    arithmetic: DType | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention of new tokens to themselves and to a cache. Gives that, and the two caches with them added.

    Sequence `b` is written to slot `slots[b]` from position `starts[b]`, and no two may write to the same place.
    Nothing past its end is read. Its result does not depend on the other sequences, its slot or the capacity.

    Args:
        queries: `[batch, heads, length, depth]`, as the result is.
        keys: `[batch, kv_heads, length, depth]`, as the values are.
        key_cache: `[slots, kv_heads, capacity, depth]`, in any floating-point type, as the values' is.
        window: How many keys a query attends to, its own among them. None means all.
        arithmetic: That of a prompt's products, as in `Attention`.
    """
    batch, heads, length, depth = queries.shape
    count, kv_heads, capacity, _ = key_cache.shape
    width = value_cache.shape[3]
    require(sizes.at_most(length, capacity), "cannot write {0} tokens into a cache of {1}", length, capacity)
    require(sizes.at_most(sizes.minimum(batch, 1), count), "got {0} sequences for a cache with no slots", batch)
    slots = along(in_range(with_shape(slots, [batch]), "slots", 0, count - 1), 0, 4)
    starts = along(in_range(with_shape(starts, [batch]), "starts", 0, capacity - length), 0, 4)

    entries = [
        (with_shape(cache, [count, kv_heads, capacity, size]), with_shape(new, [batch, kv_heads, length, size]))
        for cache, new, size in ((key_cache, keys, depth), (value_cache, values, width))
    ]
    caches = [write_entries(cache, cast(new, cache.dtype), starts, slots) for cache, new in entries]

    group = divide_evenly(heads, kv_heads)
    grouped = reshape(queries, [batch, kv_heads, group, length, depth])
    shared = [broadcast_to(unsqueeze(x, 2), [count, kv_heads, group, *x.shape[2:]]) for x in caches]
    steps = [scale_step(queries, scale), *softcap_steps(softcap or 0)]
    steps += window_steps(queries, key_cache, unsqueeze(starts, 1), left=window - 1 if window else -1, right=0)
    operator, inputs = attention_of(grouped, shared[0], shared[1], steps, None, unsqueeze(slots, 1))
    attended = apply(replace(operator, arithmetic=arithmetic), *inputs)
    return reshape(attended, [batch, heads, length, width]), caches[0], caches[1]
