"""Constants, views, slices, padding and concatenation, with static sizes or dynamic ones."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.integers import as_index, as_shape
from tensorkiln.frontends.stablehlo.module import Dense
from tensorkiln.frontends.stablehlo.registry import ALL, converter
from tensorkiln.frontends.stablehlo.translation import Call, Value, tensors_in
from tensorkiln.graph import Tensor, building, current_graph, current_origins
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.shapes import broadcast_along, dilate, update_slice
from tensorkiln.ops.special.fft import Complex
from tensorkiln.sizes import Size


@converter("constant", "chlo.constant", "arith.constant", is_elementwise=True)
def constant(call: Call) -> Value:
    type = call.type()
    if not isinstance(value := call["value"], Dense):
        raise UnsupportedError(f"holds its elements as {str(value)[:40]}, which is not supported")
    if not type.is_complex:
        return ops.broadcast_to(ops.constant(value.array), call.shape)
    return Complex(*(ops.broadcast_to(ops.constant(value.array[..., part]), call.shape) for part in range(2)))


@converter("chlo.constant_like", is_elementwise=True)
def constant_like(call: Call, x: Tensor) -> Tensor:
    return ops.full(x.shape, call["value"], call.dtype)


def _shape(call: Call, given: Tensor | None) -> Sequence[Size]:
    """The result's, which the dynamic form of an operation has as its last operand."""
    return call.shape if given is None else as_shape(given)


def iota_along(shape: Sequence[Size], axis: int, dtype: DType) -> Tensor:
    return ops.broadcast_to(ops.along(ops.cast(ops.iota(shape[axis]), dtype), axis, len(shape)), shape)


@converter("iota", "dynamic_iota")
def iota(call: Call, shape: Tensor | None = None) -> Value:
    real = iota_along(_shape(call, shape), call["iota_dimension"], call.dtype)
    return Complex(real, ops.full(real.shape, 0, call.dtype)) if call.type().is_complex else real


@converter("get_dimension_size", takes_any_value=True)
def get_dimension_size(call: Call, x: Value) -> Tensor:
    return ops.from_sizes([tensors_in([x])[0].shape[call["dimension"]]], (), INT32)


@converter("set_dimension_size", moves=1)
def set_dimension_size(call: Call, x: Tensor, size: Tensor) -> Tensor:
    """An axis of a bounded size, as TensorFlow writes after a unique or a where."""
    axis, count = call["dimension"], as_length(as_index(size), "a size")
    ops.require(sizes.at_most(count, x.shape[axis]), "cannot take {0} elements of {1}", count, x.shape[axis])
    return ops.narrow(x, axis, 0, count)


@converter("broadcast_in_dim", "dynamic_broadcast_in_dim", moves=1)
def broadcast_in_dim(call: Call, x: Tensor, shape: Tensor | None = None) -> Tensor:
    lengths = _shape(call, shape)
    # Equal numbers merge, and the names of all their users would end up on each dispatch that has one.
    with building(current_graph(), () if x.is_constant and x.count == 1 else current_origins()):
        return broadcast_along(x, call["broadcast_dimensions"], lengths)


@converter("broadcast", moves=1)
def broadcast(call: Call, x: Tensor) -> Tensor:
    return ops.broadcast_to(x, (*call["broadcast_sizes"], *x.shape))


@converter("reshape", "dynamic_reshape", moves=1)
def reshape(call: Call, x: Tensor, given: Tensor | None = None) -> Tensor:
    shape = _shape(call, given)
    ops.require_equal(x.count, sizes.product(shape), "cannot reshape {0} elements to a shape that holds {1}")
    return ops.reshape(x, shape)


@converter("transpose", moves=1)
def transpose(call: Call, x: Tensor) -> Tensor:
    return ops.transpose(x, call["permutation"])


@converter("reverse", moves=1)
def reverse(call: Call, x: Tensor) -> Tensor:
    for axis in call["dimensions"]:
        x = ops.flip(x, axis)
    return x


@converter("concatenate", moves=ALL)
def concatenate(call: Call, *pieces: Tensor) -> Tensor:
    return ops.concat(pieces, call["dimension"])


def _vectors(call: Call, given: Sequence[Tensor], *names: str) -> list[Sequence[Size]]:
    """The attributes of an operation's static form, or the operands that its dynamic form has in their place."""
    return [ops.as_sizes(x) for x in given] if given else [call[name] for name in names]


@converter("slice", "real_dynamic_slice", moves=1)
def strided_slice(call: Call, x: Tensor, *given: Tensor) -> Tensor:
    starts, ends, steps = _vectors(call, given, "start_indices", "limit_indices", "strides")
    shape = []
    for start, end, step, length in zip(starts, ends, steps, x.shape, strict=True):
        ops.require(sizes.less(0, step), "needs a positive stride, but got {0}", step)
        is_inside = sizes.all_of([sizes.at_most(0, start), sizes.at_most(start, end), sizes.at_most(end, length)])
        ops.require(is_inside, "cannot slice from {0} to {1} of an axis of size {2}", start, end, length)
        shape.append(sizes.ceil_divide(as_length(end - start, "a length"), sizes.maximum(step, 1)))
    return ops.strided_slice(x, starts, steps, shape)


def _clamped(starts: Sequence[Tensor], window: Sequence[Size], shape: Sequence[Size]) -> list[Size]:
    """A window that would not fit is moved until it does."""
    clamped: list[Size] = []
    for start, length, size in zip(starts, window, shape, strict=True):
        ops.require(sizes.at_most(length, size), "got a window of {0} for an axis of size {1}", length, size)
        clamped.append(0 if length == size else sizes.clamp(as_index(start), 0, size - length))
    return clamped


@converter("dynamic_slice", moves=1)
def dynamic_slice(call: Call, x: Tensor, *starts: Tensor) -> Tensor:
    return ops.strided_slice(x, _clamped(starts, call["slice_sizes"], x.shape), (1,) * x.rank, call["slice_sizes"])


@converter("dynamic_update_slice", moves=2)
def dynamic_update_slice(call: Call, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return update_slice(x, update, _clamped(starts, update.shape, x.shape))


@converter("pad", "dynamic_pad", moves=2)
def pad(call: Call, x: Tensor, fill: Tensor, *given: Tensor) -> Tensor:
    before, after, between = _vectors(call, given, "edge_padding_low", "edge_padding_high", "interior_padding")
    x = dilate(x, [as_length(amount, "interior padding") + 1 for amount in between], fill)
    for size in map(sizes.total, zip(before, x.shape, after, strict=True)):
        as_length(size, "padded sizes")
    return ops.pad(x, before, after, fill)
