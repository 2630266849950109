"""ONNX Runtime's `.ort` format: an ONNX model as a flatbuffer. The numbers of its fields are those in `ort.fbs`."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from tensorkiln.frontends.onnx.file.protos import AttributeProto, GraphProto, ModelProto, TensorProto, TypeProto
from tensorkiln.frontends.onnx.file.tensors import IN_PLACE
from tensorkiln.runtime.files.snapshots import Buffer

#: Protobuf could not copy a deeper model.
_MAX_DEPTH = 60
#: Tables may be shared, so a small file can describe a vast model. A sound one reads each of its bytes about once.
_READS_OF_A_BYTE = 16
_LARGEST_COPIED = 1024
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_FIXED_SIZE, _NAMED_SIZE = 1, 2


def as_onnx(content: Buffer, *, copies_weights: bool = False) -> ModelProto:
    """Large tensors refer to their place in `content`, unless they are copied. `ValueError` if it is damaged."""
    file = _File(content, copies_weights)
    if (stored := _Table(file, file.unpack("I", 0)[0], 0).table(1)) is None:
        raise ValueError("it holds no model")
    model = ModelProto(ir_version=stored.number(0, "q"), model_version=stored.number(5, "q"))
    model.producer_name, model.producer_version, model.domain, model.doc_string = map(stored.text, (2, 3, 4, 6))
    for opset in stored.tables(1):
        model.opset_import.add(domain=opset.text(0), version=opset.number(1, "q"))
    for entry in stored.tables(9):
        model.metadata_props.add(key=entry.text(0), value=entry.text(1))
    if graph := stored.table(7):
        _read_graph(graph, model.graph)
    return model


class _File:
    def __init__(self, content: Buffer, copies_weights: bool) -> None:
        self.content, self.copies_weights = content, copies_weights
        self._allowance = _READS_OF_A_BYTE * len(content)

    def check(self, start: int, length: int) -> None:
        if not 0 <= start <= len(self.content) - length:
            raise ValueError(f"it has {len(self.content):,} bytes, but refers to {length:,} at byte {start:,}")

    def unpack(self, code: str, start: int, count: int = 1) -> tuple[Any, ...]:
        self.check(start, length := count * struct.calcsize(code))
        self._allowance -= length
        if self._allowance < 0:
            raise ValueError("its tables refer to one another far too often")
        return struct.unpack_from(f"<{count}{code}", self.content, start)

    def follow(self, place: int) -> int:
        offset: int = self.unpack("I", place)[0]
        return place + offset

    def string(self, start: int) -> bytes:
        string: bytes = self.unpack("s", start + 4, self.unpack("I", start)[0])[0]
        return string


class _Table:
    """A field that is absent reads as zero, as empty, or as None."""

    def __init__(self, file: _File, start: int, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ValueError(f"its tables are nested more than {_MAX_DEPTH} deep")
        self.file, self._start, self._depth = file, start, depth
        directory = start - file.unpack("i", start)[0]
        self._offsets = file.unpack("H", directory + 4, max(file.unpack("H", directory)[0] // 2 - 2, 0))

    def _place(self, field: int) -> int:
        return self._start + self._offsets[field] if field < len(self._offsets) and self._offsets[field] else 0

    def number(self, field: int, code: str) -> Any:
        return self.file.unpack(code, place)[0] if (place := self._place(field)) else 0

    def span(self, field: int) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        if not (place := self._place(field)):
            return 0, 0
        start = self.file.follow(place)
        return start + 4, self.file.unpack("I", start)[0]

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        return self.file.unpack(code, *self.span(field))

    def string(self, field: int) -> bytes:
        return self.file.string(self.file.follow(place)) if (place := self._place(field)) else b""

    def text(self, field: int) -> str:
        return self.string(field).decode()

    def _targets(self, field: int) -> Iterator[int]:
        start, count = self.span(field)
        return (self.file.follow(start + 4 * index) for index in range(count))

    def strings(self, field: int) -> list[bytes]:
        return list(map(self.file.string, self._targets(field)))

    def texts(self, field: int) -> list[str]:
        return [string.decode() for string in self.strings(field)]

    def table(self, field: int) -> _Table | None:
        return _Table(self.file, self.file.follow(place), self._depth + 1) if (place := self._place(field)) else None

    def tables(self, field: int) -> Iterator[_Table]:
        return (_Table(self.file, start, self._depth + 1) for start in self._targets(field))


def _read_graph(stored: _Table, graph: GraphProto) -> None:
    for tensor in stored.tables(0):
        _read_tensor(tensor, graph.initializer.add())
    for tensor in stored.tables(7):
        sparse = graph.sparse_initializer.add(dims=tensor.numbers(2, "q"))
        _read_tensor(tensor.table(0), sparse.values)
        _read_tensor(tensor.table(1), sparse.indices)
    types = {value.text(0): value.table(2) for value in stored.tables(1)}
    for field, ports in ((5, graph.input), (6, graph.output)):
        for name in stored.texts(field):
            _read_type(types.get(name), ports.add(name=name).type)
    for each in stored.tables(2):
        node = graph.node.add(name=each.text(0), domain=each.text(2), op_type=each.text(5))
        node.input.extend(each.texts(8))
        node.output.extend(each.texts(9))
        for attribute in each.tables(10):
            _read_attribute(attribute, node.attribute.add(name=attribute.text(0), type=attribute.number(2, "i")))


def _read_attribute(stored: _Table, attribute: AttributeProto) -> None:
    match attribute.type:
        case AttributeProto.FLOAT:
            attribute.f = stored.number(3, "f")
        case AttributeProto.INT:
            attribute.i = stored.number(4, "q")
        case AttributeProto.STRING:
            attribute.s = stored.string(5)
        case AttributeProto.TENSOR:
            _read_tensor(stored.table(6), attribute.t)
        case AttributeProto.GRAPH if graph := stored.table(7):
            _read_graph(graph, attribute.g)
        case AttributeProto.FLOATS:
            attribute.floats.extend(stored.numbers(8, "f"))
        case AttributeProto.INTS:
            attribute.ints.extend(stored.numbers(9, "q"))
        case AttributeProto.STRINGS:
            attribute.strings.extend(stored.strings(10))
        case _:
            raise ValueError(f"the attribute '{attribute.name}' has no value of a known type")


def _read_tensor(stored: _Table | None, tensor: TensorProto) -> None:
    if stored is None:
        raise ValueError("a tensor is missing")
    tensor.name, tensor.data_type = stored.text(0), stored.number(3, "i")
    tensor.dims.extend(stored.numbers(2, "q"))
    start, length = stored.span(4)
    stored.file.check(start, length)
    if tensor.data_type == TensorProto.STRING:
        tensor.string_data.extend(stored.strings(5))
    elif length <= _LARGEST_COPIED or stored.file.copies_weights:
        tensor.raw_data = stored.string(4)
    else:
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {IN_PLACE: "", "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))


def _read_type(stored: _Table | None, type: TypeProto) -> None:
    if stored is None or (value := stored.table(2)) is None:
        return
    kind = stored.number(1, "B")
    if kind == _SEQUENCE:
        _read_type(value.table(0), type.sequence_type.elem_type)
    elif kind == _MAP:
        type.map_type.key_type = value.number(0, "i")
        _read_type(value.table(1), type.map_type.value_type)
    elif kind == _TENSOR:
        type.tensor_type.elem_type = value.number(0, "i")
        if shape := value.table(1):
            type.tensor_type.shape.SetInParent()
            for each in shape.tables(0):
                dimension, size = type.tensor_type.shape.dim.add(denotation=each.text(1)), each.table(0)
                if size and size.number(0, "b") == _FIXED_SIZE:
                    dimension.dim_value = size.number(1, "q")
                elif size and size.number(0, "b") == _NAMED_SIZE:
                    dimension.dim_param = size.text(2)
