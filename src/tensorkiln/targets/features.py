"""CPU features, under LLVM's names: how a machine tells that it has one, and the intrinsics that it brings.

Detection, the C library's check and the code generator all read this table.
"""

from __future__ import annotations

from typing import NamedTuple


class Cpuid(NamedTuple):
    """On x86-64: a bit of a register after CPUID, and the bits of XCR0 that say that the system saves its registers."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0


class Hwcap(NamedTuple):
    """On AArch64: a bit of Linux's auxiliary vector, Windows' processor feature, and macOS's sysctl."""

    entry: int
    bit: int
    windows: int
    macos: str


class Feature(NamedTuple):
    #: None if every CPU of its architecture has it.
    test: Cpuid | Hwcap | None
    #: A regular expression for the starts of its intrinsics' names.
    intrinsics: str | None = None


_EAX, _EBX, _ECX, _EDX = range(4)
_AVX_STATE, _AVX512_STATE, AMX_STATE = 0x06, 0xE6, 0x6_0000
_AT_HWCAP, _AT_HWCAP2 = 16, 26

#: The C library's error names the first that a CPU lacks, so the well-known stand before those that come with them.
FEATURES = {
    "sse2": Feature(None, r"x86\.sse2?\."),
    "sse3": Feature(Cpuid(1, 0, _ECX, 0), r"x86\.sse3\."),
    "ssse3": Feature(Cpuid(1, 0, _ECX, 9), r"x86\.ssse3\."),
    "sse4.1": Feature(Cpuid(1, 0, _ECX, 19), r"x86\.sse41\."),
    "sse4.2": Feature(Cpuid(1, 0, _ECX, 20), r"x86\.sse42\."),
    "avx": Feature(Cpuid(1, 0, _ECX, 28, _AVX_STATE), r"x86\.avx\."),
    "avx2": Feature(Cpuid(7, 0, _EBX, 5, _AVX_STATE), r"x86\.avx2\.(?!vpdp)"),
    "movbe": Feature(Cpuid(1, 0, _ECX, 22)),
    "popcnt": Feature(Cpuid(1, 0, _ECX, 23)),
    "lzcnt": Feature(Cpuid(0x8000_0001, 0, _ECX, 5)),
    "bmi": Feature(Cpuid(7, 0, _EBX, 3)),
    "bmi2": Feature(Cpuid(7, 0, _EBX, 8)),
    "fma": Feature(Cpuid(1, 0, _ECX, 12, _AVX_STATE), r"fma\b"),
    "f16c": Feature(Cpuid(1, 0, _ECX, 29, _AVX_STATE)),
    "avxvnni": Feature(Cpuid(7, 1, _EAX, 4, _AVX_STATE), r"x86\.avx512\.vpdp(busd|wssd)s?\.(128|256)$"),
    "avx512f": Feature(
        Cpuid(7, 0, _EBX, 16, _AVX512_STATE),
        r"x86\.avx512\.(mask\.)?((rcp14|rsqrt14|scalef|getexp|getmant|range|reduce|rndscale|fixupimm|min|max)\.p"
        r"|permvar\.[sdh]|vpermi2var\.(p|[dq]\.|hi)|vpermilvar|pshuf\.b"
        r"|pack|psad|pternlog|pmadd|pmul(h|\.hr)|pavg|pmov|cvtt?p[sd]2|ps(ll|rl|ra))",
    ),
    "avx512dq": Feature(Cpuid(7, 0, _EBX, 17, _AVX512_STATE)),
    "avx512cd": Feature(Cpuid(7, 0, _EBX, 28, _AVX512_STATE)),
    "avx512bw": Feature(Cpuid(7, 0, _EBX, 30, _AVX512_STATE)),
    "avx512vl": Feature(Cpuid(7, 0, _EBX, 31, _AVX512_STATE)),
    "avx512vnni": Feature(Cpuid(7, 0, _ECX, 11, _AVX512_STATE), r"x86\.avx512\.vpdp(busd|wssd)s?\.(128|256|512)$"),
    "avx512bf16": Feature(Cpuid(7, 1, _EAX, 5, _AVX512_STATE), r"x86\.avx512bf16\."),
    "amx-tile": Feature(Cpuid(7, 0, _EDX, 24, AMX_STATE), r"x86\.(ldtilecfg|tile(loadd64|stored64|zero|release))$"),
    "amx-bf16": Feature(Cpuid(7, 0, _EDX, 22, AMX_STATE), r"x86\.tdpbf16ps$"),
    "amx-int8": Feature(Cpuid(7, 0, _EDX, 25, AMX_STATE), r"x86\.tdpb[su][su]d$"),
    "neon": Feature(
        None,
        r"fma\b|aarch64\.[gs]et\.fpcr$|aarch64\.neon\.(tb[lx]\d|f(recp|rsqrt)[es]|f(min|max)(nm)?[vp]?|fcvt[anmpz][su]"
        r"|f?addp|[fsu]addv|[su](mull|addl[pv]|qxtn|qadd|qsub|minv|maxv|abd|r?hadd)|sqxtun|sqr?dmulh)\b",
    ),
    "dotprod": Feature(Hwcap(_AT_HWCAP, 20, 43, "hw.optional.arm.FEAT_DotProd"), r"aarch64\.neon\.[su]dot\b"),
    "i8mm": Feature(Hwcap(_AT_HWCAP2, 13, 66, "hw.optional.arm.FEAT_I8MM"), r"aarch64\.neon\.(s|u|us)mmla\b"),
    "bf16": Feature(Hwcap(_AT_HWCAP2, 14, 68, "hw.optional.arm.FEAT_BF16"), r"aarch64\.neon\.bf(mmla|dot)\b"),
}
