"""Finding the quantisable layers: convolutions and matmuls with constant weights.

A batch norm, or a per-channel scale or shift, that follows one is folded into its weights and its bias.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from tensorkiln.dtypes import FLOAT32, Array
from tensorkiln.errors import InputError
from tensorkiln.frontends.onnx.graph_utils import domain_of, name_of
from tensorkiln.quantization.float_model import FloatModel, attribute, nested

_PRODUCTS = {"Conv", "Gemm", "MatMul"}
_OTHER_PRODUCTS = {
    "Attention",
    "ConvTranspose",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "GRU",
    "LSTM",
    "RNN",
}
_INTEGER_PRODUCTS = {"ConvInteger", "MatMulInteger", "MatMulNBits", "QLinearConv", "QLinearMatMul", "QuantizeLinear"}


@dataclass(frozen=True, eq=False)
class LinearLayer:
    #: The product, and then the nodes that have been folded into its weights and its bias.
    nodes: tuple[NodeProto, ...]
    #: In a convolution's layout: output channels, input channels of a group, and then the window.
    filters: Array
    bias: Array
    #: Of both the input and the output.
    rank: int

    @property
    def product(self) -> NodeProto:
        return self.nodes[0]

    @property
    def input(self) -> str:
        return str(self.product.input[0])

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def is_conv(self) -> bool:
        return bool(self.product.op_type == "Conv")

    @property
    def axis(self) -> int:
        """Where the channels are."""
        return 1 if self.is_conv else self.rank - 1

    @property
    def groups(self) -> int:
        return int(attribute(self.product, "group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.filters.shape[:2] == (self.groups, 1)

    @property
    def grouped(self) -> Array:
        """The filters as `[groups, outputs, inputs, window]`."""
        return self.filters.reshape(self.groups, len(self.filters) // self.groups, self.filters.shape[1], -1)

    def by_input(self, vector: Array) -> Array:
        """A value for each channel of the input, arranged to broadcast to `grouped`."""
        return vector.reshape(self.groups, 1, -1, 1)

    def by_channel(self, vector: Array) -> Array:
        """A value for each channel, arranged to broadcast to the input or the output."""
        return vector.reshape(-1, *(1,) * (self.rank - 1 - self.axis))


@dataclass(frozen=True)
class Candidate:
    """A convolution or a matmul, with its layer or else the reason why it cannot be quantised."""

    name: str
    op_type: str
    layer: LinearLayer | None = None
    reason: str = ""


def find_candidates(float_model: FloatModel) -> Iterator[Candidate]:
    for node in float_model.nodes:
        name, kind = name_of(node), node.op_type
        if kind in _INTEGER_PRODUCTS:
            raise InputError(f"the model is quantised already: node '{name}' is a {kind}. Give the float model.")
        if kind in _PRODUCTS | _OTHER_PRODUCTS and any(map(float_model.is_activation, node.output)):
            found = _layer(float_model, node)
            yield (
                Candidate(name, kind, reason=found)
                if isinstance(found, str)
                else Candidate(name, kind, _folded(float_model, found))
            )
        elif kind in _PRODUCTS and (result := float_model.tensors.get(node.output[0])) and result.dtype is not FLOAT32:
            yield Candidate(name, kind, reason=f"it is in {result.dtype}, not float32")
        for inner in nested([node]):
            if inner.op_type in _PRODUCTS | _OTHER_PRODUCTS:
                yield Candidate(name_of(inner), inner.op_type, reason=f"it lies inside the {kind} '{name}'")


def _layer(float_model: FloatModel, node: NodeProto) -> LinearLayer | str:
    if node.op_type not in _PRODUCTS or domain_of(node):
        return f"there is no integer kernel for {node.op_type}"
    weights, rank = float_model.constant(node.input[1]), float_model.tensors[node.input[0]].rank
    if weights is None or not float_model.is_activation(node.input[0]):
        return "it is not a product of activations and constant weights"
    if node.op_type != "Conv":
        if weights.ndim != 2 or attribute(node, "transA", 0):
            return "it is not a product of rows and one matrix"
        weights = weights if attribute(node, "transB", 0) else weights.T
    if (alpha := attribute(node, "alpha", 1)) != 1:
        weights = weights * np.float32(alpha)
    layer = LinearLayer((node,), weights, np.zeros(len(weights), np.float32), rank)
    if len(node.input) > 2 and node.input[2]:
        bias = float_model.constant(node.input[2]) if layer.is_conv else _per_channel(float_model, layer, node.input[2])
        if bias is None:
            return "its bias is not one constant for each channel"
        layer = replace(layer, bias=bias * np.float32(attribute(node, "beta", 1)))
    return layer if _is_finite(layer) and weights.size else "its weights are empty, or not all finite"


def _folded(float_model: FloatModel, layer: LinearLayer) -> LinearLayer:
    while (reader := float_model.only_reader(layer.output)) and (step := _scale_and_shift(float_model, layer, reader)):
        scale, shift = step
        with np.errstate(all="ignore"):
            by_filter = scale.reshape(-1, *(1,) * (layer.filters.ndim - 1))
            filters = layer.filters if (scale == 1).all() else layer.filters * by_filter
            longer = LinearLayer((*layer.nodes, reader), filters, layer.bias * scale + shift, layer.rank)
        if not _is_finite(longer):
            break
        layer = longer
    return layer


@np.errstate(all="ignore")
def _scale_and_shift(float_model: FloatModel, layer: LinearLayer, node: NodeProto) -> tuple[Array, Array] | None:
    """What the node does to each channel of the layer's output, if that is all that it does."""
    if node.op_type == "BatchNormalization" and layer.axis == 1 and len(node.output) == 1:
        parameters = [array for array in map(float_model.constant, node.input[1:]) if array is not None]
        if [array.shape for array in parameters] != [layer.bias.shape] * 4:
            return None
        gain, shift, mean, variance = (array.astype(np.float32) for array in parameters)
        scale = gain / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
        return scale, shift - mean * scale
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    is_first = node.input[0] == layer.output
    if (other := _per_channel(float_model, layer, node.input[1 if is_first else 0])) is None:
        return None
    ones, zeros = np.ones_like(other), np.zeros_like(other)
    steps = {"Add": (ones, other), "Mul": (other, zeros), "Sub": (ones, -other) if is_first else (-ones, other)}
    return (1 / other, zeros) if node.op_type == "Div" and is_first else steps.get(node.op_type)


def _per_channel(float_model: FloatModel, layer: LinearLayer, name: str) -> Array | None:
    array = float_model.constant(name)
    if array is None or array.ndim > layer.rank:
        return None
    shape = (1,) * (layer.rank - array.ndim) + array.shape
    if array.size != shape[layer.axis] or array.size not in (1, len(layer.bias)):
        return None
    return np.broadcast_to(array.reshape(-1), layer.bias.shape)


def _is_finite(layer: LinearLayer) -> bool:
    return bool(np.isfinite(layer.filters).all() and np.isfinite(layer.bias).all())
