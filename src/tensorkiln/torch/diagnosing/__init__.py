"""The profiler and the tracer, for whatever a block of PyTorch code runs through Tensorkiln."""
