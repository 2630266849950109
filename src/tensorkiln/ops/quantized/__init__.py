"""Quantisation, and products of quantised tensors."""
