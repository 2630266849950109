"""What optimum needs of `onnxruntime.transformers` to export and run models. The real package's takes its place."""
