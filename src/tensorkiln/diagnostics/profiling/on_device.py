"""Timing runs on a device, whose driver notes when each kernel and transfer starts and ends."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tensorkiln.diagnostics.profiling.profile import DeviceTimes, Transfer
from tensorkiln.dtypes import Array
from tensorkiln.runtime.abi import Entry
from tensorkiln.runtime.opencl.queue import Noted, Queue

NANOSECOND = 1e-9


class Moved(NamedTuple):
    is_upload: bool
    nbytes: int
    start: int
    end: int


def noting_transfers(queue: Queue, call: Callable[[], object]) -> list[Moved]:
    noted: list[Noted] = []
    queue.transfers = noted
    try:
        call()
        queue.finish()
    finally:
        queue.transfers = None
    return [Moved(each.is_upload, each.nbytes, *queue.times(each.event)) for each in noted]


def plain_seconds(call: Callable[[], object], queue: Queue, runs: int) -> float:
    """Noting times slows a queue down, so a run's own time is taken without. The mean of the middle half."""
    durations = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        queue.finish()
        durations.append(time.perf_counter() - start)
    return fmean(sorted(durations)[runs // 4 : runs - runs // 4])


def device_times(name: str, runs: list[tuple[Array, list[Moved]]], middle: int, seconds: float) -> DeviceTimes:
    """From each run's entries and transfers. The timeline is that of the run `middle`."""

    def mean(is_upload: bool, amount: Callable[[Moved], int]) -> float:
        return fmean(sum(amount(each) for each in moved if each.is_upload == is_upload) for _, moved in runs)

    upload, download = (mean(way, lambda each: each.end - each.start) * NANOSECOND for way in (True, False))
    launched = [entries[entries[:, Entry.START] != 0] for entries, _ in runs]
    kernels = fmean(int(np.sum(each[:, Entry.END] - each[:, Entry.START])) for each in launched) * NANOSECOND
    gaps = fmean(int(np.maximum(each[1:, Entry.START] - each[:-1, Entry.END], 0).sum()) for each in launched)
    origin = origin_of(*runs[middle])
    return DeviceTimes(
        name=name,
        launches=round(fmean(map(len, launched))),
        gap_seconds=max(min(gaps * NANOSECOND, seconds - kernels - upload - download), 0.0),
        upload_seconds=upload,
        upload_bytes=round(mean(True, lambda each: each.nbytes)),
        download_seconds=download,
        download_bytes=round(mean(False, lambda each: each.nbytes)),
        transfers=tuple(
            Transfer(is_upload, nbytes, (start - origin) * NANOSECOND, (end - start) * NANOSECOND)
            for is_upload, nbytes, start, end in runs[middle][1]
        ),
    )


def origin_of(entries: Array, moved: list[Moved]) -> int:
    """When the device began on a run."""
    return min([*filter(None, entries[:, Entry.START].tolist()), *(each.start for each in moved)], default=0)
