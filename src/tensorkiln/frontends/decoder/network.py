"""The graph of a decoder. One graph serves prompts, decoding and batches, since all its sizes are symbols."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT16, INT64, Array
from tensorkiln.frontends.decoder import ports
from tensorkiln.frontends.decoder.description import EMBEDDING, HEAD, Checkpoint, Description, Layer
from tensorkiln.frontends.decoder.precision import at_precision
from tensorkiln.frontends.decoder.rope import Rope
from tensorkiln.frontends.ports import DeclaredInput, input_signatures, output_signature
from tensorkiln.frontends.source import Imported
from tensorkiln.graph import Graph, Network, Tensor, building
from tensorkiln.ops.nn.attention import merge_heads, rope, split_heads
from tensorkiln.ops.nn.kv_cache import cached_attention
from tensorkiln.ops.quantized.blocks import BlockWeight, block_matmul, block_rows
from tensorkiln.ops.views import numbers
from tensorkiln.options import CompileOptions

#: A prompt's chunk, and a conversation of middling length.
_GUESSES = {"batch": 1, "length": 256, "wanted": 1, "slot_count": 1, "capacity": 2048}


def decoder_network(checkpoint: Checkpoint, options: CompileOptions) -> Imported:
    description = checkpoint.description
    metadata = {ports.ARCHITECTURE: description.architecture, ports.CONTEXT: str(description.context)}
    if short_context := max(layer.rope.short_context for layer in description.layers):
        metadata[ports.SHORT_CONTEXT] = str(short_context)
    declared = _inputs(description, has_long_rope=bool(short_context))
    guesses: dict[str | int, list[int]] = {
        each.name: [int(_GUESSES.get(str(x), x)) for x in each.labels or ()] for each in declared
    }
    inputs = input_signatures(declared, replace(options, example_shapes=options.example_shapes or guesses))
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)

    builder = _Builder(checkpoint, graph, options.precision)
    with building(graph):
        logits = builder.logits()
    checkpoint.weights.check_all_taken(description.architecture)
    graph.outputs = [logits, *builder.caches.values()]
    graph.tidy()
    donated = {name: f"{name}.updated" for name in builder.caches}
    outputs = [output_signature(ports.LOGITS, logits, ("batch", "wanted", 0))]
    outputs += map(output_signature, donated.values(), builder.caches.values())
    return Imported(Network(graph, inputs, outputs, metadata, donated=donated), builder.named)


def _inputs(description: Description, *, has_long_rope: bool) -> list[DeclaredInput]:
    by_row = (ports.SLOTS, ports.STARTS, *[ports.IS_LONG] * has_long_rope)
    cache = ("slot_count", description.kv_heads, "capacity", description.depth)
    return [
        DeclaredInput(ports.TOKENS, INT64, ("batch", "length")),
        *(DeclaredInput(name, INT64, ("batch",)) for name in by_row),
        DeclaredInput(ports.WANTED, INT64, ("wanted",)),
        *(DeclaredInput(name, FLOAT16, cache) for n in range(len(description.layers)) for name in _cache_names(n)),
    ]


def _cache_names(layer: int) -> tuple[str, str]:
    return f"cache.{layer}.keys", f"cache.{layer}.values"


class _Builder:
    """Nodes and tensors are named for transformers' modules."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, precision: str | None) -> None:
        self._model, self._weights = checkpoint
        self._graph, self._precision = graph, precision
        self._inputs = {tensor.name: tensor for tensor in graph.inputs}
        self._tables: dict[Rope, tuple[Tensor, Tensor]] = {}
        self._is_quantized = False
        #: The new value of each input of the KV cache.
        self.caches: dict[str, Tensor] = {}
        #: Each module's result.
        self.named: dict[str, Tensor] = {}

    def logits(self) -> Tensor:
        model = self._model
        self._equate_sizes()
        with self._module(EMBEDDING):
            table = self._vocabulary_matrix(EMBEDDING)
            x = block_rows(table, self._inputs[ports.TOKENS])
            x = self._name(EMBEDDING, x if model.embedding_scale == 1 else ops.multiply(x, model.embedding_scale))
        for number, layer in enumerate(model.layers):
            x = self._layer(x, number, layer)
        x = self._norm(x, "model.norm")
        with self._module(HEAD):
            x = self._biased(block_matmul(x, table if model.is_tied else self._vocabulary_matrix(HEAD)), HEAD)
            if cap := model.logit_cap:
                x = ops.multiply(ops.elementwise("tanh", ops.multiply(x, 1 / cap)), cap)
        return self._name(HEAD, x)

    def _equate_sizes(self) -> None:
        """Each input has symbols of its own. With one set, the layers share their checks of slots and starts."""
        inputs = self._inputs
        batch, cache = inputs[ports.TOKENS].shape[:1], inputs[_cache_names(0)[0]].shape
        with self._module("model"):
            for name, x in inputs.items():
                if name not in (ports.TOKENS, ports.WANTED):
                    inputs[name] = ops.with_shape(x, batch if x.rank == 1 else cache)

    def _layer(self, x: Tensor, number: int, layer: Layer) -> Tensor:
        model, name = self._model, f"model.layers.{number}"
        attended = self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", number, layer)
        if number == len(model.layers) - 1:
            # From here on nothing is cached, and no position sees another.
            with self._module(name):
                x, attended = (ops.take(each, self._inputs[ports.WANTED], 1) for each in (x, attended))
        y = self._linear(attended, f"{name}.self_attn.o_proj", model.width)
        y = self._norm(y, f"{name}.post_attention_layernorm") if model.has_post_norms else y
        with self._module(name):
            x = ops.add(x, y)
        norm = "pre_feedforward_layernorm" if model.has_post_norms else "post_attention_layernorm"
        y = self._feed_forward(self._norm(x, f"{name}.{norm}"), f"{name}.mlp")
        y = self._norm(y, f"{name}.post_feedforward_layernorm") if model.has_post_norms else y
        with self._module(name):
            return self._name(name, ops.add(x, y))

    def _attention(self, x: Tensor, name: str, number: int, layer: Layer) -> Tensor:
        model, cache_names = self._model, _cache_names(number)
        heads = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}
        rows = {f"{part}_proj": count * model.depth for part, count in heads.items()}
        order = _halves_from_pairs(model.depth, len(layer.rope.frequencies))
        orders = {"q_proj": order, "k_proj": order} if model.is_interleaved else {}
        projected = self._siblings(x, name, "qkv_proj", rows, orders)
        cosines, sines = self._rotations(layer.rope)
        with self._module(name):
            queries, keys, values = map(split_heads, projected, heads.values())
            if model.has_qk_norms:
                queries, keys = self._norm(queries, f"{name}.q_norm"), self._norm(keys, f"{name}.k_norm")
            queries, keys = (rope(each, cosines, sines, is_interleaved=False) for each in (queries, keys))
            state = [self._inputs[each] for each in (*cache_names, ports.SLOTS, ports.STARTS)]
            scale = model.attention_scale or model.depth**-0.5
            # Beside products whose activations are rounded to int8, int16 costs no accuracy.
            arithmetic = INT16 if self._is_quantized else None
            attended, *caches = cached_attention(
                queries, keys, values, *state, scale=scale, window=layer.window, arithmetic=arithmetic
            )
            self.caches |= zip(cache_names, caches, strict=True)
            return self._name(name, merge_heads(attended))

    def _rotations(self, spec: Rope) -> tuple[Tensor, Tensor]:
        """The cosines and the sines, `[batch, length, pairs]`, which all layers of one kind share."""
        if spec not in self._tables:
            with self._module("model.rotary_emb"):
                length = self._inputs[ports.TOKENS].shape[1]

                def by_row(name: str) -> Tensor:
                    return ops.along(self._inputs[name], 0, 3)

                def of(field: str) -> Tensor:
                    short, long = (ops.constant(getattr(each, field), FLOAT32) for each in (spec, spec.long or spec))
                    return ops.select(ops.equal(by_row(ports.IS_LONG), 0), short, long) if spec.long else short

                positions = ops.add(by_row(ports.STARTS), ops.along(ops.iota(length), 1, 3))
                angles, magnitude = ops.multiply(ops.cast(positions, FLOAT32), of("frequencies")), of("magnitude")
                cosines, sines = (ops.multiply(ops.elementwise(each, angles), magnitude) for each in ("cos", "sin"))
                self._tables[spec] = cosines, sines
        return self._tables[spec]

    def _feed_forward(self, x: Tensor, name: str) -> Tensor:
        rows = dict.fromkeys(("gate_proj", "up_proj"), self._model.inner_width)
        gate, up = self._siblings(x, name, "gate_up_proj", rows, {})
        with self._module(f"{name}.act_fn"):
            gated = self._name(f"{name}.act_fn", ops.elementwise(self._model.activation, gate))
        with self._module(name):
            inner = ops.multiply(gated, up)
        return self._linear(inner, f"{name}.down_proj", self._model.width)

    def _siblings(
        self, x: Tensor, parent: str, fused: str, rows: Mapping[str, int], orders: Mapping[str, Array]
    ) -> list[Tensor]:
        """Projections of one input, which may be stored as one, `fused`. `orders` permute the rows of each head."""
        is_fused, results = f"{parent}.{fused}.weight" in self._weights, []
        total, end = sum(rows.values()), 0
        for part, count in rows.items():
            end += count
            stored, length, start = (fused, total, end - count) if is_fused else (part, count, 0)
            # The passes merge these products, and a dispatch goes by its last name.
            with self._module(f"{parent}.{part}", *[f"{parent}.{fused}"] * (end == total)):
                weight = self._weights.matrix(f"{parent}.{stored}.weight", length, self._model.width)
                chosen = np.arange(start, start + count)
                if part in orders:
                    chosen = chosen.reshape(-1, self._model.depth)[:, orders[part]].ravel()
                y = self._product(x, weight.take_rows(chosen) if part in orders else weight.narrow(start, count))
                if part in self._model.biased:
                    y = ops.add(y, ops.constant(self._weights.vector(f"{parent}.{stored}.bias", length)[chosen]))
            results.append(self._name(f"{parent}.{part}", y))
        return results

    def _linear(self, x: Tensor, name: str, rows: int) -> Tensor:
        with self._module(name):
            weight = self._weights.matrix(f"{name}.weight", rows, _last_size(x))
            return self._name(name, self._biased(self._product(x, weight), name))

    def _product(self, x: Tensor, weight: BlockWeight) -> Tensor:
        weight = at_precision(weight, self._precision)
        self._is_quantized |= weight.format.codes is not None
        return block_matmul(x, weight)

    def _biased(self, x: Tensor, name: str) -> Tensor:
        if name.rpartition(".")[2] not in self._model.biased:
            return x
        return ops.add(x, ops.constant(self._weights.vector(f"{name}.bias", _last_size(x))))

    def _vocabulary_matrix(self, name: str) -> BlockWeight:
        weight = self._weights.matrix(f"{name}.weight", self._model.vocabulary, self._model.width)
        return at_precision(weight, self._precision, is_sensitive=name == HEAD or self._model.is_tied)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        gains = self._weights.vector(f"{name}.weight", _last_size(x)) + np.float32(self._model.gain_offset)
        with self._module(name):
            normalized = ops.normalize(x, [-1], self._model.epsilon, is_centered=False)
            return self._name(name, ops.multiply(normalized, ops.constant(gains)))

    @contextmanager
    def _module(self, *names: str) -> Iterator[None]:
        with building(self._graph, names):
            yield

    def _name(self, module: str, x: Tensor) -> Tensor:
        """The bare name would not do: a stored tensor that has none of its own goes by its node's."""
        x.name = f"{module}.output"
        self.named[x.name] = x
        return x


def _last_size(x: Tensor) -> int:
    return numbers(x.shape[-1:])[0]


def _halves_from_pairs(depth: int, pairs: int) -> Array:
    """A head's rows in the order that puts RoPE's partners in two runs, which vectors load with no shuffle."""
    return np.array([*range(0, 2 * pairs, 2), *range(1, 2 * pairs, 2), *range(2 * pairs, depth)])
