"""Ordinary operators on strings. Those that only move elements run unchanged, on the strings' places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.dtypes import BOOL, INT32, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.strings import Text, with_shared_pools
from tensorkiln.frontends.onnx.file.protos import TensorProto
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted

_FIRST = slice(1)
#: The operators that only move elements, and which of their inputs hold those.
MOVERS = {
    "ArrayFeatureExtractor": _FIRST,
    "Compress": _FIRST,
    "Concat": slice(None),
    "Expand": _FIRST,
    "Flatten": _FIRST,
    "Gather": _FIRST,
    "GatherElements": _FIRST,
    "GatherND": _FIRST,
    "Reshape": _FIRST,
    "Slice": _FIRST,
    "Split": _FIRST,
    "Squeeze": _FIRST,
    "Tile": _FIRST,
    "Transpose": _FIRST,
    "Unsqueeze": _FIRST,
    "Where": slice(1, 3),
}
OTHERS = ("Cast", "Constant", "Equal", "Identity", "Shape", "Size")


def convert_on_strings(
    node: SourceNode, inputs: list[Any], convert: Callable[[list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """For a node that gets strings or maps, and whose converter knows only numbers."""
    if node.op_type == "Identity":
        return convert(inputs)
    if node.op_type in MOVERS:
        texts = _texts(inputs[MOVERS[node.op_type]])
        inputs[MOVERS[node.op_type]] = [text.places for text in texts]
        return [result and Text(result, texts[0].pools) for result in convert(inputs)]
    if node.op_type in ("Shape", "Size"):
        return convert([text.places for text in _texts(inputs)])
    if node.op_type == "Equal":
        texts = _texts(inputs)
        (numbers,) = node.edges.run("number_alike", texts[:1], [INT32])
        return convert([text.read(numbers) for text in texts])
    if node.op_type == "Cast":
        (text,) = _texts(inputs)
        return [text] if node.integer("to") == TensorProto.STRING else convert([parsed(node, text, node.dtype("to"))])
    raise UnsupportedError("gets strings or maps, which this operator cannot take in Tensorkiln")


def parsed(node: SourceNode, text: Text, dtype: DType) -> Tensor:
    numbers, are_valid = node.edges.run("parse", [text], [dtype.computed, BOOL], dtype=dtype.computed.label)
    return asserted(text.read(numbers), text.read(are_valid), f"got a string that is no number of type {dtype}")


def _texts(values: Sequence[Any]) -> list[Text]:
    if not values or not all(isinstance(value, Text) for value in values):
        raise ModelError("gets strings or maps where it needs numbers, or mixes the two")
    return with_shared_pools(values)
