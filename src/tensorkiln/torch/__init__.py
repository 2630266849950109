"""Tensorkiln inside PyTorch: `torch.compile(module, backend="tensorkiln")`, which needs no import of this package."""

from tensorkiln.torch.compiler import FallbackWarning, backend

__all__ = ["FallbackWarning", "backend"]
