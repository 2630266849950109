"""Code for GPUs: the loop IR as OpenCL C 1.2."""

from tensorkiln.emit.opencl.kernels import ENTRY, KernelSource, kernel_source

__all__ = ["ENTRY", "KernelSource", "kernel_source"]
