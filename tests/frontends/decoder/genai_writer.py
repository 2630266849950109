"""A Llama with no biases as ONNX Runtime GenAI's builder spells it. The large tests use the builder itself."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.frontends.decoder import reference, tiny

CONFIG = tiny.config_of(
    "mistral", sliding_window=9, tie_word_embeddings=True, rope_scaling={"type": "linear", "factor": 2}
)


def rounded(matrix):
    """To 4 bits: the codes, a scale for each 32, and the floats that they stand for."""
    blocks = matrix.reshape(len(matrix), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(7)
    codes = np.rint(blocks / scales)
    return (codes + 8).astype(np.uint8), scales[..., 0], (codes * scales).reshape(matrix.shape)


def genai_model(*, is_int4=False):
    """And the weights that it holds, by transformers' names."""
    weights, nodes, constants = tiny.weights_of(CONFIG), [], {}

    def node(kind, *inputs, outputs=1, **attributes):
        names = [f"{kind}_{len(nodes)}/output_{n}" for n in range(outputs)]
        inputs = [x if isinstance(x, str) else constant(x) for x in inputs]
        nodes.append(helper.make_node(kind, inputs, names, f"{kind}_{len(nodes)}", **attributes))
        return names if outputs > 1 else names[0]

    def constant(array):
        constants[name := f"constant_{len(constants)}"] = array
        return name

    def stored(*names):
        parts = [rounded(weights[f"{name}.weight"]) for name in names]
        if not is_int4:
            return [constant(np.vstack([weights[f"{name}.weight"] for name in names]).T)], {}
        weights.update({f"{name}.weight": part[2] for name, part in zip(names, parts, strict=True)})
        codes, scales, matrix = map(np.vstack, zip(*parts, strict=True))
        sizes = {"N": len(matrix), "K": matrix.shape[1], "bits": 4, "block_size": 32}
        return [constant(codes[..., ::2] | codes[..., 1::2] << 4), constant(scales)], sizes

    def linear(x, operands, sizes):
        return node("MatMulNBits" if is_int4 else "MatMul", x, *operands, **sizes)

    def norm(x, y, name):
        gains, epsilon = weights[f"{name}.weight"], CONFIG["rms_norm_eps"]
        if y is None:
            return node("SimplifiedLayerNormalization", x, gains, epsilon=epsilon), x
        return node("SkipSimplifiedLayerNormalization", x, y, gains, outputs=4, epsilon=epsilon)[::3]

    angles = np.outer(range(CONFIG["max_position_embeddings"]), reference.frequencies(CONFIG, 0)[0])
    tables = [constant(np.float32(function(angles))) for function in (np.cos, np.sin)]
    head, y = stored("model.embed_tokens"), None
    if is_int4:
        flat = node("Reshape", head[0][0], np.array([CONFIG["vocab_size"], -1]))
        x = node("GatherBlockQuantized", flat, "input_ids", head[0][1], bits=4, block_size=32)
    else:
        x = node("Gather", node("Transpose", head[0][0]), "input_ids")
    for layer in range(CONFIG["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        y, x = norm(x, y, f"{name}.input_layernorm")
        y = linear(y, *stored(*(f"{name}.self_attn.{part}_proj" for part in "qkv")))
        settings = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": CONFIG["sliding_window"], "do_rotary": 1}
        y = node("GroupQueryAttention", y, *[""] * 6, *tables, **settings)
        y, x = norm(x, linear(y, *stored(f"{name}.self_attn.o_proj")), f"{name}.post_attention_layernorm")
        gate, up = (linear(y, *stored(f"{name}.mlp.{part}_proj")) for part in ("gate", "up"))
        y = linear(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), *stored(f"{name}.mlp.down_proj"))
    linear(norm(x, y, "model.norm")[0], *head)
    nodes[-1].output[0] = "logits"
    ports = [[helper.make_empty_tensor_value_info(name)] for name in ("input_ids", "logits")]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_model(helper.make_graph(nodes, "decoder", *ports, initializers)), weights


def write_genai(folder, model, **changes):
    sizes = {"hidden_size": 64, "head_size": 16, "num_hidden_layers": 2, "num_key_value_heads": 2}
    config = {"type": "mistral", "context_length": 100, "decoder": sizes | {"filename": "model.onnx"}} | changes
    folder.mkdir(exist_ok=True)
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    (folder / "model.onnx.data").unlink(missing_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return folder
