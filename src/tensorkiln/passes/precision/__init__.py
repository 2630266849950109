"""Reduced precision: fp16 and bf16 storage, and int8."""
