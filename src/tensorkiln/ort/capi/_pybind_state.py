"""ONNX Runtime's other name for `onnxruntime_pybind11_state`."""

from tensorkiln.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
from tensorkiln.ort.real_package import native_helper

__getattr__ = native_helper
