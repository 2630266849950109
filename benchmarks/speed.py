"""The time of one call, with the engines alternating in one process."""

import math
from collections.abc import Mapping
from functools import partial

from benchmarks import engines
from benchmarks.agreement import standard_for
from benchmarks.engines import AS_INSTALLED, OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.workloads.workload import Loader
from tensorkiln.diagnostics.benchmark import time_interleaved
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = tuple(WORKLOADS.values())
LEGEND = (
    "The median time of a call. A ratio is the faster peer's time over Tensorkiln's, so above 1 Tensorkiln is faster.\n"
    "The error is Tensorkiln's distance from ONNX Runtime's outputs, in relative norm.\n"
    "For a quantised file it is the distance from the float model's, and ONNX Runtime's own follows in brackets."
)


def measure(workload: Workload, options: Options, rounded: Mapping[str, Loader] | None = None) -> Result:
    """The `rounded` contenders run too. Their errors are reported, and fail only if they are not finite."""
    result = Result(workload.name, workload.description)
    feeds = workload.feeds()
    standard = standard_for(workload, feeds)
    calls = {}
    for engine in options.engines:
        if engine == AS_INSTALLED and "openvino" not in calls:
            continue
        try:
            call = workload.prepare(partial(engines.load, engine, options=options), feeds)
            call()
            calls[engine] = call
        except Error as error:
            result.fail(engine, str(error))
    if not calls:
        return result

    calls |= {name: workload.prepare(load, feeds) for name, load in (rounded or {}).items()}
    timings = time_interleaved(calls, options.seconds)
    for engine, timing in timings.items():
        # Checked last, so that an engine which goes wrong with use is caught too.
        outputs = calls[engine]()
        error = result.check(engine, standard, outputs) if engine in options.engines else standard.error(outputs)
        if engine not in options.engines and not math.isfinite(error):
            result.fail(OURS, f"{engine} changes the shape of an output, or gives a NaN.")
        result.figures[engine] = {
            "median_seconds": timing.median,
            "p10_seconds": timing.percentile(10),
            "p90_seconds": timing.percentile(90),
            "calls": len(timing.calls),
            "bursts": timing.bursts,
            "error": error,
        }
    return result
