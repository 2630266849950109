"""Tensorkiln inside PyTorch. Importing this adds the device "ocl"; `backend="tensorkiln"` needs no import."""

from tensorkiln.torch import requiring as _requiring  # noqa: F401
from tensorkiln.torch.compiler import FallbackWarning, backend
from tensorkiln.torch.diagnosing.following import trace
from tensorkiln.torch.diagnosing.profiling import profile
from tensorkiln.torch.eager import registration as _offering
from tensorkiln.torch.training.step import train_step

__all__ = ["FallbackWarning", "backend", "profile", "trace", "train_step"]

_offering.offer()
