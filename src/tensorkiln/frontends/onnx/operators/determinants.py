"""The determinant."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.elimination import Determinant


@converter("Det")
def determinant(node: SourceNode, x: Tensor) -> Tensor:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"needs matrices of floats, but got {x.type}")
    ops.require_equal(x.shape[-2], x.shape[-1], "needs square matrices, but got {0} rows of {1}")
    return ops.apply(Determinant(), ops.with_shape(x, ops.with_axis(x.shape, -2, x.shape[-1])))
