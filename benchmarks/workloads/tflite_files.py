"""TFLite files: Keras networks in each form that the converter writes, and models that MediaPipe publishes."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.workloads import material
from benchmarks.workloads.sources import cached, call, from_wheel

#: For each network of `benchmarks.exports.to_tflite`, its title and its forms.
FORMS = {
    "mobilenet-v2": ("MobileNetV2", "fp32", "fp16", "dynamic", "int8"),
    "mobilenet-v3": ("MobileNetV3-Large", "fp32", "int8"),
    "efficientnet-b0": ("EfficientNet-B0", "fp32", "int8"),
    "resnet-50": ("ResNet-50", "fp32", "int8"),
    "transformer": ("An encoder of MiniLM's sizes, 128 tokens", "fp32", "dynamic", "int8"),
    "recurrent": ("An LSTM and a GRU of 256, 100 steps", "fp32"),
}
#: Trained models with fp16 weights, by their place in the wheel.
PUBLISHED = {
    "face-detection": "face_detection/face_detection_full_range_sparse",
    "hand-landmarks": "hand_landmark/hand_landmark_full",
    "palm-detection": "palm_detection/palm_detection_full",
    "pose-landmarks": "pose_landmark/pose_landmark_full",
    "selfie-segmentation": "selfie_segmentation/selfie_segmentation",
}


def converted(network: str, form: str) -> Path:
    """The form "onnx" is the float network through tf2onnx."""

    def convert(folder: Path) -> None:
        call(sys.executable, "-m", "benchmarks.exports.to_tflite", network, folder, *FORMS[network][1:], "onnx")

    return cached(f"{network}-tflite", convert) / ("model.onnx" if form == "onnx" else f"{form}.tflite")


def published(name: str) -> Path:
    return from_wheel("mediapipe==0.10.14", f"mediapipe/modules/{PUBLISHED[name]}.tflite", "manylinux2014_x86_64")


def samples(name: str, count: int) -> np.ndarray:
    """A batch for the converted networks' input of that name."""
    generator = np.random.default_rng(0)
    if name == "tokens":
        return generator.integers(0, 8192, (count, 128), np.int32)
    if name == "frames":
        return generator.standard_normal((count, 100, 80), np.float32)
    return material.photographs(count, 224, 224) / 127.5 - 1
