"""Backward operators."""
