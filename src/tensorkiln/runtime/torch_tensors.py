"""PyTorch's element types and tensors, as ours. Only a tensor whose memory does not hold its values is copied."""

from __future__ import annotations

from typing import Any

import torch

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.torch_internals.tensors import is_zero_tensor

# PyTorch's integers of fewer than eight bits are names with no arithmetic behind them.
_DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.label): dtype
    for dtype in DType
    if hasattr(torch, dtype.label) and (dtype.bits >= 8 or dtype is DType.BOOL)
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}
#: The types that NumPy knows only through `ml_dtypes`. They cross as integers of their width.
_CARRIERS = {
    theirs: torch.int16 if ours.bits == 16 else torch.int8
    for theirs, ours in _DTYPES.items()
    if ours.is_storage and ours is not DType.FLOAT16
}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"works on the type {dtype}, which is not supported")
    return _DTYPES[dtype]


def torch_dtype_of(dtype: Any) -> torch.dtype:
    """Of one of NumPy's types."""
    return _TORCH_DTYPES[DType.of(dtype)]


def check_tensor(tensor: torch.Tensor) -> None:
    dtype_of(tensor.dtype)
    if tensor.device.type not in ("cpu", "ocl"):
        raise UnsupportedError(
            f"works on a tensor on the device '{tensor.device}', and only 'cpu' and 'ocl' are supported"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("works on a sparse or nested tensor, which is not supported")


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype in _CARRIERS:
        carried = resolved(tensor.detach()).view(_CARRIERS[tensor.dtype])
        return carried.numpy(force=True).view(_DTYPES[tensor.dtype].numpy)
    return tensor.numpy(force=True)


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """With its values in its memory. A negation may be pending, and autograd's zero tensors have no memory at all."""
    return tensor.clone() if tensor.is_neg() or is_zero_tensor(tensor) else tensor


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_TORCH_DTYPES[DType.of(array.dtype)])
