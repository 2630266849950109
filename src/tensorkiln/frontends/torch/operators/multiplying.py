"""Matrix products."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.frontends.torch.call import Call, Operand
from tensorkiln.frontends.torch.operators.arithmetic import scaled
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor


@converter("mm", "bmm", "mv", "dot", "matmul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@converter("addmm", "baddbmm")
def add_product(call: Call, addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    product = scaled(ops.matmul(a, b), alpha)
    return product if beta == 0 else ops.add(product, scaled(addend, beta))


@converter("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.move_axis(weight, 0, -1))
    return product if bias is None else ops.add(product, ops.cast(bias, product.dtype))
