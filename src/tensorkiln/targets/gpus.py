"""GPU targets: the OpenCL devices that code can be built for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.errors import DeviceError
from tensorkiln.targets.catalogue import Target, named

Vendor = Literal["nvidia", "amd", "intel", "other"]
#: NVIDIA's `mma.sync`; Intel's DPAS for subgroups of 8 or of 16; AMD's WMMA of gfx11 (RDNA 3) or of gfx12 (RDNA 4).
MatrixUnit = Literal["mma", "dpas8", "dpas16", "wmma11", "wmma12"]

#: The smallest work-group that has a GEMM tile, and the smallest that has one on every matrix unit.
MIN_ITEMS, _MIN_UNIT_ITEMS = 16, 128


@dataclass(frozen=True)
class Gpu:
    """All that the compiler knows of a device."""

    #: The CPU that runs the host program.
    host: Target
    vendor: Vendor
    #: About how many fp32 multiply-adds the whole device starts in one cycle. It guides tuning, and nothing else.
    lanes: int
    #: The most local memory and work-items of one work-group.
    local_bytes: int
    max_items: int
    has_fp64: bool
    matrix_unit: MatrixUnit | None = None
    #: Whether three TF32 products on the matrix unit take less time than one in fp32.
    has_fast_tf32: bool = False
    #: NVIDIA's packed dot product of bytes.
    has_dp4a: bool = False

    def within(self, items: int) -> Gpu:
        """With work-groups of at most so many work-items."""
        items = 1 << min(items, self.max_items).bit_length() - 1
        return replace(self, max_items=items, matrix_unit=self.matrix_unit if items >= _MIN_UNIT_ITEMS else None)

    def target(self, name: str) -> Target:
        """A work-item is a CPU whose vectors have one lane."""
        return replace(
            self.host,
            name=name,
            features=(),
            vector_bytes=4,
            has_fma=True,
            has_masks=False,
            has_f16_conversion=True,
            has_spare_adders=False,
            gpu=self,
        )


#: The name of the target for a device that is present.
PRESENT = "opencl"

_X86_64 = named("x86-64")
_GEN9 = Gpu(_X86_64, "intel", lanes=192, local_bytes=64 << 10, max_items=256, has_fp64=True)
_GEN11 = replace(_GEN9, lanes=512, has_fp64=False)
_XE_LP = replace(_GEN11, lanes=768, max_items=512)
_XE_HPG = replace(_XE_LP, lanes=4096, max_items=1024, matrix_unit="dpas8")
_XE2 = replace(_XE_HPG, lanes=2560, matrix_unit="dpas16")

#: Intel's GPUs, by the names that its offline compiler `ocloc` has for them.
_INTEL = {
    **dict.fromkeys(("bdw", "skl", "kbl", "cfl", "apl", "bxt", "glk", "whl", "aml", "cml", "gen8", "gen9"), _GEN9),
    **dict.fromkeys(("icllp", "lkf", "ehl", "jsl", "gen11"), _GEN11),
    **dict.fromkeys(("tgllp", "rkl", "adl-s", "adl-p", "adl-n", "rpl-s", "rpl-p", "dg1", "gen12lp"), _XE_LP),
    **dict.fromkeys(("dg2", "dg2-g10", "dg2-g12", "acm-g10", "acm-g12", "ats-m150", "xe-hpg"), _XE_HPG),
    **dict.fromkeys(("dg2-g11", "acm-g11", "ats-m75", "arl-h"), replace(_XE_HPG, lanes=1024)),
    **dict.fromkeys(("mtl", "mtl-u", "mtl-h", "arl-s", "arl-u"), replace(_XE_HPG, lanes=1024, matrix_unit=None)),
    **dict.fromkeys(("pvc", "xe-hpc"), replace(_XE2, lanes=16384, has_fp64=True)),
    **dict.fromkeys(("bmg", "bmg-g21"), _XE2),
    **dict.fromkeys(("lnl", "lnl-m", "ptl", "ptl-h", "ptl-u"), replace(_XE2, lanes=1024)),
}


def intel_target(name: str) -> Target:
    """The target "opencl:dg2" or the like, whose host runs Linux unless `-windows` follows."""
    if (gpu := ocloc_name(name)) is None:
        raise DeviceError(
            f"there is no target {name!r}.\nAfter 'opencl:' comes one of Intel's GPUs: {', '.join(_INTEL)}. "
            "Each is for Linux, unless -windows follows its name. For any other GPU, compile on a machine that has it."
        )
    host = named("x86-64-windows") if name.endswith("-windows") else _X86_64
    return replace(_INTEL[gpu], host=host).target(name)


def ocloc_name(target_name: str) -> str | None:
    family, _, gpu = target_name.removesuffix("-windows").partition(":")
    return gpu if family == PRESENT and gpu in _INTEL else None


def is_opencl(name: object) -> bool:
    """Whether it names such a target or device."""
    return isinstance(name, str) and name.partition(":")[0] == PRESENT
