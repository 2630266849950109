"""Reduced precision: fp16 and bf16 storage; bf16, int16 and int8 products; and the cost model that chooses them."""
