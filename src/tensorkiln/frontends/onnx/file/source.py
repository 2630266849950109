"""Parsing an ONNX model from a file, bytes or memory, without copying its weights."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, Message

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends import foreign
from tensorkiln.frontends.onnx.file.protos import ModelProto, TensorProto
from tensorkiln.frontends.onnx.file.tensors import Storage, element_type_of
from tensorkiln.frontends.onnx.file.wire import CutOffError, without_weights
from tensorkiln.runtime.files.snapshots import Buffer
from tensorkiln.runtime.files.sources import SourceFiles


@dataclass(frozen=True)
class LooseModel:
    """A model in memory whose initialisers are NumPy arrays, so that protobuf neither copies nor limits them."""

    #: The model without its initialisers.
    proto: ModelProto
    weights: Mapping[str, Array]

    def opened(self) -> tuple[ModelProto, Storage]:
        model = self._copy_of_proto()
        for name, array in self.weights.items():
            kind, place = element_type_of(DType.of(array.dtype)), TensorProto.EXTERNAL
            model.graph.initializer.add(name=name, dims=array.shape, data_type=kind, data_location=place)
        return model, Storage(loose=self.weights)

    def whole(self) -> ModelProto:
        from onnx import numpy_helper

        model = self._copy_of_proto()
        for name, array in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def with_inputs(self, names: Collection[str]) -> LooseModel:
        """These weights become its last inputs."""
        model = self._copy_of_proto()
        for name in names:
            declared = model.graph.input.add(name=name).type.tensor_type
            declared.elem_type = element_type_of(DType.of(self.weights[name].dtype))
            declared.shape.SetInParent()
            for size in self.weights[name].shape:
                declared.shape.dim.add(dim_value=size)
        return LooseModel(model, {name: array for name, array in self.weights.items() if name not in names})

    def _copy_of_proto(self) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self.proto)
        return model


OnnxSource: TypeAlias = "SourceFiles | Path | bytes | ModelProto | LooseModel"


def open_model(source: OnnxSource) -> tuple[ModelProto, Storage]:
    if isinstance(source, LooseModel):
        return source.opened()
    if isinstance(source, ModelProto):
        return _checked(source, "the ModelProto"), Storage()
    if isinstance(source, bytes):
        return _parse(source, None), Storage(source)
    files = source if isinstance(source, SourceFiles) else SourceFiles(source.absolute())
    path = files.path
    try:
        content = files.read(path)
    except FileNotFoundError:
        raise ModelError(f"the model file '{path}' does not exist.") from None
    except OSError as error:
        if path.is_dir():
            raise ModelError(f"'{path}' is {foreign.describe_folder(path)}") from None
        raise ModelError(f"cannot read '{path}': {error.strerror}.") from None
    return _parse(content, path), Storage(content, files)


def locations_in(model: ModelProto) -> set[str]:
    """The files of external data, as the model names them."""
    locations: set[str] = set()
    # Serialising is native, and many times as fast as the walk.
    pending: list[Message] = [model] if b"location" in model.SerializeToString() else []
    while pending:
        message = pending.pop()
        if isinstance(message, TensorProto):
            locations.update(os.fsdecode(entry.value) for entry in message.external_data if entry.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if isinstance(value, Message) else value
    return locations


def is_ort_format(content: Buffer) -> bool:
    return content[4:8] == b"ORTM"


def _parse(content: Buffer, path: Path | None) -> ModelProto:
    what = f"'{path}'" if path else "the model given as bytes"
    if not len(content):
        raise ModelError(f"{what} is empty.")
    if is_ort_format(content):
        from tensorkiln.frontends.onnx.file.ort_format import as_onnx

        try:
            return _checked(as_onnx(content), what)
        except ValueError as error:
            raise ModelError(f"{what} is a damaged .ort file: {error}. Download or convert it again.") from None
    start = content[:256]
    # A model starts with the number of its format, unless its writer has an unusual order of fields.
    looks_like_onnx = start[0] == ModelProto.IR_VERSION_FIELD_NUMBER << 3
    try:
        return _checked(ModelProto.FromString(without_weights(content)), what)
    except (CutOffError, DecodeError, ModelError, ValueError) as error:
        if description := foreign.describe_file(content, path):
            raise ModelError(f"{what} is {description}") from None
        if not looks_like_onnx:
            raise ModelError(f"{what} is not an ONNX model: it starts with {start[:16]!r}.") from None
        if isinstance(error, ModelError):
            raise
        fault = "cut off" if isinstance(error, CutOffError) else "damaged, cut off or nested too deeply to parse"
        raise ModelError(f"{what} is {fault}: {error}. Download or export it again.") from None


def _checked(model: ModelProto, what: str) -> ModelProto:
    if not model.HasField("graph"):
        raise ModelError(f"{what} holds no graph: it is cut off, or is not an ONNX model.")
    if not model.opset_import and model.ir_version >= 3:
        raise ModelError(f"{what} names no opset: it is cut off, or was written without `opset_import`.")
    if not model.graph.output:
        raise ModelError(f"{what} has no outputs.")
    return model
