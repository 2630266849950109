"""Small graphs, compiled for each target that this machine runs and held against the float64 reference."""

import numpy as np

from tensorkiln import pipeline, targets
from tensorkiln.api.model import Model
from tensorkiln.api.specialize import Specializer
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.graph import Graph, Interpreter, Network, Signature, Tensor, TensorType, building
from tensorkiln.host.program import Launch
from tensorkiln.options import RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.schedule import new_context
from tensorkiln.sizes import Symbol
from tests.native_targets import native

TARGETS = native("x86-64", "avx2", "avx512", "aarch64")


def random(*shape, dtype=np.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return (values if np.dtype(dtype).kind not in "iub" else np.round(3 * values) * (values > -0.5)).astype(dtype)


def network_of(function, *types):
    """Each type is a shape, or a dtype and a shape. A string is a dynamic size, which every input has for itself."""
    signatures = []
    for number, given in enumerate(types):
        dtype, labels = given if given and isinstance(given[0], DType) else (FLOAT32, given)
        shape = tuple(Symbol(label).size if isinstance(label, str) else label for label in labels)
        signatures.append(Signature(f"x{number}", TensorType(dtype, shape), tuple(labels)))
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in signatures)
    with building(graph, ("node",)):
        results = function(*graph.inputs)
    graph.outputs = [results] if isinstance(results, Tensor) else list(results)
    outputs = [
        Signature(f"y{number}", y.type, tuple(size if isinstance(size, int) else "?" for size in y.shape))
        for number, y in enumerate(graph.outputs)
    ]
    return Network(graph, signatures, outputs)


class Compiled:
    def __init__(self, function, *types, target=None, threads=None):
        self.reference = network_of(function, *types)
        target = target or targets.host()
        compilation = pipeline.Compilation()
        network = compilation.optimize(network_of(function, *types))
        self.program = compilation.schedule(network, new_context(target))
        self.artifact = MappedArtifact.in_memory(compilation.emit(network, {target: self.program}))
        self.model = Model(Specializer(self.artifact, RuntimeConfig("opencl" if target.gpu else "cpu", threads)))

    @property
    def kinds(self):
        return [step.kind for step in self.program.steps if isinstance(step, Launch)]

    def check(self, *arrays, tolerance=1e-5, **sizes):
        """Run on these arrays, or on random ones of these sizes."""
        if not arrays:
            arrays = [
                random(*(sizes.get(label, label) for label in x.labels), dtype=x.type.dtype.numpy, seed=seed)
                for seed, x in enumerate(self.reference.inputs)
            ]
        feeds = {x.name: array for x, array in zip(self.reference.inputs, arrays, strict=True)}
        expected = Interpreter(in_fp64=True).run_network(self.reference, feeds)
        results = self.model.run(feeds)
        for name, wanted in expected.items():
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            assert results[name].shape == wanted.shape
            np.testing.assert_allclose(results[name].astype(float), wanted, rtol=0, atol=tolerance * scale)
        return list(results.values())
