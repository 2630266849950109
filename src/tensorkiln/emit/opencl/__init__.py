"""Code for GPUs: the loop IR as OpenCL C 1.2."""

from tensorkiln.emit.opencl.kernels import KernelSource, kernel_source
from tensorkiln.runtime.opencl.code import ENTRY

__all__ = ["ENTRY", "KernelSource", "kernel_source"]
