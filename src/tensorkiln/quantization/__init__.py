"""From a float model and samples of its inputs to standard QDQ ONNX. `quantizer.py` has the steps in their order."""
