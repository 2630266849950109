"""Which tensors are kept in eight bits.

A layer's input is quantised for that layer alone, and its other readers still see floats. Some tensors are *narrow*
instead, and every reader sees their levels: a convolution's result, as integer convolutions in other engines give
nothing else, and whatever carries such a result to the next layer. A matrix product's result is left in float, since
what follows is usually a norm, a softmax or a residual sum, which eight bits would harm and not quicken.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx import NodeProto

from tensorkiln.frontends.onnx.graph_utils import domain_of
from tensorkiln.quantization.draft import Draft, attribute
from tensorkiln.quantization.layers import Layer

#: Each element of their results is one of their first input's, so they keep its grid.
_SELECTING = {"Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_COMBINING = {"Add", "AveragePool", "Concat", "GlobalAveragePool"}


def narrow_tensors(draft: Draft, layers: Collection[Layer], unfit: Collection[str] = ()) -> dict[str, str]:
    """Each narrow tensor, with the one whose grid it uses. The `unfit` have no grid."""
    wanted = _leading_to(draft, {layer.input for layer in layers})
    convolved = {layer.output for layer in layers if layer.is_conv}
    owners: dict[str, str] = {}

    def keep(name: str, owner: str = "") -> None:
        if name not in unfit and name not in draft.outputs and draft.is_activation(name):
            owners[name] = owner or name

    for node in draft.nodes:
        if (result := node.output[0]) in convolved:
            keep(after_clamp(draft, result))
        elif _selects(node) and node.input[0] in owners:
            for name in wanted.intersection(node.output):
                keep(name, owners[node.input[0]])
        elif _combines(draft, node) and result in wanted and any(name in owners for name in node.input):
            keep(joined := after_clamp(draft, result))
            if node.op_type == "Concat" and joined in owners:
                pieces = {name for name in node.input if owners.get(name) == name and draft.only_reader(name)}
                owners.update({name: joined for name, owner in owners.items() if owner in pieces})
    return owners


def after_clamp(draft: Draft, name: str) -> str:
    """A grid clamps anyway, so it is laid behind a ReLU, where no level is spent on what that drops."""
    reader = draft.only_reader(name)
    return str(reader.output[0]) if reader and _clamps(draft, reader) else name


def _leading_to(draft: Draft, inputs: set[str]) -> set[str]:
    wanted = set(inputs)
    for node in reversed(draft.nodes):
        if not wanted.isdisjoint(node.output) and (_selects(node) or _combines(draft, node) or _clamps(draft, node)):
            wanted.update(node.input)
    return wanted


def _selects(node: NodeProto) -> bool:
    is_nearest = node.op_type == "Resize" and attribute(node, "mode", b"nearest") == b"nearest"
    is_cropping = attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
    return not domain_of(node) and (node.op_type in _SELECTING or (is_nearest and not is_cropping))


def _combines(draft: Draft, node: NodeProto) -> bool:
    return not domain_of(node) and node.op_type in _COMBINING and all(map(draft.is_activation, node.input))


def _clamps(draft: Draft, node: NodeProto) -> bool:
    has_fixed_limits = node.op_type == "Clip" and not any(map(draft.is_activation, node.input[1:]))
    return not domain_of(node) and (node.op_type == "Relu" or has_fixed_limits)
