"""The cost model of static int8: which layers would be no faster, and how much the others save."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.cpu.conv import winograd_cost
from tensorkiln.ops import Window
from tensorkiln.quantization.float_model import FloatModel, attribute
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.placement import after_clamp, quantized_activations

# What a row costs beside its product, in float multiply-adds of single elements. Its scales are constants, and the
# work is done in the epilogues of kernels that run anyway.
_COST_OF_AN_INPUT = 4
_COST_OF_AN_OUTPUT = 10
#: With so few rows and so many weights, fetching the weights takes longer than multiplying them.
_MAX_MEMORY_BOUND_ROWS, _MIN_MEMORY_BOUND_WEIGHTS = 16, 1 << 16
#: The integer kernels take this many channels in a step.
_CHANNELS_IN_A_STEP = 4
#: A smaller saving is lost in what this model leaves out, such as the fusions that converting breaks.
MIN_SAVING = 0.03
#: How much slower a layer that gains on the samples may be on larger maps, where Winograd's algorithm gains more.
_MAX_SLOWDOWN = 0.1


def reasons_for_float(float_model: FloatModel, layers: Sequence[LinearLayer], speedup: float) -> dict[LinearLayer, str]:
    """`speedup` is how many times as fast as floats the target multiplies integers."""
    reasons = {layer: reason for layer in layers if (reason := _reason_for_float(float_model, layer, speedup))}
    gaining = [layer for layer in layers if layer not in reasons]
    quantized, read = quantized_activations(float_model, gaining), {layer.input for layer in gaining}
    # A depthwise convolution gains nothing by itself, but between two layers in int8 it saves converting twice.
    links = {
        x for x in reasons if x.is_depthwise and x.input in quantized and after_clamp(float_model, x.output) in read
    }
    return {layer: reason for layer, reason in reasons.items() if layer not in links}


def saving(
    float_model: FloatModel, layers: Sequence[LinearLayer], chosen: Sequence[LinearLayer], speedup: float
) -> float:
    """The share of all layers' time that having the chosen ones in int8 saves."""
    whole = sum(
        _rows(float_model, x) * (_float_cost(float_model, x) + _COST_OF_AN_OUTPUT * len(x.filters)) for x in layers
    )
    gains = (
        _rows(float_model, x) * max(_float_cost(float_model, x) - _int8_cost(float_model, x, speedup), 0)
        for x in chosen
    )
    return sum(gains) / whole if whole else 0


def _reason_for_float(float_model: FloatModel, layer: LinearLayer, speedup: float) -> str | None:
    if _is_memory_bound(float_model, layer):
        return None
    if speedup <= 1:
        return "int8 would be no faster: this target multiplies integers no faster than floats"
    if (cost := _int8_cost(float_model, layer, speedup)) >= layer.filters.size:
        return "int8 would be no faster: it sums too little to pay for converting"
    float_cost = _float_cost(float_model, layer)
    if float_cost < layer.filters.size and cost >= (1 - MIN_SAVING) * float_cost:
        return "int8 would be no faster than Winograd's algorithm in float on this target"
    if cost * _winograd_gain(layer, float_model.tensors[layer.output].shape) > (1 + _MAX_SLOWDOWN) * layer.filters.size:
        return "int8 would be slower than Winograd's algorithm in float on inputs larger than the samples"
    return None


def _float_cost(float_model: FloatModel, layer: LinearLayer) -> float:
    if _is_memory_bound(float_model, layer):
        return layer.filters.size * _MAX_MEMORY_BOUND_ROWS / _rows(float_model, layer)
    return layer.filters.size / _winograd_gain(layer, _sampled_shape(float_model, layer))


def _int8_cost(float_model: FloatModel, layer: LinearLayer, speedup: float) -> float:
    if _is_memory_bound(float_model, layer):
        return _float_cost(float_model, layer) / FLOAT32.itemsize
    outputs, inputs = layer.filters.shape[:2]
    steps = layer.filters.size // inputs * (inputs + -inputs % _CHANNELS_IN_A_STEP)
    return float(steps / speedup + _COST_OF_AN_INPUT * inputs * layer.groups + _COST_OF_AN_OUTPUT * outputs)


def _rows(float_model: FloatModel, layer: LinearLayer) -> int:
    return max(sizes.guess(float_model.tensors[layer.output].count) // len(layer.filters), 1)


def _sampled_shape(float_model: FloatModel, layer: LinearLayer) -> sizes.Shape:
    return tuple(map(sizes.guess, float_model.tensors[layer.output].shape))


def _is_memory_bound(float_model: FloatModel, layer: LinearLayer) -> bool:
    has_few_rows = _rows(float_model, layer) <= _MAX_MEMORY_BOUND_ROWS
    return not layer.is_conv and has_few_rows and layer.filters.size >= _MIN_MEMORY_BOUND_WEIGHTS


def _winograd_gain(layer: LinearLayer, result: sizes.Shape) -> float:
    """1 where the method is not used. On large maps of many channels it equals what a dot-product instruction gains."""
    if not layer.is_conv:
        return 1
    window = layer.filters.shape[2:]
    strides, dilations = (attribute(layer.product, name, [1] * len(window)) for name in ("strides", "dilations"))
    return winograd_cost.gain(result, layer.filters.shape, list(map(Window, window, strides, dilations)), layer.groups)
