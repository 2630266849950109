"""The GGUF container: metadata, then a table of tensors, then their data.

The `gguf` package names the tensor types. Its reader is not used: it maps a path without a snapshot, makes two arrays
for each string, which takes seconds on a vocabulary, and trusts the counts that it reads.
"""

from __future__ import annotations

import math
import reprlib
import struct
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.decoder.description import Stored
from tensorkiln.frontends.decoder.fields import Fields, read_file
from tensorkiln.frontends.formats import later_parts
from tensorkiln.runtime.files.snapshots import Buffer
from tensorkiln.runtime.files.sources import SourceFiles

_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")

# These bound the time and the memory that a wrong count can cost in a large file. The largest vocabularies take
# 1.3 million values, and 40 MB with a whole tokenizer.json.
_MAX_VALUES, _MAX_HEADER_BYTES = 1 << 22, 128 << 20
_MAX_ENTRIES, _MAX_NESTING, _MAX_RANK = 1 << 16, 4, 4


class Contents(NamedTuple):
    metadata: Fields
    tensors: dict[str, Stored]


def read_gguf(model: SourceFiles | bytes) -> Contents:
    """With the tensors of all its parts, if it is split."""
    if isinstance(model, bytes):
        metadata, tensors = _Parser(model, "the model given as bytes").parse()
        paths = []
    else:
        metadata, tensors = _Parser(read_file(model, model.path), f"'{model.path}'").parse()
        paths = later_parts(model.path)
    if (count := metadata.count("split.count", 0, least=0)) <= 1:
        return Contents(metadata, tensors)
    if number := metadata.count("split.no", least=0):
        raise ModelError(f"{metadata.what} is part {number + 1} of {count} of a model. Name the first part.")
    if isinstance(model, bytes) or len(paths) != count - 1:
        raise ModelError(
            f"{metadata.what} is the first of {count} parts, which are found by their names. "
            f"Its own must end in '-00001-of-{count:05}.gguf'."
        )
    for number, path in enumerate(paths, 1):
        own, more = _Parser(read_file(model, path), f"'{path}'").parse()
        if (own.values.get("split.no"), own.values.get("split.count")) != (number, count) or more.keys() & tensors:
            raise ModelError(f"'{path}' is not part {number + 1} of the model that {metadata.what} begins.")
        tensors |= more
    if (listed := metadata.count("split.tensors.count", len(tensors), least=0)) != len(tensors):
        raise ModelError(f"{metadata.what} counts {listed:,} tensors, but its parts hold {len(tensors):,}.")
    return Contents(metadata, tensors)


class _Entry(NamedTuple):
    #: From the start of the data.
    offset: int
    nbytes: int
    name: str
    format: str
    shape: tuple[int, ...]


class _Parser:
    def __init__(self, content: Buffer, what: str) -> None:
        self._content, self._what = content, what
        self._position, self._values_left = len(b"GGUF"), _MAX_VALUES
        #: What is being read, for errors.
        self._place = "its header"

    def parse(self) -> Contents:
        if self._content[:4] != b"GGUF":
            raise ModelError(f"{self._what} is not a GGUF file: it starts with {self._content[:4]!r}.")
        if (version := self._scalar("I")) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise UnsupportedError(f"{self._what} {kind}. Only little-endian GGUF of version 2 or 3 is supported.")
        tensor_count, key_count = self._scalar("Q"), self._scalar("Q")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"it counts {tensor_count:,} tensors and {key_count:,} keys")
        metadata = Fields(self._metadata(key_count), self._what)
        entries = [self._entry(number) for number in range(tensor_count)]
        alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise metadata.invalid("general.alignment", "a power of two", alignment)
        return Contents(metadata, self._tensors(entries, alignment))

    def _metadata(self, count: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for number in range(count):
            self._place = f"key {number + 1} of {count}"
            (key,) = self._strings(1)
            self._place = f"the value of {_shown(key)}"
            if key in values:
                raise self._damaged(f"it gives {_shown(key)} twice")
            (values[key],) = self._values(self._scalar("I"), 1, 0)
        return values

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if count > self._values_left:
            raise self._damaged(f"{self._place} counts {count:,} elements")
        self._values_left -= count
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind != GGUFValueType.ARRAY:
            raise self._damaged(f"{self._place} has the type {kind}, which GGUF does not have")
        if depth == _MAX_NESTING or count > _MAX_ENTRIES:
            raise self._damaged(f"{self._place} has arrays nested more than {_MAX_NESTING} deep, or too many of them")
        self._values_left -= 64 * count  # An array takes that much longer than a string.
        return [self._values(self._scalar("I"), self._scalar("Q"), depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        content, end, strings = self._content, self._position, []
        limit = min(len(content), _MAX_HEADER_BYTES)
        for _ in range(count):
            start = end + _LENGTH.size
            if start > limit or (end := start + _LENGTH.unpack_from(content, end)[0]) > limit:
                raise self._overrun(max(start, end))
            strings.append(content[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def _entry(self, number: int) -> _Entry:
        self._place = f"the entry of tensor {number + 1}"
        (name,) = self._strings(1)
        tensor = f"the tensor {_shown(name)}"
        if not 1 <= (rank := self._scalar("I")) <= _MAX_RANK:
            raise self._damaged(f"{tensor} has {rank:,} axes")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        kind, offset = self._scalar("I"), self._scalar("Q")
        if kind not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{self._what} has {tensor} in format number {kind}, which is not supported.")
        format, (elements, size) = GGMLQuantizationType(kind).name, GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        if 0 in shape:
            raise self._damaged(f"{tensor} has the empty shape {shape}")
        if shape[-1] % elements:
            raise self._damaged(f"{tensor} has rows of {shape[-1]:,}, but a block of {format} holds {elements}")
        return _Entry(offset, math.prod(shape) // elements * size, name, format.lower(), shape)

    def _tensors(self, entries: list[_Entry], alignment: int) -> dict[str, Stored]:
        start, size = self._position + -self._position % alignment, len(self._content)
        tensors: dict[str, Stored] = {}
        end = 0
        for offset, nbytes, name, format, shape in sorted(entries):
            tensor = f"the tensor {_shown(name)}"
            if name in tensors:
                raise self._damaged(f"it lists {tensor} twice")
            # Writers leave no gaps, so one shows a wrong offset, shape or type that would otherwise read as noise.
            if offset != (expected := end + -end % alignment):
                raise self._damaged(f"{tensor} starts at {offset:,}, but the data before it ends at {expected:,}")
            if start + (end := offset + nbytes) > size:
                raise self._cut_off(tensor, start + end)
            data = np.frombuffer(self._content, np.uint8, nbytes, start + offset)
            tensors[name] = Stored(name, format, shape, data)
        return tensors

    def _scalar(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0])

    def _take(self, nbytes: int) -> bytes:
        start, self._position = self._position, self._position + nbytes
        if self._position > min(len(self._content), _MAX_HEADER_BYTES):
            raise self._overrun(self._position)
        return self._content[start : self._position]

    def _overrun(self, end: int) -> ModelError:
        if end > len(self._content):
            return self._cut_off(self._place, end)
        return self._damaged(f"{self._place} ends at byte {end:,}, and metadata may take {_MAX_HEADER_BYTES:,}")

    def _cut_off(self, part: str, end: int) -> ModelError:
        return ModelError(
            f"{self._what} is cut off or damaged: it has {len(self._content):,} bytes, but {part} ends at {end:,}. "
            "Download it again."
        )

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._what} is damaged: {reason}. Download it again.")


def _shown(name: str) -> str:
    return repr(name) if len(name) <= 80 else reprlib.repr(name)
