"""Elementwise operators, casts and bitcasts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Interpreter, Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, conversions
from tensorkiln.ops.constants import apply, object_array, scalar
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import broadcast, broadcast_to
from tensorkiln.sizes import Expression, Index, Size

#: A number or a size takes the type of the tensors that it meets.
TensorLike: TypeAlias = Tensor | Expression | float


@dataclass(frozen=True)
class Elementwise(Map):
    """A row of `SCALARS`, on tensors of one shape."""

    operation: str

    @property
    def name(self) -> str:
        return self.operation

    @property
    def kind(self) -> str:
        return self.operation

    def infer(self, *inputs: TensorType) -> TensorType:
        scalar, last = SCALARS[self.operation], inputs[-1]
        typed = inputs[1:] if self.operation == "select" else inputs
        self.expect(all(x.shape == last.shape for x in inputs), "equal shapes", *inputs)
        self.expect(all(x.dtype is last.dtype and x.dtype.kind in scalar.kinds for x in typed), "one type", *inputs)
        return TensorType(BOOL if scalar.gives_bool else last.dtype, last.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(SCALARS[self.operation].reference(*inputs))

    def element(self, k: KernelBuilder, index: Index, *operands: Operand) -> Value:
        return SCALARS[self.operation].lower(*(operand[index] for operand in operands))

    def on_sizes(self, *inputs: Array) -> Array | None:
        if (operation := SCALARS[self.operation].on_sizes) is None:
            return None
        results = [operation(*operands) for operands in zip(*(array.flat for array in inputs), strict=True)]
        known = [result for result in results if result is not None]
        return object_array(known, inputs[0].shape) if len(known) == len(results) else None

    def cost(self, *inputs: TensorType) -> Size:
        return SCALARS[self.operation].cost


@dataclass(frozen=True)
class Cast(Map):
    """As in NumPy: floats round to the nearest float and towards zero to an integer, and integers wrap."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype.computed.numpy, copy=False).astype(self.dtype.numpy)

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Array:
        # Rounding to 16 bits or more is an error to measure; rounding to fewer is what the model means to do.
        is_exact = interpreter.in_fp64 and self.dtype.is_float and self.dtype.bits >= 16
        return inputs[0] if is_exact else self.reference(*inputs)

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        value = x[index]
        if value.dtype.is_float and self.dtype.is_integer and self.dtype.bits < 32:
            value = value.to(INT32)
        value = value.to(self.dtype.computed)
        return (
            conversions.upcast(conversions.downcast(value, self.dtype), self.dtype) if self.dtype.is_storage else value
        )

    def on_sizes(self, *inputs: Array) -> Array | None:
        if self.dtype is BOOL:
            return object_array([sizes.differs(size, 0) for size in inputs[0].flat], inputs[0].shape)
        return inputs[0] if self.dtype in (INT32, INT64) or (self.dtype.is_float and self.dtype.bits >= 32) else None


def elementwise(operation: str, *operands: TensorLike) -> Tensor:
    """Apply a scalar operation, broadcasting as NumPy does."""
    condition, typed = (operands[:1], operands[1:]) if operation == "select" else ((), operands)
    dtypes = list(dict.fromkeys(operand.dtype for operand in typed if isinstance(operand, Tensor)))
    if len(dtypes) != 1:
        raise ModelError(f"needs operands of one type, but got {' and '.join(map(str, dtypes))}")
    if dtypes[0].kind not in SCALARS[operation].kinds:
        raise ModelError(f"cannot apply '{operation}' to {dtypes[0]}")
    tensors = [x if isinstance(x, Tensor) else scalar(x, dtypes[0]) for x in (*condition, *typed)]
    if condition and tensors[0].dtype is not BOOL:
        raise ModelError(f"needs a bool condition, but got {tensors[0].dtype}")
    return apply(Elementwise(operation), *broadcast(*tensors))


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else apply(Cast(dtype), x)


def upcast(x: Tensor) -> Tensor:
    """From a storage type to its compute type, so that a formula of several steps rounds only its result."""
    return cast(x, x.dtype.computed)


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """Downcast to a small float type, clamping to its finite range."""
    largest = dtype.limits.largest
    return cast(clip(cast(x, FLOAT32), -largest, largest), dtype)


def full(shape: Sequence[Size], value: float | Size, dtype: DType) -> Tensor:
    return broadcast_to(scalar(value, dtype), shape)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """Integers round towards zero."""
    is_float = any(isinstance(x, Tensor) and x.dtype.is_float for x in (a, b))
    return elementwise("divide" if is_float else "quotient", a, b)


def clip(x: Tensor, lowest: TensorLike, highest: TensorLike) -> Tensor:
    return minimum(maximum(x, lowest), highest)


add = partial(elementwise, "add")
subtract = partial(elementwise, "subtract")
multiply = partial(elementwise, "multiply")
maximum = partial(elementwise, "maximum")
minimum = partial(elementwise, "minimum")
equal = partial(elementwise, "equal")
less = partial(elementwise, "less")
less_equal = partial(elementwise, "less_equal")
select = partial(elementwise, "select")
exp = partial(elementwise, "exp")
log = partial(elementwise, "log")
sqrt = partial(elementwise, "sqrt")


@dataclass(frozen=True)
class Bitcast(Map):
    source: DType
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype is self.source and x.dtype.bits == self.dtype.bits, "a type of that width", x)
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.astype(self.source.numpy).view(self.dtype.numpy)

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        bits = (
            conversions.downcast(x[index], self.source) if self.source.is_storage else x[index].bitcast(self.source.raw)
        )
        return conversions.upcast(bits, self.dtype) if self.dtype.is_storage else bits.bitcast(self.dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """A bool counts as a byte."""
    if BOOL in (x.dtype, dtype):
        return cast(bitcast(cast(x, UINT8) if x.dtype is BOOL else x, UINT8 if dtype is BOOL else dtype), dtype)
    if x.dtype.bits != dtype.bits:
        raise ModelError(f"cannot read {x.dtype} as {dtype}, which has another width")
    return x if x.dtype is dtype else apply(Bitcast(x.dtype, dtype), x)


def is_negative(x: Tensor) -> Tensor:
    """Minus zero is."""
    return less(bitcast(x, DType.of(f"int{x.dtype.bits}")), 0)


def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    return select(elementwise("xor", is_negative(x), is_negative(sign)), elementwise("negate", x), x)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = elementwise("absolute", y), elementwise("absolute", x)
    # Two zeros or two infinities have no quotient, but they have an angle.
    slope = select(equal(rise, run), minimum(multiply(rise, math.inf), 1), divide(rise, run))
    angle = elementwise("atan", select(equal(maximum(rise, run), 0), 0, slope))
    return copy_sign(select(is_negative(x), subtract(math.pi, angle), angle), y)
