"""Decompositions of operators that only an eager device is asked for, and that no traced graph holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tensorkiln.frontends.torch.registry import overload_named
from tensorkiln.torch_internals.dispatcher import OpOverload

aten = torch.ops.aten
Decompositions = dict[OpOverload, Callable[..., Any]]

_UPSAMPLINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""


def traced() -> Decompositions:
    """Each is traced and compiled instead of its operator."""
    backward = {
        overload_named(f"{name}_backward"): partial(_upsampling_backward, overload_named(name))
        for name in _UPSAMPLINGS.split()
    }
    return backward | {aten._index_put_impl_.default: _index_put}


def differentiated() -> Decompositions:
    """Each runs above autograd, which therefore differentiates it."""
    return {aten._thnn_fused_lstm_cell.default: _lstm_cell, aten._thnn_fused_gru_cell.default: _gru_cell}


def _upsampling_backward(
    forward: OpOverload, gradient: torch.Tensor, output_size: Sequence[int], shape: Sequence[int], *rest: Any
) -> torch.Tensor:
    x = gradient.new_zeros(shape).requires_grad_()
    return torch.autograd.grad(forward(x, output_size, *rest), x, gradient)[0]


def _index_put(
    x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return aten.index_put_(x, indices, values, accumulate)


def _biased(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x if bias is None else x + bias


def _lstm_cell(x: Any, h: Any, cell: Any, x_bias: Any = None, h_bias: Any = None) -> tuple[torch.Tensor, ...]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(x: Any, h: Any, state: Any, x_bias: Any = None, h_bias: Any = None) -> tuple[torch.Tensor, ...]:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(h, h_bias).chunk(3, 1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_update + h_update).sigmoid() * (state - candidate), candidate
