"""Writing the QDQ format: per-channel symmetric int8 weights, and per-tensor asymmetric uint8 activations."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
from onnx import NodeProto, helper

from tensorkiln.dtypes import INT8, Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.graph_utils import name_of
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR
from tensorkiln.quantization.calibration import Calibration
from tensorkiln.quantization.float_model import FloatModel, OnnxBuilder
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.observers import MIN_SCALE
from tensorkiln.quantization.placement import quantized_activations

#: A bias is added to the integer sum, and must leave room for it and for a correction.
_MAX_BIAS = 2**29


class QdqWriter(OnnxBuilder):
    def __init__(self, float_model: FloatModel, calibration: Calibration, owners: Mapping[str, str]) -> None:
        """`owners` names the tensor whose scale and zero point a tensor uses, where those are not its own."""
        super().__init__(float_model)
        self._calibration, self._owners = calibration, owners
        self._param_names: dict[str, list[str]] = {}
        self._after_qdq: dict[str, str] = {}

    def qdq(self, name: str, source: str = "") -> str:
        """The tensor `name` after a QDQ pair. Its values are taken from `source`, if that is given."""
        source, owner = source or name, self._owners.get(name, name)
        if owner not in self._param_names:
            scale, zero_point = self._calibration.params[owner]
            named = {f"{owner}_scale": np.float32(scale), f"{owner}_zero_point": np.uint8(zero_point)}
            self._param_names[owner] = [self.weight(*pair) for pair in named.items()]
        if source not in self._after_qdq:
            codes = self.add("QuantizeLinear", [source, *self._param_names[owner]], f"{name}_quantized")
            self._after_qdq[source] = self.add(
                "DequantizeLinear", [codes, *self._param_names[owner]], f"{name}_rounded"
            )
        return self._after_qdq[source]

    def layer(self, layer: LinearLayer, result: str, name: str) -> None:
        """`name` is for the node that multiplies."""
        x, stem = self._input(layer), name_of(layer.product)
        smoothing = self._calibration.smoothings.get(layer.input)
        filters, bias = smoothing.weights_for(layer) if smoothing else (layer.filters, layer.bias)
        input_scale = np.float32(self._calibration.params[self._owners.get(layer.input, layer.input)].scale)
        is_bias_apart = layer.product.op_type == "MatMul"
        min_scale = 0 if is_bias_apart else np.abs(bias) / input_scale / _MAX_BIAS
        if self._calibration.avoids_saturation:
            min_scale = np.maximum(min_scale, _min_scale_for_pairs(filters))
        codes, scales = quantize_weights(filters, min_scale)
        bias = (bias + self._calibration.corrections.get(layer, 0)).astype(np.float32)
        if is_bias_apart:
            product = self.fresh(f"{stem}_product")
            weights = self._dequantized(f"{stem}_weights", codes.T, scales, axis=1)
            self.nodes.append(helper.make_node("MatMul", [x, weights], [product], name))
            addends = [product, self.weight(f"{stem}_bias", bias)]
            self.nodes.append(helper.make_node("Add", addends, [result], self.fresh(f"{stem}_biased")))
            return
        bias_scales = scales * input_scale
        bias_codes = np.rint(bias / bias_scales).clip(-2 * _MAX_BIAS, 2 * _MAX_BIAS).astype(np.int32)
        weights = self._dequantized(f"{stem}_weights", codes, scales)
        inputs = [x, weights, self._dequantized(f"{stem}_bias", bias_codes, bias_scales)]
        node = helper.make_node(layer.product.op_type, inputs, [result], name)
        node.attribute.extend(layer.product.attribute if layer.is_conv else [helper.make_attribute("transB", 1)])
        self.nodes.append(node)

    def _input(self, layer: LinearLayer) -> str:
        x = name = layer.input
        if name not in self._after_qdq and (smoothing := self._calibration.smoothings.get(name)):
            if smoothing.shift.any():
                shift = self.weight(f"{name}_shift", layer.by_channel(-smoothing.shift))
                x = self.add("Add", [x, shift], f"{name}_centered")
            if (smoothing.factor != 1).any():
                factor = self.weight(f"{name}_factor", layer.by_channel(smoothing.factor))
                x = self.add("Mul", [x, factor], f"{name}_smoothed")
            self._after_qdq[name] = self.qdq(name, x)
        return self.qdq(name)

    def _dequantized(self, stem: str, codes: Array, scales: Array, axis: int = 0) -> str:
        parts = {"quantized": codes, "scale": scales, "zero_point": np.zeros(scales.shape, codes.dtype)}
        inputs = [self.weight(f"{stem}_{part}", array) for part, array in parts.items()]
        return self.add("DequantizeLinear", inputs, stem, axis=axis)


def quantize_weights(filters: Array, min_scale: Array | float) -> tuple[Array, Array]:
    """The codes, and a scale for each filter that is no finer than `min_scale`. A filter of zeros gets one too."""
    rows = filters.reshape(len(filters), -1)
    max_abs = np.maximum(rows.max(1), -rows.min(1))
    scales = np.maximum(max_abs / INT8.highest, np.maximum(min_scale, MIN_SCALE)).astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(filters.shape), scales


def _min_scale_for_pairs(filters: Array) -> Array:
    """Rounding can add half a step to each weight of a pair."""
    pairs = np.abs(filters[:, :-1:2] + filters[:, 1::2])
    return np.asarray(pairs.max(tuple(range(1, filters.ndim)), initial=0) / (LARGEST_SAFE_PAIR - 1))


def write_qdq(float_model: FloatModel, layers: Collection[LinearLayer], calibration: Calibration) -> LooseModel:
    """The model with these layers in int8."""
    quantized = quantized_activations(float_model, layers, calibration.faults)
    writer, by_output = QdqWriter(float_model, calibration, quantized), {layer.output: layer for layer in layers}
    replaced = {node.output[0] for layer in layers for node in layer.nodes}
    for node in float_model.nodes:
        if layer := by_output.get(node.output[0]):
            writer.layer(layer, layer.output, layer.product.name)
        elif node.output[0] not in replaced:
            copy = NodeProto()
            copy.CopyFrom(node)
            copy.input[:] = [writer.qdq(name) if name in quantized else name for name in node.input]
            writer.nodes.append(copy)
    return float_model.assemble(writer.nodes, writer.weights)
