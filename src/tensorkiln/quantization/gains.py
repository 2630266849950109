"""What static int8 gains on a model's samples, by the passes' cost model."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.passes.precision.cost_model import FLOAT, Arithmetic, Layer
from tensorkiln.quantization.float_model import FloatModel, attribute
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.placement import after_clamp, quantized_activations

#: How much slower a layer that gains on the samples may be on larger maps, where Winograd's algorithm gains more.
_MAX_SLOWDOWN = 0.1


def reasons_for_float(model: FloatModel, layers: Sequence[LinearLayer], int8: Arithmetic) -> dict[LinearLayer, str]:
    reasons = {layer: reason for layer in layers if (reason := _reason_for_float(model, layer, int8))}
    gaining = [layer for layer in layers if layer not in reasons]
    quantized, read = quantized_activations(model, gaining), {layer.input for layer in gaining}
    # A depthwise convolution gains nothing by itself, but between two layers in int8 it saves converting twice.
    links = {x for x in reasons if x.is_depthwise and x.input in quantized and after_clamp(model, x.output) in read}
    return {layer: reason for layer, reason in reasons.items() if layer not in links}


def as_sampled(model: FloatModel, layer: LinearLayer) -> Layer:
    return _costed(layer, tuple(map(sizes.guess, model.tensors[layer.output].shape)))


def _reason_for_float(model: FloatModel, layer: LinearLayer, int8: Arithmetic) -> str | None:
    if reason := int8.reason_for_float(as_sampled(model, layer)):
        return f"int8 would be no faster: {reason}"
    large = _costed(layer, model.tensors[layer.output].shape)
    if large.winograd_gain > 1 and int8.time(large) > (1 + _MAX_SLOWDOWN) * FLOAT.time(large):
        return "int8 would be slower than Winograd's algorithm in float on inputs larger than the samples"
    return None


def _costed(layer: LinearLayer, result: sizes.Shape) -> Layer:
    if not layer.is_conv:
        return Layer(max(sizes.guess(sizes.product(result[:-1])), 1), *layer.filters.shape)
    window = layer.filters.shape[2:]
    strides, dilations = (attribute(layer.product, name, [1] * len(window)) for name in ("strides", "dilations"))
    return Layer.of_conv(result, layer.filters.shape, list(map(ops.Window, window, strides, dilations)), layer.groups)
