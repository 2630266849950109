"""MatMul, Gemm, Einsum and Det."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.linalg import Determinant, einsum


@converter("MatMul")
def matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.is_float or factor.is_integer():
        return ops.multiply(x, factor)
    return ops.cast(ops.multiply(ops.cast(x, FLOAT64), factor), x.dtype)


@converter("Gemm", ignorable=["broadcast", "c"])
def gemm(node: SourceNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    require_rank(b, "a second input", 2)
    a, b = (
        ops.move_axis(x, -1, -2) if node.flag(name) and x.rank > 1 else x for x, name in ((a, "transA"), (b, "transB"))
    )
    product, beta = scaled(ops.matmul(a, b), node.number("alpha", 1)), node.number("beta", 1)
    return product if c is None or beta == 0 else ops.add(product, ops.broadcast_to(scaled(c, beta), product.shape))


@converter("Det")
def determinant(node: SourceNode, x: Tensor) -> Tensor:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"needs matrices of floats, but got {x.type}")
    ops.require_equal(x.shape[-2], x.shape[-1], "needs square matrices, but got {0} rows of {1}")
    return ops.apply(Determinant(), ops.with_shape(x, ops.with_axis(x.shape, -2, x.shape[-1])))


@converter("Einsum")
def contract(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    return einsum(node.text("equation").replace(" ", ""), (first, *rest))
