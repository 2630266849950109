"""GEMM and GEMV on CPUs."""
