"""A session's ONNX file, for the rare requests that a compiled model cannot answer. Only they import `onnx`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.ort.description import NodeArg
from tensorkiln.ort.errors import InvalidProtobuf, NoSuchFile
from tensorkiln.ort.values import numpy_type, tensor_type_name

if TYPE_CHECKING:
    import onnx


class ModelFile:
    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str]) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, but this is of type {type(path_or_bytes).__name__}.")
        self.content = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        if isinstance(self.content, Path) and not self.content.exists():
            raise NoSuchFile(f"the model file '{self.content}' does not exist.")

    def __getstate__(self) -> dict[str, Any]:
        """The outline goes along, since the receiver may not have the file."""
        state: dict[str, Any] = {"content": self.content}
        with suppress(InvalidProtobuf):
            state["outline"] = self.outline.SerializeToString() if isinstance(self.content, Path) else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.content = state["content"]
        if state.get("outline"):
            from tensorkiln.frontends.onnx.file.protos import ModelProto

            self.outline = ModelProto.FromString(state["outline"])

    @cached_property
    def outline(self) -> onnx.ModelProto:
        """The model without its large tensors."""
        from tensorkiln.frontends.onnx.file.source import open_model

        try:
            return open_model(self.content)[0]
        except ModelError as error:
            raise InvalidProtobuf(str(error)) from None

    def paths(self) -> list[Path]:
        """The model's file and those of its external data."""
        from tensorkiln.frontends.onnx.file.source import locations_in
        from tensorkiln.frontends.onnx.file.tensors import external_path

        if not isinstance(path := self.content, Path):
            return []
        return [path, *(external_path(path, location) for location in locations_in(self.outline))]

    def overridable(self) -> list[NodeArg]:
        """The initialisers that are also inputs. Before version 4 of the format all had to be, and none counts."""
        graph = self.outline.graph
        declared = {declaration.name for declaration in graph.input if self.outline.ir_version >= 4}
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
            for declaration in self.outline.graph.input
            for axis, dimension in enumerate(declaration.type.tensor_type.shape.dim)
            if not dimension.HasField("dim_value")
            and (size := by_name.get(dimension.dim_param, by_denotation.get(dimension.denotation.upper()))) is not None
        }

    def edited(self, replaced: Mapping[str, Array]) -> onnx.ModelProto:
        """The whole model, with some initialisers replaced."""
        import onnx

        content = self.content
        model = (
            onnx.load(content, load_external_data=False)
            if isinstance(content, Path)
            else onnx.load_from_string(content)
        )
        for tensor in model.graph.initializer:
            if tensor.name in replaced:
                tensor.CopyFrom(onnx.numpy_helper.from_array(replaced[tensor.name], tensor.name))
        if isinstance(content, Path):
            onnx.load_external_data_for_model(model, str(content.parent))
        return model
