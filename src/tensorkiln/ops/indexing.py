"""Gather and scatter, with bounds checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT64, UINT64, Array
from tensorkiln.errors import Code, Coded, InputError, ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.arithmetic import add, cast, divide, elementwise, equal, full, subtract
from tensorkiln.ops.checks import require
from tensorkiln.ops.constants import apply, iota
from tensorkiln.ops.forms import Map, Operand, Procedure, Result
from tensorkiln.ops.reduction import Combiner, with_axes
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import along, broadcast_to, narrow, reshape, unsqueeze
from tensorkiln.sizes import Index, Shape, Size

BAD_INDEX = Coded("got the index {0} for an axis of size {1}", Code.BAD_INDEX)


@dataclass(frozen=True)
class Gather(Map):
    """`result[i] = data[j]`, where each entry of `j` is an entry of `i` or an element `indices[n][i]`.

    The index tensors have the result's shape. A negative index counts from the end, and one outside is an error.
    """

    #: For each axis of the data, the axis of the result that it follows, or None if the next index tensor says.
    follows: tuple[int | None, ...]

    def infer(self, data: TensorType, *indices: TensorType) -> TensorType:
        shape = indices[0].shape
        self.expect(data.rank == len(self.follows), "data of that rank", data)
        self.expect(len(indices) == self.follows.count(None), "an index for each free axis", *indices)
        self.expect(all(x.dtype.is_integer and x.shape == shape for x in indices), "integers of one shape", *indices)
        return TensorType(data.dtype, shape)

    def reference(self, data: Array, *indices: Array) -> Array:
        return np.asarray(data[checked_positions(self.follows, data.shape, indices[0].shape, indices)], data.dtype)

    def on_sizes(self, *inputs: Array) -> Array | None:
        are_known = all(isinstance(size, int) for array in inputs[1:] for size in array.flat)
        return self.reference(*inputs) if are_known else None

    def element(self, k: KernelBuilder, index: Index, data: Operand, *indices: Operand) -> Value:
        source, is_valid = checked_source(k, self.follows, data.shape, index, indices)
        return k.choose(is_valid, lambda: data[source], lambda: 0)

    def cost(self, *inputs: TensorType) -> Size:
        return 4


def range_message(what: str) -> str:
    return f"needs {what} from {{1}} to {{2}}, but got {{0}}"


def require_in_range(x: Array, what: str, lowest: Size, highest: Size) -> None:
    if (bad := x[(x < lowest) | (x > highest)]).size:
        raise InputError(range_message(what).format(bad[0], lowest, highest))


def checked_positions(
    follows: Sequence[int | None], lengths: Sequence[int], shape: Sequence[int], indices: Sequence[Array]
) -> tuple[Array, ...]:
    """NumPy's index into data of those lengths, for all elements of the shape at once."""
    own, given = np.indices(shape, sparse=True), iter(indices)
    positions = tuple(next(given).astype(np.int64) if axis is None else own[axis] for axis in follows)
    for position, size in zip(positions, lengths, strict=True):
        if all(shape) and (bad := position[(position < -size) | (position >= size)]).size:
            raise InputError(BAD_INDEX.format(bad[0], size), code=Code.BAD_INDEX)
    return positions


def checked_source(
    k: KernelBuilder,
    follows: Sequence[int | None],
    lengths: Shape,
    index: Index,
    indices: Sequence[Operand],
    nonnegative: str | None = None,
    *,
    is_silent: bool = False,
) -> tuple[Index, Value]:
    """One element's index into data of those lengths, and whether it may be used."""
    given = iter(indices)
    source: list[Size] = []
    is_valid = k.constant(True, BOOL)
    for axis, size in zip(follows, lengths, strict=True):
        if axis is None:
            own = next(given)[index]
            position, is_inside = _bounded(k, own, size) if is_silent else checked_index(k, own, size, nonnegative)
            is_valid &= is_inside
        source.append(position if axis is None else index[axis])
    return tuple(source), is_valid


def _bounded(k: KernelBuilder, given: Value, size: Size) -> tuple[Size, Value]:
    position = given.to(INT64)
    return k.size(position, below=size), position.bitcast(UINT64) < size


def checked_index(k: KernelBuilder, given: Value, size: Size, nonnegative: str | None = None) -> tuple[Size, Value]:
    """An index from data, and whether it may be used. A bad one is reported. See `Scatter.nonnegative`."""
    given = given.to(INT64)
    position = given if nonnegative else where(given < 0, given + size, given)
    is_inside = position.bitcast(UINT64) < size
    if nonnegative:
        k.report(~is_inside, given, range_message(nonnegative), 0, size - 1)
    else:
        k.report(~is_inside, given, BAD_INDEX, size)
    return k.size(position, below=size), is_inside


def gather(data: Tensor, follows: Sequence[int | None], indices: Sequence[Tensor], shape: Sequence[Size]) -> Tensor:
    """See `Gather`. The indices are broadcast to the result's shape, and followed axes must fit into the data's."""
    if not all(x.dtype.is_integer for x in indices):
        raise ModelError(f"needs integer indices, but got {indices[0].dtype}")
    return apply(Gather(tuple(follows)), data, *(broadcast_to(x, shape) for x in indices))


def take(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `numpy.take`."""
    axis %= data.rank
    behind = data.rank - axis - 1
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    follows = [*range(axis), None, *range(len(shape) - behind, len(shape))]
    return gather(data, follows, [reshape(indices, indices.shape + (1,) * behind)], shape)


def follows_except(axis: int, rank: int) -> list[int | None]:
    """The `follows` of `take_along_axis`: one axis is indexed, and each of the others follows itself."""
    return [None if other == axis % rank else other for other in range(rank)]


def follows_along(data: Tensor, indices: Tensor, axis: int) -> list[int | None]:
    """`follows_except`, with a check that the indices fit the data along the other axes."""
    for other, (count, length) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis % data.rank:
            require(sizes.at_most(count, length), "got {0} indices along an axis of size {1}", count, length)
    return follows_except(axis, data.rank)


def nd_indices(data: Tensor, indices: Tensor, batch: int, depth: int) -> tuple[list[int | None], list[Tensor], Shape]:
    """The arguments of `gather` for gather-ND: after `batch` shared axes, `depth` coordinates lie in the last axis."""
    front, rest = indices.shape[:-1], data.shape[batch + depth :]
    coordinates = [reshape(narrow(indices, -1, axis, 1), front + (1,) * len(rest)) for axis in range(depth)]
    return [*range(batch), *[None] * depth, *range(len(front), len(front) + len(rest))], coordinates, front + rest


def one_hot(indices: Tensor, depth: Size, axis: int) -> Tensor:
    """Bools, with `depth` classes along an axis on which the int64 indices have size 1."""
    return equal(along(iota(depth), axis, indices.rank), indices)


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
    #: What errors call the indices, if a negative one is an error and does not count from the end.
    nonnegative: str | None = None
    #: Whether an update is dropped if an index is negative or too large, and is no error.
    drops_outside: bool = False
    #: A promise that no two updates go to one element, so that all may happen side by side.
    is_unique: bool = False

    @property
    def is_idempotent(self) -> bool:
        return self.combiner is None

    def _is_parallel(self, axis: int) -> bool:
        return self.is_unique or axis in self.follows

    def infer(self, data: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        self.expect(data.rank == len(self.follows) and data.dtype is updates.dtype, "matching data", data, updates)
        self.expect(len(indices) == self.follows.count(None), "an index for each free axis", *indices)
        self.expect(all(x.shape == updates.shape for x in indices), "indices of the updates' shape", updates, *indices)
        return data

    def reference(self, data: Array, updates: Array, *indices: Array) -> Array:
        result, lengths = data.copy(), np.array(data.shape)[[axis is None for axis in self.follows]]
        if self.nonnegative:
            for given, size in zip(indices, lengths, strict=True):
                require_in_range(given, self.nonnegative, 0, size - 1)
        is_kept = np.ones(updates.shape, bool)
        if self.drops_outside:
            for given, size in zip(indices, lengths, strict=True):
                is_kept &= (given >= 0) & (given < size)
            if not is_kept.any():
                return result
            indices = tuple(np.where(is_kept, given, 0) for given in indices)
        positions = checked_positions(self.follows, data.shape, updates.shape, indices)
        targets = tuple(np.broadcast_to(position, updates.shape)[is_kept] for position in positions)
        if self.combiner is None:
            result[targets] = updates[is_kept]
        else:
            getattr(np, self.combiner).at(result, targets, updates[is_kept])
        return result

    def space(self, data: TensorType, updates: TensorType, *indices: TensorType) -> Shape:
        return self.finest_space(data, updates)[:-1]

    def finest_space(self, data: TensorType, updates: TensorType, *indices: TensorType) -> Shape:
        return tuple(size if self._is_parallel(axis) else 1 for axis, size in enumerate(updates.shape))

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (_, updates, *indices), (result,) = operands, results
        *leading, last = range(len(updates.shape))
        serial = [axis for axis in leading if not self._is_parallel(axis)]
        for steps in k.loops([updates.shape[axis] for axis in serial]):
            length = updates.shape[last]
            for column in (index[last:] or k.vectors(length)) if self._is_parallel(last) else k.loop(length):
                source = (*with_axes(index[:last], serial, steps), column)
                target, is_valid = checked_source(
                    k, self.follows, result.shape, source, indices, self.nonnegative, is_silent=self.drops_outside
                )
                with k.when(is_valid):
                    value = updates[source]
                    result[target] = SCALARS[self.combiner].lower(result[target], value) if self.combiner else value


def scatter(
    data: Tensor,
    follows: Sequence[int | None],
    indices: Sequence[Tensor],
    updates: Tensor,
    combiner: Combiner | None = None,
    *,
    nonnegative: str | None = None,
    drops_outside: bool = False,
    is_unique: bool = False,
) -> Tensor:
    """See `Scatter`. The indices are broadcast to the updates' shape, and followed axes must fit into the data's."""
    if data.dtype is not updates.dtype:
        raise ModelError(f"needs updates of the data's type, {data.dtype}, but got {updates.dtype}")
    if not all(x.dtype.is_integer for x in indices):
        raise ModelError(f"needs integer indices, but got {indices[0].dtype}")
    if data.dtype is BOOL and combiner in ("add", "multiply"):
        combiner = "maximum" if combiner == "add" else "minimum"
    updates = updates if updates.rank else unsqueeze(updates, 0)
    broadcasted = (broadcast_to(x, updates.shape) for x in indices)
    return apply(Scatter(tuple(follows), combiner, nonnegative, drops_outside, is_unique), data, updates, *broadcasted)


def scatter_mean(data: Tensor, follows: Sequence[int | None], indices: Sequence[Tensor], updates: Tensor) -> Tensor:
    """The mean of each element and its updates. Integers round down."""
    if data.dtype is BOOL:
        raise ModelError("cannot take the mean of bools")
    counts = scatter(full(data.shape, 1, INT64), follows, indices, full(updates.shape, 1, INT64), "add")
    dtype = data.dtype.computed if data.dtype.is_float or data.dtype.bits == 64 else INT64
    counts, own, others = (cast(x, dtype) for x in (counts, data, updates))
    shares = gather(counts, follows, indices, updates.shape) if indices else broadcast_to(counts, updates.shape)

    def total(own: Tensor, others: Tensor) -> Tensor:
        return scatter(own, follows, indices, others, "add")

    # Dividing first keeps a sum from overflowing where the mean would not.
    whole = total(divide(own, counts), divide(others, shares))
    if dtype.is_float:
        return cast(whole, data.dtype)
    rest = total(elementwise("fmod", own, counts), elementwise("fmod", others, shares))
    carried = divide(subtract(rest, elementwise("remainder", rest, counts)), counts)
    return cast(add(whole, carried), data.dtype)
