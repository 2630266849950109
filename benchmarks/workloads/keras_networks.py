"""Keras networks with seeded weights, each kept as a `.keras` file, and their twins from PyTorch, as ONNX files."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import applications, layers

from benchmarks.exports.from_keras import learn_statistics
from benchmarks.workloads import WORKLOADS, Feeds, material
from benchmarks.workloads.sources import cached, call

VOCABULARY = 30522


@dataclass(frozen=True)
class Network:
    title: str
    build: Callable[[], keras.Model]
    #: The input for a batch of that size.
    inputs: Callable[[int], Any]
    #: The same network from PyTorch, with weights of its own, and its feeds.
    twin: Callable[[], tuple[Path, Feeds]] | None = None


def path(name: str) -> Path:
    def save(file: Path) -> None:
        keras.utils.set_random_seed(0)
        NETWORKS[name].build().save(file)

    return cached(f"{name}.keras", save)


def pictures(batch: int, size: int = 224) -> np.ndarray:
    return material.photographs(batch, size, size) / 127.5 - 1


def text(batch: int, length: int = 128) -> np.ndarray:
    """Each row has more padding than the one before."""
    ids = np.random.default_rng(batch).integers(1, VOCABULARY, (batch, length), np.int32)
    return ids * (np.arange(length) < length - 7 * np.arange(batch)[:, None])


def classifier(application: Callable[..., keras.Model], size: int = 224, **options: Any) -> keras.Model:
    """It gives logits, since a seeded softmax is nearly flat, and would agree with anything."""
    model = application(weights=None, classifier_activation=None, **options)
    rng = np.random.default_rng(0)
    for weight in model.weights:
        # ConvNeXt's layer scales start at 1e-6, which would hide its blocks.
        if weight.name in ("gamma", "beta", "bias") or "layer_scale" in weight.path:
            weight.assign(rng.normal(weight.name != "beta" and weight.name != "bias", 0.1, weight.shape))
    learn_statistics(model, pictures(4, size))
    return model


def transformer() -> keras.Model:
    """An encoder of MiniLM-L6's sizes. The padding's mask reaches each attention."""
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(VOCABULARY, 384, mask_zero=True)(tokens)
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = layers.LayerNormalization()(layers.Add()([x, layers.Embedding(512, 384)(positions)]))
    mask = keras.ops.not_equal(tokens, 0)[:, None, :]
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(12, 32)(x, x, attention_mask=mask))
        x = layers.LayerNormalization()(x + layers.Dense(384)(layers.Dense(1536, activation="gelu")(x)))
    return keras.Model(tokens, x)


def recurrent() -> keras.Model:
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(VOCABULARY, 128, mask_zero=True, embeddings_initializer="he_normal")(tokens)
    x = layers.Bidirectional(layers.LSTM(128, return_sequences=True))(x * 100, mask=keras.ops.not_equal(tokens, 0))
    return keras.Model(tokens, layers.Dense(8)(layers.GRU(256)(x, mask=keras.ops.not_equal(tokens, 0))))


def exported(name: str) -> tuple[Path, Feeds]:
    def export(file: Path) -> None:
        call(sys.executable, "-m", "benchmarks.exports.keras_twins", name, file)

    feeds = {"x": text(1).astype(np.int64) if name == "recurrent" else pictures(1).transpose(0, 3, 1, 2).copy()}
    return cached(f"{name}-twin.onnx", export), feeds


def _application(
    name: str, title: str, application: Any, size: int = 224, has_twin: bool = True, **options: Any
) -> Any:
    build, twin = partial(classifier, application, size, **options), partial(exported, name) if has_twin else None
    return name, Network(f"{title}, {size}×{size}", build, partial(pictures, size=size), twin)


NETWORKS: dict[str, Network] = dict(
    [
        _application("resnet50", "ResNet-50", applications.ResNet50),
        _application("mobilenet-v2", "MobileNetV2", applications.MobileNetV2),
        _application("efficientnet-b0", "EfficientNet-B0", applications.EfficientNetB0),
        _application("convnext", "ConvNeXt-Tiny", applications.ConvNeXtTiny, include_preprocessing=False),
        _application("densenet121", "DenseNet-121", applications.DenseNet121, has_twin=False),
        _application("inception-v3", "Inception v3", applications.InceptionV3, 299, has_twin=False),
    ],
    transformer=Network(
        "Transformer of MiniLM's sizes, 128 tokens",
        transformer,
        text,
        lambda: (WORKLOADS["minilm-128"].path(), WORKLOADS["minilm-128"].feeds()),
    ),
    recurrent=Network("Masked bidirectional LSTM and GRU, 128 steps", recurrent, text, partial(exported, "recurrent")),
)
