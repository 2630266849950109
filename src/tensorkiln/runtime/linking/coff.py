"""A static linker for x86-64 COFF objects, after Microsoft's "PE Format".

LLVM's RuntimeDyld cannot serve. It reads a relocation's addend as unsigned, and it allocates code and constants apart,
so that they may lie beyond the reach of a 32-bit displacement. Either aborts the process.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkiln.errors import ArtifactError

_HEADER = struct.Struct("<2xH4xII4x")
_SECTION = struct.Struct("<16xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBB")
_RELOCATION = struct.Struct("<IIH")

_EXTERNAL, _UNDEFINED = 2, 0
_EXTENDED_RELOCATIONS, _WRITABLE = 0x0100_0000, 0x8000_0000
_ADDR64, _ADDR32NB, _REL32 = 1, 3, 4
_INT32, _INT64 = struct.Struct("<i"), struct.Struct("<q")

#: `jmp [rip]`, to the address that follows it. An imported function may be any distance away.
_THUNK = b"\xff\x25\0\0\0\0"


class _Symbol(NamedTuple):
    name: str
    section: int
    offset: int
    is_external: bool


class CoffImage:
    """The sections of some objects in one read-only block, with a thunk for each import."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int]) -> None:
        self._block = bytearray()
        self.offsets = {name: self._append(_THUNK + _INT64.pack(address), 16) for name, address in imports.items()}
        """Where in the block each global symbol is."""
        #: The place and type of each, and its target: an offset, or the name of a symbol from elsewhere.
        self._relocations: list[tuple[int, int, int | str]] = []
        for each in objects:
            self._add(each)

    def __len__(self) -> int:
        return len(self._block)

    def relocated(self, base: int) -> bytes:
        """The block as it must be at that address."""
        block = self._block.copy()
        for place, kind, target in self._relocations:
            if isinstance(target, str):
                if target not in self.offsets:
                    raise ArtifactError(f"the model's code cannot be linked: nothing defines '{target}'.")
                target = self.offsets[target]
            if kind == _REL32:
                field, value = _INT32, target - (place + _INT32.size)
            elif kind == _ADDR32NB:
                field, value = _INT32, target
            elif kind == _ADDR64:
                field, value = _INT64, base + target
            else:
                raise ArtifactError(f"the model's code cannot be linked: it has a COFF relocation of type {kind}.")
            [addend] = field.unpack_from(block, place)
            field.pack_into(block, place, value + addend)
        return bytes(block)

    def _add(self, data: bytes) -> None:
        section_count, symbol_table, symbol_count = _HEADER.unpack_from(data)
        starts, relocations = {}, []
        for number, (size, contents, table, count, flags) in enumerate(
            _records(_SECTION, data, _HEADER.size, section_count), start=1
        ):
            if size and flags & _WRITABLE:
                raise ArtifactError("the model's code cannot be linked: it has writable data.")
            starts[number] = self._append(data[contents : contents + size], alignment=1 << (flags >> 20 & 15) >> 1)
            if flags & _EXTENDED_RELOCATIONS:  # The count outgrew 16 bits, and takes the place of the first record.
                table, count = table + _RELOCATION.size, _RELOCATION.unpack_from(data, table)[0] - 1
            relocations += [(starts[number] + at, *rest) for at, *rest in _records(_RELOCATION, data, table, count)]
        targets: dict[int, int | str] = {}
        for index, symbol in _symbols(data, symbol_table, symbol_count):
            if symbol.section == _UNDEFINED:
                targets[index] = symbol.name
            elif symbol.section in starts:
                targets[index] = offset = starts[symbol.section] + symbol.offset
                if symbol.is_external:
                    self.offsets[symbol.name] = offset
        self._relocations += [(place, kind, targets[index]) for place, index, kind in relocations]

    def _append(self, contents: bytes, alignment: int) -> int:
        self._block += bytes(-len(self._block) % alignment) + contents
        return len(self._block) - len(contents)


def _records(layout: struct.Struct, data: bytes, start: int, count: int) -> Iterator[tuple[int, ...]]:
    return layout.iter_unpack(data[start : start + count * layout.size])


def _symbols(data: bytes, table: int, count: int) -> Iterator[tuple[int, _Symbol]]:
    """Each with its index, which also counts the auxiliary records between them."""
    strings, index = table + count * _SYMBOL.size, 0
    while index < count:
        name, offset, section, storage_class, auxiliaries = _SYMBOL.unpack_from(data, table + index * _SYMBOL.size)
        if not name[0]:
            start = strings + int.from_bytes(name[4:], "little")
            name = data[start : data.index(0, start)]
        yield index, _Symbol(name.rstrip(b"\0").decode(), section, offset, storage_class == _EXTERNAL)
        index += 1 + auxiliaries
