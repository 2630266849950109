"""`torch.compile` with Tensorkiln beside Inductor: the time of a call, and of compiling with empty caches.

Each contender has a process of its own, since Dynamo shares what it learns of sizes between back ends.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import TOLERANCE
from benchmarks.workloads.modules import MODULE_TITLES, MODULES
from benchmarks.workloads.sources import FOLDER
from tensorkiln.diagnostics.benchmark import relative_error, time_interleaved
from tensorkiln.runtime.system import usable_cores
from tensorkiln.settings import CACHE_FOLDER_VARIABLE

RIVAL = "inductor"
WEIGHTS = ("live", "frozen")
KEPT = FOLDER / RIVAL
LEGEND = (
    "The median time of a call. A ratio is Inductor's time over Tensorkiln's, so above 1 Tensorkiln is faster.\n"
    "Compiling is all that follows Dynamo's and AOTAutograd's tracing, with empty caches;\n"
    "a trivial function is compiled beforehand."
)


class Clock:
    """Sums the seconds that pass, and those that this process and its compilers spend on a core."""

    def __init__(self) -> None:
        self.wall = self.cpu = 0.0

    def timed(self, function):
        def run(*positional, **named):
            self._note(-1)
            try:
                return function(*positional, **named)
            finally:
                self._note(1)

        return run

    def _note(self, sign: int) -> None:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.cpu += sign * sum(sum(process.cpu_times()[:4]) for process in processes if process.is_running())
        self.wall += sign * time.perf_counter()


def serve(pipe: Connection, name: str, engine: str, weights: str, options: Options, cache: Path) -> None:
    """Compile the workload and report on that, then run it each time that the pipe asks."""
    os.environ.update({"TORCHINDUCTOR_CACHE_DIR": str(cache), CACHE_FOLDER_VARIABLE: str(cache)})
    import torch
    from torch._functorch import aot_autograd
    from torch._inductor import config

    from tensorkiln.torch.compiled_region import FrozenRegion

    config.freezing = engine == RIVAL and weights == "frozen"
    # Spares each process Inductor's trial compilation for every instruction set.
    config.cpp.vec_isa_ok = True
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    settings = {"freeze": weights == "frozen", "target": options.target} if engine == OURS else None
    compile = partial(torch.compile, backend=engine, options=settings)
    compile(lambda x: x.sin() + 1)(torch.ones(8))
    modules, call = MODULES[name]()
    expected = call()
    for module in modules:
        module.forward = compile(module.forward)

    clock = Clock()
    aot_autograd.aot_stage2_compile = clock.timed(aot_autograd.aot_stage2_compile)
    # Frozen weights are compiled when a call first shows them.
    FrozenRegion._take_snapshot = clock.timed(FrozenRegion._take_snapshot)
    call()
    # A second call may still meet new sizes.
    actual = call()
    pipe.send(
        {"compile_seconds": clock.wall, "compile_cpu_seconds": clock.cpu, "error": relative_error(actual, expected)}
    )
    while pipe.recv():
        call()
        pipe.send(None)


@contextmanager
def contender(name: str, engine: str, weights: str, options: Options, cache: Path) -> Iterator[tuple[dict, object]]:
    """What compiling showed, and a function that makes one call."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(
        target=serve, args=(theirs, name, engine, weights, options, cache)
    )
    process.start()
    theirs.close()
    try:
        yield ours.recv(), lambda: (ours.send(True), ours.recv())
        ours.send(False)
        process.join()
    finally:
        process.kill()


def measure(name: str, weights: str, options: Options, *, keeps_cache: bool) -> Result:
    result = Result(f"{name}-{weights}", f"{MODULE_TITLES[name]}; {weights} weights")
    calls, kept = {}, KEPT / result.workload
    record = kept / "cold.json"
    if not (keeps_cache and record.exists()):
        shutil.rmtree(kept, ignore_errors=True)
    with tempfile.TemporaryDirectory() as empty, ExitStack() as stack:
        for engine, cache in (RIVAL, kept), (OURS, Path(empty)):
            result.figures[engine], calls[engine] = stack.enter_context(
                contender(name, engine, weights, options, cache)
            )
            if not record.exists():
                record.write_text(json.dumps(result.figures[RIVAL]))
        timings = time_interleaved(calls, options.seconds)
    ours, rival = result.figures[OURS], result.figures[RIVAL]
    rival.update(json.loads(record.read_text()), median_seconds=timings[RIVAL].median)
    ours.update(median_seconds=timings[OURS].median)
    if ours["error"] > TOLERANCE:
        result.fail(OURS, f"its result differs from eager's by {ours['error']:.1e} in relative norm.")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inductor", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=list(MODULES), help=f"default: {' '.join(MODULES)}")
    add("--weights", choices=WEIGHTS, help="default: both")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for both (default: %(default)s)")
    add("--target", help="the target that Tensorkiln compiles for (default: this machine)")
    add("--seconds", type=float, default=10, metavar="S", help="for each race (default: %(default)s)")
    add("--keep", action="store_true", help="reuse Inductor's cache, and its compile time, from an earlier run")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in MODULES]:
        parser.error(f"there is no workload '{unknown[0]}'. Choose from: {', '.join(MODULES)}.")
    multiprocessing.set_forkserver_preload(["torch._inductor.compile_fx", "transformers.modeling_utils"])
    options, results = Options((OURS, "torch"), arguments.threads, arguments.target, arguments.seconds), []
    for name in arguments.workloads:
        for weights in [arguments.weights] if arguments.weights else WEIGHTS:
            print(f"Measuring {name}, with {weights} weights", file=sys.stderr)
            results.append(measure(name, weights, options, keeps_cache=arguments.keep))
    setting = {"machine": arguments.record, "threads": options.threads, "target": options.target}
    return report.finish("inductor", LEGEND, results, peers=["torch"], **setting)


if __name__ == "__main__":
    sys.exit(main())
