"""Writes the artifact that pins how a file for OpenCL is run: `python -m tests.runtime.opencl.freezing`.

It is never written again. It has weights, a fault, a size that is read back and a copy, and holds source only.
"""

from pathlib import Path

import numpy as np

from tensorkiln import pipeline, targets
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tests.artifacts.models import sawtooth
from tests.frontends.onnx.spelling import parse

FOLDER = Path(__file__).parents[2] / "artifacts" / "frozen"


def model():
    graph = """(float[n, 8] x, int64[m] ids, int64 turns) => (float[m, 8] y, float[?, m, 8] all) {
        rows = Gather(x, ids)
        y, all = Loop(turns, on, rows) <body = b(int64 i, bool c, float[] s) => (bool more, float[] t, float[] e) {
            more = Identity(c)  t = Mul(s, gains)  e = Identity(s)
        }>
    }"""
    return parse(graph, gains=sawtooth(8) + 2, on=np.array(True))


if __name__ == "__main__":
    modest = targets.Gpu(targets.named("x86-64"), "other", 256, local_bytes=16 << 10, max_items=64, has_fp64=False)
    artifact = MappedArtifact.in_memory(pipeline.build(Source.of(model()), CompileOptions([modest.target("opencl")])))
    artifact.save(FOLDER / f"opencl-{FORMAT_VERSION}.kiln")
