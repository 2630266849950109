"""Protobuf's wire format: strips the weights before parsing, which would copy them and stop at 2 GB."""

from __future__ import annotations

from tensorkiln.frontends.onnx.file.protos import ModelProto, TensorProto
from tensorkiln.frontends.onnx.file.tensors import IN_PLACE
from tensorkiln.runtime.files.snapshots import Buffer

_SMALLEST_MAPPED = 4096
_MAX_DEPTH = 64
_LENGTH_DELIMITED, _VARINT, _FIXED_LENGTHS = 2, 0, {1: 8, 5: 4}

#: For each message, the numbers of the fields that may lead to a tensor.
_FIELDS = {
    "model": {ModelProto.GRAPH_FIELD_NUMBER: "graph", ModelProto.FUNCTIONS_FIELD_NUMBER: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
#: An attribute that is a list of numbers or strings holds no tensor. Each item is a field, and a forest has millions.
_LIST_FIELDS = (7, 8, 9)


class CutOffError(Exception):
    """A field that the model does have runs past the end of the file."""


def without_weights(content: Buffer) -> bytes:
    """The same model, in which each large tensor refers to its place in `content`. `ValueError` if it is none."""
    return _strip(content, 0, len(content), "model", 0)


def _strip(content: Buffer, start: int, end: int, message: str, depth: int) -> bytes:
    pieces, position = [], start
    while position < end:
        head = position
        key, position = _read_varint(content, position, end)
        number, wire_type = divmod(key, 8)
        if message == "attribute" and number in _LIST_FIELDS:
            break
        if wire_type == _VARINT:
            _, position = _read_varint(content, position, end)
            continue
        if wire_type == _LENGTH_DELIMITED:
            length, position = _read_varint(content, position, end)
        elif (length := _FIXED_LENGTHS.get(wire_type, 0)) == 0:
            raise ValueError(f"no field can start at byte {head:,}")
        body, position = position, position + length
        if position > end:
            if depth == 0 and number in ModelProto.DESCRIPTOR.fields_by_number:
                raise CutOffError(f"it has {end:,} bytes, and needs at least {position:,}")
            raise ValueError(f"the field at byte {head:,} is longer than what holds it")
        if length < _SMALLEST_MAPPED or depth > _MAX_DEPTH:
            continue
        if message == "tensor" and number == TensorProto.RAW_DATA_FIELD_NUMBER:
            replacement = _reference(body, length)
        elif number in _FIELDS[message]:
            inner = _strip(content, body, position, _FIELDS[message][number], depth + 1)
            replacement = _write_varint(key) + _write_varint(len(inner)) + inner
        else:
            continue
        pieces += [content[start:head], replacement]
        start = position
    # These go last, since of two values for one field the later counts.
    is_mapped = message == "tensor" and pieces
    ending = TensorProto(data_location=TensorProto.EXTERNAL).SerializeToString() if is_mapped else b""
    return b"".join([*pieces, content[start:end], ending])


def _reference(offset: int, length: int) -> bytes:
    tensor = TensorProto()
    for key, value in {IN_PLACE: "", "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _read_varint(content: Buffer, position: int, end: int) -> tuple[int, int]:
    number = 0
    for place in range(position, min(position + 10, end)):
        number |= (content[place] & 0x7F) << 7 * (place - position)
        if content[place] < 0x80:
            return number, place + 1
    raise ValueError(f"the number at byte {position:,} does not end")


def _write_varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])
