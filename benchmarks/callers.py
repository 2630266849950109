"""Two threads that call models at once, against the same calls by one thread and then the other."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Feeds
from tensorkiln.runtime.system import usable_cores

PAIRS = (
    *("silero-vad+silero-vad", "ocr-classifier+ocr-classifier", "minilm-16+minilm-16", "resnet50+resnet50"),
    *("minilm-128+resnet50", "ocr-classifier+minilm-128", "silero-vad+resnet50"),
)
LEGEND = (
    "Each caller repeats its call for about the same time. The ratio is the time in turn over the time at once.\n"
    "The last outputs of each batch are checked, bit for bit, against those of a lone call."
)
#: How long one caller's calls take alone.
BATCH_SECONDS = 0.1

#: Makes a batch of calls. Gives whether the last one's outputs were right.
Caller = Callable[[], bool]


@cache
def caller_of(name: str, threads: int) -> Caller:
    model, feeds = kiln.compile(WORKLOADS[name].path(), threads=threads), WORKLOADS[name].feeds()
    expected: Feeds = model.run(feeds)
    calls, deadline = 0, time.perf_counter() + BATCH_SECONDS
    while time.perf_counter() < deadline:
        model.run(feeds)
        calls += 1

    def call() -> bool:
        for _ in range(calls):
            outputs = model.run(feeds)
        return all(np.array_equal(outputs[key], value, equal_nan=True) for key, value in expected.items())

    return call


def measure(pair: str, threads: int, seconds: float) -> Result:
    names = pair.split("+")
    callers = [caller_of(name, threads) for name in names]
    result = Result(pair, " and ".join(names))
    with ThreadPoolExecutor(len(callers)) as executor:
        ways = {
            "In turn": lambda: [executor.submit(caller).result() for caller in callers],
            "At once": lambda: [future.result() for future in [executor.submit(caller) for caller in callers]],
        }
        times: dict[str, list[float]] = {way: [] for way in ways}
        deadline = time.perf_counter() + seconds
        while result.ok and (time.perf_counter() < deadline or not times["At once"]):
            for way, run in ways.items():
                start, are_right = time.perf_counter(), run()
                times[way].append(time.perf_counter() - start)
                if not all(are_right):
                    result.fail(OURS, f"{way.lower()}, its outputs differ from those of a lone call.")
    result.figures = {way: {"median_seconds": statistics.median(each)} for way, each in times.items()}
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.callers", description=__doc__)
    add = parser.add_argument
    add("pairs", nargs="*", default=PAIRS, metavar="WORKLOAD+WORKLOAD", help=f"default: {' '.join(PAIRS)}")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for every model (default: %(default)s)")
    add("--seconds", type=float, default=5, metavar="S", help="for each pair (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := {name for pair in arguments.pairs for name in pair.split("+")} - WORKLOADS.keys():
        parser.error(f"there is no workload '{unknown.pop()}'")
    results = [measure(pair, arguments.threads, arguments.seconds) for pair in arguments.pairs]
    return report.finish("callers", LEGEND, results, peers=(), machine=arguments.record, threads=arguments.threads)


if __name__ == "__main__":
    sys.exit(main())
