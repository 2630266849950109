"""Zalando's Fashion-MNIST, from Debian's `dataset-fashion-mnist`, and a classifier that is trained on first use."""

import gzip
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads.sources import cached, call

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def labelled_images(part: str) -> tuple[np.ndarray, np.ndarray]:
    """`part` is "train" or "t10k". The pixels lie between 0 and 1."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return pixels.reshape(-1, 1, 28, 28) / np.float32(255), labels.astype(np.int64)


def classifier_path() -> Path:
    return cached("fashion-mnist.onnx", partial(call, sys.executable, "-m", "benchmarks.exports.fashion"))
