"""Gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, UINT8
from tensorkiln.frontends.torch.call import Call, Operand, ranked, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.indexing import follows_along, scatter
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.special.scan import accumulate, flat_nonzero, unravel
from tensorkiln.sizes import Shape

Indices = Sequence[Tensor | None]

_COMBINERS: dict[str | None, Combiner | None] = {
    None: None,
    **dict.fromkeys(["add", "sum", "mean"], "add"),
    **dict.fromkeys(["multiply", "prod"], "multiply"),
    "amax": "maximum",
    "amin": "minimum",
}


def _from_start(indices: Tensor, length: sizes.Size) -> Tensor:
    """Our gathers count a negative index from the end. Where PyTorch refuses one, this moves it out of range."""
    return ops.select(ops.less(indices, 0), ops.subtract(indices, length), indices)


@converter("embedding")
def embedding(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    return ops.take(table, _from_start(indices, table.shape[0]), 0)


@converter("index_select")
def index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return ops.take(ranked(x), _from_start(ranked(indices), ranked(x).shape[axis]), axis)


@converter("gather")
def gather(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    x, indices = ranked(x), ranked(indices)
    if 0 in indices.shape:
        return ops.full(indices.shape, 0, x.dtype)
    return ops.gather(x, follows_along(x, indices, axis), [_from_start(indices, x.shape[axis])], indices.shape)


@converter(
    "scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_add", "scatter_reduce.two"
)
def scatter_along(
    call: Call,
    x: Tensor,
    axis: int,
    indices: Tensor,
    new: Operand,
    *,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    x, indices, new = ranked(x), ranked(indices), typed(new, x.dtype)
    if 0 in indices.shape:
        return x
    for asked, length in zip(indices.shape, new.shape, strict=False):
        ops.require(sizes.at_most(asked, length), "has {0} indices along an axis with {1} updates", asked, length)
    new = ops.strided_slice(new, [0] * new.rank, [1] * new.rank, indices.shape) if new.rank else new
    follows, positions = follows_along(x, indices, axis), [_from_start(indices, x.shape[axis])]
    combiner = "add" if call.name == "scatter_add" else _COMBINERS[reduce]

    def put(data: Tensor, updates: Operand, combiner: Combiner | None) -> Tensor:
        return scatter(data, follows, positions, ops.broadcast_to(typed(updates, data.dtype), indices.shape), combiner)

    y = put(x if include_self or not combiner else put(x, identity_of(combiner, x.dtype), None), new, combiner)
    if reduce != "mean":
        return y
    counts = ops.cast(ops.maximum(put(ops.full(x.shape, include_self, INT64), 1, "add"), 1), y.dtype)
    return ops.divide(y if y.dtype.is_float else ops.subtract(y, ops.elementwise("remainder", y, counts)), counts)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def _advanced_indexing(x: Tensor, given: Indices) -> tuple[list[int | None], list[Tensor], Shape]:
    """NumPy's indexing by arrays, as the arguments of `ops.gather`."""
    indices: list[Tensor | None] = []
    for index in given:
        if index is not None and _is_mask(index):
            mask = ops.with_shape(index, x.shape[len(indices) : len(indices) + index.rank])
            indices += unravel(flat_nonzero(mask), mask.shape)
        else:
            indices.append(index)
    tensors = {axis: index for axis, index in enumerate(indices) if index is not None}
    common = ops.broadcast_shape(*(index.shape for index in tensors.values()))
    whole = [axis for axis in range(x.rank) if axis not in tensors]
    # Indexed axes give way to the indices' shape if they are neighbours. If not, that shape goes first.
    position = min(tensors) if max(tensors) - min(tensors) < len(tensors) else 0
    lengths = tuple(x.shape[axis] for axis in whole)
    positions = {axis: number + len(common) * (number >= position) for number, axis in enumerate(whole)}
    broadcasted = [ops.reshape(index, index.shape + (1,) * (len(whole) - position)) for index in tensors.values()]
    shape = lengths[:position] + common + lengths[position:]
    return [positions.get(axis) for axis in range(x.rank)], broadcasted, shape


@converter("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: Indices) -> Tensor:
    return ops.gather(x, *_advanced_indexing(x, indices))


@converter("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Tensor, indices: Indices, new: Tensor, adds: bool) -> Tensor:
    new, mask = ops.cast(new, x.dtype), indices[0]
    if len(indices) == 1 and mask is not None and _is_mask(mask) and new.count == 1 and not adds:
        is_chosen = ops.reshape(ops.cast(mask, BOOL), mask.shape + (1,) * (x.rank - mask.rank))
        return ops.select(is_chosen, ops.reshape(new, ()), x)
    follows, positions, shape = _advanced_indexing(x, indices)
    new = ops.squeeze(new, *range(new.rank - len(shape)))
    return scatter(x, follows, positions, ops.broadcast_to(new, shape), "add" if adds else None)


@converter("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = ops.broadcast(x, mask)
    flags = ops.reshape(mask, [x.count])
    numbers = accumulate("add", ops.cast(flags, INT64), 0)
    # Position 0 is a stand-in, which serves the elements that take nothing.
    supply = ops.pad(ops.reshape(source, [source.count]), [1], [0])
    return ops.select(mask, ops.reshape(ops.take(supply, numbers, 0), x.shape), x)


@converter("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    positions = flat_nonzero(ranked(x))
    return ops.stack(unravel(positions, x.shape), 1) if x.rank else ops.full([positions.count, 0], 0, INT64)


@converter("masked_select")
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = ops.broadcast(ranked(x), mask)
    return ops.take(ops.reshape(x, [x.count]), flat_nonzero(mask), 0)


@converter("repeat_interleave.Tensor")
def repeat_interleave(call: Call, counts: Tensor) -> Tensor:
    counts = ops.cast(counts, INT64)
    total = ops.read_size(ops.reduce("add", ops.maximum(counts, 0), [0]), sizes.Symbol("repeats"))
    return count_up_to(accumulate("add", counts, 0), total)


def count_up_to(marks: Tensor, length: sizes.Size) -> Tensor:
    """For each position below the length, how many of the marks are at or before it."""
    counts = scatter(ops.full([length + 1], 0, INT64), [None], [marks], ops.full(marks.shape, 1, INT64), "add")
    return accumulate("add", ops.narrow(counts, 0, 0, length), 0)
