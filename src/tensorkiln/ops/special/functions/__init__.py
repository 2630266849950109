"""Special functions, element by element. Each is one formula, which runs on NumPy's arrays and in kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.special.functions import bessel, gamma, normal
from tensorkiln.ops.special.functions.polynomials import POLYNOMIALS
from tensorkiln.sizes import Index, Size

_BESSEL = (bessel.i, bessel.j, bessel.k, bessel.y, bessel.scaled_i, bessel.scaled_k)
FORMULAS: dict[str, Callable[..., Value]] = {
    "log_gamma": gamma.log_gamma,
    "digamma": gamma.digamma,
    "trigamma": gamma.trigamma,
    "zeta": gamma.zeta,
    "lower_gamma": gamma.lower_gamma,
    "upper_gamma": gamma.upper_gamma,
    "erfcx": normal.erfcx,
    "erfinv": normal.erfinv,
    "normal_quantile": normal.normal_quantile,
    "airy": bessel.airy,
    "spherical_j0": bessel.spherical_j0,
    **{f"bessel_{formula.__name__}{order}": partial(formula, order) for formula in _BESSEL for order in (0, 1)},
    **POLYNOMIALS,
}


@dataclass(frozen=True)
class SpecialFunction(Map):
    """A row of `FORMULAS`, on floats of one shape."""

    function: str

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        self.expect(x.dtype.is_float and all(other == x for other in others), "floats of one type", x, *others)
        return x

    def reference(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(FORMULAS[self.function](*(x.astype(np.float64) for x in inputs)), inputs[0].dtype)

    def element(self, k: KernelBuilder, index: Index, *operands: Operand) -> Value:
        return FORMULAS[self.function](*(operand[index] for operand in operands))

    def cost(self, *inputs: TensorType) -> Size:
        return 100 * len(inputs) ** 2


def special(function: str, *operands: Tensor) -> Tensor:
    return ops.apply(SpecialFunction(function), *ops.broadcast(*operands))


def polygamma(order: int, x: Tensor) -> Tensor:
    if order < 2:
        return special("trigamma" if order else "digamma", x)
    factorial = math.gamma(order + 1) if order <= 170 else math.inf
    magnitude = ops.multiply(special("zeta", ops.scalar(order + 1, x.dtype), x), factorial)
    return magnitude if order % 2 else ops.elementwise("negate", magnitude)
