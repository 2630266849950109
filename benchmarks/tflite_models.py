"""TFLite files beside LiteRT with XNNPACK, and beside Tensorkiln on the same network from ONNX."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tensorkiln as kiln
from benchmarks import report
from benchmarks.agreement import Standard
from benchmarks.engines import OURS
from benchmarks.report import Result
from benchmarks.workloads import TOLERANCE, Feeds, material
from benchmarks.workloads.tflite_files import FORMS, PUBLISHED, converted, published, samples
from tensorkiln.diagnostics.benchmark import time_interleaved

LITERT, FROM_ONNX = "litert", f"{OURS}-onnx"
LEGEND = (
    "The median time of a call. The ratio is LiteRT's time over Tensorkiln's.\n"
    "The error is the distance from LiteRT's outputs, in relative norm.\n"
    "For a quantised file it is the distance from the float file's, and LiteRT's own follows in brackets."
)
#: Once one rounding tips, later ones differ too. Two right engines are so only about as far from the float model.
_MAX_EXTRA_NOISE = 1.2
_TITLES = {"fp32": "fp32", "fp16": "fp16 weights", "dynamic": "dynamic-range int8", "int8": "full int8"}


class Case(NamedTuple):
    title: str
    path: Callable[[], Path]
    #: For a quantised file, the float one.
    original: Callable[[], Path] | None = None
    in_onnx: Callable[[], Path] | None = None

    def input(self, model: kiln.Model, batch: int) -> np.ndarray:
        """A file with a fixed batch keeps its own."""
        (port,) = model.inputs
        first, *rest = port.shape
        batch = first if isinstance(first, int) else batch
        return material.photographs(batch, *rest[:2]) / 255 if "input" in port.name else samples(port.name, batch)

    def standard(self, x: np.ndarray) -> Standard:
        theirs = litert(self.path(), x, 1)()
        if not self.original:
            return Standard("LiteRT's", theirs, TOLERANCE)
        exact = Standard("the float file's", litert(self.original(), x, 1)(), 0)
        return Standard(exact.source, exact.outputs, _MAX_EXTRA_NOISE * exact.error(theirs))


CASES = {
    f"{network}-{form}": Case(
        f"{title}, {_TITLES[form]}",
        partial(converted, network, form),
        partial(converted, network, "fp32") if form in ("dynamic", "int8") else None,
        partial(converted, network, "onnx") if form == "fp32" else None,
    )
    for network, (title, *forms) in FORMS.items()
    for form in forms
} | {name: Case(f"MediaPipe's {name.replace('-', ' ')}", partial(published, name)) for name in PUBLISHED}


def by_position(results: Any) -> Feeds:
    return {str(position): x for position, x in enumerate(results)}


def litert(path: Path, x: np.ndarray, threads: int) -> Callable[[], Feeds]:
    interpreter = Interpreter(str(path), num_threads=threads)
    (source,), results = (
        [port["index"] for port in ports]
        for ports in (interpreter.get_input_details(), interpreter.get_output_details())
    )
    interpreter.resize_tensor_input(source, x.shape)
    interpreter.allocate_tensors()

    def call() -> Feeds:
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return by_position(map(interpreter.get_tensor, results))

    return call


def measure(name: str, threads: int, seconds: float) -> Result:
    case, result = CASES[name], Result(name, CASES[name].title)
    model = kiln.compile(case.path(), threads=threads)
    feeds = {model.inputs[0].name: (x := case.input(model, 1))}
    calls = {OURS: partial(model.run, feeds), LITERT: litert(case.path(), x, threads)}
    if case.in_onnx:
        calls[FROM_ONNX] = partial(kiln.compile(case.in_onnx(), threads=threads), x)
    for engine, timing in time_interleaved(calls, seconds).items():
        result.figures[engine] = {"median_seconds": timing.median, "calls": len(timing.calls), "bursts": timing.bursts}
    # The noise of one sample's roundings varies too much to judge by.
    standard = case.standard(x := case.input(model, 6 if case.original else 1))
    ours = by_position(model.run({model.inputs[0].name: x}).values())
    result.figures[OURS]["error"] = result.check(OURS, standard, ours)
    if case.original:
        result.figures[LITERT]["error"] = standard.limit / _MAX_EXTRA_NOISE
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tflite_models", description=__doc__)
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: %(default)s")
    names, arguments = report.parse_cases(parser, CASES, seconds=5)
    results = [measure(name, arguments.threads, arguments.seconds) for name in names]
    return report.finish(
        "tflite_models", LEGEND, results, peers=["ai-edge-litert"], machine=arguments.record, threads=arguments.threads
    )


if __name__ == "__main__":
    sys.exit(main())
