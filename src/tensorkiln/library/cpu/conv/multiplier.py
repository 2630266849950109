"""Depthwise convolution with a channel multiplier."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, rule

#: With more filters for each channel than this, a group fills the vectors of a GEMM.
_MAX_MULTIPLIER = 8
#: Fewer filters than this would not fill the vectors of the depthwise kernel.
_MIN_FILTERS = 16


@rule(ops.Conv)
def repeat_channels_for_multiplier(node: Node) -> Replacement:
    """A depthwise convolution with several filters for each channel is a plain one, of channels that are repeated."""
    conv, (x, weights) = node.operator, node.inputs
    assert isinstance(conv, ops.Conv)
    (batch, channels, *space), filters = x.shape, weights.shape[0]
    if (
        not isinstance(filters, int)
        or channels != conv.groups
        or not 1 < conv.groups < filters <= _MAX_MULTIPLIER * conv.groups
    ):
        return None
    if filters < _MIN_FILTERS:
        return None
    repeated = ops.broadcast_to(ops.unsqueeze(x, 2), [batch, channels, filters // conv.groups, *space])
    return ops.conv(ops.reshape(repeated, [batch, filters, *space]), weights, conv.windows, filters)
