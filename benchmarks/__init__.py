"""Tensorkiln measured beside its peers, on real models. Run `python -m benchmarks --help`."""

import os

# Importing ONNX Runtime, even for its quantiser, would start its uploader of usage events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
