"""Opens a model's file, or says what the file is instead."""

from __future__ import annotations

import re
from pathlib import Path

from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.protos import ModelProto
from tensorkiln.frontends.onnx.tensors import Buffer, Storage, map_file
from tensorkiln.frontends.onnx.wire import CutOffError, without_weights

_EXPORT = "Export the model to ONNX"

#: How other files start, and what to say of them. No ONNX model starts like any of these.
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "an HTML or XML page, not a model. Download the raw file",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint, not an ONNX model. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint, and is never unpickled. {_EXPORT}",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"\x89HDF": f"an HDF5 file, such as a Keras checkpoint, not an ONNX model. {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array, not an ONNX model",
    rb"GGUF": f"a GGUF file, not an ONNX model. {_EXPORT}",
    rb"(?s).{4}TFL3": f"a TensorFlow Lite model, not an ONNX model. {_EXPORT}",
    rb"(?s).{4}ORTM": "in ONNX Runtime's own .ort format. Give the .onnx file that it was made from",
    rb'(?s).{4}\0{4}\{"': f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb'\s*\{\s*"': "JSON text, not an ONNX model",
}


def open_model(source: Path | bytes | ModelProto) -> tuple[ModelProto, Storage]:
    if isinstance(source, ModelProto):
        return _checked(source, "the ModelProto"), Storage()
    if isinstance(source, bytes):
        return _parse(source, "the model given as bytes"), Storage(source)
    try:
        content = map_file(source)
    except FileNotFoundError:
        raise ModelError(f"the model file '{source}' does not exist.") from None
    except OSError as error:
        cause = "it is a folder. Name the model's .onnx file" if source.is_dir() else error.strerror
        raise ModelError(f"cannot read '{source}': {cause}.") from None
    return _parse(content, f"'{source}'"), Storage(content, source.absolute())


def _parse(content: Buffer, what: str) -> ModelProto:
    if not len(content):
        raise ModelError(f"{what} is empty.")
    start = content[:256]
    # A model starts with the number of its format, unless its writer has an unusual order of fields.
    starts_well = start[0] == ModelProto.IR_VERSION_FIELD_NUMBER << 3
    try:
        return _checked(ModelProto.FromString(without_weights(content)), what)
    except (CutOffError, DecodeError, ModelError, ValueError) as error:
        for pattern, description in _OTHER_FILES.items():
            if re.match(pattern, start):
                raise ModelError(f"{what} is {description}.") from None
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
