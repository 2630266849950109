"""Experimental operators that left the standard with opset 10. Old files hold them, and ONNX Runtime runs them."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length


@converter("Scale")
def scale(node: SourceNode, x: Tensor) -> Tensor:
    return ops.multiply(x, node.number("scale", 1))


@converter("Affine")
def affine(node: SourceNode, x: Tensor) -> Tensor:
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


@converter("Crop")
def crop(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    border, kept = node.integers("border"), node.integers("scale", [])
    if len(border) != 4 or len(kept) not in (0, 2) or min(border + kept) < 0:
        raise ModelError(f"needs four borders and two sizes or none, all 0 or more, but got {border} and {kept}")
    left, top, right, bottom = border
    for axis, front, back in ((2, top, bottom), (3, left, right)):
        length = kept[axis - 2] if kept else as_length(x.shape[axis] - front - back, "a cropped size")
        as_length(x.shape[axis] - front - length, "a margin")
        x = ops.narrow(x, axis, front, length)
    return x
