"""Strides and memory formats: the order in which a PyTorch tensor's axes lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.symbols import guess_of
from tensorkiln.graph import Tensor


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


def memory_order(example: torch.Tensor) -> list[int]:
    """Row-major, for a tensor that does not fill its memory."""
    return dense_order(example) or list(range(example.dim()))


def storage_order(example: torch.Tensor) -> list[int]:
    """For the operators that address a tensor's storage, all of which we must then have."""
    is_whole = statically_known_true(example.untyped_storage().nbytes() == example.numel() * example.element_size())
    if (order := dense_order(example)) is None or not is_whole:
        raise UnsupportedError("of a tensor that does not fill its storage is not supported")
    return order


def restored(stored: Tensor, order: Sequence[int]) -> Tensor:
    """A tensor whose axes are in that order, with each back in its place."""
    return ops.transpose(stored, [order.index(axis) for axis in range(stored.rank)])
