"""The memory that a fresh process holds once it has run a model."""

from benchmarks.agreement import standard_for
from benchmarks.engines import Options
from benchmarks.processes import ARTIFACT, Launcher, Start, launcher, starts
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Feeds, Workload
from tensorkiln.errors import Error

DEFAULT_WORKLOADS = (WORKLOADS["minilm-128"], WORKLOADS["resnet50"])
LEGEND = "The resident memory of a whole process, Python included. With an empty cache, Tensorkiln compiled in it."
# A sweep takes about this long for each engine, so a quicker run leaves it out.
SWEEP_SECONDS = 10


def measure(workload: Workload, options: Options) -> Result:
    result = Result(workload.name, workload.description)
    model, feeds = workload.path(), workload.feeds()
    standard = standard_for(workload, feeds)
    sweep = workload.sweep() if options.seconds >= SWEEP_SECONDS else []
    with launcher(model, options) as processes:
        for start in starts(options):
            try:
                outcome = processes.run(start, [feeds])
                swept = _sweep(processes, start, sweep) if sweep and start in (ARTIFACT, Start(start.engine)) else {}
            except Error as error:
                result.fail(start.engine, str(error))
                continue
            error = result.check(start.engine, standard, outcome.outputs)
            private = outcome.resident_bytes - outcome.file_bytes
            figures = {"resident_bytes": outcome.resident_bytes, "private_bytes": private, **swept}
            result.figures[start.title] = figures | {"error": error}
    return result


def _sweep(processes: Launcher, start: Start, sweep: list[Feeds]) -> dict[str, int]:
    """Both processes hold all the inputs, so they differ only in what the engine kept."""
    every = range(len(sweep))
    largest = max(every, key=lambda index: sum(array.nbytes for array in sweep[index].values()))
    # The sweep ends on the largest too, so that both hold outputs of one size.
    return {
        "after_sweep_bytes": processes.run(start, sweep, [*every, largest]).resident_bytes,
        "after_largest_bytes": processes.run(start, sweep, [largest]).resident_bytes,
    }
