"""The roofline model (Williams, Waterman and Patterson, CACM 2009): peak FLOP/s and bandwidth, measured once."""

from __future__ import annotations

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln import settings, targets
from tensorkiln.runtime.cache.folder import CacheFolder

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device


@dataclass(frozen=True)
class Roofline:
    #: Floating-point operations a second, in fp32 on every thread.
    flops: float
    #: For data of each size in bytes, from the least up, the bytes a second at which it can be streamed.
    bandwidths: tuple[tuple[int, float], ...]
    #: False if other work kept the threads from ever running side by side, so that the limits are too low.
    is_reliable: bool = True

    @property
    def memory_bandwidth(self) -> float:
        return self.bandwidths[-1][1]

    def bandwidth(self, footprint: float) -> float:
        """The speed at which that many bytes can be passed over again and again."""
        sizes, rates = np.log(self.bandwidths).T
        return float(np.exp(np.interp(np.log(max(footprint, 1)), sizes, rates)))

    def best_with(self, other: Roofline) -> Roofline:
        rates = dict(other.bandwidths)
        bandwidths = tuple((size, max(rate, rates.get(size, 0))) for size, rate in self.bandwidths)
        return Roofline(max(self.flops, other.flops), bandwidths, self.is_reliable or other.is_reliable)


def roofline(target: str, threads: int, *, afresh: bool = False) -> Roofline:
    def measure() -> Roofline:
        from tensorkiln.diagnostics.machine.microbenchmarks import measure_roofline

        return Roofline(*measure_roofline(targets.named(target), threads))

    return _remembered(f"{processor_name()}, {target}, {threads} threads", measure, afresh)


def device_roofline(device: Device, *, afresh: bool = False) -> Roofline:
    def measure() -> Roofline:
        from tensorkiln.diagnostics.machine.microbenchmarks import measure_device

        return Roofline(*measure_device(device))

    return _remembered(device.identity, measure, afresh)


def _remembered(what: str, measure: Callable[[], Roofline], afresh: bool) -> Roofline:
    """Other work can only lower a measurement, so a fresh one raises what is remembered and never replaces it."""
    folder, subject = CacheFolder(settings.cache_folder()), f"roofline of {platform.node()}, {what}"
    note = folder.notes.recall(subject)
    known = Roofline(note["flops"], tuple(map(tuple, note["bandwidths"])), note["is_reliable"]) if note else None
    if known and known.is_reliable and not afresh:
        return known
    measured = measure().best_with(known) if known else measure()
    with suppress(OSError):
        folder.prepare()
        folder.notes.remember(subject, asdict(measured))
    return measured


def processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
