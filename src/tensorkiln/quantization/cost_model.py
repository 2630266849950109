"""Which layers would be no faster in int8, and how much the others save."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.cpu.conv import winograd
from tensorkiln.quantization.draft import Draft, attribute
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.placement import after_clamp, narrow_tensors

# What a row costs beside its product, in float multiply-adds of single elements. Its scales are constants, and the
# work is done in the epilogues of kernels that run anyway.
_COST_OF_AN_INPUT = 4
_COST_OF_AN_OUTPUT = 10
#: With so few rows and so many weights, fetching the weights takes longer than multiplying them.
_MOST_STREAMED_ROWS, _FEWEST_STREAMED_WEIGHTS = 16, 1 << 16
#: The integer kernels take this many channels in a step.
_CHANNELS_IN_A_STEP = 4
#: A smaller saving is lost in what this model leaves out, such as the fusions that converting breaks.
LEAST_SAVING = 0.03
#: How much slower a layer that gains on the samples may be on larger maps, where Winograd's algorithm gains more.
_MOST_LOSS = 0.1


def objections(draft: Draft, layers: Sequence[Layer], speedup: float) -> dict[Layer, str]:
    """`speedup` is how many times as fast as floats the target multiplies integers."""
    reasons = {layer: reason for layer in layers if (reason := _objection(draft, layer, speedup))}
    gaining = [layer for layer in layers if layer not in reasons]
    narrow, read = narrow_tensors(draft, gaining), {layer.input for layer in gaining}
    # A depthwise convolution gains nothing by itself, but between two layers in int8 it saves converting twice.
    links = {x for x in reasons if x.is_depthwise and x.input in narrow and after_clamp(draft, x.output) in read}
    return {layer: reason for layer, reason in reasons.items() if layer not in links}


def saving(draft: Draft, layers: Sequence[Layer], chosen: Sequence[Layer], speedup: float) -> float:
    """The share of all layers' time that having the chosen ones in int8 saves."""
    whole = sum(_rows(draft, x) * (_float_cost(draft, x) + _COST_OF_AN_OUTPUT * len(x.filters)) for x in layers)
    gains = (_rows(draft, x) * max(_float_cost(draft, x) - _int8_cost(draft, x, speedup), 0) for x in chosen)
    return sum(gains) / whole if whole else 0


def _objection(draft: Draft, layer: Layer, speedup: float) -> str | None:
    if _is_streamed(draft, layer):
        return None
    if speedup <= 1:
        return "int8 would be no faster: this target multiplies integers no faster than floats"
    if (cost := _int8_cost(draft, layer, speedup)) >= layer.filters.size:
        return "int8 would be no faster: it sums too little to pay for converting"
    float_cost = _float_cost(draft, layer)
    if float_cost < layer.filters.size and cost >= (1 - LEAST_SAVING) * float_cost:
        return "int8 would be no faster than Winograd's algorithm in float on this target"
    if cost * _winograd_gain(layer, draft.tensors[layer.output].shape) > (1 + _MOST_LOSS) * layer.filters.size:
        return "int8 would be slower than Winograd's algorithm in float on inputs larger than the samples"
    return None


def _float_cost(draft: Draft, layer: Layer) -> float:
    if _is_streamed(draft, layer):
        return layer.filters.size * _MOST_STREAMED_ROWS / _rows(draft, layer)
    return layer.filters.size / _winograd_gain(layer, _sampled_shape(draft, layer))


def _int8_cost(draft: Draft, layer: Layer, speedup: float) -> float:
    if _is_streamed(draft, layer):
        return _float_cost(draft, layer) / FLOAT32.itemsize
    outputs, inputs = layer.filters.shape[:2]
    steps = layer.filters.size // inputs * (inputs + -inputs % _CHANNELS_IN_A_STEP)
    return float(steps / speedup + _COST_OF_AN_INPUT * inputs * layer.groups + _COST_OF_AN_OUTPUT * outputs)


def _rows(draft: Draft, layer: Layer) -> int:
    return max(sizes.guess(draft.tensors[layer.output].count) // len(layer.filters), 1)


def _sampled_shape(draft: Draft, layer: Layer) -> sizes.Shape:
    return tuple(map(sizes.guess, draft.tensors[layer.output].shape))


def _is_streamed(draft: Draft, layer: Layer) -> bool:
    has_few_rows = _rows(draft, layer) <= _MOST_STREAMED_ROWS
    return not layer.is_conv and has_few_rows and layer.filters.size >= _FEWEST_STREAMED_WEIGHTS


def _winograd_gain(layer: Layer, result: sizes.Shape) -> float:
    """1 where the method is not used. On large maps of many channels it equals what a dot-product instruction gains."""
    is_dense = all(set(attribute(layer.product, name, [1])) == {1} for name in ("strides", "dilations"))
    if not is_dense or layer.groups > 1 or layer.filters.shape[2:] != (3, 3):
        return 1
    gain = winograd.gain((1, *result[1:]), layer.filters.shape[1])
    return gain if gain >= winograd.MIN_GAIN else 1
