"""The time of one call with precision="int8" and without, alternating in one process."""

from functools import partial

import tensorkiln as kiln
from benchmarks.engines import Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.diagnostics.benchmark import time_interleaved, worst_error

DEFAULT_WORKLOADS = tuple(workload for workload in WORKLOADS.values() if not workload.is_quantized)
LEGEND = (
    "The median time of a call in Tensorkiln. A speed-up above 1 means that int8 is faster.\n"
    "The error is the distance of int8's outputs from fp32's, in relative norm."
)


def measure(workload: Workload, options: Options) -> Result:
    compile = partial(kiln.compile, workload.path(), threads=options.threads, target=options.target)
    feeds = workload.feeds()
    calls = {"fp32": partial(compile().run, feeds), "int8": partial(compile(precision="int8").run, feeds)}
    error = worst_error(calls["int8"](), calls["fp32"]())
    medians = {name: timing.median for name, timing in time_interleaved(calls, options.seconds).items()}
    figures = {name: {"median_seconds": median} for name, median in medians.items()}
    figures["int8"]["error"] = error
    return Result(workload.name, workload.description, figures)
