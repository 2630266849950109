"""Time single operators beside ONNX Runtime, and print a Markdown table with the slowest forms first."""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

import tensorkiln as kiln
from benchmarks import report, tables
from benchmarks.engines import OURS, REFERENCE, TITLES, Options, load
from benchmarks.operators import arithmetic, movement, networks, special
from benchmarks.operators.form import Form
from tensorkiln.diagnostics.benchmark import burst, let_threads_sleep, worst_error

FORMS = (*arithmetic.FORMS, *movement.FORMS, *networks.FORMS, *special.FORMS)
LEGEND = "The median time of a call. A slowdown is Tensorkiln's time over ONNX Runtime's; the mean is geometric."

_ROUNDS = 3
_WORST_RECORDED = 5


class Timing(NamedTuple):
    name: str
    ours: float
    theirs: float

    @property
    def slowdown(self) -> float:
        return self.ours / self.theirs

    @property
    def row(self) -> tables.Row:
        times = {TITLES[OURS]: tables.duration(self.ours), TITLES[REFERENCE]: tables.duration(self.theirs)}
        return {"Slowdown": f"{self.slowdown:.2f}×"} | times | {"Form": self.name}


def race(calls: Mapping[str, Callable[[], object]], options: Options) -> dict[str, float]:
    """Each engine's median time, over alternating bursts."""
    durations: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(_ROUNDS):
        for engine, call in calls.items():
            if options.threads > 1:
                let_threads_sleep()
            durations[engine] += burst(call, options.seconds / _ROUNDS / len(calls))
    return {engine: statistics.median(each) for engine, each in durations.items()}


def measure(form: Form, options: Options, file: Path, result: report.Result) -> Timing:
    model, feeds = form.build()
    onnx.save(model, file)
    calls = {engine: partial(load(engine, file, feeds, options), feeds) for engine in options.engines}
    medians = race(calls, options)
    error = worst_error(calls[OURS](), calls[REFERENCE]())
    if error > form.tolerance:
        result.fail(OURS, f"{form.name} differs from ONNX Runtime by {error:.2g} in relative norm.")
    return Timing(form.name, medians[OURS], medians[REFERENCE])


def summarize(timings: list[Timing]) -> dict[str, object]:
    """The timings come slowest first."""
    return {
        "forms": len(timings),
        "mean_slowdown": statistics.geometric_mean(timing.slowdown for timing in timings),
        "slow_forms": sum(timing.slowdown > tables.SLOW_FORM for timing in timings),
        "worst": {timing.name: timing.slowdown for timing in timings[:_WORST_RECORDED]},
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="whole names of forms, or regular expressions to find in them (default: all)")
    add("--list", action="store_true", help="only print the names. In a shape, '?' marks a dynamic size")
    add("--threads", type=int, default=2, metavar="N", help="for both engines (default: %(default)s)")
    add("--target", help="the target that Tensorkiln compiles for (default: this machine)")
    add("--seconds", type=float, default=0.05, metavar="S", help="for each form (default: %(default)s)")
    add("--top", type=int, metavar="N", help="print only the slowest N")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    arguments.forms = [form for form in FORMS if any(_matches(each, form.name) for each in arguments.patterns or [""])]
    if not arguments.forms:
        parser.error("no form matches. --list prints them all.")
    if arguments.record and arguments.patterns:
        parser.error("--record takes a run of all the forms.")
    return arguments


def _matches(pattern: str, name: str) -> bool:
    try:
        return pattern == name or bool(re.search(pattern, name))
    except re.error:
        return False


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        print(*(form.name for form in arguments.forms), sep="\n")
        return 0
    options = Options((OURS, REFERENCE), arguments.threads, arguments.target, arguments.seconds)
    result, timings = report.Result("operators", "Single operators"), []
    with tempfile.TemporaryDirectory() as folder:
        for number, form in enumerate(arguments.forms):
            try:
                timings.append(measure(form, options, Path(folder, f"{number}.onnx"), result))
            except kiln.Error as error:
                result.fail(OURS, f"{form.name} could not be measured: {error}")
    if timings:
        timings.sort(key=lambda timing: -timing.slowdown)
        result.figures[OURS] = summarize(timings)
        print(tables.markdown([timing.row for timing in timings[: arguments.top]]), end="\n\n")
    setting = {"machine": arguments.record, "threads": options.threads, "target": options.target}
    return report.finish("operators", LEGEND, [result], peers=options.peers, **setting)


if __name__ == "__main__":
    sys.exit(main())
