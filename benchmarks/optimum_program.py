"""A program written for optimum and sentence-transformers, which knows nothing of Tensorkiln.

It runs in the environment of `benchmarks.optimum_pipelines`, which sends it requests as lines of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

# They come from the parent environment, and need a newer huggingface_hub than optimum allows.
sys.modules["diffusers"] = sys.modules["kernels"] = None

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import optimum.onnxruntime  # noqa: E402

_CLASSES = {
    "text-classification": "ORTModelForSequenceClassification",
    "text-generation": "ORTModelForCausalLM",
    "translation_en_to_de": "ORTModelForSeq2SeqLM",
    "automatic-speech-recognition": "ORTModelForSpeechSeq2Seq",
}
_loaded: dict[str, Callable[[], Any]] = {}


def export(task: str, repository: str, folder: str, keywords: dict[str, Any]) -> None:
    if task in _CLASSES:
        model = getattr(optimum.onnxruntime, _CLASSES[task]).from_pretrained(repository, export=True, **keywords)
    else:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(repository, backend="onnx", model_kwargs={"export": True})
    model.save_pretrained(folder)


def rewrite(source: str, folder: str, tool: str) -> None:
    """Takes an exported model through optimum's "optimizer" or its "quantizer"."""
    tools = optimum.onnxruntime
    if tool == "optimizer":
        tools.ORTOptimizer.from_pretrained(source).optimize(tools.AutoOptimizationConfig.O2(), folder, file_suffix=None)
    else:
        settings = tools.AutoQuantizationConfig.avx2(is_static=False)
        tools.ORTQuantizer.from_pretrained(source).quantize(settings, folder, file_suffix=None)


def load(task: str, repository: str, folder: str, inputs: list[Any], keywords: dict[str, Any], threads: int) -> float:
    """Gives the seconds that loading the model took."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if task not in _CLASSES:
        from sentence_transformers import SentenceTransformer

        start = time.perf_counter()
        encoder = SentenceTransformer(folder, backend="onnx", model_kwargs={"session_options": options})
        _loaded["call"] = lambda: encoder.encode(inputs).tolist()
        return time.perf_counter() - start
    kind, start = getattr(optimum.onnxruntime, _CLASSES[task]), time.perf_counter()
    model = kind.from_pretrained(folder, session_options=options)
    seconds = time.perf_counter() - start
    is_speech = task == "automatic-speech-recognition"
    pipeline = optimum.onnxruntime.pipeline(
        task, model, tokenizer=repository, feature_extractor=repository if is_speech else None
    )
    arguments = [np.float32(each) if is_speech else each for each in inputs]
    _loaded["call"] = lambda: pipeline(arguments, **keywords)
    return seconds


def call(seconds: float) -> tuple[list[float], Any]:
    """The durations of calls for about that long, and the last one's result."""
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        start = time.perf_counter()
        result = _loaded["call"]()
        durations.append(time.perf_counter() - start)
    return durations, result


_REQUESTS = {function.__name__: function for function in (export, rewrite, load, call)}

if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(_REQUESTS[name](*arguments)), file=replies, flush=True)
