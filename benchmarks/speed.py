"""The time of one call, with the engines taking turns in one process."""

from functools import partial

from benchmarks import engines
from benchmarks.agreement import standard_for
from benchmarks.engines import OURS, REFERENCE, TITLES, Options
from benchmarks.report import Result, duration
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.diagnostics.benchmark import race
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = tuple(WORKLOADS.values())
LEGEND = (
    "The median time of a call. A ratio is the peer's time over Tensorkiln's, so above 1 Tensorkiln is faster.\n"
    "The error is Tensorkiln's distance from ONNX Runtime's outputs, in relative norm.\n"
    "For a quantised file it is the distance from the float model's, and ONNX Runtime's own follows in brackets."
)


def measure(workload: Workload, options: Options) -> Result:
    result = Result(workload.name)
    model, feeds = workload.path(), workload.feeds()
    standard = standard_for(workload, feeds)
    calls = {}
    for engine in options.engines:
        try:
            call = partial(engines.load(engine, model, feeds, options), feeds)
            call()
            calls[engine] = call
        except Error as error:
            result.fail(engine, str(error))
    if not calls:
        return result

    timings = race(calls, options.seconds)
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

    row = {
        TITLES[engine]: duration(timings[engine].median) if engine in timings else "failed"
        for engine in options.engines
    }
    if OURS in timings:
        ours = result.figures[OURS]
        ratios = {peer: timings[peer].median / timings[OURS].median for peer in options.peers if peer in timings}
        if ratios:
            ours["against_fastest_peer"] = min(ratios.values())
            row["Against the fastest peer"] = f"{min(ratios.values()):.2f}×"
        if REFERENCE in ratios:
            ours["against_onnxruntime"] = ratios[REFERENCE]
            row["Against ONNX Runtime"] = f"{ratios[REFERENCE]:.2f}×"
        row["Error"] = f"{ours['error']:.0e}"
        if workload.is_quantized and REFERENCE in timings:
            row["Error"] = f"{ours['error']:.3f} ({result.figures[REFERENCE]['error']:.3f})"
    result.rows.append(row)
    return result
