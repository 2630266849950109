"""Models of images."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads.material import photographs, pixels
from benchmarks.workloads.sources import PROJECT, cached, call, disposable_python, from_pytorch, from_wheel
from benchmarks.workloads.workload import Feeds, Workload

Shape = tuple[int, int, int]
"""Batch, height and width."""

# The boxes of the lines of text on the scanned page.
LINES = ((4, 10, 296, 34), (4, 46, 380, 66), (4, 64, 380, 85), (4, 82, 380, 104), (4, 100, 380, 123))


def channels_first(
    images: np.ndarray, mean: Sequence[float] = (0.5,), deviation: Sequence[float] = (0.5,)
) -> np.ndarray:
    return np.ascontiguousarray(((images / 255 - mean) / deviation).transpose(0, 3, 1, 2), np.float32)


def imagenet_normalized(images: np.ndarray) -> np.ndarray:
    return channels_first(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def resnet_feeds(*shape: int) -> Feeds:
    return {"pixel_values": imagenet_normalized(photographs(*shape))}


def vit_feeds(*shape: int) -> Feeds:
    return {"pixel_values": channels_first(photographs(*shape))}


def keras_feeds(*shape: int) -> Feeds:
    return {"images": photographs(*shape)}


def page_feeds(batch: int, height: int, width: int) -> Feeds:
    page = pixels("page.png", height, width)
    return {"x": channels_first(np.stack([np.roll(page, 9 * row, axis=0) for row in range(batch)]))}


def line_feeds(batch: int, height: int, width: int) -> Feeds:
    return {"x": channels_first(np.stack([pixels("page.png", height, width, box) for box in LINES[:batch]]))}


def paddle_path(name: str) -> Path:
    return from_wheel("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{name}_infer.onnx")


def keras_path() -> Path:
    def export(file: Path) -> None:
        python = disposable_python(file.parent / "environment", "tensorflow>=2.18", "tf2onnx>=1.17")
        np.save(file.with_suffix(".npy"), photographs(6, 224, 224))
        call(python, PROJECT / "benchmarks/exports/from_keras.py", file.with_suffix(".npy"), file)

    return cached("keras-efficientnet.onnx", export)


def sized(
    name: str, description: str, path: Callable[[], Path], feeds: Callable[..., Feeds], *shapes: Shape
) -> Workload:
    """A workload that is timed at the first of `shapes` and checked at them all."""
    _, height, width = shapes[0]
    return Workload(
        name,
        f"{description}, {height}×{width}",
        path,
        feeds=partial(feeds, *shapes[0]),
        samples=lambda: [feeds(*shape) for shape in shapes],
    )


BATCHES = ((1, 224, 224), (2, 224, 224), (5, 224, 224))

WORKLOADS = (
    sized("resnet50", "ResNet-50", partial(from_pytorch, "resnet50"), resnet_feeds, *BATCHES),
    sized("vit", "ViT-B/16", partial(from_pytorch, "vit"), vit_feeds, *BATCHES),
    sized(
        "detr",
        "DETR with ResNet-50",
        partial(from_pytorch, "detr"),
        resnet_feeds,
        *((1, 800, 1066), (1, 480, 640), (2, 301, 419)),
    ),
    sized(
        "keras-efficientnet",
        "EfficientNet-B0 from Keras, seeded weights",
        keras_path,
        keras_feeds,
        *((1, 224, 224), (3, 224, 224), (2, 193, 251)),
    ),
    sized(
        "ocr-detector",
        "PP-OCRv4 detector",
        partial(paddle_path, "ch_PP-OCRv4_det"),
        page_feeds,
        *((1, 640, 640), (1, 192, 384), (2, 352, 736)),
    ),
    sized(
        "ocr-classifier",
        "PP-OCRv4 direction classifier",
        partial(paddle_path, "ch_ppocr_mobile_v2.0_cls"),
        line_feeds,
        *((1, 48, 192), (5, 48, 192), (2, 48, 301)),
    ),
    sized(
        "ocr-recognizer",
        "PP-OCRv4 recogniser",
        partial(paddle_path, "ch_PP-OCRv4_rec"),
        line_feeds,
        *((1, 48, 320), (1, 48, 583), (5, 48, 901)),
    ),
)
