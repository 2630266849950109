"""JIT linking: object code becomes callable through LLVM's ORC and JITLink or, on x86-64 Windows, our own linker.

Linux `perf` learns the names of the linked functions from /tmp/perf-PID.map.
"""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.utils import get_library_name

from tensorkiln import targets
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.process import forks

# What LLVM may call in place of an instruction that a target lacks.
_MATH = ("ceil", "floor", "fma", "fmod", "nearbyint", "rint", "roundeven", "trunc")

ALLOWED_IMPORTS = frozenset(
    {"memcpy", "memmove", "memset", *_MATH, *(f"{name}f" for name in _MATH)}
    | {"bzero", "__bzero"}  # macOS
    | {"__chkstk", "_fltused"}  # Windows
)
"""All that compiled code may need from outside itself."""

_LIBRARY = "model"
_MACHINES = {
    ("linux", 62): "x86-64",
    ("linux", 183): "aarch64",
    ("macos", 0x0100_0007): "x86-64",
    ("macos", 0x0100_000C): "aarch64",
    ("windows", 0x8664): "x86-64",
    ("windows", 0xAA64): "aarch64",
}

# A child would wait for ever on llvmlite's lock if another thread held it at the fork. It has no public name.
forks.hold_at_fork(attrgetter("_lock._lock")(llvm.ffi.lib))


class LinkedCode:
    """Objects linked with one another. Their code is freed with this object, so whoever calls it must hold this."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int] | None = None) -> None:
        """`imports` gives the addresses of any symbols that the objects need beyond `ALLOWED_IMPORTS`."""
        for image in objects:
            _check_native(image)
        here = targets.host()
        linker = _Coff if (here.architecture, here.system) == ("x86-64", "windows") else _Orc
        self._linked = linker(objects, {**_system_symbols(), **(imports or {})})

    def address(self, symbol: str) -> int:
        """Where a global function or variable is."""
        return self._linked.address(symbol)


class _Orc:
    """Links an object at the first look-up into it."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder()
        for image in objects:
            builder.add_object_img(image)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._symbols: dict[str, Any] = {}
        #: Dropping any of these frees the code, and two threads may look up one symbol at once.
        self._lookups: list[Any] = []
        try:
            # The older linker may place sections too far apart for AArch64; the newer one is not ready for Windows.
            use_jit_link = targets.host().system != "windows"
            self._jit = llvm.create_lljit_compiler(use_jit_link=use_jit_link, suppress_errors=True)
            self._library = builder.link(self._jit, _LIBRARY)
        except RuntimeError as error:
            raise ArtifactError(f"the model's code cannot be linked: {error}") from None

    def address(self, symbol: str) -> int:
        if symbol not in self._symbols:
            try:
                self._lookups.append(found := self._jit.lookup(_LIBRARY, symbol))
                self._symbols[symbol] = found
            except RuntimeError as error:
                raise ArtifactError(f"'{symbol}' of the model's code cannot be linked: {error}") from None
        return int(self._symbols[symbol][symbol])


class _Coff:
    """Links all its objects at once."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int]) -> None:
        from tensorkiln.runtime.linking.coff import CoffImage
        from tensorkiln.runtime.system.windows import CodePages

        image = CoffImage(objects, imports)
        self._offsets, self._pages = image.offsets, CodePages(len(image))
        if not self._pages.fill(image.relocated(self._pages.address)):
            raise ArtifactError("the model's code cannot be linked: Windows will not make memory executable.")

    def address(self, symbol: str) -> int:
        if symbol not in self._offsets:
            raise ArtifactError(f"'{symbol}' of the model's code cannot be linked: nothing defines it.")
        return self._pages.address + self._offsets[symbol]


def release_llvm_pages() -> None:
    """A compile leaves some 70 MB of LLVM's own code resident, and a run needs next to none of it."""
    system.unload_library_pages(get_library_name())


def object_platform(image: bytes) -> tuple[str | None, str]:
    """The architecture (None if it is not one of ours) and the system of an ELF, Mach-O or COFF object."""
    if image.startswith(b"\x7fELF"):
        made_for, machine = "linux", image[18:20]
    elif image.startswith(b"\xcf\xfa\xed\xfe"):
        made_for, machine = "macos", image[4:8]
    else:
        made_for, machine = "windows", image[:2]
    return _MACHINES.get((made_for, int.from_bytes(machine, "little"))), made_for


def _check_native(image: bytes) -> None:
    """LLVM would link another architecture's object without complaint, and the call would kill the process."""
    architecture, made_for = object_platform(image)
    here = targets.host()
    if (architecture, made_for) != (here.architecture, here.system):
        found = f"{architecture} under {made_for}" if architecture else "an unknown machine"
        raise ArtifactError(f"the model's code is for {found}, but this is {here.architecture} under {here.system}.")


@cache
def _system_symbols() -> dict[str, int]:
    return {name: address for name in ALLOWED_IMPORTS if (address := system.c_symbol(name))}


_SYMBOL_TABLE, _FUNCTION, _LOCAL = 2, 2, 0
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBxHQQ")


class _Function(NamedTuple):
    name: str
    section: int
    offset: int
    size: int
    is_exported: bool


def write_perf_map(variant: MappedVariant, code: LinkedCode) -> None:
    """Add a line for each function. A kernel's also has the last source node of the first dispatch that uses it."""
    users: dict[str, list[str]] = defaultdict(list)
    for dispatch in variant.program["dispatches"]:
        users[dispatch["symbol"]] += dispatch["origins"][-1:]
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
