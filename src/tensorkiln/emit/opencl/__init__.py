"""Code for GPUs: the loop IR as OpenCL C 1.2."""

from tensorkiln.emit.opencl.kernels import ENTRY, Source, kernel_source

__all__ = ["ENTRY", "Source", "kernel_source"]
