"""Names for compiled code under Linux `perf`, which looks them up in /tmp/perf-PID.map."""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorkiln.runtime.linker import LinkedCode
from tensorkiln.runtime.mapped import MappedVariant

_SYMBOL_TABLE, _FUNCTION, _LOCAL = 2, 2, 0
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBxHQQ")


class _Function(NamedTuple):
    name: str
    section: int
    offset: int
    size: int
    is_exported: bool


def publish(variant: MappedVariant, code: LinkedCode) -> None:
    """Add a line for each function. A kernel's also has the last source node of the first dispatch that uses it."""
    users: dict[str | None, list[str]] = defaultdict(list)
    for dispatch in variant.program["dispatches"]:
        users[dispatch.get("symbol")] += dispatch["origins"][-1:]
    lines = []
    for image in variant.objects:
        functions = list(_functions(image))
        starts = {each.section: code.address(each.name) - each.offset for each in functions if each.is_exported}
        for each in functions:
            if each.section in starts:
                nodes = users[each.name]
                where = f" [{nodes[0]!a}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}]" if nodes else ""
                lines.append(f"{starts[each.section] + each.offset:x} {each.size:x} {each.name}{where}\n")
    # Anyone may have put a link or a pipe under this name. Python's own `-X perf` appends to the same file.
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with os.fdopen(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                file.write("".join(lines))


def _functions(image: bytes) -> Iterator[_Function]:
    """Those that a 64-bit ELF object defines."""
    table, count = struct.unpack_from("<Q12xH", image, 40)
    sections = list(_SECTION.iter_unpack(image[table : table + count * _SECTION.size]))
    for kind, start, size, link in sections:
        if kind == _SYMBOL_TABLE:
            names = sections[link][1]
            for name_at, info, section, offset, length in _SYMBOL.iter_unpack(image[start : start + size]):
                if info & 15 == _FUNCTION and length:
                    name = image[names + name_at : image.index(0, names + name_at)].decode()
                    yield _Function(name, section, offset, length, info >> 4 != _LOCAL)
