"""QDQ placement: which activations are quantised for all of their readers.

A layer's input is quantised for that layer alone, and its other readers still see floats. Every reader sees the
quantised values of a convolution's result, as integer convolutions in other engines give nothing else, and of whatever
carries such a result to the next layer. A matmul's result is left in float, since what follows is usually a norm, a
softmax or a residual sum, which int8 would make less accurate and no faster.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx import NodeProto

from tensorkiln.frontends.onnx.graph_utils import domain_of
from tensorkiln.quantization.float_model import FloatModel, attribute
from tensorkiln.quantization.layers import LinearLayer

#: Each element of their results is one of their first input's, so they share its scale and zero point.
_SELECTING = {"Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_COMBINING = {"Add", "AveragePool", "Concat", "GlobalAveragePool"}


def quantized_activations(
    float_model: FloatModel, layers: Collection[LinearLayer], unfit: Collection[str] = ()
) -> dict[str, str]:
    """Maps each to the tensor whose scale and zero point it uses. The `unfit` could not be calibrated."""
    wanted = _leading_to(float_model, {layer.input for layer in layers})
    convolved = {layer.output for layer in layers if layer.is_conv}
    owners: dict[str, str] = {}

    def keep(name: str, owner: str = "") -> None:
        if name not in unfit and name not in float_model.outputs and float_model.is_activation(name):
            owners[name] = owner or name

    for node in float_model.nodes:
        if (result := node.output[0]) in convolved:
            keep(after_clamp(float_model, result))
        elif _selects(node) and node.input[0] in owners:
            for name in wanted.intersection(node.output):
                keep(name, owners[node.input[0]])
        elif _combines(float_model, node) and result in wanted and any(name in owners for name in node.input):
            keep(joined := after_clamp(float_model, result))
            if node.op_type == "Concat" and joined in owners:
                pieces = {name for name in node.input if owners.get(name) == name and float_model.only_reader(name)}
                owners.update({name: joined for name, owner in owners.items() if owner in pieces})
    return owners


def after_clamp(float_model: FloatModel, name: str) -> str:
    """Quantising clamps anyway, so it goes after a ReLU, where no code is spent on what that drops."""
    reader = float_model.only_reader(name)
    return str(reader.output[0]) if reader and _clamps(float_model, reader) else name


def _leading_to(float_model: FloatModel, inputs: set[str]) -> set[str]:
    wanted = set(inputs)
    for node in reversed(float_model.nodes):
        if not wanted.isdisjoint(node.output) and (
            _selects(node) or _combines(float_model, node) or _clamps(float_model, node)
        ):
            wanted.update(node.input)
    return wanted


def _selects(node: NodeProto) -> bool:
    is_nearest = node.op_type == "Resize" and attribute(node, "mode", b"nearest") == b"nearest"
    is_cropping = attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
    return not domain_of(node) and (node.op_type in _SELECTING or (is_nearest and not is_cropping))


def _combines(float_model: FloatModel, node: NodeProto) -> bool:
    return not domain_of(node) and node.op_type in _COMBINING and all(map(float_model.is_activation, node.input))


def _clamps(float_model: FloatModel, node: NodeProto) -> bool:
    has_fixed_limits = node.op_type == "Clip" and not any(map(float_model.is_activation, node.input[1:]))
    return not domain_of(node) and (node.op_type == "Relu" or has_fixed_limits)
