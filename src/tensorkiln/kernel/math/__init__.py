"""Elementary functions of float32 and float64 values, for any number of lanes.

Each states its greatest error in ulp, units in the last place of the exact result. Unless it says otherwise it treats
zeros, denormals, infinities and NaNs as C does. The last bits may differ between targets, but never between lanes.
"""

from tensorkiln.kernel.math.activations import erf, erfc, gelu, gelu_tanh, sigmoid, silu, softplus
from tensorkiln.kernel.math.exponential import (
    acosh,
    asinh,
    atanh,
    cosh,
    exp,
    exp_nonpositive,
    expm1,
    log,
    log1p,
    pow,
    sinh,
    tanh,
)
from tensorkiln.kernel.math.trigonometric import acos, asin, atan, cos, fmod, sin, tan

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "erfc", "exp", "exp_nonpositive", "expm1",
    "fmod", "gelu", "gelu_tanh", "log", "log1p", "pow", "sigmoid", "silu", "sin", "sinh", "softplus", "tan", "tanh",
]  # fmt: skip
