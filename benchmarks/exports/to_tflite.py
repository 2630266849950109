"""Convert Keras networks as a user would: `python -m benchmarks.exports.to_tflite NETWORK FOLDER FORM...`.

The weights are seeded, not trained. The form "onnx" is the same network through tf2onnx.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers

from benchmarks.exports import from_keras
from benchmarks.workloads.tflite_files import samples


def classifier(application, **options) -> keras.Model:
    images = keras.Input((224, 224, 3), name="images")
    body = application(weights=None, input_tensor=images, include_top=False, pooling="avg", **options)
    model = keras.Model(images, layers.Dense(1000, name="logits")(body.output))
    from_keras.learn_statistics(model, samples("images", 4))
    return model


def transformer() -> keras.Model:
    """An encoder of MiniLM's sizes."""
    tokens = keras.Input((128,), dtype="int32", name="tokens")
    x = layers.Embedding(8192, 384)(tokens) + np.random.default_rng(0).normal(0, 0.02, (128, 384)).astype("float32")
    x = layers.LayerNormalization()(x)
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(12, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(384)(layers.Dense(1536, activation="gelu")(x)))
    return keras.Model(tokens, x)


def recurrent() -> keras.Model:
    """The converter takes a recurrent layer only with a fixed batch."""
    frames = keras.Input((100, 80), batch_size=1, name="frames")
    x = layers.GRU(256, return_sequences=True)(layers.LSTM(256, return_sequences=True)(frames))
    return keras.Model(frames, layers.Dense(64)(x))


NETWORKS = {
    "mobilenet-v2": lambda: classifier(applications.MobileNetV2),
    "mobilenet-v3": lambda: classifier(applications.MobileNetV3Large, include_preprocessing=False),
    "efficientnet-b0": lambda: classifier(applications.EfficientNetB0),
    "resnet-50": lambda: classifier(applications.ResNet50),
    "transformer": transformer,
    "recurrent": recurrent,
}


def convert(model: keras.Model, form: str) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [] if form == "fp32" else [tf.lite.Optimize.DEFAULT]
    if form == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    if form == "int8":
        converter.representative_dataset = lambda: ([x[None]] for x in samples(model.inputs[0].name, 4))
    return converter.convert()


def export(model: keras.Model, file: Path) -> None:
    import tf2onnx

    for layer in model.layers:
        # Held as tensors, these two would become inputs of the exported model.
        if isinstance(layer, layers.Normalization):
            layer.mean, layer.variance = np.asarray(layer.mean), np.asarray(layer.variance)
    (x,) = model.inputs
    function = tf.function(lambda x: model(x, training=False))
    tf2onnx.convert.from_function(function, [tf.TensorSpec(x.shape, x.dtype, name=x.name)], output_path=file)


if __name__ == "__main__":
    name, folder, *forms = sys.argv[1:]
    keras.utils.set_random_seed(0)
    network = NETWORKS[name]()
    Path(folder).mkdir()
    for form in forms:
        if form == "onnx":
            export(network, Path(folder, "model.onnx"))
        else:
            Path(folder, f"{form}.tflite").write_bytes(convert(network, form))
