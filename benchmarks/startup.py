"""The time from the start of a process to its first result."""

import statistics
import time

from benchmarks.agreement import standard_for
from benchmarks.engines import OURS, Options
from benchmarks.processes import Outcome, Start, launcher, starts
from benchmarks.report import Result, duration
from benchmarks.workloads import WORKLOADS, Workload
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = (WORKLOADS["minilm-128"], WORKLOADS["resnet50"])
LEGEND = (
    "The median time from the start of a process to its first result, with the files in the page cache.\n"
    "A ratio is Tensorkiln's time over the peer's, so below 1 Tensorkiln is sooner."
)
FEWEST_ROUNDS = 3


def measure(workload: Workload, options: Options) -> Result:
    result = Result(workload.name)
    model, feeds = workload.path(), workload.feeds()
    standard = standard_for(workload, feeds)
    outcomes: dict[Start, list[Outcome]] = {start: [] for start in starts(options)}
    with launcher(model, options) as processes:
        rounds = 0
        deadline = time.perf_counter() + options.seconds
        while outcomes and (rounds < FEWEST_ROUNDS or time.perf_counter() < deadline):
            for start in list(outcomes):
                try:
                    outcomes[start].append(processes.run(start, [feeds]))
                except Error as error:
                    result.fail(start.engine, str(error))
                    del outcomes[start]
            rounds += 1

    medians = {start: statistics.median(run.seconds for run in runs) for start, runs in outcomes.items()}
    for start, runs in outcomes.items():
        error = result.check(start.engine, standard, *(run.outputs for run in runs))
        imported = sorted({module for run in runs for module in run.imported})
        result.figures[start.key] = {
            "median_seconds": medians[start],
            "runs": len(runs),
            "imported": imported,
            "error": error,
        }
        row = {"Engine": start.title, "First result": duration(medians[start])}
        if start.engine == OURS:
            row |= {
                f"Over {peer.title}": f"{medians[start] / medians[peer]:.2f}×"
                for peer in medians
                if peer.engine != OURS
            }
            row["Imports of onnx, ml_dtypes, the compiler"] = ", ".join(imported) or "none"
        result.rows.append(row)
    return result
