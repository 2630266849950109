"""Single operators at real sizes, beside ONNX Runtime. Run `python -m benchmarks.operators --help`."""
