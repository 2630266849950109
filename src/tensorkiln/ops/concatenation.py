"""Concatenation and padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.constants import apply, scalar
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.reduction import with_axes
from tensorkiln.ops.views import numbers, reshape, unsqueeze, with_axis, with_shape
from tensorkiln.sizes import Index, Size

EdgeMode: TypeAlias = Literal["edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Concat(Map):
    moves_only = True

    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        rests = {(x.dtype, with_axis(x.shape, self.axis, 0)) for x in inputs}
        self.expect(len(rests) == 1, "tensors that differ along that axis only", *inputs)
        length = sizes.total(x.shape[self.axis] for x in inputs)
        return TensorType(inputs[0].dtype, with_axis(inputs[0].shape, self.axis, length))

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def element(self, k: KernelBuilder, index: Index, *operands: Operand) -> Value:
        def search(pieces: Sequence[Operand], position: Size) -> Value:
            if len(pieces) == 1:
                length = pieces[0].shape[self.axis]
                own = position if sizes.proves_within(position, length) else k.let(position, below=length)
                return pieces[0][with_axis(index, self.axis, own)]
            front, back = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
            border = sizes.total(piece.shape[self.axis] for piece in front)
            is_front = sizes.less(position, border)
            return k.choose(is_front, lambda: search(front, position), lambda: search(back, position - border))

        return search([x for x in operands if x.shape[self.axis] != 0] or operands[:1], index[self.axis])


@dataclass(frozen=True)
class Pad(Map):
    """Constant padding. A negative amount crops."""

    before: tuple[Size, ...]
    after: tuple[Size, ...]

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        self.expect(fill == TensorType(x.dtype, ()), "a scalar of the tensor's type", x, fill)
        return TensorType(x.dtype, tuple(map(sizes.total, zip(self.before, x.shape, self.after, strict=True))))

    def reference(self, x: Array, fill: Array) -> Array:
        amounts = list(zip(numbers(self.before), numbers(self.after), strict=True))
        grown = np.pad(x, [(max(before, 0), max(after, 0)) for before, after in amounts], constant_values=fill)
        ends = [size + min(after, 0) for size, (_, after) in zip(grown.shape, amounts, strict=True)]
        return grown[tuple(slice(max(-before, 0), end) for (before, _), end in zip(amounts, ends, strict=True))]

    def element(self, k: KernelBuilder, index: Index, x: Operand, fill: Operand) -> Value:
        source = [position - before for position, before in zip(index, self.before, strict=True)]
        padded = [axis for axis, amounts in enumerate(zip(self.before, self.after, strict=True)) if amounts != (0, 0)]

        def load(checked: Index) -> Value:
            return x[with_axes(index, padded, checked)]

        return k.inside([source[axis] for axis in padded], [x.shape[axis] for axis in padded], load, fill[()])


@dataclass(frozen=True)
class PadFromEdges(Map):
    """Pads one axis with its own elements, as `numpy.pad` does. No amount is negative."""

    axis: int
    before: Size
    after: Size
    mode: EdgeMode

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, with_axis(x.shape, self.axis, self.before + x.shape[self.axis] + self.after))

    def reference(self, x: Array) -> Array:
        positions = np.pad(np.arange(x.shape[self.axis]), numbers([self.before, self.after]), self.mode)
        return np.take(x, positions, self.axis)

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        position, length = index[self.axis] - self.before, x.shape[self.axis]
        period = sizes.maximum(2 * length - 2 if self.mode == "reflect" else length, 1)
        if self.mode == "edge":
            source = sizes.clamp(position, 0, length - 1)
        else:
            source = position % period
            source = source if self.mode == "wrap" else sizes.minimum(source, period - source)

        def load(at: Size) -> Value:
            return x[with_axis(index, self.axis, at if sizes.proves_within(at, length) else k.let(at, below=length))]

        return k.choose(sizes.within(position, length), lambda: load(position), lambda: load(source))


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    if any((x.dtype, x.rank) != (first.dtype, first.rank) for x in tensors):
        raise ModelError(f"needs tensors of one type and rank, but got {', '.join(repr(x.type) for x in tensors)}")
    axis %= first.rank
    # A constant size tells more than a symbol that must equal it.
    shape = [
        min(axes, key=lambda size: not isinstance(size, int)) for axes in zip(*(x.shape for x in tensors), strict=True)
    ]
    pieces = [with_shape(x, with_axis(shape, axis, x.shape[axis])) for x in tensors]
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    return pieces[0] if len(pieces) == 1 else apply(Concat(axis), *pieces)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(x, axis) for x in tensors], axis)


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: Tensor | float = 0) -> Tensor:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    filler = reshape(fill, ()) if isinstance(fill, Tensor) else scalar(fill, x.dtype)
    return apply(Pad(tuple(before), tuple(after)), x, filler)


def pad_axis(x: Tensor, axis: int, before: Size, after: Size, fill: Tensor | float = 0) -> Tensor:
    return pad(x, with_axis((0,) * x.rank, axis, before), with_axis((0,) * x.rank, axis, after), fill)
