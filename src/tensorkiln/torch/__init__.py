"""Tensorkiln inside PyTorch. Importing this adds the device "ocl"; `backend="tensorkiln"` needs no import."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError("tensorkiln.torch needs PyTorch: pip install 'tensorkiln[torch]'", name="torch")

from tensorkiln.torch.compiler import FallbackWarning, backend
from tensorkiln.torch.diagnostics import profile, trace
from tensorkiln.torch.eager import registration as _registration
from tensorkiln.torch.training.step import train_step

__all__ = ["FallbackWarning", "backend", "profile", "trace", "train_step"]

_registration.register_lazily()
