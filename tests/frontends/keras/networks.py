"""Small Keras networks, whose every weight matters."""

import numpy as np
import pytest

keras = pytest.importorskip("keras")
layers = keras.layers


def seeded(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values = rng.normal(0, 0.4, weight.shape)
        weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
    return model


def convolutional():
    x = images = keras.Input((12, 12, 3), name="images")
    x = layers.Conv2D(16, 3, 2, name="stem")(layers.ZeroPadding2D(name="margin")(x))
    x = layers.ReLU(6, name="relu")(layers.BatchNormalization(name="norm")(x))
    x = layers.BatchNormalization(name="second_norm")(layers.DepthwiseConv2D(3, padding="same", name="spatial")(x))
    x = layers.Dense(8, "gelu", name="mix")(layers.LayerNormalization(name="layer_norm")(x))
    return seeded(keras.Model(images, layers.Dense(5, name="logits")(layers.GlobalAveragePooling2D(name="pool")(x))))


def transformer():
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(30, 16, mask_zero=True, name="embedding")(tokens)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)]))
    return seeded(keras.Model(tokens, layers.Dense(16)(layers.Dense(32, "gelu")(x))))


def recurrent():
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x, mask = layers.Embedding(30, 8)(tokens), keras.ops.not_equal(tokens, 0)
    x = layers.Bidirectional(layers.LSTM(8, return_sequences=True))(x, mask=mask)
    return seeded(keras.Model(tokens, layers.GRU(8)(x, mask=mask)))


#: With padding at the end, and in the middle.
TEXTS = np.array([[3, 4, 5, 9, 0]], np.int32), np.array([[3, 0, 0], [1, 0, 2], [7, 8, 9]], np.int32)
