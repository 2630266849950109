"""ONNX Runtime's operators for decoders with a state of fixed size: causal convolution, linear attention and gates."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, fixed_shape, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.nn.activations import swish
from tensorkiln.ops.nn.attention import default_scale
from tensorkiln.ops.nn.linear_attention import linear_attention
from tensorkiln.ops.views import per_channel
from tensorkiln.sizes import Size


def _refuse_window(node: SourceNode) -> None:
    if node.integer("state_window", 0):
        raise UnsupportedError("sets 'state_window', which is not supported")


@converter("CausalConvWithState", domain=MICROSOFT, limits="One spatial axis, and no `state_window`.")
def causal_conv(
    node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> list[Tensor]:
    """Depthwise. The state is the inputs that the next call's first windows reach back to."""
    _refuse_window(node)
    if node.integer("ndim", 1) != 1:
        raise UnsupportedError("is supported with one spatial axis")
    if (dilation := node.integer("dilation", 1)) < 1:
        raise ModelError(f"needs a positive dilation, but got {dilation}")
    channels, _, taps = fixed_shape(weights, "weights", 3)
    reach, shape, is_last = (taps - 1) * dilation, x.shape, node.flag("channels_last")

    def channels_first(tensor: Tensor) -> Tensor:
        if is_last:
            tensor = ops.move_axis(ops.reshape(tensor, [*tensor.shape[:2], sizes.product(tensor.shape[2:])]), 2, 1)
        require_rank(tensor, "an input and a state", 3)
        return tensor

    x = channels_first(x)
    batch, _, length = x.shape
    past = ops.full([batch, channels, reach], 0, x.dtype) if past is None else channels_first(past)
    joined = ops.concat([ops.with_shape(past, [batch, channels, reach]), x], 2)
    y = ops.conv(joined, weights, [Window(taps, dilation=dilation)], channels)
    y = y if bias is None else ops.add(y, per_channel(bias, y))
    y = y if node.choice("activation", ("none", "silu", "swish"), "none") == "none" else swish(y)
    results = [y, ops.narrow(joined, 2, length, reach)]
    if is_last:
        return [ops.reshape(ops.move_axis(each, 1, 2), ops.with_axis(shape, 1, each.shape[2])) for each in results]
    return results


def _with_heads(x: Tensor, heads: Size, tokens: sizes.Shape) -> Tensor:
    """From `[batch, length, heads * depth]` to `[batch, length, heads, depth]`, in the compute type."""
    require_rank(x, "inputs", 3)
    x = ops.with_shape(ops.upcast(x), [*tokens, x.shape[2]])
    return ops.reshape(x, [*tokens, heads, divide_evenly(x.shape[2], heads)])


def _repeated_heads(x: Tensor, heads: Size) -> Tensor:
    *tokens, own, depth = x.shape
    repeated = ops.broadcast_to(ops.unsqueeze(x, 3), [*tokens, own, divide_evenly(heads, own), depth])
    return ops.reshape(repeated, [*tokens, heads, depth])


@converter(
    "LinearAttention", domain=MICROSOFT, limits="No `state_window`.", ignorable=["chunk_size", "decays", "rates"]
)
def recurrent_attention(
    node: SourceNode,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    state: Tensor | None = None,
    decays: Tensor | None = None,
    rates: Tensor | None = None,
) -> list[Tensor]:
    """There may be fewer heads of queries, and of keys, than of the state. Each then serves several."""
    _refuse_window(node)
    rule = node.choice("update_rule", ("linear", "gated", "delta", "gated_delta"), "gated_delta")
    if ("gated" in rule and decays is None) or ("delta" in rule and rates is None):
        raise ModelError(f"lacks the decay or the beta that the rule '{rule}' needs")
    query_heads, heads = node.integer("q_num_heads"), node.integer("kv_num_heads")
    if min(query_heads, heads) < 1:
        raise ModelError(f"needs positive numbers of heads, but got {query_heads} and {heads}")
    dtype, tokens = queries.dtype, queries.shape[:2]
    queries, values = _with_heads(queries, query_heads, tokens), _with_heads(values, heads, tokens)
    depth = queries.shape[3]
    keys = _repeated_heads(_with_heads(keys, divide_evenly(keys.shape[-1], depth), tokens), heads)
    queries = ops.multiply(queries, node.number("scale", 0) or default_scale(queries, queries.dtype))
    queries = _repeated_heads(queries, max(query_heads, heads))
    queries = ops.reshape(queries, [*tokens, heads, divide_evenly(queries.shape[2], heads), depth])
    shape = [tokens[0], heads, depth, values.shape[3]]
    y, last = linear_attention(
        ops.upcast(ops.with_shape(state, shape)) if state else ops.full(shape, 0, values.dtype),
        queries,
        keys,
        values,
        _with_heads(decays, heads, tokens) if decays and "gated" in rule else None,
        ops.upcast(rates) if rates and "delta" in rule else None,
    )
    y = ops.reshape(y, [*tokens, sizes.product(y.shape[2:])])
    return [ops.cast(y, dtype), ops.cast(last, state.dtype if state else dtype)]


@converter("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    node: SourceNode, steps: Tensor, bias: Tensor, scales: Tensor, rates: Tensor | None = None
) -> list[Tensor | None]:
    decays = ops.multiply(ops.elementwise("softplus", ops.add(ops.upcast(steps), bias)), scales)
    return [ops.cast(decays, steps.dtype), rates and ops.elementwise("sigmoid", rates)]


@converter("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(node: SourceNode, x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    require_rank(scale, "a scale", 1)
    groups = ops.reshape(ops.upcast(x), [*x.shape[:-1], divide_evenly(x.shape[-1], scale.count), scale.count])
    y = ops.multiply(ops.normalize(groups, [-1], node.number("epsilon", 1e-5), is_centered=False), ops.upcast(scale))
    gate = ops.upcast(ops.with_shape(gate, x.shape))
    is_sigmoid = node.choice("activation", ("silu", "swish", "sigmoid"), "silu") == "sigmoid"
    gate = ops.elementwise("sigmoid", gate) if is_sigmoid else swish(gate)
    return ops.cast(ops.multiply(ops.reshape(y, x.shape), gate), x.dtype)


@converter("GatedAdd", domain=MICROSOFT, limits="No `gate_weight`.")
def gated_add(node: SourceNode, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return ops.add(x, ops.multiply(y, gate))
