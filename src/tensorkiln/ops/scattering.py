"""Writing into a copy of a tensor, at positions that other tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, INT64, Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.gathering import checked_positions, checked_source
from tensorkiln.ops.reduction import Combiner, with_axes
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.sizes import Index, Shape


@dataclass(frozen=True)
class Scatter(Procedure):
    """The reverse of `Gather`: the data, with `updates[i]` put where a gather's `result[i]` would come from.

    The index tensors have the shape of the updates. Updates to one element apply in row-major order.
    """

    updates_first = True

    #: For each axis of the data, the axis of the updates that it follows, or None if the next index tensor says.
    follows: tuple[int | None, ...]
    #: How an update joins what is there. None replaces it.
    combiner: Combiner | None = None

    def infer(self, data: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        self.expect(data.rank == len(self.follows) and data.dtype is updates.dtype, "matching data", data, updates)
        self.expect(len(indices) == self.follows.count(None), "an index for each free axis", *indices)
        self.expect(all(x.shape == updates.shape for x in indices), "indices of the updates' shape", updates, *indices)
        return data

    def reference(self, data: Array, updates: Array, *indices: Array) -> Array:
        result = data.copy()
        positions = checked_positions(self.follows, data.shape, updates.shape, indices)
        targets = tuple(np.broadcast_to(position, updates.shape).ravel() for position in positions)
        if self.combiner is None:
            result[targets] = updates.ravel()
        else:
            getattr(np, self.combiner).at(result, targets, updates.ravel())
        return result

    def space(self, data: TensorType, updates: TensorType, *indices: TensorType) -> Shape:
        return self.finest_space(data, updates)[:-1]

    def finest_space(self, data: TensorType, updates: TensorType, *indices: TensorType) -> Shape:
        return tuple(size if axis in self.follows else 1 for axis, size in enumerate(updates.shape))

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (_, updates, *indices), (result,) = operands, results
        *leading, last = range(len(updates.shape))
        serial = [axis for axis in leading if axis not in self.follows]
        for steps in k.loops([updates.shape[axis] for axis in serial]):
            length = updates.shape[last]
            for column in (index[last:] or k.vectors(length)) if last in self.follows else k.loop(length):
                source = (*with_axes(index[:last], serial, steps), column)
                target, is_valid = checked_source(k, self.follows, result.shape, source, indices)
                with k.when(is_valid):
                    value = updates[source]
                    result[target] = SCALARS[self.combiner].lower(result[target], value) if self.combiner else value


def scatter(
    data: Tensor,
    follows: Sequence[int | None],
    indices: Sequence[Tensor],
    updates: Tensor,
    combiner: Combiner | None = None,
) -> Tensor:
    """See `Scatter`. The indices are broadcast to the updates' shape, and followed axes must fit into the data's."""
    if data.dtype is not updates.dtype:
        raise ModelError(f"needs updates of the data's type, {data.dtype}, but got {updates.dtype}")
    if not all(x.dtype.is_integer for x in indices):
        raise ModelError(f"needs integer indices, but got {indices[0].dtype}")
    if data.dtype is BOOL and combiner in ("add", "multiply"):
        combiner = "maximum" if combiner == "add" else "minimum"
    updates = updates if updates.rank else ops.unsqueeze(updates, 0)
    spread = (ops.broadcast_to(x, updates.shape) for x in indices)
    return ops.apply(Scatter(tuple(follows), combiner), data, updates, *spread)


def scatter_mean(data: Tensor, follows: Sequence[int | None], indices: Sequence[Tensor], updates: Tensor) -> Tensor:
    """The mean of each element and its updates. Integers round down."""
    if data.dtype is BOOL:
        raise ModelError("cannot take the mean of bools")
    counts = scatter(ops.full(data.shape, 1, INT64), follows, indices, ops.full(updates.shape, 1, INT64), "add")
    dtype = data.dtype.computed if data.dtype.is_float or data.dtype.bits == 64 else INT64
    counts, own, others = (ops.cast(x, dtype) for x in (counts, data, updates))
    shares = ops.gather(counts, follows, indices, updates.shape) if indices else ops.broadcast_to(counts, updates.shape)

    def total(own: Tensor, others: Tensor) -> Tensor:
        return scatter(own, follows, indices, others, "add")

    # Dividing first keeps a sum from overflowing where the mean would not.
    whole = total(ops.divide(own, counts), ops.divide(others, shares))
    if dtype.is_float:
        return ops.cast(whole, data.dtype)
    rest = total(ops.elementwise("fmod", own, counts), ops.elementwise("fmod", others, shares))
    carried = ops.divide(ops.subtract(rest, ops.elementwise("remainder", rest, counts)), counts)
    return ops.cast(ops.add(whole, carried), data.dtype)
