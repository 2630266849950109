"""GEMM on GPUs."""
