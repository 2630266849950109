"""CPU targets: the instruction sets and operating systems that code can be built for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from tensorkiln.errors import DeviceError

if TYPE_CHECKING:
    from tensorkiln.targets.gpus import Gpu

Architecture = Literal["x86-64", "aarch64"]
System = Literal["linux", "windows", "macos"]

_KIB = 1024


@dataclass(frozen=True)
class Target:
    """A family of CPUs under one operating system. Code built for it runs on every member."""

    name: str
    architecture: Architecture
    system: System
    cpu: str
    """An LLVM CPU name. LLVM ends the process on one that it does not know, so none comes from a user."""
    features: tuple[str, ...]
    """Parts of LLVM's feature string, such as "+avx2": all that the code may need of a CPU."""
    vector_bytes: int
    vector_registers: int
    l2_bytes: int
    """The second-level cache of the family's smallest common member."""
    has_fma: bool = False
    has_masks: bool = False
    """Whether loads, stores and arithmetic take a predicate for each lane at no cost."""
    has_f16_conversion: bool = False
    has_spare_adders: bool = False
    """Whether most members add vectors on pipes of their own, while they multiply at the full rate."""
    gpu: Gpu | None = None
    """Set if kernels run on an OpenCL device. The other fields then describe one of its work-items."""

    def has(self, feature: str) -> bool:
        """For a name in `features.FEATURES`."""
        return f"+{feature}" in self.features

    @property
    def llvm_features(self) -> str:
        # Unless it is told that `vpdpwssd` is fast, LLVM splits it in two.
        return ",".join(self.features + ("+fast-dpwssd",) * (self.architecture == "x86-64"))

    @property
    def triple(self) -> str:
        return _TRIPLES[self.architecture, self.system]

    @property
    def has_bf16_conversion(self) -> bool:
        return self.has("avx512bf16") or self.has("bf16")

    @property
    def has_rounding(self) -> bool:
        """Whether one instruction rounds a float to a whole one."""
        return bool(self.gpu) or self.architecture != "x86-64" or self.has("sse4.1")


_TRIPLES: dict[tuple[Architecture, System], str] = {
    ("x86-64", "linux"): "x86_64-unknown-linux-gnu",
    ("x86-64", "windows"): "x86_64-pc-windows-msvc",
    ("x86-64", "macos"): "x86_64-apple-macosx11.0.0",
    ("aarch64", "linux"): "aarch64-unknown-linux-gnu",
    ("aarch64", "windows"): "aarch64-pc-windows-msvc",
    ("aarch64", "macos"): "arm64-apple-macosx11.0.0",
}


def _features(listed: str) -> tuple[str, ...]:
    return tuple(f"+{feature}" for feature in listed.split())


_X86_64 = Target(
    name="x86-64",
    architecture="x86-64",
    system="linux",
    cpu="x86-64",
    features=_features("sse2"),
    vector_bytes=16,
    vector_registers=16,
    l2_bytes=256 * _KIB,
)
_AVX2 = replace(
    _X86_64,
    name="avx2",
    cpu="x86-64-v3",
    features=_X86_64.features + _features("sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe"),
    vector_bytes=32,
    has_fma=True,
    has_f16_conversion=True,
)
_AVX512 = replace(
    _AVX2,
    name="avx512",
    cpu="x86-64-v4",
    features=_AVX2.features + _features("avx512f avx512bw avx512cd avx512dq avx512vl"),
    vector_bytes=64,
    vector_registers=32,
    l2_bytes=1024 * _KIB,
    has_masks=True,
)
_AARCH64 = Target(
    name="aarch64",
    architecture="aarch64",
    system="linux",
    cpu="generic",
    features=_features("neon"),
    vector_bytes=16,
    vector_registers=32,
    l2_bytes=256 * _KIB,
    has_fma=True,
    has_f16_conversion=True,
)


def _extended(target: Target, name: str, features: str) -> Target:
    return replace(target, name=name, features=target.features + _features(features))


_AVX512_VNNI = _extended(_AVX512, "avx512-vnni", "avx512vnni")
_AARCH64_DOTPROD = _extended(_AARCH64, "aarch64-dotprod", "dotprod")

# From the least capable of each architecture to the most: `preference` is the place in this list.
_LINUX_TARGETS = (
    _X86_64,
    _AVX2,
    replace(_extended(_AVX2, "avx2-vnni", "avxvnni"), l2_bytes=1024 * _KIB),
    _AVX512,
    _AVX512_VNNI,
    # Nearly all CPUs that have bf16 and no AMX are AMD's, from Zen 4 on.
    replace(_extended(_AVX512_VNNI, "avx512-bf16", "avx512bf16"), has_spare_adders=True),
    _extended(_AVX512_VNNI, "amx", "avx512bf16 amx-tile amx-bf16 amx-int8"),
    _AARCH64,
    _AARCH64_DOTPROD,
    _extended(_AARCH64_DOTPROD, "aarch64-i8mm", "i8mm bf16"),
)
_OTHER_SYSTEMS: tuple[System, ...] = ("windows", "macos")


@cache
def _by_name() -> dict[str, Target]:
    others = [
        replace(target, name=f"{target.name}-{system}", system=system)
        for system in _OTHER_SYSTEMS
        for target in _LINUX_TARGETS
    ]
    return {target.name: target for target in (*_LINUX_TARGETS, *others)}


def names() -> tuple[str, ...]:
    """The name of every target, for every operating system."""
    return tuple(_by_name())


def named(name: str) -> Target:
    """The target of that name. One with no `-windows` or `-macos` is for Linux."""
    if name in _by_name():
        return _by_name()[name]
    import difflib

    nearest = difflib.get_close_matches(name.lower(), names(), n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise DeviceError(
        f"there is no target {name!r}.{suggestion}\n"
        f"The targets are {', '.join(target.name for target in _LINUX_TARGETS)}. "
        "Each is for Linux, unless -windows or -macos follows its name."
    )


def baseline(target: Target) -> Target:
    """The target that every machine of the same architecture and system runs."""
    return named(target.architecture + ("" if target.system == "linux" else f"-{target.system}"))


def preference(target: Target) -> int:
    """Of two targets that a machine can run, the faster has the greater preference."""
    return names().index(target.name)
