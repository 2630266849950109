"""Tensors into compiled code and out of it, by address. PyTorch owns all of the memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.partition import is_guarded, is_strided
from tensorkiln.frontends.torch.strides import dense_order, memory_order
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.runtime.addresses import view_at
from tensorkiln.runtime.torch_tensors import dtype_of, resolved
from tensorkiln.torch.eager import memory


class InputView:
    """Shows a tensor as the array that `regions.network_of` expects, which does not keep the tensor alive."""

    def __init__(self, node: Node) -> None:
        example = example_of(node)
        self._dtype, self._is_strided = dtype_of(example.dtype).numpy, is_strided(node)
        order = memory_order(example)
        self._order = None if order == sorted(order) else order
        # With its sizes and strides settled, a tensor at the same address is the same array.
        self._recurs = is_guarded(node) and is_fixed([*example.shape, *example.stride()])
        self._latest: tuple[int, Array] | None = None

    def __call__(self, tensor: torch.Tensor, copies: list[torch.Tensor]) -> Array:
        """A tensor that lies otherwise than tracing foresaw, or is not `resolved`, is copied into `copies`."""
        address, latest = tensor.data_ptr(), self._latest
        if latest is not None and latest[0] == address:
            return latest[1]
        if tensor.is_neg() or (not address and tensor.numel()):
            copies.append(tensor := resolved(_spanned(tensor)).as_strided(tensor.shape, tensor.stride()))
            address = tensor.data_ptr()
        if self._is_strided:
            array = view_at(address, (memory.span(tensor.shape, tensor.stride()),), self._dtype)
        else:
            stored = tensor if self._order is None else tensor.permute(self._order)
            if not stored.is_contiguous():
                copies.append(stored.clone(memory_format=torch.contiguous_format))
                return view_at(copies[-1].data_ptr(), stored.shape, self._dtype)
            array = view_at(address, stored.shape, self._dtype)
        if self._recurs:
            self._latest = address, array
        return array


def _spanned(tensor: torch.Tensor) -> torch.Tensor:
    """All of its memory from the first element to the last."""
    return tensor.as_strided([memory.span(tensor.shape, tensor.stride())], [1])


def entrance_for(node: Node) -> Callable[[torch.Tensor, list[torch.Tensor]], Any]:
    example = example_of(node)
    if example.is_cpu:
        return InputView(node)
    if is_strided(node):
        return lambda x, _: memory.load(resolved(_spanned(x)), (0,))
    order = tuple(memory_order(example))
    return lambda x, _: memory.load(resolved(x), order)


class OutputAllocator:
    """Makes the tensor for a result, with the strides that eager PyTorch would give it."""

    def __init__(self, example: torch.Tensor) -> None:
        self._dtype, self._array_dtype = example.dtype, dtype_of(example.dtype).numpy
        self._order = memory_order(example)
        self._places = [self._order.index(axis) for axis in range(example.dim())]
        # An axis of size 1 may have any stride, and PyTorch tells memory formats apart by it.
        is_known = is_fixed(example.stride()) and dense_order(example) is not None
        self._strides = tuple(map(int, example.stride())) if is_known else None

    def __call__(self, stored_shape: tuple[int, ...]) -> tuple[torch.Tensor, Array]:
        shape = [stored_shape[place] for place in self._places]
        if self._strides is None:
            tensor = torch.empty_permuted(shape, self._order, dtype=self._dtype, device="cpu")
        else:
            tensor = torch.empty_strided(shape, self._strides, dtype=self._dtype, device="cpu")
        return tensor, view_at(tensor.data_ptr(), stored_shape, self._array_dtype)
