"""The tensors of a folder's safetensors files: each is the length of a JSON header, the header, and the data.

The `safetensors` package is not used, since it maps a path without a snapshot and copies each tensor that it gives.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontends.decoder.description import Stored
from tensorkiln.frontends.decoder.fields import Fields, file_beside, parse_json, read_file, read_json
from tensorkiln.frontends.formats import SAFETENSORS, SAFETENSORS_INDEX
from tensorkiln.ops.quantized.formats import FORMATS
from tensorkiln.runtime.files.sources import SourceFiles

_LENGTH_BYTES = 8


def weight_files(files: SourceFiles) -> list[Path]:
    """The one file beside the main one, or else the shards that the index lists."""
    return list(dict.fromkeys(_places(files).values())) or [files.path.with_name(SAFETENSORS)]


def read_safetensors(files: SourceFiles) -> dict[str, Stored]:
    shards = {path: _tensors_of(files, path) for path in weight_files(files)}
    places = _places(files) or {name: path for path, tensors in shards.items() for name in tensors}
    for name, path in places.items():
        if name not in shards[path]:
            raise ModelError(f"'{path}' lacks the tensor {name!r}, which {SAFETENSORS_INDEX} places there.")
    return {name: shards[path][name] for name, path in places.items()}


def _places(files: SourceFiles) -> dict[str, Path]:
    """Each tensor's shard, if there are shards."""
    if files.path.with_name(SAFETENSORS).exists() or not (index := files.path.with_name(SAFETENSORS_INDEX)).exists():
        return {}
    if not (shards := read_json(files, index).section("weight_map").values):
        raise ModelError(f"'{index}' lists no tensors.")
    return {name: file_beside(index, shard) for name, shard in shards.items()}


def _tensors_of(files: SourceFiles, path: Path) -> dict[str, Stored]:
    content = read_file(files, path)
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    if start > len(content):
        raise _cut_off(path, len(content), "its header", start)
    header = parse_json(memoryview(content)[_LENGTH_BYTES:start], f"the header of '{path}'")
    entries = {name: header.section(name) for name in header.values if name != "__metadata__"}
    spans = {name: _whole_numbers(entry, "data_offsets") for name, entry in entries.items()}
    tensors, end = {}, 0
    for name in sorted(spans, key=spans.__getitem__):
        entry, span = entries[name], spans[name]
        format, shape = entry.text("dtype").lower(), _whole_numbers(entry, "shape")
        if len(span) != 2 or not end == span[0] <= span[1]:
            raise entry.invalid("data_offsets", f"a range that starts where the last tensor ends, at {end}", span)
        if format in FORMATS and span[1] - end != (nbytes := FORMATS[format].row_bytes(math.prod(shape))):
            raise entry.invalid("data_offsets", f"a range of {nbytes:,} bytes, for its shape and type", span)
        if start + (end := span[1]) > len(content):
            raise _cut_off(path, len(content), f"the tensor {name!r}", start + end)
        tensors[name] = Stored(name, format, shape, np.frombuffer(content, np.uint8, end - span[0], start + span[0]))
    return tensors


def _whole_numbers(entry: Fields, key: str) -> tuple[int, ...]:
    values = entry.values.get(key)
    if not isinstance(values, list) or len(values) > 64 or not all(type(x) is int and 0 <= x < 2**63 for x in values):
        raise entry.invalid(key, "a list of whole numbers", values)
    return tuple(values)


def _cut_off(path: Path, size: int, part: str, end: int) -> ModelError:
    return ModelError(
        f"'{path}' is cut off or damaged: it has {size:,} bytes, but {part} ends at {end:,}. Download it again."
    )
