"""A key in the cache for a network, which has no file to stand for it."""

from __future__ import annotations

import numpy as np
from xxhash import xxh3_128

from tensorkiln import ops
from tensorkiln.graph import Network, format_graph


def fingerprint(network: Network) -> bytes:
    """Covers the weights' contents, and the sizes that the network is tuned for."""
    digest = xxh3_128(f"{network.inputs} {network.outputs} {format_graph(network.graph)}".encode())
    symbols = [*network.graph.free_symbols()]
    for graph in network.graph.walk():
        for node in graph.nodes:
            symbols += node.operator.defines
            if isinstance(node.operator, ops.Constant):
                array = node.operator.array
                # Hashed as it lies, since making it row-major could be a copy.
                order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
                digest.update(order.tobytes())
                digest.update(np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8).data)
    digest.update(repr(sorted((each.name, each.lowest, each.highest, each.guess) for each in symbols)).encode())
    return digest.digest()
