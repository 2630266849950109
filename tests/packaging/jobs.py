"""The main job of an extra, for a Python that has only that one: `python jobs.py EXTRA [FILE]`."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np

import tensorkiln as kiln

X = np.random.default_rng(0).standard_normal((5, 64), np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def hub():
    model, ids = kiln.compile("hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), np.array([[101, 102]])
    assert model(ids, np.ones_like(ids), np.zeros_like(ids)).shape == (1, 2, 384)


def opencl():
    assert_close(kiln.compile("model.onnx", device="opencl")(X), kiln.compile("model.onnx")(X))


def torch():
    import torch

    module, x = torch.nn.Linear(64, 8).requires_grad_(False), torch.from_numpy(X)
    assert_close(torch.compile(module, backend="tensorkiln")(x), module(x))


def jax():
    import jax

    assert_close(kiln.compile(jax.jit(jax.nn.softmax), example_inputs=(X,))(X), jax.nn.softmax(X))


def tensorflow():
    import keras

    (model := keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])).save("model.keras")
    assert_close(kiln.compile("model.keras")(X), model(X))


def tflite(file):
    from ai_edge_litert.interpreter import Interpreter

    model, interpreter = kiln.compile(file), Interpreter(file)
    x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    assert_close(model(x), interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def paddle():
    import paddle

    layer = paddle.nn.Linear(64, 8)
    paddle.jit.save(layer, "paddle_inference/inference", [paddle.static.InputSpec([None, 64])])
    assert_close(kiln.compile("paddle_inference")(X), layer(paddle.to_tensor(X)).numpy())


def llm(file):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for model in file, "hf:HuggingFaceTB/SmolLM2-135M-Instruct":
        lm = kiln.language_model(model)
        assert "Paris" in "".join(token.text for token in lm.chat(question, max_tokens=16, temperature=0))
    assert "".join(token.text for token in lm.chat(question, json_schema={"const": "Paris"})) == '"Paris"'


def serve():
    command = [sys.executable, "-m", "tensorkiln", "serve", "model.onnx", "--port", "0"]
    body = json.dumps({"inputs": [{"name": "x", "shape": X.shape, "datatype": "FP32", "data": X.tolist()}]}).encode()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if line.startswith("Serving at")).split()[-1]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            (y,) = json.load(direct.open(f"{address}/v2/models/model/infer", body))["outputs"]
        finally:
            server.terminate()
    assert_close(np.reshape(y["data"], y["shape"]), kiln.compile("model.onnx")(X))


def ray():
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"id": range(len(X)), "x": X.tolist()}), "rows.parquet")
    subprocess.run([sys.executable, "examples/batch_inference.py", "model.onnx", "rows.parquet", "out"], check=True)
    assert_close(parquet.read_table("out").sort_by("id")["y"].to_pylist(), kiln.compile("model.onnx")(X))


def demo():
    subprocess.run([sys.executable, "examples/semantic_search.py"], check=True)


def diffusion():
    from PIL import Image

    subprocess.run([sys.executable, "-m", "examples.diffusion", "--steps", "5", "-o", "picture.png"], check=True)
    assert np.asarray(Image.open("picture.png")).std() > 5


def finetune():
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(vocab_size=len(tokenizer), hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    for each in (LlamaForCausalLM(config), tokenizer):
        each.save_pretrained("model")
    subprocess.run([sys.executable, "examples/fine_tune_chat.py", "adapter", "--model", "model"], check=True)
    assert Path("adapter/adapter_model.safetensors").exists()


def speech(model, recording, word):
    command = [sys.executable, "-m", "examples.speech", model, recording]
    assert word in subprocess.check_output(command, text=True).lower()


if __name__ == "__main__":
    assert "site-packages" in kiln.__file__
    globals()[sys.argv[1]](*sys.argv[2:])
