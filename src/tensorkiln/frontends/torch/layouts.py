"""How PyTorch's tensors lie in memory."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.frontends.torch.symbols import guess_of


def dense_order(example: torch.Tensor) -> list[int] | None:
    """The order of the axes in which the tensor is row-major, if there is one. Axes of size 1 keep their places."""
    shape, strides = example.shape, example.stride()
    if any(statically_known_true(size == 0) for size in shape):
        return list(range(len(shape)))
    long = [axis for axis, size in enumerate(shape) if not statically_known_true(size == 1)]
    ordered = sorted(long, key=lambda axis: -guess_of(strides[axis]))
    expected = filled = 1
    for axis in reversed(ordered):
        # PyTorch keeps the strides of a tensor that may be empty above zero.
        if not any(statically_known_true(strides[axis] == stride) for stride in (expected, filled)):
            return None
        expected, filled = expected * shape[axis], filled * torch.sym_max(shape[axis], 1)
    rest = iter(ordered)
    return [next(rest) if axis in long else axis for axis in range(len(shape))]
