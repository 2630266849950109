"""The OpenCL device that "ocl" stands for."""

from __future__ import annotations

from functools import cache

from tensorkiln.api.options import check_device
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.torch.options import BackendOptions


@cache
def ocl_options() -> BackendOptions:
    from tensorkiln.api.devices import working_unit

    # Operators are compiled long before they are built, so the matrix unit's trial cannot wait for a build.
    working_unit(ocl_device())
    return BackendOptions.checked({"device": "opencl"})


@cache
def ocl_device() -> Device:
    return open_device(check_device("opencl"))
