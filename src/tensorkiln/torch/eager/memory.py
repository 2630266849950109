"""Loads and stores between strided tensors on "ocl" and the row-major tensors that compiled code takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_array, as_tensor, dtype_of, torch_dtype_of
from tensorkiln.sizes import strides_of
from tensorkiln.torch.eager import backlog
from tensorkiln.torch.eager.device import ocl_device as ocl_device
from tensorkiln.torch.eager.strided import StridedCopy
from tensorkiln.torch_internals import privateuse1

Order = tuple[int, ...]
Shape = tuple[int, ...]

_MAX_LAYOUTS = 4096
_BYTE = np.dtype(np.uint8)


class Storage(privateuse1.OclStorage):
    @cached_property
    def memory(self) -> DeviceTensor:
        """Most storages are given theirs. One that is made behind a backlog takes none until its turn."""
        return tensors.empty(ocl_device(), (self.nbytes(),), _BYTE)


@dataclass(frozen=True)
class Layout:
    """How to read and write the tensors on the device that have one type, shape and strides. It ignores the backlog."""

    #: With the axes in the order in which compiled code has them.
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    nbytes: int
    is_dense: bool
    #: The shape that compiled code sees, which has the same elements.
    seen: Shape

    @staticmethod
    def of(tensor: torch.Tensor, order: Order, *, is_flat: bool = False) -> Layout:
        return _layout(tensor.shape, tensor.stride(), tensor.dtype, order, is_flat)

    @cached_property
    def strided(self) -> StridedCopy:
        return StridedCopy(self.shape, self.strides, self.dtype.itemsize)

    def prepare(self) -> bool:
        """Has the kernel for its loads join the next build. Says whether they can do without that."""
        return self.is_dense or self.strided.is_built

    def load(self, tensor: Any) -> DeviceTensor:
        """A view of the tensor's own memory if that is dense and aligned, and otherwise a copy."""
        memory: DeviceTensor = tensor.untyped_storage().memory
        offset = tensor.storage_offset()
        if not self.is_dense:
            return tensors.view(self.strided.gather(memory, offset), self.seen, self.dtype)
        if not offset and memory.shape == self.seen and memory.dtype is self.dtype:
            return memory
        if not (start := offset * self.dtype.itemsize) % ALIGNMENT and self.nbytes:
            return tensors.view(memory, self.seen, self.dtype, start)
        aligned = tensors.empty(memory.device, self.seen, self.dtype)
        memory.device.queue.copy(aligned.address, memory.address + start, self.nbytes)
        return aligned

    def locate(self, tensor: Any) -> DeviceTensor:
        """As `load`, for a reader that needs only the address."""
        if not self.is_dense or tensor.storage_offset():
            return self.load(tensor)
        memory: DeviceTensor = tensor.untyped_storage().memory
        return memory

    def store(self, tensor: Any, value: DeviceTensor, *, is_spare: bool = True) -> None:
        """If nothing else needs the value, the tensor may take over its memory."""
        storage = tensor.untyped_storage()
        if self.is_dense and is_spare and self.nbytes == storage.nbytes():
            storage.memory = value
            return
        # OpenCL refuses a copy between ranges that overlap.
        value = tensors.copy_of(value) if tensors.owner(value) is tensors.owner(storage.memory) else value
        if self.is_dense:
            start = storage.memory.address + tensor.storage_offset() * self.dtype.itemsize
            value.device.queue.copy(start, value.address, self.nbytes)
        else:
            storage.memory = self.strided.scatter(storage.memory, tensor.storage_offset(), value)

    def check_writable(self) -> None:
        if not self.is_dense and any(
            size > 1 and not step for size, step in zip(self.shape, self.strides, strict=True)
        ):
            raise RuntimeError("several elements of the tensor that is written share their memory. Clone it first.")


class Wrapping(NamedTuple):
    """The metadata of a dense tensor."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    nbytes: int

    @staticmethod
    @lru_cache(_MAX_LAYOUTS)
    def of(order: Order, stored: Shape, dtype: torch.dtype) -> Wrapping:
        """`stored` is the shape with its axes in that order."""
        dense: Any = strides_of([max(size, 1) for size in stored])
        shape, strides = (tuple(numbers[order.index(axis)] for axis in sorted(order)) for numbers in (stored, dense))
        return Wrapping(dtype, shape, strides, math.prod(stored) * dtype.itemsize)

    def tensor(self, value: DeviceTensor | None) -> torch.Tensor:
        """A new one, which owns the value."""
        dtype, shape, strides, nbytes = self
        storage = privateuse1.new_storage(Storage, nbytes)
        if value is not None:
            storage.memory = value
        return privateuse1.new_tensor(storage, dtype, shape, strides)


def is_on_device(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and not tensor.is_cpu and tensor.device.type == privateuse1.NAME


def order_of(tensor: torch.Tensor) -> Order:
    return _order(tensor.shape, tensor.stride())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements there are from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def load(tensor: torch.Tensor, order: Order) -> Array | DeviceTensor:
    """The elements with the axes in that order, wherever the tensor is."""
    if is_on_device(tensor):
        backlog.drain()
        return Layout.of(tensor, order).load(tensor)
    return np.asarray(as_array(tensor).transpose(order), order="C")


def store(tensor: torch.Tensor, order: Order, value: DeviceTensor) -> None:
    """The opposite of `load`. The value is used up."""
    if tensor.is_cpu:
        tensor.detach().permute(order).copy_(as_tensor(value.numpy()))
        return
    (layout := Layout.of(tensor, order)).check_writable()
    backlog.submit(layout.store, tensor, value)


def submit(action: Callable[..., object], layouts: Iterable[Layout], *operands: Any) -> None:
    """Submits a copy to the backlog. It waits there too if its layouts need a kernel that is not built yet."""
    if all(list(map(Layout.prepare, layouts))):
        backlog.submit(action, *operands)
    else:
        backlog.defer(action, *operands)


def wrap(value: DeviceTensor, order: Order) -> torch.Tensor:
    """A new tensor that owns the value, whose axes are in that order."""
    return Wrapping.of(order, value.shape, torch_dtype_of(value.dtype)).tensor(value)


def new_storage(nbytes: int) -> Storage:
    storage = privateuse1.new_storage(Storage, nbytes)
    if not backlog.waiting:
        storage.memory  # noqa: B018
    return storage


def scalar(number: Any, dtype: np.dtype[Any]) -> DeviceTensor:
    """By a fill, which unlike a transfer never waits for the queue."""
    tensor = tensors.empty(ocl_device(), (), dtype)
    tensor.device.queue.fill(tensor.address, np.array(number, dtype).tobytes(), dtype.itemsize)
    return tensor


@lru_cache(_MAX_LAYOUTS)
def _order(shape: Shape, strides: Shape) -> Order:
    return tuple(memory_order(torch.empty_strided(shape, strides, device="meta")))


@lru_cache(_MAX_LAYOUTS)
def _layout(shape: Shape, strides: Shape, dtype: torch.dtype, order: Order, is_flat: bool) -> Layout:
    shape, strides = (tuple(numbers[axis] for axis in order) for numbers in (shape, strides))
    steps, count = zip(shape, strides, strides_of(shape), strict=True), math.prod(shape)
    is_dense = not count or all(size == 1 or stride == dense for size, stride, dense in steps)
    return Layout(
        shape, strides, dtype_of(dtype).numpy, count * dtype.itemsize, is_dense, (count,) if is_flat else shape
    )
