"""The norms of one sample. Each also gives the statistics that its backward pass reads, if they are used."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tensorkiln import ops
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.layers import affine, in_groups, per_channel, statistics
from tensorkiln.sizes import Size


def _with_statistics(call: Call, y: Tensor, x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    is_wanted = call.wants(1) or call.wants(2)
    return [y, *statistics(x, axes, epsilon, x.dtype.computed, is_centered=True)] if is_wanted else [y]


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else per_channel(vector, x) for vector in vectors]


@converter("native_layer_norm")
def layer_norm(
    call: Call, x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    axes = range(x.rank - len(shape), x.rank)
    return _with_statistics(call, affine(ops.normalize(x, axes, epsilon), weight, bias), x, axes, epsilon)


@converter("rms_norm")
def rms_norm(call: Call, x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = torch.finfo(getattr(torch, x.dtype.computed.label)).eps if epsilon is None else epsilon
    return affine(ops.normalize(x, range(x.rank - len(shape), x.rank), epsilon, is_centered=False), weight)


@converter("native_group_norm")
def group_norm(
    call: Call, x: Tensor, *, weight: Tensor | None, bias: Tensor | None, group: int, eps: float
) -> list[Tensor]:
    grouped = in_groups(x, group)
    axes = range(2, grouped.rank)
    y = affine(ops.reshape(ops.normalize(grouped, axes, eps), x.shape), *_per_channel(x, weight, bias))
    y, *rest = _with_statistics(call, y, grouped, axes, eps)
    return [y, *(ops.reshape(each, grouped.shape[:2]) for each in rest)]
