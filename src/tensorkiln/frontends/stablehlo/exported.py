"""What a `jax.export.Exported` says of its module; and its serialised form, a flatbuffer that is read without JAX."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flatbuffers.number_types import Int8Flags
from flatbuffers.table import Table

from tensorkiln.errors import ModelError
from tensorkiln.runtime.files.snapshots import Buffer

#: The fields' numbers in JAX's `serialization.fbs`. Newer files list each abstract value once, and refer to it.
_PLATFORMS, _MODULE, _KEPT, _UNIQUE_VALUES = 9, 13, 15, 19
_INPUTS, _OUTPUTS = (3, 22), (5, 23)
_SHAPE, _DTYPE = 1, 2
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32"),
    *("float64", "complex64", "complex128", "bfloat16", "int4", "uint4", "float8_e4m3b11fnuz", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float0", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu"),
    *("float4_e2m1fn", "key<fry>", "key<rbg>", "key<urbg>"),
)
#: Tables may share what they refer to, so a short file could otherwise stand for any amount.
_MAX_VALUES, _MAX_AXES, _MAX_TEXT = 1 << 16, 64, 256


class AbstractValue(NamedTuple):
    #: As JAX prints it.
    dtype: str
    #: Numbers, and expressions such as "2*batch".
    shape: tuple[str, ...]


class Interface(NamedTuple):
    inputs: Sequence[AbstractValue]
    outputs: Sequence[AbstractValue]
    #: The positions of the inputs that the module takes. It has no use for the others.
    kept: Sequence[int]
    platforms: Sequence[str]
    #: Those of a traced function. Otherwise the module has them.
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def deserialize(content: Buffer, what: str) -> tuple[bytes, Interface]:
    """The module's portable artifact, and its interface."""
    try:
        root = Table(content, struct.unpack_from("<I", content)[0])
        unique = [_abstract_value(table) for table in _tables(root, _UNIQUE_VALUES)]
        inputs, outputs = (
            [unique[number] for number in _numbers(root, references)] or list(map(_abstract_value, _tables(root, own)))
            for own, references in (_INPUTS, _OUTPUTS)
        )
        kept = _numbers(root, _KEPT, "H")
        if kept != sorted(set(kept)) or max(kept, default=-1) >= len(inputs):
            raise ValueError("it keeps inputs that it does not have")
        start, length = _vector(root, _MODULE, len(content))
        if not length or start + length > len(content):
            raise ValueError("its module is missing or cut short")
        return content[start : start + length], Interface(inputs, outputs, kept, _texts(root, _PLATFORMS))
    except (struct.error, TypeError, IndexError, ValueError) as error:
        cause = error if type(error) is ValueError else "it refers to something that it does not hold"
        raise ModelError(f"{what} is a serialised jax.export.Exported that is cut off or damaged: {cause}.") from None


def _offset(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _vector(table: Table, field: int, most: int) -> tuple[int, int]:
    """Where it starts, and how many elements it has."""
    if not (offset := _offset(table, field)):
        return 0, 0
    if (length := table.VectorLen(offset)) > most:
        raise ValueError(f"it has a list of {length:,} where at most {most:,} can be")
    return table.Vector(offset), length


def _numbers(table: Table, field: int, format: str = "I") -> list[int]:
    start, length = _vector(table, field, _MAX_VALUES)
    return list(struct.unpack_from(f"<{length}{format}", table.Bytes, start))


def _targets(table: Table, field: int, most: int) -> Iterator[int]:
    start, length = _vector(table, field, most)
    return (table.Indirect(start + 4 * position) for position in range(length))


def _tables(table: Table, field: int) -> Iterator[Table]:
    return (Table(table.Bytes, at) for at in _targets(table, field, _MAX_VALUES))


def _texts(table: Table, field: int) -> list[str]:
    spans = ((at + 4, struct.unpack_from("<I", table.Bytes, at)[0]) for at in _targets(table, field, _MAX_AXES))
    return [table.Bytes[start : start + min(length, _MAX_TEXT)].decode() for start, length in spans]


def _abstract_value(table: Table) -> AbstractValue:
    return AbstractValue(_DTYPES[table.GetSlot(4 + 2 * _DTYPE, 0, Int8Flags)], tuple(_texts(table, _SHAPE)))
