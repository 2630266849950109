"""Benchmarks of GEMM and convolution against the roofline, on the sizes of dlprimitives' `dlprim_flops`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tensorkiln import targets
from tensorkiln.diagnostics.replay import DebugBuild
from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.frontend import OnnxFrontend
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tensorkiln.runtime.opencl.tensors import upload
from tensorkiln.runtime.runner import Runner
from tensorkiln.targets import Target

#: M, N and K.
MATMULS = (
    *((side, side, side) for side in (512, 1024, 1025, 2048, 2049)),
    *((64, 2048, 64), (2048, 64, 2048), (2048, 2048, 64), (2048, 64, 64), (64, 2048, 2048), (64, 64, 2048)),
)
#: Whether each operand comes transposed. The right one of "weights" is a constant, and so is packed beforehand.
LAYOUTS = ("weights", "NN", "NT", "TN", "TT")


class ConvCase(NamedTuple):
    network: str
    kernel: int
    pad: int
    stride: int
    groups: int
    inputs: int
    outputs: int
    side: int


CONVS = (
    ConvCase("effnet", 3, 1, 1, 480, 480, 480, 14),
    ConvCase("alexnet", 11, 2, 4, 1, 3, 64, 224),
    ConvCase("alexnet", 5, 2, 1, 2, 96, 192, 27),
    ConvCase("alexnet", 5, 2, 1, 1, 64, 192, 27),
    ConvCase("alexnet", 3, 1, 1, 1, 384, 256, 13),
    ConvCase("resnet", 7, 3, 2, 1, 3, 64, 224),
    ConvCase("resnet", 1, 0, 1, 1, 64, 256, 56),
    ConvCase("resnet", 1, 0, 1, 1, 64, 64, 56),
    ConvCase("resnet", 3, 1, 1, 1, 64, 64, 56),
    ConvCase("resnet", 1, 0, 2, 1, 1024, 2048, 14),
    ConvCase("resnet", 1, 0, 1, 1, 1024, 256, 14),
    ConvCase("resnet", 3, 1, 1, 1, 256, 256, 14),
    ConvCase("vgg", 3, 1, 1, 1, 3, 64, 224),
)
_MIN_CALLS, _SECONDS = 3, 0.1


@dataclass(frozen=True)
class Speed:
    operation: str
    case: str
    layout: str
    #: A conv's operations are counted as if it were direct, so Winograd's method can pass the peak.
    flops_per_second: float
    bytes_per_second: float


def measure_products(
    threads: int, batch: int, progress: Callable[[str], None], target: Target | None = None, device: str = "cpu"
) -> Iterator[Speed]:
    options = CompileOptions([target or targets.host()])

    def runner_of(model: ModelProto) -> Runner:
        return DebugBuild(Source(OnnxFrontend(model)), options, device=device).runner(threads)

    for m, n, k in MATMULS:
        progress(case := f"{m} x {n} x {k}")
        for layout in LAYOUTS:
            flags = {"transA": int(layout[0] == "T"), "transB": int(layout[1] == "T")}
            shapes = [(k, m) if flags["transA"] else (m, k), (n, k) if flags["transB"] else (k, n)]
            yield Speed("matmul", case, layout, *_rates("Gemm", flags, shapes, layout, k, runner_of))
    for conv in CONVS:
        grouping = f" in {conv.groups} groups" if conv.groups > 1 else ""
        window = f"{conv.kernel}x{conv.kernel}/{conv.stride}"
        progress(case := f"{conv.network} {window}, {conv.inputs} to {conv.outputs}{grouping}, side {conv.side}")
        filters = (conv.outputs, conv.inputs // conv.groups, conv.kernel, conv.kernel)
        attributes = {"pads": [conv.pad] * 4, "strides": [conv.stride] * 2, "group": conv.groups}
        shapes_given = [(batch, conv.inputs, conv.side, conv.side), filters]
        rates = _rates("Conv", attributes, shapes_given, "weights", math.prod(filters[1:]), runner_of)
        yield Speed("conv", case, "weights", *rates)


def _rates(
    operator: str,
    attributes: Mapping[str, Any],
    shapes: Sequence[Sequence[int]],
    layout: str,
    depth: int,
    runner_of: Callable[[ModelProto], Runner],
) -> tuple[float, float]:
    """Operations and bytes a second, in the best of a few calls."""
    generator = np.random.default_rng(0)
    arrays = {name: generator.random(shape, np.float32) for name, shape in zip("ab", shapes, strict=True)}
    moved = sum(array.nbytes for array in arrays.values())
    weights = [numpy_helper.from_array(arrays.pop("b"), "b")] if layout == "weights" else []
    graph = helper.make_graph(
        [helper.make_node(operator, ["a", "b"], ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in arrays.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    runner = runner_of(model)
    inputs = list(arrays.values())
    result, seconds = (
        _best_on_device(runner, inputs) if isinstance(runner, DeviceRunner) else _best_call(runner, inputs)
    )
    return 2 * depth * math.prod(result.shape) / seconds, (moved + result.nbytes) / seconds


def _best_call(runner: Runner, inputs: Sequence[Array]) -> tuple[Array, float]:
    """Each call writes into the same memory, so that none is timed fetching new pages."""
    (result,) = runner.run(inputs)
    durations: list[float] = []
    while len(durations) < _MIN_CALLS or sum(durations) < _SECONDS:
        start = time.perf_counter()
        runner.run(inputs, lambda *_: result)
        durations.append(time.perf_counter() - start)
    return result, min(durations)


def _best_on_device(runner: DeviceRunner, inputs: Sequence[Array]) -> tuple[Any, float]:
    """The data is on the device, and calls are queued in bursts, which hides the wait for the last."""
    tensors = [upload(runner.device, array) for array in inputs]
    (result,) = runner.run(tensors, keep=True)
    runner.device.wait()
    durations: list[float] = []
    calls, deadline = 1, time.perf_counter() + _SECONDS
    while len(durations) < _MIN_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(calls):
            runner.run(tensors, keep=True)
        runner.device.wait()
        durations.append((time.perf_counter() - start) / calls)
        calls = max(int(_SECONDS / 10 / min(durations)), 1)
    return result, min(durations)
