"""Opens a model's file, or says what the file is instead."""

from __future__ import annotations

from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError
from tensorkiln.frontends import foreign
from tensorkiln.frontends.onnx.loose import LooseModel
from tensorkiln.frontends.onnx.protos import ModelProto
from tensorkiln.frontends.onnx.tensors import Buffer, Storage, map_file
from tensorkiln.frontends.onnx.wire import CutOffError, without_weights

OnnxSource: TypeAlias = "Path | bytes | ModelProto | LooseModel"


def open_model(source: OnnxSource) -> tuple[ModelProto, Storage]:
    if isinstance(source, LooseModel):
        return source.opened()
    if isinstance(source, ModelProto):
        return _checked(source, "the ModelProto"), Storage()
    if isinstance(source, bytes):
        return _parse(source, None), Storage(source)
    try:
        content = map_file(source)
    except FileNotFoundError:
        raise ModelError(f"the model file '{source}' does not exist.") from None
    except OSError as error:
        if source.is_dir():
            raise ModelError(f"'{source}' is {foreign.describe_folder(source)}") from None
        raise ModelError(f"cannot read '{source}': {error.strerror}.") from None
    return _parse(content, source), Storage(content, source.absolute())


def _parse(content: Buffer, path: Path | None) -> ModelProto:
    what = f"'{path}'" if path else "the model given as bytes"
    if not len(content):
        raise ModelError(f"{what} is empty.")
    start = content[:256]
    # A model starts with the number of its format, unless its writer has an unusual order of fields.
    starts_well = start[0] == ModelProto.IR_VERSION_FIELD_NUMBER << 3
    try:
        return _checked(ModelProto.FromString(without_weights(content)), what)
    except (CutOffError, DecodeError, ModelError, ValueError) as error:
        if description := foreign.describe_file(content, path):
            raise ModelError(f"{what} is {description}") from None
        if not starts_well:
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
