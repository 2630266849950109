"""Activation functions that take parameters. The others are in `arithmetic`."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.frontends.torch.call import Call, Operand, ranked
from tensorkiln.frontends.torch.operators.arithmetic import scaled
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import layers


@converter("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return ops.elementwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converter("leaky_relu")
def leaky_relu(call: Call, x: Tensor, slope: Operand) -> Tensor:
    return layers.leaky_relu(call.computed(x), call.computed(slope))


@converter("elu")
def elu(call: Call, x: Tensor, alpha: Operand, scale: Operand, input_scale: Operand) -> Tensor:
    x = call.computed(x)
    below = scaled(ops.elementwise("expm1", scaled(x, input_scale)), alpha)
    return scaled(ops.select(ops.less(x, 0), below, x), scale)


@converter("_softmax", "_log_softmax")
def softmax(call: Call, x: Tensor, axis: int) -> Tensor:
    return ops.softmax(ops.cast(ranked(x), call.dtype), axis, is_log=call.name == "_log_softmax")
