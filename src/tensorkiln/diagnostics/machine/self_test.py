"""A program that compiles a small network, runs it on every core, and holds the result against float64."""

import sys

import numpy as np
import onnx.parser

from tensorkiln import targets
from tensorkiln.diagnostics.comparing.comparison import compare
from tensorkiln.diagnostics.comparing.report import Report
from tensorkiln.diagnostics.debug_build import DebugBuild
from tensorkiln.diagnostics.machine.checkup import CANNOT_LINK
from tensorkiln.errors import ArtifactError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions

_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
self_test (float[n, 8, 32, 32] x, float[16, 8, 3, 3] w, float[32, 24] v) => (float[n, 16, 32, 24] y) {
    features = Conv <pads = [1, 1, 1, 1]> (x, w)
    active = Tanh(features)
    scores = MatMul(active, v)
    y = Softmax(scores)
}
"""
_SHAPES = {"x": (4, 8, 32, 32), "w": (16, 8, 3, 3), "v": (32, 24)}


def try_network(target: targets.Target, device: str = "cpu") -> Report:
    generator = np.random.default_rng(0)
    feeds = {name: generator.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    specimen = DebugBuild(Source.of(onnx.parser.parse_model(_NETWORK)), CompileOptions([target]), device=device)
    return compare(specimen, feeds, threads=None, tolerance=None, bisects=False)


def main() -> None:
    try:
        report = try_network(targets.host())
    except ArtifactError as error:
        sys.stderr.write(f"{error}\n")
        sys.exit(CANNOT_LINK)
    if report.first_divergence:
        sys.exit(report.first_divergence.message)
    sys.stdout.write(f"compiled and ran a small network, to within {report.outputs['y']:.0e} of float64\n")


if __name__ == "__main__":
    main()
