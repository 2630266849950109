"""Measure Tensorkiln beside ONNX Runtime and OpenVINO, and print a Markdown table."""

import argparse
import sys

from benchmarks import int8, memory, overhead, precisions, profiling, quantizers, recognition, report, speed, startup
from benchmarks.engines import TITLES, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, UnavailableError
from tensorkiln.errors import Error
from tensorkiln.runtime.system import usable_cores

BENCHMARKS = {
    "speed": speed,
    "startup": startup,
    "memory": memory,
    "overhead": overhead,
    "profiling": profiling,
    "precisions": precisions,
    "int8": int8,
    "quantizers": quantizers,
    "recognition": recognition,
}


def parse_arguments() -> argparse.Namespace:
    benchmarks = (f"  {name:20}{module.__doc__}" for name, module in BENCHMARKS.items())
    workloads = (f"  {name:20}{workload.description}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *benchmarks, "", "workloads:", *workloads]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("benchmark", choices=BENCHMARKS)
    add("workloads", nargs="*", default=[], help="default: all for speed; MiniLM and ResNet-50 for startup and memory")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for every engine (default: %(default)s)")
    add("--engines", nargs="+", default=list(TITLES), metavar="NAME", help=f"default: {' '.join(TITLES)}")
    add("--target", help="the target that Tensorkiln compiles for (default: this machine)")
    add("--seconds", type=float, default=20, metavar="S", help="for each workload (default: 20; try 6 for a quick run)")
    report.add_record_option(parser)
    arguments = parser.parse_intermixed_args()

    arguments.engines = tuple(dict.fromkeys(",".join(arguments.engines).split(",")))
    for kind, names, known in (("workload", arguments.workloads, WORKLOADS), ("engine", arguments.engines, TITLES)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"there is no {kind} '{unknown[0]}'. Choose from: {', '.join(known)}.")
    if arguments.threads < 1:
        parser.error(f"--threads must be at least 1, not {arguments.threads}.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    benchmark = BENCHMARKS[arguments.benchmark]
    options = Options(arguments.engines, arguments.threads, arguments.target, arguments.seconds)
    results = []
    for workload in [WORKLOADS[name] for name in arguments.workloads] or benchmark.DEFAULT_WORKLOADS:
        print(f"Measuring {workload.name}: {workload.description}", file=sys.stderr)
        try:
            results.append(benchmark.measure(workload, options))
        except (UnavailableError, Error) as error:
            results.append(Result(workload.name, workload.description, notes=[str(error)], ok=False))
        except ModuleNotFoundError as error:
            remedy = f"{error}: pip install -e '.[bench]'"
            results.append(Result(workload.name, workload.description, notes=[remedy], ok=False))
    peers = options.peers + ["nncf"] * (benchmark in (quantizers, recognition))
    setting = {"peers": peers, "machine": arguments.record, "threads": options.threads, "target": options.target}
    return report.finish(arguments.benchmark, benchmark.LEGEND, results, **setting)


if __name__ == "__main__":
    sys.exit(main())
