"""A TFLite flatbuffer as plain records, with every index checked. Weights stay views of the file."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tensorkiln.dtypes import MAX_AXES, Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.files.snapshots import Buffer

_SCHEMA_VERSION = 3
#: Tables may be shared, so a small file can describe a vast model. A sound one takes far fewer steps for each byte.
_STEPS_PER_BYTE = 4
_STEPS_PER_TABLE = 32

Item = TypeVar("Item")


def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_OPERATOR_NAMES, _TYPE_NAMES = _names_in(schema.BuiltinOperator), _names_in(schema.TensorType)


@dataclass(frozen=True, eq=False)
class Declaration:
    """A tensor as the file describes it."""

    name: str
    #: The schema's name in lower case, which is NumPy's where it has one.
    type_name: str
    #: None is a dynamic size.
    shape: tuple[int | None, ...]
    #: The bytes of a constant.
    data: Array | None
    #: Whether it is the state of a fused recurrent layer, which starts as zeros.
    is_variable: bool
    #: The schema's `QuantizationParametersT` and `SparsityParametersT`, or None.
    quantization: Any
    sparsity: Any

    @property
    def dtype(self) -> DType:
        try:
            return DType.of(self.type_name)
        except KeyError:
            raise UnsupportedError(f"has '{self.name}' of type {self.type_name}, which is not supported") from None


class Operation(NamedTuple):
    #: The name of a built-in operator, or a custom one's own.
    type: str
    is_custom: bool
    #: None is an optional input that is left out.
    inputs: list[Declaration | None]
    outputs: list[Declaration]
    #: One of the schema's `...OptionsT`, the bytes of a custom operator's options, or None.
    options: Any


class Subgraph(NamedTuple):
    name: str
    tensors: list[Declaration]
    inputs: list[Declaration]
    outputs: list[Declaration]
    operations: list[Operation]


class EntryPoint(NamedTuple):
    """A signature: a subgraph, with the names by which callers know its inputs and outputs."""

    subgraph: Subgraph
    inputs: list[tuple[str, Declaration]]
    outputs: list[tuple[str, Declaration]]


class ModelFile:
    """A subgraph is parsed when it is first asked for, so the signatures that are not used cost nothing."""

    def __init__(self, content: Buffer, what: str) -> None:
        #: How errors refer to the file.
        self.what, self.size = what, len(content)
        self._bytes = np.frombuffer(content, np.uint8)
        self._steps = _STEPS_PER_BYTE * len(content) + 1024
        self._subgraphs: dict[int, Subgraph] = {}
        with self._parsing():
            self._model = model = schema.Model.GetRootAs(content)
            if (version := model.Version()) != _SCHEMA_VERSION:
                raise _MalformedError(f"its schema has the version {version}, not {_SCHEMA_VERSION}")
            self._codes = [self._operator_type(code) for code in self._tables(model, "OperatorCodes")]
            self._signatures = {self._text(x.SignatureKey()): x for x in self._tables(model, "SignatureDefs")}

    @property
    def signatures(self) -> list[str]:
        return list(self._signatures)

    def entry_point(self, key: str | None) -> EntryPoint:
        """With no key, the first subgraph under its tensors' own names."""
        with self._parsing():
            signature = None if key is None else self._signatures[key]
            subgraph = self.subgraph(signature.SubgraphIndex() if signature else 0)
            inputs = self._ports(subgraph, subgraph.inputs, self._tables(signature, "Inputs") if signature else [])
            outputs = self._ports(subgraph, subgraph.outputs, self._tables(signature, "Outputs") if signature else [])
            if not outputs:
                raise _MalformedError("it has no outputs")
            return EntryPoint(subgraph, inputs, outputs)

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            with self._parsing():
                table = _entry(self._model.Subgraphs, self._model.SubgraphsLength(), index, "subgraph")
                tensors = [self._declaration(*each) for each in enumerate(self._tables(table, "Tensors"))]
                self._subgraphs[index] = Subgraph(
                    self._text(table.Name()),
                    tensors,
                    [tensor_at(tensors, number) for number in self._numbers(table.InputsAsNumpy())],
                    [tensor_at(tensors, number) for number in self._numbers(table.OutputsAsNumpy())],
                    [self._operation(operator, tensors) for operator in self._tables(table, "Operators")],
                )
        return self._subgraphs[index]

    def _ports(
        self, subgraph: Subgraph, tensors: Sequence[Declaration], maps: Sequence[Any]
    ) -> list[tuple[str, Declaration]]:
        """In the subgraph's order, which is that of the interpreter's `get_input_details`."""
        names: dict[Declaration, list[str]] = {}
        for each in maps:
            names.setdefault(tensor_at(subgraph.tensors, each.TensorIndex()), []).append(self._text(each.Name()))
        ports: dict[str, Declaration] = {}
        for place, tensor in enumerate(tensors):
            name = names[tensor].pop(0) if names.get(tensor) else tensor.name
            ports[f"{name}#{place}" if name in ports else name] = tensor
        return list(ports.items())

    def _declaration(self, index: int, table: Any) -> Declaration:
        name = self._text(table.Name()) or f"tensor {index}"
        shape = self._numbers(table.ShapeAsNumpy())
        signature = self._numbers(table.ShapeSignatureAsNumpy())
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise _MalformedError(f"'{name}' has the shape {shape[:MAX_AXES]}")
        if table.ExternalBuffer():
            raise UnsupportedError(f"keeps '{name}' in another file, which is not supported")
        data = self._buffer(table.Buffer())
        if data is None and len(signature) == len(shape):
            shape = signature
        quantization, sparsity = table.Quantization(), table.Sparsity()
        if sparsity:
            self._spend(_STEPS_PER_TABLE * sparsity.DimMetadataLength())
        return Declaration(
            name,
            _TYPE_NAMES.get(table.Type(), f"number {table.Type()}").lower(),
            tuple(None if size < 0 else size for size in shape),
            data,
            table.IsVariable(),
            quantization and schema.QuantizationParametersT.InitFromObj(quantization),
            sparsity and schema.SparsityParametersT.InitFromObj(sparsity),
        )

    def _buffer(self, index: int) -> Array | None:
        if index == 0:
            return None
        buffer = _entry(self._model.Buffers, self._model.BuffersLength(), index, "buffer")
        if buffer.DataLength():
            return np.asarray(buffer.DataAsNumpy())
        return self._past_the_flatbuffer(buffer.Offset(), buffer.Size())

    def _past_the_flatbuffer(self, offset: int, size: int) -> Array | None:
        """A flatbuffer holds at most 2 GB, so a large model's data follows it. An offset of 1 is a placeholder."""
        if offset <= 1 or not size:
            return None
        if offset + size > self.size:
            raise _MalformedError(f"it has {self.size:,} bytes, but a buffer ends at {offset + size:,}")
        return self._bytes[offset : offset + size]

    def _operation(self, table: Any, tensors: Sequence[Declaration]) -> Operation:
        type, is_custom = _entry(self._codes.__getitem__, len(self._codes), table.OpcodeIndex(), "operator code")
        if is_custom:
            far = self._past_the_flatbuffer(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
            options = table.CustomOptionsAsNumpy() if table.CustomOptionsLength() else far
        elif kind := table.BuiltinOptionsType():
            options = schema.BuiltinOptionsCreator(kind, table.BuiltinOptions())
        else:
            options = schema.BuiltinOptions2Creator(table.BuiltinOptions2Type(), table.BuiltinOptions2())
        inputs = [None if i == -1 else tensor_at(tensors, i) for i in self._numbers(table.InputsAsNumpy())]
        outputs = [tensor_at(tensors, i) for i in self._numbers(table.OutputsAsNumpy())]
        return Operation(type, is_custom, inputs, outputs, options)

    def _operator_type(self, code: Any) -> tuple[str, bool]:
        # The old field has eight bits, and old files have no other.
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == schema.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode()), True
        return _OPERATOR_NAMES.get(number, f"number {number}"), False

    def _tables(self, owner: Any, field: str) -> list[Any]:
        self._spend(_STEPS_PER_TABLE * (count := getattr(owner, f"{field}Length")()))
        return list(map(getattr(owner, field), range(count)))

    def _numbers(self, vector: Array | int) -> list[int]:
        """The schema gives 0 for a vector that is left out."""
        if isinstance(vector, int):
            return []
        self._spend(len(vector))
        return list(vector.tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _MalformedError(f"it lists more than its {self.size:,} bytes can hold")

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (_MalformedError, struct.error, TypeError, ValueError, OverflowError) as error:
            cause = error if isinstance(error, _MalformedError) else f"it points outside its {self.size:,} bytes"
            raise DamagedFileError(f"{self.what} is a damaged or cut-off TFLite file: {cause}.") from None


class DamagedFileError(ModelError):
    """Its message is a whole sentence."""


class _MalformedError(ValueError):
    pass


def tensor_at(tensors: Sequence[Declaration], index: int) -> Declaration:
    return _entry(tensors.__getitem__, len(tensors), index, "tensor")


def _entry(get: Callable[[int], Item], count: int, index: int, what: str) -> Item:
    if not 0 <= index < count:
        raise _MalformedError(f"it refers to the {what} {index}, but has {count}")
    return get(index)
