"""Programs that write the models which nobody publishes as ONNX. Each runs in a process of its own."""
