"""The installed onnx package's own cases for its operators.

python -m tests.onnx.node_suite [--interpreter] [--verbose] [PATTERN...]
"""

import argparse
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tensorkiln import UnsupportedError
from tensorkiln.errors import NeedsValues


@cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def run_compiled(model, inputs):
    from tensorkiln import onnx_backend

    return onnx_backend.prepare(model, cache=False).run(inputs)


def run_interpreted(model, inputs):
    from tensorkiln import graph
    from tensorkiln.frontends.onnx import read

    feeds = {declared.name: value for declared, value in zip(model.graph.input, inputs, strict=False)}
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
    fixed = {}
    while True:
        try:
            network = read(model, example_shapes=shapes, fixed_values=fixed).network
            break
        except NeedsValues as needs:
            fixed |= {name: feeds[name] for name in needs.names}
    graph.verify(network.graph)
    outputs = graph.Interpreter().run_network(network, feeds)
    return [outputs[declared.name] for declared in network.outputs]


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def check(case, run):
    for inputs, expected in case.data_sets:
        outputs = run(case.model, [as_value(value) for value in inputs])
        Runner.assert_similar_outputs([as_value(value) for value in expected], outputs, case.rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for the cases' names")
    parser.add_argument("--interpreter", action="store_true", help="use the NumPy references, and compile nothing")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    counts, start = Counter(), time.process_time()
    for name, case in cases().items():
        if not any(re.search(pattern, name) for pattern in options.patterns):
            continue
        try:
            check(case, run_interpreted if options.interpreter else run_compiled)
            counts["passed"] += 1
        except Exception as error:
            verdict = {UnsupportedError: "refused", AssertionError: "wrong"}.get(type(error), "crashed")
            counts[verdict] += 1
            print(f"{verdict:8}{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            if options.verbose:
                traceback.print_exc()
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in counts.items()), f"in {time.process_time() - start:.0f} s"
    )
    return 1 if counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
