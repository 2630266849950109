"""What each page of the manual takes for granted: files in the working folder, and names that its Python uses."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import normal, parse

IMAGE = normal(1, 3, 8, 8)
TOKENS = {"input_ids": np.array([[0, 1, 2, 3]])}

PICTURES = "(float[batch, 3, height, width] x) => (float[batch, 3, height, width] y)"
SCORES = "/encoder/layer.2/attention/self/Softmax_output_0"


def save(path, graph, **weights):
    onnx.save(parse(graph, **weights), path)


def save_encoder(path, matrix):
    graph = f"""(int64[batch, length] input_ids) => (float[batch, length, 16] last_hidden_state) {{
        embedded = Gather(table, input_ids)
        "{SCORES}" = Softmax(embedded)
        last_hidden_state = MatMul("{SCORES}", matrix)
    }}"""
    save(path, graph, table=normal(4, 16), matrix=matrix)


def common():
    """Every page starts with these."""
    save(
        "model.onnx",
        f"{PICTURES} {{ features = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Tanh(features) }}",
        w=normal(3, 3, 3, 3),
    )
    save_encoder("minilm.onnx", normal(16, 16))
    np.save("image.npy", IMAGE)
    return {"kiln": kiln, "np": np, "onnx": onnx, "warnings": warnings, "x": IMAGE}


def control_flow():
    graph = """(seq(float[n]) pieces, optional(bool[n]) mask) => (float[m] joined, bool is_masked) {
        joined = ConcatFromSequence<axis = 0>(pieces)
        is_masked = OptionalHasElement(mask)
    }"""
    save("pieces.onnx", graph)
    return {"a": normal(1), "b": normal(2), "c": normal(3)}


def language_models():
    from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf

    write_seeded_gguf(Path("model.gguf"), Shape(1, 64, 64, 2, 1, vocabulary=600, context=256))
    return {}


def operators():
    model = parse(f"{PICTURES} {{ y = com.example.SoftClip<limit = 0.5>(x) }}")
    model.opset_import.add(domain="com.example", version=1)
    onnx.save(model, "custom.onnx")
    return {}


def frameworks():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    stack = [keras.layers.Dense(4, "relu", name="hidden"), keras.layers.Dense(2)]
    keras_model = keras.Sequential([keras.Input((3,), name="images"), *stack])
    keras_model.export("saved_model", verbose=False)
    pytest.importorskip("ai_edge_litert")
    from tests.frontends.tflite.quantized import classifier

    Path("model.tflite").write_bytes(classifier().file())
    return {"keras_model": keras_model, "images": normal(2, 3), "tf": tf}


def gpu():
    # A convolution takes PoCL and ocloc long to build.
    save("model.onnx", f"{PICTURES} {{ y = Neg(x) }}")
    return {"latents": IMAGE, "steps": 2}


def precision():
    shutil.copy("model.onnx", "unet.onnx")
    return {}


def quantization():
    save("model.onnx", "(float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=normal(512, 512))
    feeds = [{"x": x} for x in normal(4, 16, 512)]
    Path("samples").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"samples/{number}.npz", **feed)
    return {"feeds": feeds}


def running():
    graph = """(int64[1, n] input_ids, float[1, 12, p, 64] past) => (float[] logits, float[1, 12, t, 64] present) {
        tokens = Squeeze(input_ids, first)
        keys = Gather<axis = 2>(table, tokens)
        present = Concat<axis = 2>(past, keys)
        logits = ReduceSum(present, heads_and_time)
    }"""
    decoder = parse(graph, table=normal(1, 12, 4, 64), first=[0], heads_and_time=[1, 2])
    return {"model": kiln.compile("model.onnx"), "decoder": kiln.compile(decoder), "ids": TOKENS["input_ids"]}


def services():
    np.save("batches.npy", normal(3, *IMAGE.shape))
    return {}


def why_is_it_slow():
    return {"model": kiln.compile("minilm.onnx"), "feeds": TOKENS}


def why_is_it_wrong():
    damaged = normal(16, 16)
    damaged[3, 0] = np.nan
    save_encoder("damaged.onnx", damaged)
    np.savez("batch.npz", **TOKENS)
    graph = """(float[n, 8] x) => (float[n, 1] y) {
        square = Mul(x, x)  mean_square = ReduceMean(square, last)
        mean = ReduceMean(x, last)  square_mean = Mul(mean, mean)
        y = Sub(mean_square, square_mean)
    }"""
    save("variance.onnx", graph, last=[-1])
    np.save("offset.npy", normal(4, 8) + 1000)
    return {"model": kiln.compile("damaged.onnx"), "feeds": TOKENS}


def with_torch(**names):
    import torch

    import tensorkiln.torch

    torch.compiler.reset()
    return {"tensorkiln": tensorkiln, "torch": torch, "F": torch.nn.functional, **names}


def pytorch():
    torch = pytest.importorskip("torch")

    class Encoded(NamedTuple):
        last_hidden_state: torch.Tensor

    class Encoder(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return Encoded(super().forward(input_ids) * attention_mask[..., None])

    ids = torch.tensor([[0, 1, 2], [3, 2, 1]])
    module, model = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    return with_torch(module=module, model=model, x=torch.ones(2, 4), bert=Encoder(4, 8), ids=ids, mask=ids.sign())


def training():
    torch = pytest.importorskip("torch")

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1 = torch.nn.Linear(4, 3, bias=False)

        def forward(self, images):
            return self.fc1(images)

    class Outputs(NamedTuple):
        loss: Any

    class LanguageModel(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return Outputs(torch.nn.functional.cross_entropy(super().forward(input_ids).mT, labels))

    images, labels = torch.from_numpy(normal(2, 4)), torch.tensor([0, 2])
    fast = torch.compile(Classifier(), backend="tensorkiln")
    return with_torch(
        model=Classifier(),
        loader=[(images, labels)],
        language_model=LanguageModel(5, 5),
        padded_batches=[dict.fromkeys(["input_ids", "labels"], torch.randint(5, (2, n))) for n in (3, 4, 7, 2, 6)],
        train_one_batch=lambda: torch.nn.functional.cross_entropy(fast(images), labels).backward(),
    )


SCENES: dict[str, Callable[[], dict[str, Any]]] = {
    "README.md": language_models,
    "control-flow.md": control_flow,
    "frameworks.md": frameworks,
    "gpu.md": gpu,
    "language-models.md": language_models,
    "migrating.md": frameworks,
    "operators.md": operators,
    "precision.md": precision,
    "pytorch.md": pytorch,
    "quantization.md": quantization,
    "running.md": running,
    "services.md": services,
    "serving.md": language_models,
    "training.md": training,
    "why-is-it-slow.md": why_is_it_slow,
    "why-is-it-wrong.md": why_is_it_wrong,
}

#: A command on one of these finds a fault, as its page says, and so exits with status 1.
FAULTY_MODELS = {"damaged.onnx", "variance.onnx"}
