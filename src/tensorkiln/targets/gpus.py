"""The OpenCL devices that code can be built for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.targets.catalogue import Target

Vendor = Literal["nvidia", "amd", "intel", "other"]
#: NVIDIA's `mma.sync`, or Intel's built-in for sub-groups of 8 or of 16.
MatrixUnit = Literal["mma", "dpas8", "dpas16"]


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
    most_items: int
    has_fp64: bool
    matrix_unit: MatrixUnit | None = None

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
            integer_dot=None,
            gpu=self,
        )
