"""What we read of Paddle's files ourselves: a program's operators and their names, and the layout of its weights."""

from __future__ import annotations

import json
import math
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorkiln.errors import ModelError
from tensorkiln.runtime.files.snapshots import Buffer

#: The format's short names for a parameter, and for the dialect of the operators that compute.
_PARAMETER, _OPERATORS = "p", "1."
#: Places among a parameter's attributes, and among its result's.
_NAME, _IS_PERSISTABLE = 3, 0
#: The bytes in an element, by its number in Paddle's `VarType`.
_ITEM_SIZES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16, 32: 1, 33: 1}


class Operator(NamedTuple):
    type: str
    #: Paddle's own: its layer's path, or in an old model the name of its result.
    name: str
    #: What paddle2onnx calls its results, if it is outside all branches and loops.
    results: list[str]
    attributes: dict[str, Any]


class Program(NamedTuple):
    operators: list[Operator]
    #: Their shapes, by name.
    parameters: dict[str, list[int]]


def read_program(content: bytes, what: str) -> Program:
    """From the JSON of Paddle's PIR."""
    try:
        (block,) = json.loads(content)["program"]["regions"][0]["blocks"]
        stored = (op for op in block["ops"] if op["#"] == _PARAMETER and op["OA"][_IS_PERSISTABLE])
        parameters = {op["A"][_NAME]: op["O"]["TT"]["D"][1] for op in stored}
        return Program(list(_operators(block)), parameters)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else f"it has no sound program ({error!r})"
        raise ModelError(f"{what} is a damaged or cut-off Paddle model: {cause}.") from None


def _operators(block: Any, is_nested: bool = False) -> Iterator[Operator]:
    computing = [op for op in block["ops"] if op["#"].startswith(_OPERATORS)]
    fetched = {op["I"][0]["%"]: _attributes(op)["name"] for op in computing if op["#"] == f"{_OPERATORS}fetch"}
    counts = Counter[str]()
    for op in computing:
        type = op["#"].removeprefix(_OPERATORS)
        number, counts[type] = counts[type], counts[type] + 1
        results = [fetched.get(y["%"], f"p2o.pd_op.{type}.{number}.{place}") for place, y in enumerate(op["O"])]
        layer = (attributes := _attributes(op)).get("struct_name", "")
        # Many layers of one path and type are told apart by their number in the whole model.
        name = f"{layer}{type.rstrip('_')}_{number}" if not layer or layer.endswith("/") else layer
        yield Operator(type, name, [] if is_nested else results, attributes)
        for region in op.get("regions", ()):
            for inner in region["blocks"]:
                yield from _operators(inner, is_nested=True)


def _attributes(op: Any) -> dict[str, Any]:
    return {each["N"]: each["AT"].get("D") for each in op["A"]}


def weight_shapes(content: Buffer, what: str) -> list[list[int]]:
    """Of each tensor in a `.pdiparams` file. paddle2onnx trusts its lengths, and would read past its end."""
    shapes, position = [], 0
    try:
        while position < len(content):
            version, levels, tensor_version, length = struct.unpack_from("<IQII", content, position)
            if version or levels or tensor_version or length > 1024:
                raise ValueError(f"no tensor starts at byte {position:,}")
            position += 20 + length
            # A `TensorDesc`: each number follows a key of one byte, and the first is the type.
            kind, *shape = list(_varints(content[position - length : position]))[1::2]
            position += math.prod(shape) * _ITEM_SIZES[kind]
            shapes.append(shape)
        if position > len(content):
            raise ValueError(f"they have {len(content):,} bytes, but their last tensor ends at {position:,}")
    except (struct.error, KeyError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else f"tensor {len(shapes)} has no sound header"
        raise ModelError(f"the weights of {what} are damaged or cut off: {cause}.") from None
    return shapes


def _varints(content: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in content:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield number
            number = shift = 0


def check_weights(parameters: Mapping[str, list[int]], shapes: list[list[int]], what: str) -> None:
    """The file holds no names: its tensors are in the order of the parameters' names."""
    if parameters and not shapes:
        raise ModelError(f"{what} has no weights. They belong beside it, in a .pdiparams file of the same name.")
    if len(shapes) != len(parameters):
        raise ModelError(f"{what} has {len(parameters)} parameters, but its weights are {len(shapes)} tensors.")
    for (name, declared), shape in zip(sorted(parameters.items()), shapes, strict=True):
        if declared != shape:
            raise ModelError(f"{what} has '{name}' of the shape {declared}, but its weights give it {shape}.")
