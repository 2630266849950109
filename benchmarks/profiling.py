"""What profiling costs, and whether a profile's parts add up."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import tensorkiln as kiln
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.diagnostics.profiling.profiler import with_timing_log
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.hooks import TimingLog

DEFAULT_WORKLOADS = (WORKLOADS["minilm-16"], WORKLOADS["minilm-128"])
LEGEND = "Plain and profiled calls alternate. The noise is the median difference between two plain calls."


def measure(workload: Workload, options: Options) -> Result:
    model = kiln.compile(workload.path(), threads=options.threads, target=options.target)
    feeds, timing_log = workload.feeds(), TimingLog()
    overhead = model.profile(feeds, seconds=options.seconds / 5).overhead
    with with_timing_log(model.specializer.executable, timing_log) as profiled:
        calls = [partial(each.run, feeds) for each in (model, profiled, model)]
        plain, watched, again = _alternate(calls, options.seconds * 4 / 5)
    entries = timing_log.entries()
    in_dispatches = (entries[:, TimingRecord.END] - entries[:, TimingRecord.START]).reshape(len(watched), -1).sum(
        axis=1
    ) * 1e-9

    figures = {
        "plain_seconds": float(np.median(plain)),
        "slowdown": float(np.median(watched / plain)) - 1,
        "noise": float(np.median(again / plain)) - 1,
        "dispatches_over_wall": float(np.median(in_dispatches / plain)),
        "host_overhead": overhead,
        "pairs": len(plain),
    }
    return Result(workload.name, workload.description, {OURS: figures})


def _alternate(calls: list[Callable[[], object]], seconds: float) -> np.ndarray:
    """A row of times for each call. Their order is shuffled in each round."""
    generator, rounds = np.random.default_rng(0), []
    deadline = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < deadline:
        rounds.append(times := [0.0] * len(calls))
        for place in generator.permutation(len(calls)):
            start = time.perf_counter()
            calls[place]()
            times[place] = time.perf_counter() - start
    return np.array(rounds).T
