"""Save Paddle models with their inputs and Paddle's own results: `python models.py FOLDER NAME...`.

FLAGS_enable_pir_api=0 in the environment gives the old format.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from paddle.vision import models


class Small(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.Hardswish(), nn.MaxPool2D(2))
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        features = self.body(image)
        return nn.functional.softmax(self.head(features.mean([2, 3]))), features


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu"), 2)

    def forward(self, tokens):
        return self.layers(self.embedding(tokens))


class Recognizer(nn.Layer):
    """A CRNN, as PaddleOCR's text recognisers are."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2D(3, 8, 3, 2, 1), nn.Linear(32, 10)
        self.lstm = nn.LSTM(8, 16, 2, "bidirectional")

    def forward(self, image):
        return self.head(self.lstm(self.conv(image).mean(2).transpose([0, 2, 1]))[0])


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        while y.abs().max() < 20:
            y = y * 2
        return y + 1 if x.shape[0] > 1 else y.tanh()


class Attributes(nn.Layer):
    """paddle2onnx alone refuses some of these, and converts the others wrongly."""

    def forward(self, image):
        f = nn.functional
        resized, padded = f.interpolate(image, scale_factor=2), f.pad(image, [1, 0, 0, 2], value=0.7)
        activations = f.leaky_relu(image, 0.3), f.softplus(image), f.gelu(image, True), f.hardtanh(image, -0.3, 0.4)
        return resized, padded, *activations, image.abs().sum(), paddle.masked_select(image, image > 1)


class Unconvertible(nn.Layer):
    def forward(self, x):
        return paddle.linalg.matrix_power(x, 3)


IMAGES = InputSpec([None, 3, None, None], name="image"), [(1, 3, 64, 64), (3, 3, 96, 64)]
#: The class, its input, and the shapes to try.
MODELS = {
    "small": (Small, *IMAGES),
    "encoder": (Encoder, InputSpec([None, None], "int64", "tokens"), [(1, 7), (3, 20)]),
    "recognizer": (Recognizer, *IMAGES),
    "branching": (Branching, InputSpec([None, 4], name="x"), [(1, 4), (3, 4)]),
    "attributes": (Attributes, *IMAGES),
    "unconvertible": (Unconvertible, InputSpec([4, 4], name="x"), []),
    "resnet": (models.resnet18, *IMAGES),
    "mobilenet": (models.mobilenet_v3_small, *IMAGES),
}


def save(name, folder):
    make, spec, shapes = MODELS[name]
    paddle.seed(0)
    layer, generator = make(), np.random.default_rng(0)
    is_float = spec.dtype == paddle.float32
    inputs = [generator.standard_normal(x, np.float32) if is_float else generator.integers(0, 100, x) for x in shapes]
    # With the batch norms' initial statistics the signal fades, and any answer agrees.
    for norm in (each for each in layer.sublayers() if isinstance(each, nn.BatchNorm2D)):
        norm._momentum = 0.0
    with paddle.no_grad():
        for x in inputs:
            layer(paddle.to_tensor(x))
        layer.eval()
        for number, x in enumerate(inputs):
            results = paddle.utils.flatten(layer(paddle.to_tensor(x)))
            np.savez(folder / f"{name}-{number}.npz", x, *(y.numpy() for y in results))
    paddle.jit.save(paddle.jit.to_static(layer, [spec], full_graph=True), str(folder / name / "inference"))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        save(name, Path(sys.argv[1]))
