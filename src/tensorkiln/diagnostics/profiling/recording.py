"""Measuring a profile. Compiled code keeps the times in a journal, so Python is not entered between dispatches."""

from __future__ import annotations

import copy
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import targets
from tensorkiln.diagnostics.machine.roofline import Roofline, device_roofline, processor_name, roofline
from tensorkiln.diagnostics.naming import principal_node
from tensorkiln.diagnostics.profiling.advice import advise
from tensorkiln.diagnostics.profiling.on_device import (
    NANOSECOND,
    Moved,
    device_times,
    noting_transfers,
    origin_of,
    plain_seconds,
)
from tensorkiln.diagnostics.profiling.profile import DispatchProfile, Event, Profile, Shape
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.abi import Entry
from tensorkiln.runtime.artifact.program import DispatchInfo, split_kind
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.hooks import Dispatch, Hook, Journal, Watch
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.targets import Target

_FEWEST_RUNS, _MOST_RUNS = 3, 2000
_MOST_ENTRIES = 500_000
#: Some systems count a thread's time in ticks, which a shorter span would hardly see.
_SHORTEST_ACCOUNTED = 0.2
#: A run that lost its core for more than the rest of its time is left out, if enough others remain.
_UNDISTURBED = 0.97


class Run(NamedTuple):
    seconds: float
    #: For how long the calling thread had a core.
    on_core: float
    #: Its rows of the journal.
    entries: Array
    moved: list[Moved]


def record(executable: Executable, feeds: Mapping[str, Any], seconds: float) -> Profile:
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InputError(f"seconds must be a number, 0 or more, but it is {seconds!r}.")
    runner, device, survey = executable.runner, executable.device, _Survey()
    executable.run(feeds, watch=Watch([survey]))
    limits = device_roofline(device) if device else roofline(runner.variant.target, runner.threads)
    # Whoever keeps the inputs on the device is taken to keep the outputs there too.
    keep = any(type(value) is DeviceTensor for value in feeds.values())
    runs = sorted(_timed_runs(executable, feeds, seconds / 2 if device else seconds, keep), key=lambda run: run.seconds)
    undisturbed = [run for run in runs if run.on_core >= _UNDISTURBED * run.seconds]
    runs = undisturbed if len(undisturbed) >= _FEWEST_RUNS else runs
    elapsed, on_core = sum(run.seconds for run in runs), sum(run.on_core for run in runs)
    typical = runs[len(runs) // 4 : len(runs) - len(runs) // 4] if len(runs) > 3 else [runs[len(runs) // 2]]
    run_seconds, middle, times = sum(run.seconds for run in typical) / len(typical), typical[len(typical) // 2], None
    if device:
        run_seconds = plain_seconds(lambda: executable.run(feeds, keep=keep), device.queue, len(runs))
        times = device_times(device.name, [(run.entries, run.moved) for run in typical], len(typical) // 2, run_seconds)
    target = None if device else targets.named(runner.variant.target)
    dispatches = _dispatches(runner.program["dispatches"], typical, survey, limits, target)
    profile = Profile(
        seconds=max(run_seconds, sum(each.seconds for each in dispatches) + (times.transfer_seconds if times else 0)),
        runs=len(runs),
        interrupted=max(1 - on_core / elapsed, 0.0) if elapsed >= _SHORTEST_ACCOUNTED else 0.0,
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
def journaled(executable: Executable, journal: Journal) -> Iterator[Executable]:
    """The same executable for one thread, whose every call takes the usual way and is written in the journal."""
    twin = copy.copy(executable)
    with executable.runner.journaling(journal) as twin.runner:
        yield twin


def _timed_runs(executable: Executable, feeds: Mapping[str, Any], seconds: float, keep: bool) -> list[Run]:
    journal, queue = Journal(), executable.device and executable.device.timed_queue
    moved: list[list[Moved]] = []
    durations: list[float] = []
    on_core: list[float] = []
    with journaled(executable, journal) as twin:
        twin.run(feeds)
        ends, deadline = [journal.count], time.perf_counter() + seconds
        while len(durations) < _FEWEST_RUNS or (
            time.perf_counter() < deadline and len(durations) < _MOST_RUNS and ends[-1] < _MOST_ENTRIES
        ):
            used, start = time.thread_time(), time.perf_counter()
            if queue:
                moved.append(noting_transfers(queue, lambda: twin.run(feeds, keep=keep)))
            else:
                twin.run(feeds)
            durations.append(time.perf_counter() - start)
            # A thread that waits for a device may sleep.
            on_core.append(durations[-1] if queue else time.thread_time() - used)
            ends.append(journal.count)
    return list(map(Run, durations, on_core, np.split(journal.entries(), ends)[1:], moved or repeat([])))


class _Survey(Hook):
    """What the journal does not say. It is gathered in a run of its own, which is not timed."""

    def __init__(self) -> None:
        self.shapes: dict[int, tuple[tuple[Shape, ...], tuple[Shape, ...]]] = {}
        #: The weights that one call of each dispatch has at hand.
        self.weight_bytes: Counter[int] = Counter()

    def after(self, dispatch: Dispatch) -> None:
        self.shapes[dispatch.number] = dispatch.shapes("reads"), dispatch.shapes("writes")
        weights = filter(dispatch.slots.is_weight, dispatch.description["reads"])
        self.weight_bytes[dispatch.number] = sum(map(dispatch.nbytes, weights))


def _dispatches(
    descriptions: list[DispatchInfo], runs: list[Run], survey: _Survey, limits: Roofline, target: Target | None
) -> tuple[DispatchProfile, ...]:
    entries = np.concatenate([run.entries for run in runs])

    def per_run(values: Array | None) -> list[float]:
        totals = np.bincount(entries[:, Entry.DISPATCH], values, len(descriptions))
        return list(map(float, totals / len(runs)))

    durations = np.maximum(entries[:, Entry.END] - entries[:, Entry.START], 0) * NANOSECOND
    idle = per_run(np.maximum(durations - entries[:, Entry.BUSY :].mean(axis=1) * NANOSECOND, 0))
    calls, seconds = per_run(None), per_run(durations)
    flops, moved, tasks = (per_run(entries[:, column]) for column in (Entry.FLOPS, Entry.BYTES, Entry.TASKS))
    moved_in_call = [total / (count or 1) for total, count in zip(moved, calls, strict=True)]
    weights = [min(survey.weight_bytes[number], most) for number, most in enumerate(moved_in_call)]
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
            reads=survey.shapes.get(number, ((), ()))[0],
            writes=survey.shapes.get(number, ((), ()))[1],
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


def _speedup(description: DispatchInfo, target: Target | None) -> int:
    """How many products of bytes one instruction makes for each that it could make of floats."""
    if target and "int8" in split_kind(description["kind"])[0]:
        return 4 if target.integer_dot else 2
    return 1


def _timeline(run: Run) -> tuple[Event, ...]:
    """A dispatch that a device had no work for has no time."""
    rows, origin = [row for row in run.entries.tolist() if row[Entry.START]], origin_of(run.entries, run.moved)
    return tuple(
        Event(
            row[Entry.DISPATCH],
            (row[Entry.START] - origin) * NANOSECOND,
            (row[Entry.END] - row[Entry.START]) * NANOSECOND,
            tuple(busy * NANOSECOND for busy in row[Entry.BUSY :]),
        )
        for row in rows
    )
