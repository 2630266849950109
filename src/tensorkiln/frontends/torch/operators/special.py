"""`torch.special`, and the functions that take a float apart."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import INT32, DType
from tensorkiln.frontends.torch.call import Call, Operand
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast, copy_sign
from tensorkiln.ops.special.functions import polygamma, special
from tensorkiln.ops.special.functions.polynomials import POLYNOMIALS

_UNARY = {
    "digamma": "digamma",
    "erfinv": "erfinv",
    "i0": "bessel_i0",
    "lgamma": "log_gamma",
    "special_airy_ai": "airy",
    "special_erfcx": "erfcx",
    "special_i0e": "bessel_scaled_i0",
    "special_i1": "bessel_i1",
    "special_i1e": "bessel_scaled_i1",
    "special_ndtri": "normal_quantile",
    "special_spherical_bessel_j0": "spherical_j0",
    **{f"special_bessel_{name}": f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{name}": f"bessel_{name}" for name in ("i0", "i1", "k0", "k1")},
    **{f"special_scaled_modified_bessel_{name}": f"bessel_scaled_{name}" for name in ("k0", "k1")},
}
_BINARY = {
    "igamma": "lower_gamma",
    "igammac": "upper_gamma",
    "special_zeta": "zeta",
    **{"special_{}_polynomial_{}".format(*name.rsplit("_", 1)): name for name in POLYNOMIALS},
}


@converter(*_UNARY)
def unary(call: Call, x: Tensor) -> Tensor:
    return special(_UNARY[call.name], call.computed(x))


@converter(*_BINARY)
def binary(call: Call, a: Operand, b: Operand) -> Tensor:
    return special(_BINARY[call.name], call.computed(a), call.computed(b))


@converter("polygamma")
def derivative_of_digamma(call: Call, order: int, x: Tensor) -> Tensor:
    ops.require(int(order >= 0), f"needs an order of 0 or more, but got {order}")
    return polygamma(order, call.computed(x))


def _bits(x: Tensor) -> Tensor:
    return bitcast(x, DType.of(f"int{x.dtype.bits}"))


@converter("nextafter")
def next_after(call: Call, x: Tensor, goal: Tensor) -> Tensor:
    """The bits of a float count its magnitude."""
    x, goal = ops.cast(x, call.dtype), ops.cast(goal, call.dtype)
    start = ops.select(ops.equal(x, 0), copy_sign(x, goal), x)
    grows = ops.elementwise("or", ops.equal(x, 0), ops.equal(ops.less(x, goal), ops.less(0, x)))
    moved = bitcast(ops.select(grows, ops.add(_bits(start), 1), ops.subtract(_bits(start), 1)), x.dtype)
    differs = ops.elementwise("or", ops.less(x, goal), ops.less(goal, x))
    return ops.select(differs, moved, ops.select(ops.equal(x, x), goal, x))


@converter("frexp.Tensor")
def split_float(call: Call, x: Tensor) -> list[Tensor]:
    x = ops.upcast(x)
    size, fraction_bits = ops.elementwise("absolute", x), 23 if x.dtype.bits == 32 else 52
    is_denormal = ops.less(size, x.dtype.limits.smallest_normal)
    bits = _bits(ops.select(is_denormal, ops.multiply(size, 2.0**fraction_bits), size))
    half = _bits(ops.scalar(0.5, x.dtype))
    exponents = ops.elementwise("shift_right", ops.subtract(bits, half), fraction_bits)
    fractions = bitcast(ops.subtract(bits, ops.elementwise("shift_left", exponents, fraction_bits)), x.dtype)
    exponents = ops.cast(ops.select(is_denormal, ops.subtract(exponents, fraction_bits), exponents), INT32)
    is_ordinary = ops.elementwise("and", ops.less(0, size), ops.less(size, math.inf))
    return [ops.select(is_ordinary, copy_sign(fractions, x), x), ops.select(is_ordinary, exponents, 0)]


@converter("round.decimals")
def round_to_decimals(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    there, back = (ops.multiply, ops.divide) if decimals >= 0 else (ops.divide, ops.multiply)
    return back(ops.elementwise("round", there(call.computed(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@converter("angle")
def angle(call: Call, x: Tensor) -> Tensor:
    x = call.computed(x)
    return ops.select(ops.less(x, 0), math.pi, ops.select(ops.equal(x, x), 0, x))
