"""Complex numbers and the FFT. An operator that is linear needs no converter here: it takes each part alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tensorkiln import ops, sizes
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call, Operand, as_complex, from_pairs
from tensorkiln.frontends.torch.registry import by_parts, complex_converter, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import atan2
from tensorkiln.ops.special import complex_math
from tensorkiln.ops.special.fft import Complex, inverse_real_transform, transform
from tensorkiln.sizes import Size

by_parts(
    """
    _to_copy _unsafe_view alias cat clone cumsum detach diagonal expand flip gather index.Tensor index_select
    lift_fresh_copy mean mean.dim neg permute prims::convert_element_type repeat scalar_tensor select.int slice.Tensor
    squeeze squeeze.dim squeeze.dims sum sum.dim_IntList t transpose.int unfold unsqueeze view _neg_view
    """,
    0,
)
by_parts("add.Scalar add.Tensor copy select_scatter slice_scatter sub.Scalar sub.Tensor", 0, 1)
by_parts("constant_pad_nd index_put", 0, 2)
by_parts("fill.Scalar full full_like", 1)
by_parts("where.self", 1, 2)
by_parts("empty.memory_format empty_like empty_permuted empty_strided")


def _computed(call: Call, z: Any) -> Complex:
    return Complex(*map(call.computed, as_complex(z)))


@complex_converter("view_as_complex")
def view_as_complex(call: Call, pairs: Tensor) -> Complex:
    return from_pairs(pairs)


@complex_converter("view_as_real")
def view_as_real(call: Call, z: Complex) -> Tensor:
    return ops.stack(z, -1)


@converter("_neg_view")
def negate(call: Call, x: Tensor) -> Tensor:
    """It is how PyTorch gives the imaginary part of a conjugate."""
    return ops.elementwise("negate", x)


@complex_converter("complex")
def from_parts(call: Call, real: Tensor, imaginary: Tensor) -> Complex:
    return Complex(*ops.broadcast(real, imaginary))


@complex_converter("polar")
def polar(call: Call, magnitude: Tensor, angle: Tensor) -> Complex:
    return Complex(*(ops.multiply(magnitude, ops.elementwise(name, angle)) for name in ("cos", "sin")))


_UNARY: dict[str, Callable[[Complex], Complex | Tensor]] = {
    **dict.fromkeys(["_conj", "_conj_physical"], Complex.conjugate),
    "abs": complex_math.magnitude,
    "angle": lambda z: atan2(z.imaginary, z.real),
    "cos": complex_math.cosine,
    "exp": complex_math.exp,
    "log": complex_math.log,
    "sin": complex_math.sine,
    "sqrt": complex_math.sqrt,
}


@complex_converter(*_UNARY)
def unary(call: Call, z: Complex) -> Complex | Tensor:
    return _UNARY[call.name](_computed(call, z))


@complex_converter("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar")
def product(call: Call, a: Complex | Operand, b: Complex | Operand) -> Complex:
    is_product = call.name == "mul"
    if is_product and not isinstance(a, Complex | complex):
        a, b = b, a
    if isinstance(b, Complex | complex):
        return (Complex.times if is_product else complex_math.divide)(_computed(call, a), _computed(call, b))
    return Complex(*((ops.multiply if is_product else ops.divide)(x, call.computed(b)) for x in _computed(call, a)))


@complex_converter("mm", "bmm")
def matmul(call: Call, a: Complex, b: Complex) -> Complex:
    products = [ops.matmul(x, y) for x in a for y in b]
    return Complex(ops.subtract(products[0], products[3]), ops.add(products[1], products[2]))


def _along(axis: int, function: Callable[[Complex], Complex], z: Complex) -> Complex:
    moved = function(Complex(*(ops.move_axis(part, axis, -1) for part in z)))
    return Complex(*(ops.move_axis(part, -1, axis) for part in moved))


def _forward(z: Complex, axes: Sequence[int]) -> Complex:
    return reduce(lambda z, axis: _along(axis, lambda z: transform(*z, z.real.shape[-1]), z), axes, z)


def _backward(z: Complex, axes: Sequence[int]) -> Complex:
    """Exchanging the parts turns the transform into its inverse, but for the scale."""
    return Complex(*reversed(_forward(Complex(*reversed(z)), axes)))


def _normalized(x: Tensor, mode: int, lengths: Sequence[Size]) -> Tensor:
    """The modes divide by nothing, by the root of the signal's length, and by that length."""
    length = ops.scalar(sizes.product(lengths), x.dtype)
    return ops.divide(x, length if mode == 2 else ops.sqrt(length)) if mode else x


def _require_elements(x: Tensor) -> None:
    if x.count == 0:
        raise UnsupportedError("of an empty tensor is not supported")


@complex_converter("_fft_c2c")
def fft(call: Call, z: Complex, axes: Sequence[int], mode: int, is_forward: bool) -> Complex:
    _require_elements(z.real)
    parts = (_forward if is_forward else _backward)(z, axes)
    return Complex(*(_normalized(x, mode, [x.shape[axis] for axis in axes]) for x in parts))


@complex_converter("_fft_r2c")
def fft_of_real(call: Call, x: Tensor, axes: Sequence[int], mode: int) -> Complex:
    """The last of the axes is the one of which half may be left out."""
    _require_elements(x)
    *others, last = axes
    z = _along(last, lambda z: transform(z.real, None, call.shape[last]), Complex(x, x))
    return Complex(*(_normalized(part, mode, [x.shape[axis] for axis in axes]) for part in _forward(z, others)))


@complex_converter("_fft_c2r")
def fft_to_real(call: Call, z: Complex, axes: Sequence[int], mode: int, length: Size) -> Tensor:
    _require_elements(z.real)
    *others, last = axes
    moved = Complex(*(ops.move_axis(part, last, -1) for part in _backward(z, others)))
    x = ops.move_axis(ops.multiply(inverse_real_transform(moved, length), length), -1, last)
    return _normalized(x, mode, [x.shape[axis] for axis in axes])
