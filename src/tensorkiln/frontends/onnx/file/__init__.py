"""Decoding ONNX files, with their weights mapped and not copied."""
