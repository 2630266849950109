"""The time from the start of a process to its first result."""

import statistics
import time

from benchmarks.agreement import standard_for
from benchmarks.engines import Options
from benchmarks.processes import ARTIFACT, WARM_CACHE, Outcome, Start, launcher, starts
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = (WORKLOADS["minilm-128"], WORKLOADS["resnet50"])
LEGEND = "The median time from the start of a process to its first result, with the files in the page cache."
MIN_ROUNDS = 3


def measure(workload: Workload, options: Options) -> Result:
    result = Result(workload.name, workload.description)
    model, feeds = workload.path(), workload.feeds()
    standard = standard_for(workload, feeds)
    outcomes: dict[Start, list[Outcome]] = {start: [] for start in starts(options)}
    with launcher(model, options) as processes:
        rounds = 0
        deadline = time.perf_counter() + options.seconds
        while outcomes and (rounds < MIN_ROUNDS or time.perf_counter() < deadline):
            for start in list(outcomes):
                try:
                    outcomes[start].append(processes.run(start, [feeds]))
                except Error as error:
                    result.fail(start.engine, str(error))
                    del outcomes[start]
            rounds += 1

    for start, runs in outcomes.items():
        error = result.check(start.engine, standard, *(run.outputs for run in runs))
        median = statistics.median(run.seconds for run in runs)
        result.figures[start.title] = {"median_seconds": median, "runs": len(runs), "error": error}
        if start in (WARM_CACHE, ARTIFACT) and (imported := {module for run in runs for module in run.imported}):
            result.notes.append(f"{start.title}: imported {', '.join(sorted(imported))}")
    return result
