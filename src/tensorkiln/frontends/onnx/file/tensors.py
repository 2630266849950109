"""Initialisers and external data, as NumPy arrays. Weights are mapped where they lie, never copied."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorkiln.dtypes import BOOL, MAX_AXES, Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.file.protos import GraphProto, SparseTensorProto, TensorProto
from tensorkiln.runtime.files.snapshots import Buffer, FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles

#: The key of `external_data` that marks a tensor whose bytes were left in the model's own file.
IN_PLACE = "in_place"

_NAMES = {dtype: dtype.name.replace("_", "") for dtype in DType} | {
    DType.FLOAT4_E2M1FN: "FLOAT4E2M1",
    DType.FLOAT8_E8M0FNU: "FLOAT8E8M0",
    DType.FLOAT32: "FLOAT",
    DType.FLOAT64: "DOUBLE",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
#: Where a tensor without raw bytes lists its elements, for the types that need no decoding.
_LISTS = {
    DType.FLOAT32: "float_data",
    DType.FLOAT64: "double_data",
    DType.INT32: "int32_data",
    DType.INT64: "int64_data",
    BOOL: "int32_data",
}


def dtype_of(element_type: int) -> DType:
    if element_type == TensorProto.UNDEFINED or element_type not in TensorProto.DataType.values():
        raise ModelError(f"has the element type {element_type}, which this version of ONNX does not define")
    if (name := TensorProto.DataType.Name(element_type)) not in _DTYPES:
        raise UnsupportedError(f"has elements of type {name.lower()}, which is not supported")
    return _DTYPES[name]


def element_type_of(dtype: DType) -> int:
    return int(TensorProto.DataType.Value(_NAMES[dtype]))


class Storage:
    """Where the weights of one model lie: in its own file, in files beside it, or loose in memory."""

    def __init__(
        self, content: Buffer = b"", files: SourceFiles | None = None, loose: Mapping[str, Array] | None = None
    ) -> None:
        self._content = content
        self._files = files
        self._loose = loose or {}
        self._mapped: dict[str, Buffer] = {}

    def pin_external_data(self, locations: Iterable[str]) -> None:
        """Opens all the files at one moment, so that an export which is under way cannot give us some of each model."""
        for location in locations:
            with suppress(ModelError):  # It is raised again for the tensor that needs the file.
                self._external_file(location)
        if self._files and self._mapped and (changed := self._files.changed()):
            raise ModelError(f"{FileChangedError(changed)}.")

    def weights_of(self, graph: GraphProto) -> dict[str, Array]:
        weights = {}
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            is_sparse = isinstance(tensor, SparseTensorProto)
            name = tensor.values.name if is_sparse else tensor.name
            try:
                weights[name] = self.dense(tensor) if is_sparse else self.array(tensor)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"has the initialiser {name!r}, which {error}") from None
        return weights

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL and tensor.name in self._loose:
            return self._loose[tensor.name]
        if tensor.data_type == TensorProto.STRING:
            return _strings(tensor)
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"has the negative shape {shape}")
        count = math.prod(shape)
        is_packed = dtype.bits < 8 and dtype is not BOOL
        length = (count * dtype.bits + 7) // 8 if is_packed else count * dtype.itemsize
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._external_bytes(tensor, length)
            elif tensor.HasField("raw_data"):
                raw = memoryview(tensor.raw_data)
            elif dtype in _LISTS:
                return np.array(getattr(tensor, _LISTS[dtype]), dtype.numpy).reshape(shape)
            else:
                return _decoded(tensor)
            if len(raw) != length:
                raise ModelError(f"holds {len(raw):,} bytes, but {dtype}{list(shape)} takes {length:,}")
            if is_packed:
                return _decoded(TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(raw)))
            if dtype is BOOL:
                return np.asarray(np.frombuffer(raw, np.uint8).reshape(shape) != 0)
            return np.frombuffer(raw, dtype.numpy).reshape(shape)
        except ValueError as error:
            raise ModelError(f"holds data that does not fit {dtype}{list(shape)}: {error}") from None

    def dense(self, tensor: SparseTensorProto) -> Array:
        from tensorkiln.frontends.operands import check_made_constant

        values, indices, shape = self.array(tensor.values), self.array(tensor.indices), tuple(tensor.dims)
        check_made_constant(math.prod(shape) * values.itemsize)
        try:
            array = np.zeros(shape, values.dtype)
            array.flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
        except (IndexError, TypeError, ValueError) as error:
            raise ModelError(f"has sparse indices that do not fit {list(shape)}: {error}") from None
        return array

    def _external_bytes(self, tensor: TensorProto, needed: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        content = self._content if IN_PLACE in entries else self._external_file(location)
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or needed)
        if offset < 0 or length < 0 or offset + length > len(content):
            cause = "is a Git LFS pointer" if content[:64].startswith(b"version https://git-lfs") else "may be cut off"
            raise ModelError(
                f"lies at bytes {offset:,} to {offset + length:,} of {location!r}, but that file has "
                f"{len(content):,}. It {cause}: fetch it again"
            )
        return memoryview(content)[offset : offset + length]

    def _external_file(self, location: str) -> Buffer:
        if location not in self._mapped:
            if self._files is None:
                raise ModelError(
                    f"lies in the file {location!r}, and a model given as bytes or as a ModelProto has no folder to "
                    "look in. Give the model's path instead"
                )
            try:
                path = external_path(self._files.path, os.fsdecode(location))
                if not stat.S_ISREG(path.stat().st_mode):
                    raise ModelError(f"lies in '{path}', and that is not a file")
                self._mapped[location] = self._files.read(path)
            except FileNotFoundError:
                raise ModelError(
                    f"lies in the file {location!r}, and that is missing. Put it in '{self._files.path.parent}'"
                ) from None
            except (OSError, RuntimeError) as error:
                raise ModelError(f"lies in the file {location!r}, and that cannot be read: {error}") from None
        return self._mapped[location]


def _strings(tensor: TensorProto) -> Array:
    shape, count = list(tensor.dims), len(tensor.string_data)
    if min(shape, default=0) < 0 or math.prod(shape) != count or len(shape) > MAX_AXES:
        raise ModelError(f"holds {count:,} strings, which do not fit the shape {shape}")
    return np.array([string.decode(errors="replace") for string in tensor.string_data], object).reshape(shape)


def _decoded(tensor: TensorProto) -> Array:
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def external_path(model: Path, location: str) -> Path:
    """A model may come from anyone, so it must not be able to make any file on the machine its weights.

    If the model is itself a link, as in the Hugging Face cache, its weights may be links to the same folder.
    """
    folders = [model.parent, model.resolve().parent]
    path = next((folder / location for folder in folders if (folder / location).exists()), model.parent / location)
    stays_inside = not Path(location).anchor and os.path.normpath(location).split(os.sep)[0] != os.pardir  # noqa: PTH206
    if not stays_inside or not any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise ModelError(
            f"lies in {location!r}, and that leads outside the model's folder. Put the data in '{model.parent}'"
        )
    return path
