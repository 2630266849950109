"""Decompositions that PyTorch lacks, written with its own operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _clamp_backward(gradient: Tensor, x: Tensor, lowest: float, highest: float) -> Tensor:
    """By the result, which the next layer keeps anyway, so that the input need not be."""
    y = aten.hardtanh.default(x, lowest, highest)
    return torch.where((y <= lowest) | (y >= highest), 0.0, gradient)


def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0.0, gradient)


def _addbmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """The batch is more depth."""
    return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _trilinear(*arguments: Any) -> Tensor:
    """An einsum, in which each operand lacks the axes that it would be expanded along."""
    tensors, lacked, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].dim() + len(lacked[0])

    def labels(missing: Sequence[int]) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in [each % rank for each in missing])

    (a, b, c), result = map(labels, lacked), labels(summed)
    kept = "".join(sorted({*a, *b} & {*c, *result}))
    return torch.einsum(f"{kept},{c}->{result}", torch.einsum(f"{a},{b}->{kept}", *tensors[:2]), tensors[2])


def _take(x: Tensor, index: Tensor) -> Tensor:
    """PyTorch's own asks for the value of an index of rank 0."""
    return x.flatten()[index.flatten()].view(index.shape)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def _index_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, **named: Any) -> Tensor:
    source = torch.atleast_1d(source)
    indices = index.reshape([-1 if each == axis % source.dim() else 1 for each in range(source.dim())])
    result = torch.atleast_1d(x).scatter_reduce(axis, indices.expand(source.shape).long(), source, reduce, **named)
    return torch.reshape(result, x.shape)


def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """The elements that were not chosen go to one more place, so no size depends on the mask."""
    gradient, mask = (x.flatten() for x in torch.broadcast_tensors(gradient, mask))
    count = math.prod(shape)
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).index_put([places], gradient)[:count].clone().view(shape)


def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    is_set = x.flatten() != 0
    ranks = is_set.cumsum(0) - 1
    places = torch.where(is_set & (ranks < size), ranks, size)
    flat = places.new_full([size + 1], -1).index_put([places], torch.arange(x.numel(), device=x.device))[:size, None]
    columns = [flat // max(math.prod(x.shape[axis + 1 :]), 1) % max(x.shape[axis], 1) for axis in range(x.dim())]
    return torch.where(flat < 0, fill_value, torch.cat(columns, 1) if columns else flat[:, :0])


def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    differences, distances = a.unsqueeze(-2) - b.unsqueeze(-3), distances.unsqueeze(-1)
    if order in (0, 1):
        slopes = differences.sign() * order
    elif order == math.inf:
        slopes = differences.sign() * (differences.abs() == distances)
    else:
        ratios = differences / distances
        powers = ratios if order == 2 else ratios.sign() * ratios.abs() ** (order - 1)
        slopes = torch.where(differences == 0, 0.0, powers)
    return (slopes * gradient.unsqueeze(-1)).sum(-2)


def _pdist_backward(gradient: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    """As symmetric matrices, the pairs' gradients and distances are those of `cdist`."""
    count = x.shape[0]
    if count < 2:
        return torch.zeros_like(x)
    numbers = torch.arange(count, device=x.device)
    low, high = torch.minimum(numbers, numbers[:, None]), torch.maximum(numbers, numbers[:, None])
    pairs = torch.where(low == high, 0, low * (2 * count - 3 - low) // 2 + high - 1)
    return _cdist_backward(torch.where(low == high, 0.0, gradient[pairs]), x, x, order, distances[pairs])


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._cdist_backward.default: _cdist_backward,
    aten._pdist_backward.default: _pdist_backward,
    aten._trilinear.default: _trilinear,
    aten.addbmm.default: _addbmm,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.hardtanh_backward.default: _clamp_backward,
    aten.index_reduce.default: _index_reduce,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.nonzero_static.default: _nonzero_static,
    aten.put.default: _put,
    aten.softshrink_backward.default: _shrink_backward,
    aten.take.default: _take,
}
