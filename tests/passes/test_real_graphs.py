"""What real exports come out as. `tests/large` checks their results."""

from collections import Counter

import pytest

from benchmarks.workloads import WORKLOADS
from tensorkiln import passes
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Rewriter, verify

COUNTS = {
    "minilm-16": {"attention": 6, "matmul": 24, "normalize": 13, "gelu": 6, "gather": 2},
    "resnet50": {"conv": 53, "multiply": 0},
    "vit": {"attention": 12, "normalize": 25, "gelu": 12, "gather": 0},
    "distilgpt2": {"attention": 6, "matmul": 25, "gelu_tanh": 6},
    "whisper-decoder": {"attention": 8, "matmul": 25, "gather": 1},
    "wav2vec2": {"attention": 12, "normalize": 27, "gelu": 20},
    "ocr-recognizer": {"attention": 2, "normalize": 5, "silu": 7},
    "piper": {"normalize": 36, "gelu": 24, "readsize": 7},
    "keras-efficientnet": {"silu": 49, "transpose": 1, "pad": 0},
}


@pytest.mark.large
@pytest.mark.parametrize("name", COUNTS)
def test_operators_that_are_left(name):
    graph = read(WORKLOADS[name].path()).network.graph
    passes.optimize(graph, Rewriter())
    verify(graph)
    counts = Counter(node.operator.name for node in graph.nodes if not any(x.is_constant for x in node.outputs))
    assert {operator: counts[operator] for operator in COUNTS[name]} == COUNTS[name]
