"""Whether Intel's AMX can be used: the system must grant its registers, and a trial product must come out right.

A virtual machine may advertise the tiles and not provide them. The trial is machine code, so that it needs no compiler,
and a C library runs the same bytes.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys

TILES, TILE_ROWS, ROW_BYTES = 8, 16, 64
#: The operand of `ldtilecfg`: palette 1, with every tile at its largest.
CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * TILES, *[TILE_ROWS] * TILES)

#: `rcx` points to the configuration, which a tile of operands and two of results follow.
TRIAL = bytes.fromhex(
    "c4e2784901"  # ldtilecfg [rcx]
    "b840000000"  # mov eax, 64
    "c4e27b4b540140"  # tileloadd tmm2, [rcx + rax + 64]
    "c4e27b4b5c0140"  # tileloadd tmm3, [rcx + rax + 64]
    "c4e2625cc2"  # tdpbf16ps tmm0, tmm2, tmm3
    "c4e2615eca"  # tdpbusd tmm1, tmm2, tmm3
    "c4e27a4b840140040000"  # tilestored [rcx + rax + 1088], tmm0
    "c4e27a4b8c0140080000"  # tilestored [rcx + rax + 2112], tmm1
    "c4e27849c0"  # tilerelease
    "c3"  # ret
)
#: Each word of the operands is 1.5 twice in bf16. As bytes it is 192 or -64, and 63, twice.
TRIAL_OPERAND = 0x3FC0_3FC0
#: Each word of the first result and of the second.
TRIAL_RESULTS = struct.unpack("<2i", struct.pack("<fi", 32 * 1.5 * 1.5, 32 * (192 * -64 + 63 * 63)))

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_MEM_COMMIT_AND_RESERVE, _PAGE_EXECUTE_READWRITE = 0x3000, 0x40


def is_granted() -> bool:
    """Linux gives the tiles only to a process that asks. Windows gives them to a thread that uses them."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA) == 0)


def passes_trial() -> bool:
    words = TILE_ROWS * ROW_BYTES // 4
    given = CONFIGURATION + struct.pack("<i", TRIAL_OPERAND) * words
    expected = given + b"".join(struct.pack("<i", word) * words for word in TRIAL_RESULTS)
    memory = ctypes.create_string_buffer(given, len(expected))
    if sys.platform == "win32":
        allocate = ctypes.WinDLL("kernel32").VirtualAlloc
        allocate.restype = ctypes.c_void_p
        code = allocate(None, ctypes.c_size_t(len(TRIAL)), _MEM_COMMIT_AND_RESERVE, _PAGE_EXECUTE_READWRITE)
    else:
        page = mmap.mmap(-1, len(TRIAL), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code = ctypes.addressof(ctypes.c_char.from_buffer(page))
    ctypes.memmove(code, TRIAL, len(TRIAL))
    # `rcx` holds the first argument on Windows, and the fourth elsewhere.
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(code)(*[memory] * 4)
    return memory.raw == expected
