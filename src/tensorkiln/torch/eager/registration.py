"""Registering "ocl" as PyTorch's PrivateUse1 backend, at once or lazily.

Once it knows the name, its autograd engine takes that device for the process's one accelerator, and fails on tensors of
any other, such as CUDA. That cannot be undone. So beside another accelerator registration waits for `to("ocl")`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.process.locks import Lock
from tensorkiln.torch.eager.backend import Backend
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.privateuse1 import NAME

#: What `torch.accelerator` would ask of an allocator or a device guard in C++.
_ACCELERATOR_FUNCTIONS = """
    synchronize empty_cache memory_stats memory_allocated memory_reserved max_memory_allocated max_memory_reserved
    reset_peak_memory_stats reset_accumulated_memory_stats
"""

_registration_lock = Lock()


def register_lazily() -> None:
    """Makes `to("ocl")` work, or say why it cannot, and changes nothing else that a program could see."""
    if _why_unavailable():
        _register_on_first_use(torch.nn.Module)
    elif _other_accelerator():
        _register_on_first_use(torch.nn.Module)
        _register_on_first_use(torch.Tensor)
    else:
        register()


def register() -> None:
    with _registration_lock:
        if isinstance(getattr(torch, NAME, None), Backend):
            return
        if reason := _why_unavailable():
            raise DeviceError(f"the device '{NAME}' is not available, since {reason}.")
        if other := _other_accelerator():
            warnings.warn(
                f"PyTorch allows one accelerator in a process, and that is now '{NAME}': backward passes on '{other}' "
                "will fail from here on. train_step(..., device='opencl') has no such effect.",
                RuntimeWarning,
                stacklevel=3,
            )
        privateuse1.register_name(Backend(f"torch.{NAME}"), displaces=bool(other))
        privateuse1.register_serialization(_restore)


def make_accelerator() -> None:
    """Has `torch.accelerator` stand for the device, which scripts and data loaders then choose by themselves."""
    register()
    backend = getattr(torch, NAME)
    backend.is_accelerator = True
    privateuse1.answer_as_accelerator()
    for name in _ACCELERATOR_FUNCTIONS.split():
        setattr(torch.accelerator, name, getattr(backend, name))
    torch.accelerator.get_memory_info = backend.mem_get_info


def _why_unavailable() -> str | None:
    if find_spec("pyopencl") is None:
        return "pyopencl is not installed. Run `pip install 'tensorkiln[opencl]'`"
    if owner := privateuse1.owner():
        return f"PyTorch has room for one such device, and another package has put its '{owner}' there"
    return None


def _other_accelerator() -> str | None:
    """Counting devices, unlike asking whether CUDA is available, leaves the process free to fork."""
    other = torch.accelerator.current_accelerator()
    return other.type if other and torch.get_device_module(other).device_count() else None


def _register_on_first_use(kind: Any) -> None:
    original: Callable[..., Any] = kind.to

    @functools.wraps(original)
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get("device")
        if type(named) is str and named.startswith(NAME) and privateuse1.owner() != NAME:
            register()
        return original(self, *args, **kwargs)

    kind.to = to


def _restore(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to(NAME).untyped_storage()
