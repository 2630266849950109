"""Weights in block formats on GPUs: their layout, the GEMV that decodes tokens, and the GEMM that takes prompts."""
