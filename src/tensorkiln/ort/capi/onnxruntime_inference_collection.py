"""Where ONNX Runtime keeps its session and values."""

from tensorkiln.ort.binding import IOBinding
from tensorkiln.ort.session import InferenceSession
from tensorkiln.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
