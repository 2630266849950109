"""The `.kiln` format, and writing it. `runtime.artifact.mapped` reads it, and docs/artifacts.md describes it.

    header | weights | slack | each variant's objects, attachments and program | attachments | index

The manifest and the programs are JSON, whose schema is `runtime.artifact.program`.
"""

from __future__ import annotations

import json
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_intdigest

from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.program import Manifest, ProgramInfo

FORMAT_VERSION = 5
# As in PNG's signature, these bytes show a transfer that dropped the eighth bit or changed the line endings.
MAGIC = b"\x89KILN\r\n\x1a"
HEADER_BYTES = 64

WEIGHT_ALIGNMENT = 64
WEIGHT_SLACK = 4096
"""How far past the end of any weight a kernel may read."""

_PAGE = 4096
_PAGE_ALIGNED_FROM = 64 * 1024
_INDEX_ENTRY = 64
_MAX_THREADS = 12
#: For each thread. A model with less than eight times as much is not worth threads.
_BYTES_AHEAD = 96 << 20
_FIELDS = struct.Struct("<8s6Q")

#: For documents with no stored schema, such as reports.
Json = dict[str, Any]
#: A weight's bytes, and their length and digest.
_Made = tuple[memoryview, tuple[int, int]]


@dataclass(frozen=True)
class Weight:
    """Bytes that are made only when they are written, so that few weights at a time stand in memory."""

    nbytes: int
    produce: Callable[[], np.ndarray]
    """Gives the bytes, in C order. It is called again if a write fails and is tried elsewhere."""

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        return Weight(array.nbytes, lambda: array)

    def content(self) -> memoryview:
        data = np.ascontiguousarray(self.produce()).reshape(-1).view(np.uint8).data
        if len(data) != self.nbytes:
            raise ValueError(f"a weight declared {self.nbytes} bytes, but produced {len(data)}")
        return data


@dataclass(frozen=True)
class Variant:
    """A model, compiled for one target."""

    target: str
    objects: Sequence[bytes]
    """Reading one may wait for its code to be generated, so they are written after the weights."""
    program: ProgramInfo
    weights: Sequence[Weight]
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """Code that is not linked, by name: the sources and binaries of a device's kernels."""


@dataclass(frozen=True)
class Artifact:
    """A compiled model that is yet to be written."""

    manifest: Manifest
    variants: Sequence[Variant]
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """What all variants share, by name, such as a language model's tokeniser."""

    def size_bound(self) -> int:
        """No fewer bytes than `write_artifact` writes."""
        size = HEADER_BYTES + WEIGHT_SLACK + _PAGE + len(_encode(self.manifest)) + self.weights_bound()
        for variant in self.variants:
            size += _PAGE + len(_encode(variant.program))
            size += sum(len(code) + _INDEX_ENTRY for code in variant.objects)
        for each in (self.attachments, *(variant.attachments for variant in self.variants)):
            size += sum(len(x) + len(_encode({name: 0})) + _INDEX_ENTRY for name, x in each.items())
        return size

    def weights_bound(self) -> int:
        """The part of that which is known without waiting for the objects."""
        weights = (weight for variant in self.variants for weight in variant.weights)
        return sum(weight.nbytes + _alignment(weight.nbytes) + _INDEX_ENTRY for weight in weights)


class Header(NamedTuple):
    """The start of a file. Every later format keeps the magic and the version where they are."""

    magic: bytes
    version: int
    size: int
    code_offset: int
    index_offset: int
    weights_checksum: int
    """Of the bytes from the header's end to `code_offset`."""
    code_checksum: int
    """Of the bytes from `code_offset` to the end, which include the index."""

    def pack(self) -> bytes:
        """The fields, and then their own checksum."""
        fields = _FIELDS.pack(*self)
        return fields + xxh3_64_intdigest(fields).to_bytes(8, "little")

    @staticmethod
    def unpack(data: bytes) -> Header:
        return Header(*_FIELDS.unpack_from(data))


class Span(NamedTuple):
    """Some bytes of a file."""

    offset: int
    nbytes: int


class Sink(Protocol):
    """A binary file, or writable mapped memory."""

    def write(self, data: Any, /) -> int: ...

    def seek(self, position: int, /) -> object: ...


def write_artifact(artifact: Artifact, sink: Sink) -> None:
    """Streams `artifact` into an empty sink. The header goes in last, so an unfinished file is no artifact."""
    sink.write(bytes(HEADER_BYTES))
    weights = _WeightSection(sink, HEADER_BYTES)
    placed = [list(map(weights.place, _produced(variant.weights))) for variant in artifact.variants]
    weights.append(bytes(WEIGHT_SLACK))

    code = _Section(sink, weights.end)
    variants = [
        {
            "target": variant.target,
            "objects": [code.append(image) for image in variant.objects],
            "attachments": {name: code.append(content) for name, content in variant.attachments.items()},
            "program": code.append(_encode(variant.program)),
            "weights": spans,
        }
        for variant, spans in zip(artifact.variants, placed, strict=True)
    ]
    attachments = {name: code.append(content) for name, content in artifact.attachments.items()}
    index = code.append(_encode({"manifest": artifact.manifest, "variants": variants, "attachments": attachments}))

    checksums = weights.checksum.intdigest(), code.checksum.intdigest()
    sink.seek(0)
    sink.write(Header(MAGIC, FORMAT_VERSION, code.end, weights.end, index.offset, *checksums).pack())


class _Section:
    """A run of the file under one checksum."""

    def __init__(self, sink: Sink, start: int) -> None:
        self._sink = sink
        self.end = start
        self.checksum = xxh3_64()

    def append(self, data: bytes | memoryview) -> Span:
        span = Span(self.end, len(data))
        self._sink.write(data)
        self.checksum.update(data)
        self.end += len(data)
        return span


class _WeightSection(_Section):
    def __init__(self, sink: Sink, start: int) -> None:
        super().__init__(sink, start)
        self._by_content: dict[tuple[int, int], Span] = {}

    def place(self, made: _Made) -> Span:
        """Where a weight's bytes are, having written them unless the same bytes are there already."""
        data, content = made
        if content not in self._by_content:
            self.append(bytes(-self.end % _alignment(len(data))))
            self._by_content[content] = self.append(data)
        return self._by_content[content]


def _make(weight: Weight) -> _Made:
    data = weight.content()
    return data, (len(data), xxh3_128_intdigest(data))


def _produced(weights: Sequence[Weight]) -> Iterator[_Made]:
    """In order. A large model's are made by several threads, a little ahead of the writer."""
    threads = min(system.usable_cores(), _MAX_THREADS)
    if threads == 1 or sum(weight.nbytes for weight in weights) < 8 * _BYTES_AHEAD:
        yield from map(_make, weights)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: deque[tuple[int, Future[_Made]]] = deque()
    with ThreadPoolExecutor(threads, "tensorkiln-weights") as pool:
        for weight in weights:
            while ahead and sum(nbytes for nbytes, _ in ahead) + weight.nbytes > threads * _BYTES_AHEAD:
                yield ahead.popleft()[1].result()
            ahead.append((weight.nbytes, pool.submit(_make, weight)))
        while ahead:
            yield ahead.popleft()[1].result()


def _alignment(nbytes: int) -> int:
    return _PAGE if nbytes >= _PAGE_ALIGNED_FROM else WEIGHT_ALIGNMENT


def _encode(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
