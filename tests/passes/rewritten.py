"""Small graphs, optimised and held against themselves."""

import numpy as np

from tensorkiln import ops, passes
from tensorkiln.graph import Interpreter, Rewriter, verify
from tests.library.networks import network_of, random


def weights(*shape, seed=0):
    return ops.constant(random(*shape, seed=seed))


class Rewritten:
    """Making one checks that the results are the same, with each dynamic size at 5 unless `sizes` says otherwise."""

    def __init__(self, function, *types, arrays=None, **sizes):
        self.reference, self.network = network_of(function, *types), network_of(function, *types)
        self.rewriter, self.graph = Rewriter(), self.network.graph
        passes.optimize(self.graph, self.rewriter)
        verify(self.graph)
        self.results = self.check(*arrays) if arrays else self.check(**sizes)

    def run(self, network, arrays):
        feeds = {x.name: np.asarray(array, x.type.dtype.numpy) for x, array in zip(network.inputs, arrays, strict=True)}
        return list(Interpreter().run_network(network, feeds).values())

    def check(self, *arrays, **sizes):
        arrays = arrays or [
            random(
                *(sizes.get(n, 5) if isinstance(n, str) else n for n in x.labels), dtype=x.type.dtype.numpy, seed=seed
            )
            for seed, x in enumerate(self.reference.inputs)
        ]
        results = self.run(self.network, arrays)
        for result, wanted in zip(results, self.run(self.reference, arrays), strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-5 * (wanted.dtype.kind == "f")
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=0, atol=tolerance * scale)
        return results

    def nodes(self, kind=object):
        """Those of a kind that are left to run."""
        running = (node for node in self.graph.nodes if not any(x.is_constant for x in node.outputs))
        return [node for node in running if isinstance(node.operator, kind)]

    @property
    def names(self):
        """The operators that are left to run, without checks and the broadcasts of constants."""
        return [
            node.operator.name
            for node in self.nodes()
            if node.outputs and not (isinstance(node.operator, ops.Broadcast) and node.inputs[0].is_constant)
        ]

    @property
    def work(self):
        """The same, without views."""
        return [name for name in self.names if name not in ("reshape", "transpose", "broadcast", "slice")]
