"""Reads ONNX models."""

from tensorkiln.frontends.onnx.reading import Imported, read

__all__ = ["Imported", "read"]
