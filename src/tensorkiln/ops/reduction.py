"""Reductions along axes: sum, product, maximum, minimum, mean, Lp norms and log-sum-exp."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.arithmetic import add, cast, divide, elementwise, exp, less, log, multiply, select, sqrt, subtract
from tensorkiln.ops.checks import require
from tensorkiln.ops.constants import apply, object_array
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.sizes import Index, Size

#: The rows of `SCALARS` that can reduce.
Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]


def identity_of(combiner: Combiner, dtype: DType) -> float:
    return {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combiner]


@dataclass(frozen=True)
class Reduce(Map):
    """The reduced axes stay, with size 1. The order in which elements combine is the schedule's choice."""

    is_heavy = True

    combiner: Combiner
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype.kind in SCALARS[self.combiner].kinds, "a type that it can combine", x)
        return TensorType(x.dtype, tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))

    def reference(self, x: Array) -> Array:
        initial = identity_of(self.combiner, DType.of(x.dtype))
        combine: np.ufunc = getattr(np, self.combiner)
        return np.asarray(combine.reduce(x, self.axes, dtype=x.dtype, keepdims=True, initial=initial))

    def on_sizes(self, *inputs: Array) -> Array | None:
        (x,) = inputs
        fold = {"add": sizes.total, "multiply": sizes.product}.get(self.combiner)
        if fold is None or len(self.axes) != x.ndim:
            return None
        return object_array([fold(x.flat)], (1,) * x.ndim)

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        result = k.variable(identity_of(self.combiner, x.dtype), x.dtype.computed)
        for reduced in k.loops([x.shape[axis] for axis in self.axes]):
            result.set(SCALARS[self.combiner].lower(result.get(), x[with_axes(index, self.axes, reduced)]))
        return result.get()

    def cost(self, x: TensorType) -> Size:
        return sizes.product(x.shape[axis] for axis in self.axes)


def with_axes(index: Index, axes: Iterable[int], positions: Iterable[Size]) -> Index:
    """An index with the entries of some axes changed."""
    changed = dict(zip(axes, positions, strict=True))
    return tuple(changed.get(axis, position) for axis, position in enumerate(index))


def reduce(combiner: Combiner, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    reduced = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    return apply(Reduce(combiner, reduced), x) if reduced else x


def mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = {axis % x.rank for axis in axes}
    return divide(reduce("add", x, axes), sizes.product(x.shape[axis] for axis in axes))


def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("add", multiply(x, x), axes)


def vector_norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    """The Lp norm. Order 0 counts the elements that are not zero."""
    magnitudes = elementwise("absolute", x)
    if math.isinf(order):
        require_elements(x, axes)
        return reduce("maximum" if order > 0 else "minimum", magnitudes, axes)
    if order in (0, 1):
        return reduce("add", magnitudes if order else cast(cast(x, BOOL), x.dtype), axes)
    if order == 2:
        return sqrt(sum_of_squares(x, axes))
    return elementwise("power", reduce("add", elementwise("power", magnitudes, order), axes), 1 / order)


def require_elements(x: Tensor, axes: Sequence[int]) -> None:
    require(sizes.all_of(sizes.less(0, x.shape[axis]) for axis in axes), "cannot find the extreme of no elements")


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Shifted by the maximum, where that is finite, so that no exponential overflows."""
    largest = reduce("maximum", x, axes)
    shift = select(less(elementwise("absolute", largest), math.inf), largest, 0)
    return add(log(reduce("add", exp(subtract(x, shift)), axes)), shift)
