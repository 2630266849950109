"""Static post-training quantisation (PTQ), from a float model and calibration samples to standard QDQ ONNX.

`quantizer.py` has the steps in their order.
"""
