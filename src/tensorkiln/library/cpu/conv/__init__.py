"""Convolution on CPUs: implicit GEMM, depthwise and Winograd."""
