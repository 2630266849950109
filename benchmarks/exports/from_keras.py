"""Export EfficientNet-B0 from Keras through tf2onnx: `python from_keras.py PHOTOGRAPHS.npy FILE`.

The weights are seeded, not trained. The graph is what a user's would be: channels last, with sizes left open.
"""

import sys

import keras
import numpy as np
import tensorflow as tf
import tf2onnx


def build() -> keras.Model:
    keras.utils.set_random_seed(0)
    images = keras.Input((None, None, 3), name="images")
    body = keras.applications.EfficientNetB0(weights=None, input_tensor=images, include_top=False, pooling="avg")
    return keras.Model(images, keras.layers.Dense(1000, name="logits")(body.output))


def learn_statistics(model: keras.Model, photographs: np.ndarray) -> None:
    """Fit the batch norms to real images. With their initial statistics the signal fades, and any answer agrees."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(photographs, training=True)


def export(model: keras.Model, file: str) -> None:
    for layer in model.layers:
        # Held as tensors, these two would become inputs of the exported model.
        if isinstance(layer, keras.layers.Normalization):
            layer.mean, layer.variance = np.asarray(layer.mean), np.asarray(layer.variance)
    signature = [tf.TensorSpec(model.input_shape, tf.float32, name="images")]
    function = tf.function(lambda images: {"logits": model(images, training=False)})
    tf2onnx.convert.from_function(function, input_signature=signature, output_path=file)


if __name__ == "__main__":
    network = build()
    learn_statistics(network, np.load(sys.argv[1]))
    export(network, sys.argv[2])
