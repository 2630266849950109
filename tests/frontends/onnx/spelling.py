"""Short ways to write an ONNX model, run it, and ask ONNX Runtime for a second opinion."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser

import tensorkiln as kiln


def parse(graph, opset=21, functions="", **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    name = "model" if graph.lstrip().startswith("(") else ""
    model = parser.parse_model(f"{header} {name} {graph} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def one_node(op_type, inputs, *, outputs=1, opset=21, domain="", dynamic=(), constant=(), **attributes):
    """The model and its feeds. An input may be None; `dynamic` has the first input's axes of any size."""
    names = ["" if array is None else f"x{place}" for place, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    weights = [numpy_helper.from_array(arrays.pop(names[place]), names[place]) for place in constant]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [None if name == "x0" and axis in dynamic else size for axis, size in enumerate(array.shape)],
        )
        for name, array in arrays.items()
    ]
    results = [f"y{place}" for place in range(outputs)]
    node = helper.make_node(op_type, names, results, "node", domain=domain, **attributes)
    graph = helper.make_graph([node], "model", declared, map(helper.make_empty_tensor_value_info, results), weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def build(model, **options):
    return kiln.compile(model, cache=False, **options)


def session_for(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def peer(model, feeds):
    return session_for(model).run(None, feeds)


def assert_agrees(model, *feeds):
    compiled = build(model)
    for feed in feeds:
        for ours, theirs in zip(compiled.run(feed).values(), peer(model, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def floats(values):
    return np.array(values, np.float32)
