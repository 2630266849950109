"""Why a dynamically quantised model differs between a CPU and a device by its own noise: a last bit tips a rounding."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.large


def test_given_the_same_quantised_activations_a_device_agrees_with_the_cpu_in_every_layer():
    workload = WORKLOADS["minilm-int8"]
    model, feeds = onnx.load(workload.path()), workload.feeds()
    graph = model.graph
    quantizers = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    watched = (name for node in quantizers for name in (node.input[0], *node.output))
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, watched))
    on_cpu = kiln.compile(model).run(feeds)

    # Each product now reads the CPU's codes, so that no difference is passed on.
    given = {name: f"given {name}" for node in quantizers for name in node.output}
    for node in graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    for name, new in given.items():
        array = feeds[new] = on_cpu[name]
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(new, dtype, array.shape))
    on_device = kiln.compile(model, device="opencl").run(feeds)

    for name in (graph.output[0].name, *(node.input[0] for node in quantizers)):
        assert np.linalg.norm(on_device[name] - on_cpu[name]) < 2e-6 * np.linalg.norm(on_cpu[name]), name
    for node in quantizers:
        codes, scale, _ = node.output
        steps = on_cpu[node.input[0]].astype(np.float64) / on_cpu[scale]
        np.testing.assert_allclose(steps[on_device[codes] != on_cpu[codes]] % 1, 0.5, atol=1e-3)
