"""A session's metadata, and its ONNX file for what a compiled model cannot answer. Only that imports `onnx`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import ModelError
from tensorkiln.ort.errors import Fail, InvalidProtobuf, NoSuchFile
from tensorkiln.ort.values import numpy_type, tensor_type_name

if TYPE_CHECKING:
    import onnx

    from tensorkiln.ort.options import SessionOptions
    from tensorkiln.runtime.io import Port


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As in "tensor(float)" or "seq(tensor(int64))".
    type: str
    #: A size that varies is given by its name, or is None if it has none.
    shape: list[int | str | None]

    @staticmethod
    def of(port: Port) -> NodeArg:
        type = tensor_type_name(port.dtype)
        if port.key_dtype is not None:
            type = f"map({tensor_type_name(port.key_dtype).removeprefix('tensor(')[:-1]},{type})"
        type = f"seq({type})" if port.is_sequence else type
        shape = [None if size == f"{port.name}[{axis}]" else size for axis, size in enumerate(port.shape)]
        return NodeArg(port.name, f"optional({type})" if port.is_optional else type, [] if port.is_sequence else shape)


class ModelMetadata:
    """Programs mostly want `custom_metadata_map`. Only the other fields need the model's file to be read."""

    def __init__(self, custom_metadata_map: dict[str, str], file: ModelFile) -> None:
        self.custom_metadata_map = custom_metadata_map
        self._file = file

    @property
    def producer_name(self) -> str:
        return str(self._file.proto.producer_name)

    @property
    def domain(self) -> str:
        return str(self._file.proto.domain)

    @property
    def description(self) -> str:
        return str(self._file.proto.doc_string)

    @property
    def graph_name(self) -> str:
        return str(self._file.proto.graph.name)

    @property
    def graph_description(self) -> str:
        return str(self._file.proto.graph.doc_string)

    @property
    def version(self) -> int:
        proto = self._file.proto
        return int(proto.model_version) if proto.HasField("model_version") else 2**63 - 1


class ModelFile:
    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str]) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, but this is of type {type(path_or_bytes).__name__}.")
        self.content = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        if isinstance(self.content, Path) and not self.content.exists():
            raise NoSuchFile(f"the model file '{self.content}' does not exist.")

    def __getstate__(self) -> dict[str, Any]:
        """The parsed model is pickled too, since the receiver may not have the file."""
        state: dict[str, Any] = {"content": self.content}
        with suppress(InvalidProtobuf):
            state["proto"] = self.proto.SerializeToString() if isinstance(self.content, Path) else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.content = state["content"]
        if state.get("proto"):
            from tensorkiln.frontends.onnx.file.protos import ModelProto

            self.proto = ModelProto.FromString(state["proto"])

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """The model without its large tensors."""
        from tensorkiln.frontends.onnx.file.source import open_model

        try:
            return open_model(self.content)[0]
        except ModelError as error:
            raise InvalidProtobuf(str(error)) from None

    def paths(self) -> list[Path]:
        """The model's file and those of its external data."""
        from tensorkiln.frontends.source import Source

        path = self.content
        return [path, *Source(path).frontend.files().values()] if isinstance(path, Path) else []

    def overridable(self) -> list[NodeArg]:
        """The initialisers that are also inputs. Before version 4 of the format all had to be, and none counts."""
        graph = self.proto.graph
        declared = {declaration.name for declaration in graph.input if self.proto.ir_version >= 4}
        return [
            NodeArg(tensor.name, tensor_type_name(numpy_type(tensor.data_type)), list(tensor.dims))
            for tensor in graph.initializer
            if tensor.name in declared
        ]

    def shapes(self, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> dict[str, int]:
        """The sizes to fix, under Tensorkiln's names for them. One that the model does not have is no error."""
        if not by_name and not by_denotation:
            return {}
        return {
            dimension.dim_param or f"{declaration.name}[{axis}]": size
            for declaration in self.proto.graph.input
            for axis, dimension in enumerate(declaration.type.tensor_type.shape.dim)
            if not dimension.HasField("dim_value")
            and (size := by_name.get(dimension.dim_param, by_denotation.get(dimension.denotation.upper()))) is not None
        }

    def edited(self, options: SessionOptions, ranks: Mapping[str, int] | None = None) -> onnx.ModelProto:
        """The whole model, with the initialisers and external data that the options give, and inputs of these ranks."""
        import onnx
        from onnx import external_data_helper

        from tensorkiln.frontends.onnx.file.ort_format import as_onnx
        from tensorkiln.frontends.onnx.file.source import is_ort_format

        self.proto  # noqa: B018 - It raises if the file cannot be parsed.
        content, folder = self.content, options.external_folder
        if isinstance(content, Path):
            folder, content = str(content.parent), content.read_bytes()
        model = as_onnx(content, copies_weights=True) if is_ort_format(content) else onnx.load_from_string(content)
        for tensor in model.graph.initializer:
            if tensor.name in options.initializers:
                tensor.CopyFrom(onnx.numpy_helper.from_array(options.initializers[tensor.name].numpy(), tensor.name))
            elif external_data_helper.uses_external_data(tensor):
                place = external_data_helper.ExternalDataInfo(tensor)
                if (file := options.external_files.get(place.location)) is not None:
                    start = place.offset or 0
                    tensor.raw_data = file[start : None if place.length is None else start + place.length]
                    tensor.ClearField("data_location")
                    tensor.ClearField("external_data")
        for declaration in model.graph.input:
            is_tensor = declaration.type.HasField("tensor_type")
            for _ in range(ranks.get(declaration.name, 0) if ranks and is_tensor else 0):
                declaration.type.tensor_type.shape.dim.add()
        try:
            if folder:
                onnx.load_external_data_for_model(model, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise Fail(f"cannot read the model's external data: {error}") from None
        return model
