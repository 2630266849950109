"""The time of one call in int8: Tensorkiln's two modes beside its peers' quantisers, alternating in one process."""

from collections.abc import Callable
from functools import cache, partial

from benchmarks import engines
from benchmarks.contenders import Contender, Subject, contenders, pytorch_conformer
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload, calibration
from tensorkiln.diagnostics.benchmark import time_interleaved, worst_error

DEFAULT_WORKLOADS = (WORKLOADS["resnet50"], WORKLOADS["minilm-128"], WORKLOADS["conformer"])
LEGEND = (
    "The median time of a call. A ratio above 1 means that the row is faster.\n"
    "The error is the distance from ONNX Runtime's fp32 outputs, in relative norm."
)


def subject_of(workload: Workload) -> Subject:
    from tensorkiln.frontends.onnx.file.source import open_model

    kinds = [node.op_type for node in open_model(workload.path())[0].graph.node]
    samples = cache(partial(calibration.samples_for, workload))
    return Subject(workload.name, workload.path(), samples, is_transformer=kinds.count("Softmax") > 1)


def measure(workload: Workload, options: Options) -> Result:
    result, subject, feeds = Result(workload.name, workload.description), subject_of(workload), workload.feeds()
    field = list(contenders(options, subject.is_transformer))
    if workload.name == "conformer" and options.peers:
        field.append(Contender("PyTorch", "dynamic quantiser", lambda _: pytorch_conformer(options.threads, feeds)))
    calls = entrants(field, lambda contender: partial(contender.open(subject), feeds), result)
    timings = time_interleaved({contender.title: call for contender, call in calls.items()}, options.seconds)
    expected = engines.reference_outputs(subject.path, feeds)
    for contender, call in calls.items():
        median = timings[contender.title].median
        result.figures[contender.title] = {"median_seconds": median, "error": worst_error(call(), expected)}
    return result


def entrants(
    field: list[Contender], prepare: Callable[[Contender], Callable[[], object]], result: Result
) -> dict[Contender, Callable[[], object]]:
    """Those that run. A peer that cannot is noted."""
    calls = {}
    for contender in field:
        try:
            call = prepare(contender)
            call()
        except Exception as error:  # The peers' exceptions share no narrower base.
            if contender.engine == OURS:
                raise
            result.notes.append(f"{contender.title}: {' '.join(str(error).split())[:300]}")
        else:
            calls[contender] = call
    return calls
