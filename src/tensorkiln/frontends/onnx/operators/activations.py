"""Activation functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.arguments import as_scalar
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.layers import leaky_relu, widened


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.select(ops.less(x, 0), ops.multiply(ops.elementwise("expm1", x), alpha), x)


def _selu(x: Tensor, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return ops.multiply(_elu(x, alpha), gamma)


def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.select(ops.less(x, 0), ops.multiply(ops.elementwise("expm1", ops.divide(x, alpha)), alpha), x)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.minimum(ops.maximum(ops.add(ops.multiply(x, alpha), beta), 0), 1)


def _thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.select(ops.less(alpha, x), x, 0)


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return ops.elementwise("silu", x)
    return ops.multiply(x, ops.elementwise("sigmoid", ops.multiply(x, alpha)))


def _shrink(x: Tensor, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    above = ops.select(ops.less(lambd, x), ops.subtract(x, bias), 0)
    return ops.select(ops.less(x, -lambd), ops.add(x, bias), above)


#: The parameters after the first are the operator's attributes, with their defaults.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Celu": _celu,
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: ops.multiply(x, _hard_sigmoid(x, 1 / 6)),
    "LeakyRelu": leaky_relu,
    "Mish": lambda x: ops.multiply(x, ops.elementwise("tanh", ops.elementwise("softplus", x))),
    "Selu": _selu,
    "Shrink": _shrink,
    "Softsign": lambda x: ops.divide(x, ops.add(ops.elementwise("absolute", x), 1)),
    "Swish": swish,
    "ThresholdedRelu": _thresholded_relu,
}


def activate(name: str, x: Tensor, parameters: Sequence[float]) -> Tensor:
    """An activation that an attribute of another operator names."""
    if name in ("Sigmoid", "Softplus", "Tanh"):
        return ops.elementwise(name.lower(), x)
    if name == "Relu":
        return ops.maximum(x, 0)
    if name == "Clip":
        lowest, highest = parameters
        return ops.minimum(ops.maximum(x, lowest), highest)
    if name not in FORMULAS:
        raise ModelError(f"names the unknown activation '{name}'")
    return ops.cast(FORMULAS[name](widened(x), *parameters[: len(_parameters_of(name))]), x.dtype)


def _parameters_of(name: str) -> list[inspect.Parameter]:
    return list(inspect.signature(FORMULAS[name]).parameters.values())[1:]


@converter(*FORMULAS)
def activation(node: SourceNode, x: Tensor) -> Tensor:
    parameters = [node.number(parameter.name, parameter.default) for parameter in _parameters_of(node.op_type)]
    return ops.cast(activate(node.op_type, x if x.dtype.is_float else ops.cast(x, FLOAT64), parameters), x.dtype)


@converter("Relu")
def relu(node: SourceNode, x: Tensor) -> Tensor:
    return ops.maximum(x, 0)


@converter("PRelu")
def parametric_relu(node: SourceNode, x: Tensor, slope: Tensor) -> Tensor:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = ops.along(slope, 1, x.rank)
    return leaky_relu(x, ops.broadcast_to(slope, x.shape))


@converter("Gelu")
def gelu(node: SourceNode, x: Tensor) -> Tensor:
    return ops.elementwise("gelu" if node.choice("approximate", ["none", "tanh"], "none") == "none" else "gelu_tanh", x)


@converter("Clip")
def clip(node: SourceNode, x: Tensor, lowest: Tensor | None = None, highest: Tensor | None = None) -> Tensor:
    for name, bound, pick in (("min", lowest, ops.maximum), ("max", highest, ops.minimum)):
        if bound is not None:
            x = pick(x, as_scalar(bound, name))
        elif node.has(name):
            x = pick(x, node.number(name))
    return x
