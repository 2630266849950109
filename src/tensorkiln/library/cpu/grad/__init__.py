"""Backward kernels on CPUs."""
