"""What lies under a tensor: its TensorImpl, its storage, its pending negation and its hooks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

#: The attributes that hold the hooks on a tensor's gradient.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with a negation pending if there was none, and with none if there was."""
    return torch._neg_view(tensor)


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy-on-write clone."""
    return torch._lazy_clone(tensor)


def swap_impls(first: torch.Tensor, second: torch.Tensor) -> None:
    torch._C._swap_tensor_impl(first, second)


def forbid_data_pointer(tensor: torch.Tensor) -> None:
    """C++ code that asks for its address, in order to write there, gets an error."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def impl_use_count(tensor: torch.Tensor) -> int:
    return tensor._use_count()  # type: ignore[attr-defined,no-any-return]


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def wrapper_like(kind: Any, tensor: torch.Tensor) -> torch.Tensor:
    """An instance of a subclass of `Tensor`, with this one's metadata and no storage."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(kind, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)  # type: ignore[no-any-return]


@contextmanager
def without_subclass_overrides() -> Iterator[None]:
    """Turns off `__torch_function__` and `__torch_dispatch__`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def storage_id(storage: torch.UntypedStorage) -> int:
    """The same for all Python objects of one storage."""
    return int(storage._cdata)
