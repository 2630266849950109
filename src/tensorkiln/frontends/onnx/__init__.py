"""Reads ONNX models."""

from tensorkiln.frontends.onnx.reader import Imported, read

__all__ = ["Imported", "read"]
