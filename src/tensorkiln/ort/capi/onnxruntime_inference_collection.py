"""Where ONNX Runtime keeps its session and values."""

from tensorkiln.ort.memory import OrtDevice
from tensorkiln.ort.session import InferenceSession, IOBinding
from tensorkiln.ort.values import OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
