"""Activation functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn import activations

#: The positional parameters after the first are the operator's attributes, with their defaults.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Celu": activations.celu,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "LeakyRelu": activations.leaky_relu,
    "Mish": activations.mish,
    "Selu": activations.selu,
    "Shrink": activations.shrink,
    "Softsign": activations.softsign,
    "Swish": activations.swish,
    "ThresholdedRelu": activations.thresholded_relu,
}


def activate(name: str, x: Tensor, parameters: Sequence[float]) -> Tensor:
    """An activation that an attribute of another operator names."""
    if name in ("Sigmoid", "Softplus", "Tanh"):
        return ops.elementwise(name.lower(), x)
    if name == "Relu":
        return ops.maximum(x, 0)
    if name == "Clip":
        lowest, highest = parameters
        return ops.clip(x, lowest, highest)
    if name not in FORMULAS:
        raise ModelError(f"names the unknown activation '{name}'")
    return ops.cast(FORMULAS[name](ops.upcast(x), *parameters[: len(_parameters_of(name))]), x.dtype)


def _parameters_of(name: str) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(FORMULAS[name]).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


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
    return activations.leaky_relu(x, ops.broadcast_to(slope, x.shape))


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


# The rest are experimental operators that left the standard with opset 10. ONNX Runtime still runs them.
@converter("Scale")
def scale(node: SourceNode, x: Tensor) -> Tensor:
    return ops.multiply(x, node.number("scale", 1))


@converter("Affine")
def scale_and_shift(node: SourceNode, x: Tensor) -> Tensor:
    return ops.add(ops.multiply(x, node.number("alpha", 1)), node.number("beta", 0))


@converter("ScaledTanh", "ParametricSoftplus")
def scaled_activation(node: SourceNode, x: Tensor) -> Tensor:
    function = "tanh" if node.op_type == "ScaledTanh" else "softplus"
    return ops.multiply(ops.elementwise(function, ops.multiply(x, node.number("beta"))), node.number("alpha"))


@converter("ImageScaler")
def image_scaler(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    if not (bias := node.numbers("bias", [])):
        return scale(node, x)
    ops.require_equal(x.shape[1], len(bias), "has {0} channels, but a bias for {1}")
    return ops.add(scale(node, x), ops.constant(np.reshape(bias, (-1, 1, 1)), x.dtype))
