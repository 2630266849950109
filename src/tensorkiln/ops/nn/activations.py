"""Activation functions that are composed of scalar operations. Defaults and parameter names are ONNX's."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Tensor


def leaky_relu(x: Tensor, alpha: ops.TensorLike = 0.01) -> Tensor:
    return ops.select(ops.less(x, 0), ops.multiply(x, alpha), x)


def elu(x: Tensor, alpha: ops.TensorLike = 1.0, *, input_scale: Tensor | None = None) -> Tensor:
    exponent = x if input_scale is None else ops.multiply(x, input_scale)
    return ops.select(ops.less(x, 0), ops.multiply(ops.elementwise("expm1", exponent), alpha), x)


def selu(x: Tensor, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return ops.multiply(elu(x, alpha), gamma)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.select(ops.less(x, 0), ops.multiply(ops.elementwise("expm1", ops.divide(x, alpha)), alpha), x)


def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(ops.add(ops.multiply(x, alpha), beta), 0, 1)


def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.select(ops.less(alpha, x), x, 0)


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return ops.elementwise("silu", x)
    return ops.multiply(x, ops.elementwise("sigmoid", ops.multiply(x, alpha)))


def shrink(x: Tensor, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    above = ops.select(ops.less(lambd, x), ops.subtract(x, bias), 0)
    return ops.select(ops.less(x, -lambd), ops.add(x, bias), above)


def hard_swish(x: Tensor) -> Tensor:
    return ops.multiply(x, hard_sigmoid(x, 1 / 6))


def mish(x: Tensor) -> Tensor:
    return ops.multiply(x, ops.elementwise("tanh", ops.elementwise("softplus", x)))


def softsign(x: Tensor) -> Tensor:
    return ops.divide(x, ops.add(ops.elementwise("absolute", x), 1))
