"""Writes layers between `QuantizeLinear` and `DequantizeLinear`: int8 weights by channel, uint8 activations."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
from onnx import NodeProto, helper

from tensorkiln.dtypes import INT8, Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.graph_utils import name_of
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR
from tensorkiln.quantization.calibration import Calibration
from tensorkiln.quantization.draft import Builder, Draft
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.placement import narrow_tensors
from tensorkiln.quantization.statistics import SMALLEST_SCALE

#: A bias is added to the integer sum, and must leave room for it and for a correction.
_LARGEST_BIAS = 2**29


class Writer(Builder):
    def __init__(self, draft: Draft, calibration: Calibration, owners: Mapping[str, str]) -> None:
        """`owners` names the tensor whose grid a tensor uses, where that is not its own."""
        super().__init__(draft)
        self._calibration, self._owners = calibration, owners
        self._parameters: dict[str, list[str]] = {}
        self._rounded: dict[str, str] = {}

    def rounded(self, name: str, source: str = "") -> str:
        """The tensor `name` on its grid. Its values are taken from `source`, if that is given."""
        source, owner = source or name, self._owners.get(name, name)
        if owner not in self._parameters:
            scale, zero = self._calibration.grids[owner]
            named = {f"{owner}_scale": np.float32(scale), f"{owner}_zero_point": np.uint8(zero)}
            self._parameters[owner] = [self.weight(*pair) for pair in named.items()]
        if source not in self._rounded:
            levels = self.add("QuantizeLinear", [source, *self._parameters[owner]], f"{name}_levels")
            self._rounded[source] = self.add("DequantizeLinear", [levels, *self._parameters[owner]], f"{name}_rounded")
        return self._rounded[source]

    def layer(self, layer: Layer, result: str, name: str) -> None:
        """`name` is for the node that multiplies."""
        x, stem = self._input(layer), name_of(layer.product)
        smoothing = self._calibration.smoothings.get(layer.input)
        filters, bias = smoothing.weights_for(layer) if smoothing else (layer.filters, layer.bias)
        input_scale = np.float32(self._calibration.grids[self._owners.get(layer.input, layer.input)].scale)
        is_bias_apart = layer.product.op_type == "MatMul"
        finest = 0 if is_bias_apart else np.abs(bias) / input_scale / _LARGEST_BIAS
        if self._calibration.avoids_saturation:
            finest = np.maximum(finest, _finest_for_pairs(filters))
        levels, scales = weight_levels(filters, finest)
        bias = (bias + self._calibration.corrections.get(layer, 0)).astype(np.float32)
        if is_bias_apart:
            product = self.fresh(f"{stem}_product")
            weights = self._dequantized(f"{stem}_weights", levels.T, scales, axis=1)
            self.nodes.append(helper.make_node("MatMul", [x, weights], [product], name))
            addends = [product, self.weight(f"{stem}_bias", bias)]
            self.nodes.append(helper.make_node("Add", addends, [result], self.fresh(f"{stem}_biased")))
            return
        bias_scales = scales * input_scale
        bias_levels = np.rint(bias / bias_scales).clip(-2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(np.int32)
        weights = self._dequantized(f"{stem}_weights", levels, scales)
        inputs = [x, weights, self._dequantized(f"{stem}_bias", bias_levels, bias_scales)]
        node = helper.make_node(layer.product.op_type, inputs, [result], name)
        node.attribute.extend(layer.product.attribute if layer.is_conv else [helper.make_attribute("transB", 1)])
        self.nodes.append(node)

    def _input(self, layer: Layer) -> str:
        x = name = layer.input
        if name not in self._rounded and (smoothing := self._calibration.smoothings.get(name)):
            if smoothing.shift.any():
                shift = self.weight(f"{name}_shift", layer.by_channel(-smoothing.shift))
                x = self.add("Add", [x, shift], f"{name}_centered")
            if (smoothing.factor != 1).any():
                factor = self.weight(f"{name}_factor", layer.by_channel(smoothing.factor))
                x = self.add("Mul", [x, factor], f"{name}_smoothed")
            self._rounded[name] = self.rounded(name, x)
        return self.rounded(name)

    def _dequantized(self, stem: str, levels: Array, scales: Array, axis: int = 0) -> str:
        parts = {"levels": levels, "scale": scales, "zero_point": np.zeros(scales.shape, levels.dtype)}
        inputs = [self.weight(f"{stem}_{part}", array) for part, array in parts.items()]
        return self.add("DequantizeLinear", inputs, stem, axis=axis)


def weight_levels(filters: Array, finest: Array | float) -> tuple[Array, Array]:
    """The levels, and a scale for each filter that is no finer than `finest`. A filter of zeros gets one too."""
    rows = filters.reshape(len(filters), -1)
    reach = np.maximum(rows.max(1), -rows.min(1))
    scales = np.maximum(reach / INT8.highest, np.maximum(finest, SMALLEST_SCALE)).astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(filters.shape), scales


def _finest_for_pairs(filters: Array) -> Array:
    """Rounding can add half a level to each weight of a pair."""
    pairs = np.abs(filters[:, :-1:2] + filters[:, 1::2])
    return np.asarray(pairs.max(tuple(range(1, filters.ndim)), initial=0) / (LARGEST_SAFE_PAIR - 1))


def write(draft: Draft, layers: Collection[Layer], calibration: Calibration) -> LooseModel:
    """The model with these layers in int8."""
    narrow = narrow_tensors(draft, layers, calibration.faults)
    writer, by_output = Writer(draft, calibration, narrow), {layer.output: layer for layer in layers}
    replaced = {node.output[0] for layer in layers for node in layer.nodes}
    for node in draft.nodes:
        if layer := by_output.get(node.output[0]):
            writer.layer(layer, layer.output, layer.product.name)
        elif node.output[0] not in replaced:
            copy = NodeProto()
            copy.CopyFrom(node)
            copy.input[:] = [writer.rounded(name) if name in narrow else name for name in node.input]
            writer.nodes.append(copy)
    return draft.assemble(writer.nodes, writer.weights)
