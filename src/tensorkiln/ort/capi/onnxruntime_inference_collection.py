"""Where ONNX Runtime keeps its session and values."""

from tensorkiln.ort.session import InferenceSession, IOBinding
from tensorkiln.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
