"""Race this checkout against another, such as a `git worktree` of the last release: calls, warm starts and training.

Each side runs in processes of its own, which alternate in short bursts. Where a process's pages happen to lie moves
its time by a few percent, so several pairs of processes are raced, and the figure is the median of all rounds' ratios.
"""

import argparse
import compileall
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import overhead, startup
from benchmarks.tables import duration, head, line
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.workloads.sources import PROJECT

CALLS = WORKLOADS | {workload.name: workload for workload in overhead.DEFAULT_WORKLOADS}
STARTS = {f"{how}:{each.name}": each for each in startup.DEFAULT_WORKLOADS for how in ("cached", "loaded")}
TRAINING = [f"{how}:{job}" for job in ("mnist", "resnet18") for how in ("train_step", "torch.compile")]
MAX_SLOWDOWN = 1.03
PAIRS, MIN_ROUNDS = 4, 4
#: Lets the rival's threads go to sleep.
PAUSE_SECONDS = 0.02


class Side:
    """One checkout, with a compile cache of its own."""

    def __init__(self, checkout: Path, scratch: Path) -> None:
        self.checkout, self.scratch = checkout.resolve(), scratch
        compileall.compile_dir(checkout / "src", quiet=2)

    @contextmanager
    def process(self, **request: object) -> Iterator[subprocess.Popen]:
        """It is ready to be asked for bursts."""
        file = self.scratch / "request"
        file.write_bytes(pickle.dumps(request | {"artifact": self.scratch / "model.kiln"}))
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (self.checkout / "src", self.checkout))),
            "TENSORKILN_CACHE_DIR": str(self.scratch / "cache"),
        }
        command = [sys.executable, "-P", Path(__file__).with_name("regression_probe.py"), file]
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
            if not it.stdout.readline():
                sys.exit(f"{self.checkout} failed.")
            yield it


def burst(process: subprocess.Popen) -> float:
    time.sleep(PAUSE_SECONDS)
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def race_calls(sides: list[Side], seconds: float, **request: object) -> Iterator[tuple[float, float]]:
    for pair in range(PAIRS):
        with ExitStack() as stack:
            order = sides[:: (-1) ** pair]
            processes = {side: stack.enter_context(side.process(**request)) for side in order}
            rounds, deadline = 0, time.perf_counter() + seconds / PAIRS
            while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
                times = {side: burst(processes[side]) for side in sides[:: (-1) ** rounds]}
                yield times[sides[0]], times[sides[1]]
                rounds += 1


def race_starts(sides: list[Side], seconds: float, how: str, workload: Workload) -> Iterator[tuple[float, float]]:
    model, feeds = workload.path(), workload.feeds()

    def start(side: Side, how: str) -> float:
        began = time.perf_counter()
        with side.process(how=how, model=model, feeds=feeds):
            return time.perf_counter() - began

    for side in sides:
        start(side, "saved")
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < PAIRS * MIN_ROUNDS or time.perf_counter() < deadline:
        times = {side: start(side, how) for side in sides[:: (-1) ** rounds]}
        yield times[sides[0]], times[sides[1]]
        rounds += 1


def measure(name: str, checkouts: list[Path], seconds: float) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        sides = [Side(checkout, Path(scratch)) for checkout, scratch in zip(checkouts, (first, second), strict=True)]
        how, _, job = name.rpartition(":")
        if name in STARTS:
            return list(race_starts(sides, seconds, how, STARTS[name]))
        if name in TRAINING:
            return list(race_calls(sides, seconds, how=how, job=job))
        return list(race_calls(sides, seconds, how="cached", model=CALLS[name].path(), feeds=CALLS[name].feeds()))


def main() -> int:
    known = [*CALLS, *STARTS, *TRAINING]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("other", type=Path, help="the top folder of the other checkout")
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(known)}")
    parser.add_argument("--seconds", type=float, default=12, metavar="S", help="for each (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"there is no workload '{unknown.pop()}'")
    if not (arguments.other / "src" / "tensorkiln").is_dir():
        parser.error(f"'{arguments.other}' is not a checkout of Tensorkiln")

    print(head("Workload", "This", "The other", "This over the other", "Its quartiles", "Rounds"))
    slower = []
    for name in arguments.workloads or known:
        rounds = measure(name, [PROJECT, arguments.other], arguments.seconds)
        low, ratio, high = statistics.quantiles(this / other for this, other in rounds)
        times = (duration(statistics.median(side)) for side in zip(*rounds, strict=True))
        print(line(name, *times, f"{ratio:.3f}", f"{low:.2f} to {high:.2f}", str(len(rounds))), flush=True)
        slower += [name] * (ratio > MAX_SLOWDOWN)
    print(f"\nMore than {MAX_SLOWDOWN - 1:.0%} slower: {', '.join(slower) or 'none'}.")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
