"""Tensorkiln inside PyTorch. `torch.compile(module, backend="tensorkiln")` needs no import of this package."""

from tensorkiln.torch.compiler import FallbackWarning, backend
from tensorkiln.torch.training.step import train_step

__all__ = ["FallbackWarning", "backend", "train_step"]
