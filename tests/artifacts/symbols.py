"""Just enough of ELF, Mach-O and COFF to list an object file's global symbols."""

import struct

from tensorkiln.runtime.linking.linker import object_platform


def global_symbols(image):
    """The names that an object defines, and those that it needs."""
    found = list({"linux": _elf, "macos": _mach_o, "windows": _coff}[object_platform(image)[1]](image))
    return {name for name, defined in found if defined}, {name for name, defined in found if not defined}


def _string(image, start):
    return image[start : image.index(0, start)].decode()


def _elf(image):
    start, count = struct.unpack_from("<Q12xH", image, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", image, start + 64 * number) for number in range(count)]
    _, offset, size, strings = next(section for section in sections if section[0] == 2)
    for name, kind, section in struct.iter_unpack("<IBxH16x", image[offset : offset + size]):
        if kind >> 4:
            yield _string(image, sections[strings][1] + name), section != 0


def _mach_o(image):
    position = 32
    while (command := struct.unpack_from("<II", image, position))[0] != 2:
        position += command[1]
    offset, count, strings = struct.unpack_from("<III", image, position + 8)
    for name, kind in struct.iter_unpack("<IB11x", image[offset : offset + 16 * count]):
        if kind & 1:
            yield _string(image, strings + name).removeprefix("_"), kind & 0xE != 0


def _coff(image):
    position, count = struct.unpack_from("<II", image, 8)
    strings = position + 18 * count
    while position < strings:
        short, section, kind, extra = struct.unpack_from("<8s4xh2xBB", image, position)
        position += 18 * (1 + extra)
        name = _string(short + b"\0", 0) if short[0] else _string(image, strings + int.from_bytes(short[4:], "little"))
        # The linker merges constants of one value, by names such as __real@3f800000.
        if kind == 2 and "@" not in name:
            yield name, section != 0
