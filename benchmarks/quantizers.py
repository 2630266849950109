"""The time of one call in int8: Tensorkiln's two modes beside its peers' quantisers, taking turns in one process."""

from collections.abc import Callable, Mapping
from functools import cache, partial

from benchmarks import engines
from benchmarks.contenders import Contender, Subject, contenders, pytorch_conformer
from benchmarks.engines import OURS, Options
from benchmarks.report import Result, duration
from benchmarks.workloads import WORKLOADS, Workload, calibration
from tensorkiln.diagnostics.benchmark import race, worst_error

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
    result, subject, feeds = Result(workload.name), subject_of(workload), workload.feeds()
    field = list(contenders(options, subject.is_transformer))
    if workload.name == "conformer" and options.peers:
        field.append(Contender("PyTorch", "dynamic quantiser", lambda _: pytorch_conformer(options.threads, feeds)))
    calls = entrants(field, lambda contender: partial(contender.open(subject), feeds), result)
    timings = race({contender.title: call for contender, call in calls.items()}, options.seconds)
    expected = engines.reference_outputs(subject.path, feeds)
    medians = {contender: timings[contender.title].median for contender in calls}
    for contender, call in calls.items():
        median, error = medians[contender], worst_error(call(), expected)
        result.figures[contender.title] = {"median_seconds": median, "error": error}
        row = {"Engine": contender.title, "Time": duration(median), "Error": f"{error:.3f}"}
        result.rows.append(row | ratios(contender, medians))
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


def ratios(contender: Contender, seconds: Mapping[Contender, float]) -> dict[str, str]:
    """The first of `seconds` is Tensorkiln in fp32."""
    if contender.engine != OURS:
        return {}
    rivals = {"Against fp32": next(iter(seconds.values()))}
    if peers := [time for other, time in seconds.items() if other.engine != OURS]:
        rivals["Against the fastest peer"] = min(peers)
    return {heading: f"{time / seconds[contender]:.2f}×" for heading, time in rivals.items()}
