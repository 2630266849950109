"""The Paddle front end: inference models, old and new, through paddle2onnx."""
