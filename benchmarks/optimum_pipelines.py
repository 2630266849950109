"""optimum's pipelines and sentence-transformers, on ONNX Runtime and under `python -m tensorkiln.ort`."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.engines import OURS, REFERENCE
from benchmarks.report import Result
from benchmarks.workloads import TOLERANCE
from benchmarks.workloads.material import SENTENCES, recordings
from benchmarks.workloads.sources import UnavailableError, cached, call
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.runtime.system import usable_cores

LEGEND = (
    "A whole call of the pipeline, with its tokenising and generation loop in Python. The engines take turns, each\n"
    "in a process of its own. Texts and labels must be equal, and numbers agree to 1e-4."
)
REQUIREMENTS = ("optimum-onnx==0.1.0", "sentence-transformers==5.7.0")
PROGRAM = Path(__file__).with_name("optimum_program.py")
#: How long an engine's turn lasts, and the pause in which its threads then stop spinning.
TURN_SECONDS, PAUSE_SECONDS = 0.25, 0.1


@dataclass(frozen=True)
class Pipeline:
    title: str
    task: str
    repository: str
    inputs: Callable[[], list[Any]]
    #: For each call, and for the export.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    export_keywords: Mapping[str, Any] = field(default_factory=dict)


_GREEDY = {"num_beams": 1, "do_sample": False}
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_T5 = ("translation_en_to_de", "google-t5/t5-small", lambda: [SENTENCES[2]])
PIPELINES = {
    "classification": Pipeline(
        "DistilBERT's sentiment of 7 sentences", "text-classification", _SENTIMENT, lambda: [*SENTENCES]
    ),
    "embedding": Pipeline(
        "MiniLM's embeddings of 7 sentences",
        "embedding",
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda: [*SENTENCES],
    ),
    "t5": Pipeline("T5-small translates a sentence, with 4 beams", *_T5),
    "t5-merged": Pipeline("T5-small with a merged decoder, greedily", *_T5, _GREEDY, {"use_merged": True}),
    "whisper": Pipeline(
        "Whisper tiny transcribes 7 s, greedily",
        "automatic-speech-recognition",
        "openai/whisper-tiny",
        lambda: recordings(1, 7).tolist(),
        {"generate_kwargs": _GREEDY | {"language": "en"}},
    ),
    "gpt2": Pipeline(
        "DistilGPT-2 writes 32 tokens",
        "text-generation",
        "distilbert/distilgpt2",
        lambda: [SENTENCES[0]],
        _GREEDY | {"max_new_tokens": 32},
    ),
}


def optimum_python() -> Path:
    """optimum needs an older transformers. Its environment holds that, and sees the rest of ours, PyTorch included."""

    def interpreter(folder: Path) -> Path:
        return folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"

    def create(folder: Path) -> None:
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "parent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        call(interpreter(folder), "-m", "pip", "install", "--no-compile", *REQUIREMENTS)

    digest = hashlib.sha256(repr((sys.prefix, REQUIREMENTS)).encode()).hexdigest()
    return interpreter(cached(f"optimum-{digest[:8]}", create))


#: Calls a function of the program, by its name.
Ask = Callable[..., Any]


@contextmanager
def program(engine: str) -> Iterator[Ask]:
    command = [optimum_python(), "-P", *(("-m", "tensorkiln.ort") if engine == OURS else ()), PROGRAM]
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "USE_TF": "0", "USE_FLAX": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, env=variables, stderr=log, **pipes) as process:

        def ask(name: str, *arguments: Any) -> Any:
            print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                log.seek(0)
                raise UnavailableError(f"the program failed on {engine}:\n{log.read()[-3000:]}")
            return json.loads(reply)

        yield ask


def exported(name: str, ask: Ask) -> Path:
    each = PIPELINES[name]
    return cached(
        f"optimum-{name}", lambda to: ask("export", each.task, each.repository, str(to), each.export_keywords)
    )


def load(name: str, folder: Path, ask: Ask, threads: int) -> float:
    each = PIPELINES[name]
    return ask("load", each.task, each.repository, str(folder), each.inputs(), each.keywords, threads)


def difference(actual: Any, expected: Any) -> float:
    """The largest relative error among the numbers of two results. It is infinite if anything else differs."""
    if isinstance(expected, dict):
        return max(difference(actual[key], value) for key, value in expected.items())
    if np.asarray(expected).dtype.kind == "f":
        return relative_error(actual, expected)
    if isinstance(expected, list):
        return max(difference(*pair) for pair in zip(actual, expected, strict=True))
    return 0 if actual == expected else np.inf


def measure(name: str, programs: Mapping[str, Ask], threads: int, seconds: float) -> Result:
    result, folder = Result(name, PIPELINES[name].title), exported(name, programs[OURS])
    times: dict[str, list[float]] = {engine: [] for engine in programs}
    for ask in programs.values():
        load(name, folder, ask, threads)
    answers = {engine: ask("call", 0)[1] for engine, ask in programs.items()}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or not times[OURS]:
        for engine, ask in programs.items():
            time.sleep(PAUSE_SECONDS)
            durations, answers[engine] = ask("call", TURN_SECONDS)
            times[engine] += durations
    result.figures = {engine: {"median_seconds": statistics.median(each)} for engine, each in times.items()}
    result.figures[OURS]["error"] = error = difference(answers[OURS], answers[REFERENCE])
    if not error <= TOLERANCE:
        result.fail(OURS, f"it gives {str(answers[OURS])[:200]}, and not {str(answers[REFERENCE])[:200]}.")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimum_pipelines", description=__doc__)
    add = parser.add_argument
    add("pipelines", nargs="*", default=list(PIPELINES), metavar="PIPELINE", help=f"default: {' '.join(PIPELINES)}")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for both engines (default: %(default)s)")
    add("--seconds", type=float, default=10, metavar="S", help="for each pipeline (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.pipelines) - PIPELINES.keys():
        parser.error(f"there is no pipeline '{unknown.pop()}'")
    with program(OURS) as ours, program(REFERENCE) as theirs:
        programs = {OURS: ours, REFERENCE: theirs}
        results = [measure(name, programs, arguments.threads, arguments.seconds) for name in arguments.pipelines]
    setting = {"peers": [REFERENCE], "machine": arguments.record, "threads": arguments.threads}
    return report.finish("optimum_pipelines", LEGEND, results, **setting)


if __name__ == "__main__":
    sys.exit(main())
