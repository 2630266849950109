"""The time of one call, with the engines alternating in one process."""

from functools import partial

from benchmarks import engines
from benchmarks.agreement import standard_for
from benchmarks.engines import AS_INSTALLED, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.diagnostics.benchmark import time_interleaved
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = tuple(WORKLOADS.values())
LEGEND = (
    "The median time of a call. A ratio is the faster peer's time over Tensorkiln's, so above 1 Tensorkiln is faster.\n"
    "The error is Tensorkiln's distance from ONNX Runtime's outputs, in relative norm.\n"
    "For a quantised file it is the distance from the float model's, and ONNX Runtime's own follows in brackets."
)


def measure(workload: Workload, options: Options) -> Result:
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

    timings = time_interleaved(calls, options.seconds)
    for engine, timing in timings.items():
        # Checked last, so that an engine which goes wrong with use is caught too.
        error = result.check(engine, standard, calls[engine]())
        result.figures[engine] = {
            "median_seconds": timing.median,
            "p10_seconds": timing.percentile(10),
            "p90_seconds": timing.percentile(90),
            "calls": len(timing.calls),
            "bursts": timing.bursts,
            "error": error,
        }
    return result
