"""The real-time factor of examples/speech in int8, with each engine behind the same features, search and rescoring."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

import tensorkiln as kiln
from benchmarks import quantizers
from benchmarks.contenders import Contender, Subject, contenders
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Feeds, UnavailableError, Workload, conformer
from benchmarks.workloads.material import SAMPLE_RATE, speech
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import time_interleaved

DEFAULT_WORKLOADS = (WORKLOADS["conformer"],)
LEGEND = (
    "The median time to transcribe 5 s of speech, over that length. A ratio above 1 means that the row is faster.\n"
    "The weights are seeded, so the text means nothing. Its error is counted against the text in fp32."
)

_SECONDS = 5
_CALIBRATION_STARTS = (8, 11, 14, 17)


def measure(workload: Workload, options: Options) -> Result:
    from examples.speech.scoring import count_errors
    from examples.speech.wenet import Decoding, WenetRecognizer

    if workload not in DEFAULT_WORKLOADS:
        raise UnavailableError("this benchmark is for the workload 'conformer'.")
    folder, result = conformer.folder(), Result(workload.name, "The speech example with a U2++ Conformer")
    exact = WenetRecognizer.open(folder, Decoding(), partial(kiln.compile, threads=options.threads))

    @cache
    def recorded() -> dict[str, list[Feeds]]:
        calls = defaultdict(list)

        def recording(part: str, feeds: Feeds) -> peers.Arrays:
            calls[part].append(feeds)
            return exact.networks[part](feeds)

        recorder = replace(exact, networks={part: partial(recording, part) for part in exact.networks})
        for start in _CALIBRATION_STARTS:
            recorder.transcribe(speech()[start * SAMPLE_RATE :][: 3 * SAMPLE_RATE])
        return calls

    subjects = {"encoder": quantizers.subject_of(workload)}
    for part in ("ctc", "decoder"):
        subjects[part] = Subject(f"conformer-{part}", folder / f"{part}.onnx", lambda part=part: recorded()[part], True)

    def prepare(contender: Contender) -> Callable[[], str]:
        networks = {part: contender.open(subject) for part, subject in subjects.items()}
        if contender.engine == "openvino":
            networks["encoder"] = partial(_copied, networks["encoder"])
        return partial(replace(exact, networks=networks).transcribe, speech()[: _SECONDS * SAMPLE_RATE])

    calls = quantizers.entrants(list(contenders(options, is_transformer=True)), prepare, result)
    timings = time_interleaved(
        {contender.title: call for contender, call in calls.items()}, options.seconds, min_rounds=4
    )
    medians = {contender: timings[contender.title].median for contender in calls}
    texts = {contender: call() for contender, call in calls.items()}
    reference = next(text for contender, text in texts.items() if contender.engine == OURS)
    for contender, text in texts.items():
        factor, (errors, tokens) = medians[contender] / _SECONDS, count_errors([reference], [text])
        result.figures[contender.title] = {"real_time_factor": factor, "errors": errors, "tokens": tokens}
    return result


def _copied(run: peers.Runner, feeds: Feeds) -> peers.Arrays:
    """OpenVINO writes over its outputs in the next call, which reads them as its caches."""
    return {name: np.array(value) for name, value in run(feeds).items()}
