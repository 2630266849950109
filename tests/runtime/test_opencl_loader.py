"""Which OpenCL loader our own calls go to."""

import sys
from pathlib import Path

import pytest

from tensorkiln.runtime.opencl import calls


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere, functions are looked up through PyOpenCL itself")
def test_it_is_the_one_that_pyopencl_imports():
    name = Path(calls.loader()._name).name
    assert f"{name}\0".encode() in Path(calls.pyopencl()._cl.__file__).read_bytes()
    assert calls.calls().GetDeviceInfo(None, 0, 0, None, None) == calls.pyopencl().status_code.INVALID_DEVICE
