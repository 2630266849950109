"""Registering "ocl" as PyTorch's PrivateUse1 backend, at once or lazily.

Once it knows the name, its autograd engine takes that device for the process's one accelerator, and fails on tensors of
any other, such as CUDA. That cannot be undone. So beside another accelerator registration waits for `to("ocl")`.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.process.locks import Lock
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.privateuse1 import NAME

_registration_lock = Lock()


class _Backend(ModuleType):
    """`torch.ocl`, with what PyTorch asks of a device's module."""

    _is_started = False

    def is_available(self) -> bool:
        return bool(self._count())

    def is_initialized(self) -> bool:
        return self._is_started

    def device_count(self) -> int:
        return self._count()

    def current_device(self) -> int:
        return 0

    def synchronize(self, device: object = None) -> None:
        """Waits until all queued operators have run."""
        from tensorkiln.torch.eager.memory import ocl_device

        ocl_device().wait()

    def manual_seed_all(self, seed: int) -> None:
        """The device's random numbers follow the CPU's generator, which is also the one whose state counts."""

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []

    def _count(self) -> int:
        """PyTorch's own code asks in any program that traces, which is no reason to load OpenCL's drivers."""
        from tensorkiln.runtime.opencl.discovery import all_devices

        is_pytorch = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
        return int(self._is_started if is_pytorch else bool(all_devices()))

    def _is_in_bad_fork(self) -> bool:
        return False

    def _lazy_init(self) -> None:
        from tensorkiln.torch.eager import kernels

        with _registration_lock:
            if not self._is_started:
                privateuse1.check_interface()
                kernels.start()
                self._is_started = True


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
        if isinstance(getattr(torch, NAME, None), _Backend):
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
        privateuse1.register_name(_Backend(f"torch.{NAME}"), displaces=bool(other))
        privateuse1.register_serialization(_restore)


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
