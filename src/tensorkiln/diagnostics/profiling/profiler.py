"""Recording a profile. Compiled code or the driver fills a timing log, so Python is not entered between dispatches."""

from __future__ import annotations

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import targets
from tensorkiln.diagnostics.machine.roofline import Roofline, device_roofline, processor_name, roofline
from tensorkiln.diagnostics.naming import principal_node
from tensorkiln.diagnostics.profiling.advice import advise
from tensorkiln.diagnostics.profiling.profile import DeviceTimes, DispatchProfile, Event, Profile, Shape, Transfer
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.library.cpu.gemm.microkernels import fp32_rate, rates_of
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.artifact.program import DispatchInfo, split_kind
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.hooks import Dispatch, Hook, Instruments, TimingLog
from tensorkiln.runtime.opencl.memory import Queue, TransferEvent
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.targets import Target

_NANOSECOND = 1e-9


class _TimedTransfer(NamedTuple):
    is_upload: bool
    nbytes: int
    start: int
    end: int


def _timed_transfers(queue: Queue, call: Callable[[], object]) -> list[_TimedTransfer]:
    noted: list[TransferEvent] = []
    queue.transfers = noted
    try:
        call()
        queue.finish()
    finally:
        queue.transfers = None
    return [_TimedTransfer(each.is_upload, each.nbytes, *queue.times(each.event)) for each in noted]


def _plain_seconds(call: Callable[[], object], queue: Queue, runs: int) -> float:
    """Recording times slows a queue down, so a run's own time is taken without. The mean of the middle half."""
    durations = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        queue.finish()
        durations.append(time.perf_counter() - start)
    return fmean(sorted(durations)[runs // 4 : runs - runs // 4])


def _device_times(
    name: str, runs: list[tuple[Array, list[_TimedTransfer]]], middle: int, seconds: float
) -> DeviceTimes:
    """From each run's entries and transfers. The timeline is that of the run `middle`."""

    def mean(is_upload: bool, amount: Callable[[_TimedTransfer], int]) -> float:
        return fmean(sum(amount(each) for each in moved if each.is_upload == is_upload) for _, moved in runs)

    upload, download = (mean(way, lambda each: each.end - each.start) * _NANOSECOND for way in (True, False))
    launched = [entries[entries[:, TimingRecord.START] != 0] for entries, _ in runs]
    kernels = (
        fmean(int(np.sum(each[:, TimingRecord.END] - each[:, TimingRecord.START])) for each in launched) * _NANOSECOND
    )
    gaps = fmean(
        int(np.maximum(each[1:, TimingRecord.START] - each[:-1, TimingRecord.END], 0).sum()) for each in launched
    )
    origin = _origin_of(*runs[middle])
    return DeviceTimes(
        name=name,
        launches=round(fmean(map(len, launched))),
        gap_seconds=max(min(gaps * _NANOSECOND, seconds - kernels - upload - download), 0.0),
        upload_seconds=upload,
        upload_bytes=round(mean(True, lambda each: each.nbytes)),
        download_seconds=download,
        download_bytes=round(mean(False, lambda each: each.nbytes)),
        transfers=tuple(
            Transfer(is_upload, nbytes, (start - origin) * _NANOSECOND, (end - start) * _NANOSECOND)
            for is_upload, nbytes, start, end in runs[middle][1]
        ),
    )


def _origin_of(entries: Array, moved: list[_TimedTransfer]) -> int:
    """When the device began on a run."""
    return min([*filter(None, entries[:, TimingRecord.START].tolist()), *(each.start for each in moved)], default=0)


_MIN_RUNS, _MAX_RUNS = 3, 2000
_MAX_ENTRIES = 500_000
#: Some systems count a thread's time in ticks, which a shorter span would hardly see.
_MIN_ACCOUNTED = 0.2
#: A run that lost its core for more than the rest of its time is left out, if enough others remain.
_UNDISTURBED = 0.97


class _Run(NamedTuple):
    seconds: float
    #: For how long the calling thread had a core.
    on_core: float
    #: Its rows of the timing log.
    entries: Array
    moved: list[_TimedTransfer]


def record(executable: Executable, feeds: Mapping[str, Any], seconds: float) -> Profile:
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InputError(f"seconds must be a number, 0 or more, but it is {seconds!r}.")
    runner, device, observed = executable.runner, executable.device, _ShapeHook()
    executable.run(feeds, instruments=Instruments([observed]))
    limits = device_roofline(device) if device else roofline(runner.variant.target, runner.threads)
    # Whoever keeps the inputs on the device is taken to keep the outputs there too.
    keep = any(type(value) is DeviceTensor for value in feeds.values())
    runs = sorted(_timed_runs(executable, feeds, seconds / 2 if device else seconds, keep), key=lambda run: run.seconds)
    undisturbed = [run for run in runs if run.on_core >= _UNDISTURBED * run.seconds]
    runs = undisturbed if len(undisturbed) >= _MIN_RUNS else runs
    elapsed, on_core = sum(run.seconds for run in runs), sum(run.on_core for run in runs)
    typical = runs[len(runs) // 4 : len(runs) - len(runs) // 4] if len(runs) > 3 else [runs[len(runs) // 2]]
    run_seconds, middle, times = sum(run.seconds for run in typical) / len(typical), typical[len(typical) // 2], None
    if device:
        run_seconds = _plain_seconds(lambda: executable.run(feeds, keep=keep), device.queue, len(runs))
        times = _device_times(
            device.name, [(run.entries, run.moved) for run in typical], len(typical) // 2, run_seconds
        )
    target = None if device else targets.named(runner.variant.target)
    dispatches = _dispatches(runner.program["dispatches"], typical, observed, limits, target)
    profile = Profile(
        seconds=max(run_seconds, sum(each.seconds for each in dispatches) + (times.transfer_seconds if times else 0)),
        runs=len(runs),
        interrupted=max(1 - on_core / elapsed, 0.0) if elapsed >= _MIN_ACCOUNTED else 0.0,
        dispatches=dispatches,
        startup=dict(executable.startup.seconds),
        input_shapes={port.name: np.shape(feeds[port.name]) for port in executable.inputs},
        processor=device.info.name if device else processor_name(),
        target=runner.variant.target,
        threads=runner.threads,
        roofline=limits,
        timeline=_timeline(middle),
        device=times,
    )
    profile.findings.extend(advise(profile, is_guarded=runner.is_guarded))
    return profile


@contextmanager
def with_timing_log(executable: Executable, timing_log: TimingLog) -> Iterator[Executable]:
    """The same executable for one thread, whose every call takes the usual way and is written in the timing log."""
    twin = copy.copy(executable)
    with executable.runner.with_timing_log(timing_log) as twin.runner:
        yield twin


def _timed_runs(executable: Executable, feeds: Mapping[str, Any], seconds: float, keep: bool) -> list[_Run]:
    timing_log, queue = TimingLog(), executable.device and executable.device.timed_queue
    moved: list[list[_TimedTransfer]] = []
    durations: list[float] = []
    on_core: list[float] = []
    with with_timing_log(executable, timing_log) as twin:
        twin.run(feeds)
        ends, deadline = [timing_log.count], time.perf_counter() + seconds
        while len(durations) < _MIN_RUNS or (
            time.perf_counter() < deadline and len(durations) < _MAX_RUNS and ends[-1] < _MAX_ENTRIES
        ):
            used, start = time.thread_time(), time.perf_counter()
            if queue:
                moved.append(_timed_transfers(queue, lambda: twin.run(feeds, keep=keep)))
            else:
                twin.run(feeds)
            durations.append(time.perf_counter() - start)
            # A thread that waits for a device may sleep.
            on_core.append(durations[-1] if queue else time.thread_time() - used)
            ends.append(timing_log.count)
    return list(map(_Run, durations, on_core, np.split(timing_log.entries(), ends)[1:], moved or repeat([])))


class _ShapeHook(Hook):
    """What the timing log does not say. It is gathered in a run of its own, which is not timed."""

    def __init__(self) -> None:
        self.shapes: dict[int, tuple[tuple[Shape, ...], tuple[Shape, ...]]] = {}
        #: The weights that one call of each dispatch has at hand.
        self.weight_bytes: Counter[int] = Counter()

    def after(self, dispatch: Dispatch) -> None:
        self.shapes[dispatch.number] = dispatch.shapes("reads"), dispatch.shapes("writes")
        weights = filter(dispatch.slots.is_weight, dispatch.description["reads"])
        self.weight_bytes[dispatch.number] = sum(map(dispatch.nbytes, weights))


def _dispatches(
    descriptions: list[DispatchInfo], runs: list[_Run], observed: _ShapeHook, limits: Roofline, target: Target | None
) -> tuple[DispatchProfile, ...]:
    entries = np.concatenate([run.entries for run in runs])

    def per_run(values: Array | None) -> list[float]:
        totals = np.bincount(entries[:, TimingRecord.DISPATCH], values, len(descriptions))
        return list(map(float, totals / len(runs)))

    durations = np.maximum(entries[:, TimingRecord.END] - entries[:, TimingRecord.START], 0) * _NANOSECOND
    idle = per_run(np.maximum(durations - entries[:, TimingRecord.BUSY :].mean(axis=1) * _NANOSECOND, 0))
    calls, seconds = per_run(None), per_run(durations)
    flops, moved, tasks = (
        per_run(entries[:, column]) for column in (TimingRecord.FLOPS, TimingRecord.BYTES, TimingRecord.TASKS)
    )
    moved_in_call = [total / (count or 1) for total, count in zip(moved, calls, strict=True)]
    weights = [min(observed.weight_bytes[number], most) for number, most in enumerate(moved_in_call)]
    # A weight is next read a whole run later, so it comes from wherever all of them fit. Other data is fresh.
    weight_bandwidth = limits.bandwidth(sum(weights))

    def memory_seconds(number: int) -> float:
        return weights[number] / weight_bandwidth + (moved[number] - weights[number]) / limits.bandwidth(
            moved_in_call[number] - (weights[number] if calls[number] <= 1 else 0)
        )

    return tuple(
        DispatchProfile(
            number=number,
            name=principal_node(description),
            origins=tuple(description["origins"]),
            kind=description["kind"],
            operators=tuple(description["operators"]),
            remarks=tuple(description["remarks"]),
            remark_codes=tuple(description["remark_codes"]),
            symbol=description["symbol"],
            reads=observed.shapes.get(number, ((), ()))[0],
            writes=observed.shapes.get(number, ((), ()))[1],
            calls=round(calls[number]),
            seconds=seconds[number],
            flops=round(flops[number]),
            bytes=round(moved[number]),
            tasks=round(tasks[number] / (calls[number] or 1)),
            idle_seconds=idle[number],
            arithmetic_seconds=flops[number] / (limits.flops * _speedup(description, target)),
            memory_seconds=memory_seconds(number),
        )
        for number, description in enumerate(descriptions)
    )


def _speedup(description: DispatchInfo, target: Target | None) -> float:
    """How many times as fast as plain FMAs the target multiplies in the dispatch's arithmetic."""
    qualifiers, operation = split_kind(description["kind"])
    if not target or (not qualifiers and operation not in ("matmul", "conv")):
        return 1
    rate = rates_of(target).get(qualifiers[0]) if qualifiers else 1
    return rate * fp32_rate(target) if rate else 1


def _timeline(run: _Run) -> tuple[Event, ...]:
    """A dispatch that a device had no work for has no time."""
    rows, origin = [row for row in run.entries.tolist() if row[TimingRecord.START]], _origin_of(run.entries, run.moved)
    return tuple(
        Event(
            row[TimingRecord.DISPATCH],
            (row[TimingRecord.START] - origin) * _NANOSECOND,
            (row[TimingRecord.END] - row[TimingRecord.START]) * _NANOSECOND,
            tuple(busy * _NANOSECOND for busy in row[TimingRecord.BUSY :]),
        )
        for row in rows
    )
