"""Convolution on CPUs: implicit GEMM, direct convolution of thin layers, and Winograd."""
