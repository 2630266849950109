"""What a call costs when there is next to nothing to compute."""

from pathlib import Path

import numpy as np

from benchmarks.speed import LEGEND, measure
from benchmarks.workloads import Feeds, Workload
from benchmarks.workloads.sources import cached

__all__ = ["DEFAULT_WORKLOADS", "LEGEND", "measure"]

ONE_NODE = """
    <ir_version: 8, opset_import: ["": 17]>
    one_node (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }
"""


def path() -> Path:
    import onnx

    return cached("one-node.onnx", lambda file: onnx.save(onnx.parser.parse_model(ONE_NODE), file))


def feeds() -> Feeds:
    return {"x": np.array([[-2, -1, 1, 2]], np.float32)}


DEFAULT_WORKLOADS = (Workload("one-node", "Relu on four numbers", path, feeds, samples=lambda: [feeds()]),)
