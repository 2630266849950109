"""The installed onnx package's own cases for its operators.

python -m tests.frontends.onnx.node_suite [--interpreter] [--device DEVICE] [--form FORM] [--verbose] [PATTERN...]
"""

import argparse
import copy
import gc
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tensorkiln import UnsupportedError
from tensorkiln.errors import NeedsValues
from tensorkiln.options import CompileOptions


@cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def run_compiled(model, inputs, device="CPU"):
    from tensorkiln import onnx_backend

    return onnx_backend.prepare(model, device, cache=False).run(inputs)


def run_interpreted(model, inputs):
    from tensorkiln import graph
    from tensorkiln.frontends.onnx.reader import read

    if any(not declared.type.HasField("tensor_type") for declared in (*model.graph.input, *model.graph.output)):
        raise UnsupportedError("only a compiled model takes and gives sequences and optionals")
    feeds = {declared.name: value for declared, value in zip(model.graph.input, inputs, strict=False)}
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
    fixed = {}
    while True:
        try:
            network = read(model, CompileOptions(example_shapes=shapes, fixed_values=fixed)).network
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


def as_published(model, inputs):
    return model, inputs


def with_dynamic_sizes(model, inputs):
    """Every size of every float input becomes dynamic. The others are mostly shapes and axes."""
    model = copy.deepcopy(model)
    for declared, value in zip(model.graph.input, inputs, strict=True):
        if isinstance(value, np.ndarray) and "float" in value.dtype.name and value.ndim > 1:
            for dimension in declared.type.tensor_type.shape.dim:
                dimension.Clear()
    return model, inputs


def with_constants(model, inputs):
    """Every input but the first becomes an initialiser, as weights, shapes and axes are in real files."""
    if not all(isinstance(value, np.ndarray) for value in inputs):
        return model, inputs
    model = copy.deepcopy(model)
    for declared, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    return model, inputs[:1]


FORMS = {"published": as_published, "dynamic": with_dynamic_sizes, "constant": with_constants}


def check(case, run, form=as_published):
    for inputs, expected in case.data_sets:
        outputs = run(*form(case.model, [as_value(value) for value in inputs]))
        for wanted, output in zip(map(as_value, expected), outputs, strict=True):
            # ONNX's runner cannot compare a sequence that holds a scalar, so a sequence is given to it as the outputs.
            pair = (wanted, output) if isinstance(wanted, list) and isinstance(output, list) else ([wanted], [output])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for the cases' names")
    parser.add_argument("--interpreter", action="store_true", help="use the NumPy references, and compile nothing")
    parser.add_argument("--device", default="cpu", help="cpu, opencl or opencl:N")
    parser.add_argument("--form", choices=FORMS, default="published", help="how each model is changed first")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    run = run_interpreted if options.interpreter else partial(run_compiled, device=options.device)
    counts, start = Counter(), time.process_time()
    for name, case in cases().items():
        if not any(re.search(pattern, name) for pattern in options.patterns):
            continue
        gc.freeze()  # Each compilation ends with a collection, which would otherwise walk all the cases.
        try:
            check(case, run, FORMS[options.form])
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
