"""What the tests of the OpenCL driver share. A kernel takes PoCL long to build, so they use few."""

import numpy as np

import tensorkiln as kiln
from tensorkiln.runtime.opencl import device as opened
from tests.frontends.onnx.spelling import parse

SMALL_DEVICE = "buffer=64KiB,local=32KiB,fp64=0"


def on_device(model, **options):
    return kiln.compile(parse(model) if isinstance(model, str) else model, device="opencl", **options)


def adder(**options):
    return on_device("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }", **options)


def ramp(count):
    return np.arange(count, dtype=np.float32)


def start_afresh(monkeypatch):
    """From here on, a device has none of the programs and verdicts of this process, as in a new one."""
    monkeypatch.setattr(opened, "_opened", {})
