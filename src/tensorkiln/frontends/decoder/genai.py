"""From a folder of ONNX Runtime GenAI's builder to a description.

Its config says too little, so the graph is matched against the decoder, from the logits back to the tokens. Every node
on that path is accounted for, and one that has no place in the description is refused.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontends.decoder import rope
from tensorkiln.frontends.decoder.description import (
    EMBEDDING,
    HEAD,
    MAX_DEPTH,
    MAX_LAYERS,
    Checkpoint,
    Description,
    Layer,
    Stored,
    Weights,
    check_heads,
)
from tensorkiln.frontends.decoder.fields import Fields, file_beside, read_file, read_json
from tensorkiln.frontends.decoder.genai_graph import NORM, Constants, Step, outputs_of
from tensorkiln.frontends.decoder.rope import Rope
from tensorkiln.frontends.onnx.file.protos import GraphProto
from tensorkiln.frontends.onnx.file.source import open_model
from tensorkiln.runtime.files.sources import SourceFiles

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3")
#: The places of GroupQueryAttention's operands: RoPE's tables, what would change its sums, and the gains of QK norms.
_COSINES, _SINES, _EXTRAS, _QUERY_GAINS, _KEY_GAINS = 7, 8, range(10, 14), 14, 15
#: And of MultiHeadAttention's.
_BIAS, _MASK = 3, 5


def onnx_files(files: SourceFiles) -> SourceFiles:
    """The decoder's ONNX file and its data, which are pinned along with the config."""
    model = read_json(files, files.path).section("model")
    model.choice("type", _ARCHITECTURES, "architecture")
    return files.rooted_at(file_beside(files.path, model.section("decoder").text("filename")))


def genai_checkpoint(files: SourceFiles) -> Checkpoint:
    config, graph_files = read_json(files, files.path).section("model"), onnx_files(files)
    read_file(files, graph_files.path)
    proto, storage = open_model(graph_files)
    decoder, constants = config.section("decoder"), Constants(f"'{graph_files.path}'", storage)
    if (logits := outputs_of(proto.graph).get(name := decoder.section("outputs").text("logits", "logits"))) is None:
        raise ModelError(f"{constants.what} has no output {name!r}.")
    matcher = _Matcher(constants, decoder)
    layers = matcher.decoder(logits, decoder.count("num_hidden_layers", most=MAX_LAYERS))
    tensors = matcher.tensors
    description = Description(
        architecture=config.text("type"),
        vocabulary=tensors[f"{HEAD}.weight"].shape[0],
        context=min(config.count("context_length"), matcher.positions),
        inner_width=tensors["model.layers.0.mlp.down_proj.weight"].shape[1],
        layers=layers,
        is_tied=f"{EMBEDDING}.weight" not in tensors,
        biased=frozenset(matcher.biased),
        **matcher.found,
    )
    if description.is_tied:
        tensors[f"{EMBEDDING}.weight"] = tensors.pop(f"{HEAD}.weight")
    return Checkpoint(description, Weights(constants.what, tensors))


class _Matcher:
    """Each method takes the step that gives a module's result, keeps its weights, and gives its input."""

    def __init__(self, constants: Constants, config: Fields) -> None:
        self._constants, self._expect = constants, constants.expect
        #: Fields of the description, on which all layers must agree.
        self.found: dict[str, Any] = {
            "width": config.count("hidden_size"),
            "depth": config.count("head_size", most=MAX_DEPTH),
            "kv_heads": config.count("num_key_value_heads"),
        }
        self.tensors: dict[str, Stored] = {}
        self.biased: set[str] = set()
        #: How many RoPE's tables have.
        self.positions = 2**31
        self._ropes: dict[tuple[Step, Step], Rope] = {}

    def decoder(self, logits: Step, count: int) -> tuple[Layer, ...]:
        if logits.kind == "Mul":
            quotient = self._expect(self._expect(logits[0], "Tanh")[0], "Div")
            for step in (logits, quotient):
                self._agree(step, logit_cap=self._constants.number(step[1]))
            logits = quotient[0]
        x = self._linear(logits, HEAD)
        if x.kind == "Unsqueeze":  # It keeps the last position alone.
            x = self._expect(x[0], "Gather")[0]
        x, layers = self._norm(x, "model.norm"), []
        for number in reversed(range(count)):
            x, layer = self._layer(x, f"model.layers.{number}")
            layers.append(layer)
        self._embedding(x, logits[0] if logits.kind == "Add" else logits)
        return tuple(reversed(layers))

    def _embedding(self, x: Step, head: Step) -> None:
        constants = self._constants
        if x.kind == "Mul":
            self.found["embedding_scale"], x = constants.number(x[1]), x[0]
        self._expect(self._expect(x, "Gather", "GatherBlockQuantized")[1], "Input")
        constants.attributes(x).refuse({"axis": 0, "gather_axis": 0, "quantize_axis": 1})
        if x.kind == "Gather":
            if x[0].kind == "Transpose" and x[0][0] is head[1]:
                return
            stored = constants.dense(x[0])
        elif (x[0], x[2], x[3]) == (head[1], head[2], head[3]):
            return
        elif constants.array(x[0]).dtype.name == "uint8":
            stored = constants.from_packed(x, x[0], x[2], x[3], self.found["width"])
        else:
            stored = constants.from_codes(x, x[0], x[2], x[3])
        self.tensors[f"{EMBEDDING}.weight"] = stored

    def _layer(self, total: Step, name: str) -> tuple[Step, Layer]:
        middle, y = self._expect(total, "Add")[0], total[1]
        self._agree(total, has_post_norms=(has_post_norms := y.kind == NORM))
        y = self._norm(y, f"{name}.post_feedforward_layernorm") if has_post_norms else y
        norm = "pre_feedforward_layernorm" if has_post_norms else "post_attention_layernorm"
        self._same(middle, self._norm(self._feed_forward(y, f"{name}.mlp"), f"{name}.{norm}"))
        x, y = self._expect(middle, "Add")[0], middle[1]
        y = self._norm(y, f"{name}.post_attention_layernorm") if has_post_norms else y
        y, layer = self._attention(self._linear(y, f"{name}.self_attn.o_proj"), f"{name}.self_attn")
        return self._same(x, self._norm(y, f"{name}.input_layernorm")), layer

    def _feed_forward(self, y: Step, name: str) -> Step:
        product = self._expect(self._linear(y, f"{name}.down_proj"), "Mul")
        gated = self._expect(product[0], "Mul", "Gelu", "FastGelu", "QuickGelu")
        if gated.kind == "Mul":
            self._same(gated[0], self._expect(gated[1], "Sigmoid")[0])
        elif gated[1] or (gated.kind == "QuickGelu" and gated.attributes.get("alpha") != 1):
            raise self._constants.unexpected(gated, "SiLU or GELU, with no bias")
        is_tanh = gated.kind == "FastGelu" or gated.attributes.get("approximate") == "tanh"
        self._agree(gated, activation="gelu_tanh" if is_tanh else "gelu" if gated.kind == "Gelu" else "silu")
        return self._siblings(name, "gate_up_proj", {"gate_proj": gated[0], "up_proj": product[1]})

    def _attention(self, node: Step, name: str) -> tuple[Step, Layer]:
        if self._expect(node, "GroupQueryAttention", "MultiHeadAttention").kind == "MultiHeadAttention":
            node = self._as_grouped(node)
        settings = self._constants.attributes(node)
        settings.refuse({"softcap": 0, "rotary_interleaved": 0, "causal": 1, "qk_output": 0})
        if settings.values.get("smooth_softmax") == 1:  # It is off at 0 and at -1.
            settings.refuse({"smooth_softmax": 0})
        for place in (*_EXTRAS, *range(_KEY_GAINS + 1, len(node.operands))):
            self._expect(node[place], "")
        heads, kv_heads = settings.count("num_heads"), settings.count("kv_num_heads")
        scale = settings.number("scale") if settings.values.get("scale") else None
        self._agree(node, heads=heads, kv_heads=kv_heads, attention_scale=scale)

        parts = {"q": node[0], "k": node[1]}
        if settings.values.get("do_rotary"):
            spec = self._rope(node[_COSINES], node[_SINES])
        else:
            for rotation in parts.values():
                self._constants.attributes(self._expect(rotation, "RotaryEmbedding")).refuse({"interleaved": 0})
                self._expect(rotation[1], "Input")
            spec = self._rope(self._same(node[0][2], node[1][2]), self._same(node[0][3], node[1][3]))
            parts = {part: step[0] for part, step in parts.items()}
        check_heads(settings.what, heads, kv_heads, self.found["depth"], 2 * len(spec.frequencies))
        if node[_QUERY_GAINS] or node[_KEY_GAINS]:
            epsilon = {"epsilon": settings.number("qk_norm_epsilon", 1e-6)}
            gains = node[_QUERY_GAINS], node[_KEY_GAINS]
            parts = {x: Step(NORM, node.name, (parts[x], y), epsilon) for x, y in zip(parts, gains, strict=True)}
        self._agree(node, has_qk_norms=parts["q"].kind == NORM)
        if self.found["has_qk_norms"]:
            parts = {part: self._norm(step, f"{name}.{part}_norm") for part, step in parts.items()}

        projections = {f"{part}_proj": step for part, step in (parts | {"v": node[2]}).items()}
        window = settings.count("local_window_size", -1, least=-1)
        return self._siblings(name, "qkv_proj", projections), Layer(spec, window if window > 0 else None)

    def _as_grouped(self, node: Step) -> Step:
        """Where ONNX Runtime lacks GroupQueryAttention, the builder spells out the mask and the repeated heads."""

        def new_entries(step: Step) -> Step:
            if step.kind != "Transpose":
                return step
            joined = self._expect(self._expect(self._expect(step[0], "Expand")[0], "Unsqueeze")[0], "Concat")
            self._expect(joined[0], "Input")
            return self._expect(joined[1], "Transpose")[0]

        self._expect(node[_BIAS], "")
        self._expect(node[_MASK], "" if node.attributes.get("unidirectional") else "Tile")
        attributes = node.attributes | {"kv_num_heads": self.found["kv_heads"]}
        return Step("GroupQueryAttention", node.name, (node[0], new_entries(node[1]), new_entries(node[2])), attributes)

    def _rope(self, cosines: Step, sines: Step) -> Rope:
        if (cosines, sines) not in self._ropes:
            if cosines.kind == sines.kind == "If":  # LongRoPE's, on whether the whole sequence is over a length.
                limit = int(self._constants.number(self._expect(self._same(cosines[0], sines[0]), "Greater")[1]))
                short = self._tabulated(self._branch(cosines, "else"), self._branch(sines, "else"), limit)
                long = self._tabulated(self._branch(cosines, "then"), self._branch(sines, "then"))
                if len(short.frequencies) != len(long.frequencies):
                    raise self._constants.unexpected(cosines, "tables of one width")
                self._ropes[cosines, sines] = replace(short, long=long, short_context=limit)
            else:
                self._ropes[cosines, sines] = self._tabulated(cosines, sines)
        return self._ropes[cosines, sines]

    def _branch(self, node: Step, which: str) -> Step:
        graph = node.attributes.get(f"{which}_branch")
        outputs = list(outputs_of(graph).values()) if isinstance(graph, GraphProto) else []
        return outputs[node.output] if node.output < len(outputs) else node

    def _tabulated(self, cosines: Step, sines: Step, needed: float = math.inf) -> Rope:
        """Tables of fewer than `needed` positions limit the context."""
        tables = [self._constants.floats(each, 2) for each in (cosines, sines)]
        if (spec := rope.of_tables(*tables)) is None:
            raise self._constants.unexpected(cosines, "RoPE's tables, with one frequency for each pair")
        if len(tables[0]) < needed:
            self.positions = min(self.positions, len(tables[0]))
        return spec

    def _siblings(self, parent: str, fused: str, parts: dict[str, Step]) -> Step:
        """Projections of one input: apart, or as one product that is split, or that attention takes whole."""
        first, *others = parts.values()
        if any(others) and first.kind != "Split":
            return self._same(*(self._linear(step, f"{parent}.{part}") for part, step in parts.items()))
        if any(others):
            for number, step in enumerate(parts.values()):
                if (step.kind, step[0], step.output) != ("Split", first[0], number):
                    raise self._constants.unexpected(step, f"part {number + 1} of one Split")
            first = first[0]
        x = self._linear(first, f"{parent}.{fused}")
        if fused in self.biased:
            self.biased.update(parts)
        return x

    def _linear(self, y: Step, name: str) -> Step:
        constants = self._constants
        product, bias = (y[0], y[1]) if y.kind == "Add" else (y, None)
        if self._expect(product, "MatMul", "MatMulNBits").kind == "MatMul":
            self.tensors[f"{name}.weight"] = constants.transposed(product[1])
        else:
            settings = constants.attributes(product)
            settings.refuse({"weight_prepacked": 0})
            if product[4] or (bias and product[5]):
                raise constants.unexpected(product, "a product with no g_idx, as GPTQ's has, and at most one bias")
            stored = constants.from_packed(product, product[1], product[2], product[3], settings.count("K"))
            self.tensors[f"{name}.weight"], bias = stored, bias or product[5]
        if bias:
            self.tensors[f"{name}.bias"] = constants.dense(bias)
            self.biased.add(name.rpartition(".")[2])
        return product[0]

    def _norm(self, y: Step, name: str) -> Step:
        settings = self._constants.attributes(self._expect(y, NORM))
        settings.refuse({"axis": -1})
        self._agree(y, epsilon=settings.number("epsilon", 1e-5))
        self.tensors[f"{name}.weight"] = self._constants.dense(y[1])
        return y[0]

    def _agree(self, step: Step, **values: object) -> None:
        for key, value in values.items():
            if self.found.setdefault(key, value) != value:
                raise self._constants.unexpected(step, f"{key} = {self.found[key]}, as in the rest of the model")

    def _same(self, first: Step, *others: Step) -> Step:
        for other in others:
            if other is not first:
                raise self._constants.unexpected(other, f"the result of {first.name!r} once more")
        return first
