"""How compile time grows with a graph: each form at one size and at four times that, with no cache.

The time is by the clock, so it includes the processes that generate code. Outputs are held against ONNX Runtime's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS, reference_outputs
from benchmarks.graph_forms import FORMS, feeds_for, transformer
from tensorkiln.diagnostics.benchmark import worst_error

GROWTH = 4
MAX_ERROR = 1e-3


def measure(form: Callable[[int], onnx.ModelProto], rounds: int, folder: Path) -> report.Result:
    result = report.Result(form.__name__, form.__doc__)
    for title, count in ("small", FORMS[form]), ("large", GROWTH * FORMS[form]):
        onnx.save(source := form(count), path := folder / f"{form.__name__}-{count}.onnx")
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            model = kiln.compile(path, cache=False)
            times.append(time.perf_counter() - start)
        feeds = feeds_for(source)
        error = worst_error(model.run(feeds), reference_outputs(path, feeds))
        result.figures[title] = {"count": count, "median_seconds": statistics.median(times), "error": error}
        if not error <= MAX_ERROR:
            result.fail(OURS, f"the error is {error:.0e} with a count of {count}")
    return result


def main() -> int:
    names = {form.__name__: form for form in FORMS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3, help="(default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.forms) - names.keys():
        parser.error(f"there is no form {', '.join(sorted(unknown))}")

    # The first compile in a process imports the compiler, and starts the workers.
    kiln.compile(transformer(8), cache=False)
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(names[name], arguments.rounds, Path(folder)) for name in arguments.forms or names]
    return report.finish("compile_time", __doc__.strip(), results, peers=[], machine=arguments.record)


if __name__ == "__main__":
    sys.exit(main())
