"""A decoder layer's attention on a donated cache of slots, and NumPy's answer."""

from dataclasses import dataclass

import numpy as np

from tensorkiln import pipeline, targets
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT64, DType
from tensorkiln.graph import Graph, Network, Signature, Tensor, TensorType, building
from tensorkiln.ops.nn.kv_cache import cached_attention
from tensorkiln.options import RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.executable import Executable
from tensorkiln.schedule import new_context
from tensorkiln.sizes import Symbol


@dataclass(frozen=True)
class Layer:
    heads: int = 6
    kv_heads: int = 2
    depth: int = 32
    window: int | None = None
    softcap: float | None = None
    arithmetic: DType | None = None

    def network(self):
        symbols = {name: Symbol(name).size for name in ("batch", "length", "slots", "capacity")}
        new = FLOAT32, ("batch", self.kv_heads, "length", self.depth)
        cache = FLOAT16, ("slots", self.kv_heads, "capacity", self.depth)
        types = {"queries": (FLOAT32, ("batch", self.heads, "length", self.depth)), "keys": new, "values": new}
        types |= {"key_cache": cache, "value_cache": cache, "slots": (INT64, ("batch",)), "starts": (INT64, ("batch",))}
        inputs = [
            Signature(name, TensorType(dtype, tuple(symbols.get(label, label) for label in labels)), labels)
            for name, (dtype, labels) in types.items()
        ]
        graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)
        with building(graph, ("attention",)):
            options = {"window": self.window, "softcap": self.softcap, "arithmetic": self.arithmetic}
            graph.outputs = cached_attention(*graph.inputs, scale=self.depth**-0.5, **options)
        outputs = [inputs[n]._replace(name=name) for n, name in ((0, "y"), (3, "new_keys"), (4, "new_values"))]
        return Network(graph, inputs, outputs, donated={"key_cache": "new_keys", "value_cache": "new_values"})

    def compile(self, target=None, threads=2):
        target, compilation = target or targets.host(), pipeline.Compilation()
        network = compilation.optimize(self.network())
        program = compilation.schedule(network, new_context(target))
        artifact = MappedArtifact.in_memory(compilation.emit(network, {target: program}))
        return Executable(artifact, RuntimeConfig("opencl" if target.gpu else "cpu", threads))

    def feeds(self, slots, starts, length, seed=0):
        rng, counts = np.random.default_rng(seed), (self.heads, self.kv_heads, self.kv_heads)
        arrays = (rng.standard_normal((len(slots), count, length, self.depth), np.float32) for count in counts)
        named = dict(zip(("queries", "keys", "values"), arrays, strict=True))
        return named | {"slots": np.array(slots, np.int64), "starts": np.array(starts, np.int64)}

    def caches(self, slots, capacity, lengths):
        """Random entries up to each slot's length, and NaN behind them."""
        shape = (2, slots, self.kv_heads, capacity, self.depth)
        both = np.random.default_rng(capacity).standard_normal(shape, np.float32).astype(np.float16)
        for slot in range(slots):
            both[:, slot, :, lengths.get(slot, 0) :] = np.nan
        return {"key_cache": both[0], "value_cache": both[1]}

    def expected(self, feeds, caches):
        """The result in float64. It updates the caches."""
        result, length = np.zeros(feeds["queries"].shape), feeds["queries"].shape[2]
        for row, (slot, start) in enumerate(zip(feeds["slots"], feeds["starts"], strict=True)):
            held = []
            for cache, new in (caches["key_cache"], feeds["keys"]), (caches["value_cache"], feeds["values"]):
                cache[slot, :, start : start + length] = new[row]
                held.append(cache[slot, :, : start + length].astype(float).repeat(self.heads // self.kv_heads, 0))
            scores = feeds["queries"][row] @ held[0].swapaxes(1, 2) * self.depth**-0.5
            scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
            age = np.arange(start, start + length)[:, None] - np.arange(start + length)
            weights = np.where((age >= 0) & (age < (self.window or np.inf)), np.exp(scores), 0)
            result[row] = weights / weights.sum(-1, keepdims=True) @ held[1]
        return result
