"""Loads and stores between strided tensors on "ocl" and the row-major tensors that compiled code takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from tensorkiln import ops
from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array, DType
from tensorkiln.frontends.torch.builder import NetworkBuilder
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.graph import Network, TensorType, building
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.shapes import strided
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_array, as_tensor, dtype_of, torch_dtype_of
from tensorkiln.sizes import Size, Symbol, guess, strides_of
from tensorkiln.torch.hooks import execute
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch_internals import privateuse1

Order = tuple[int, ...]
Shape = tuple[int, ...]

_MAX_LAYOUTS = 4096
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, slots=True)
class Layout:
    """How to read and write the tensors on the device that have one type, shape and strides."""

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

    def load(self, tensor: torch.Tensor) -> DeviceTensor:
        """A view of the tensor's own memory if that is dense and aligned, and otherwise a copy."""
        memory, start = privateuse1.storage_of(tensor).memory, int(tensor.storage_offset()) * self.dtype.itemsize
        if not self.is_dense:
            return tensors.view(_strided_copy(tensor, self), self.seen, self.dtype)
        if not start and memory.shape == self.seen and memory.dtype is self.dtype:
            return memory  # type: ignore[no-any-return]
        if not start % ALIGNMENT and self.nbytes:
            return tensors.view(memory, self.seen, self.dtype, start)
        aligned = tensors.empty(memory.device, self.seen, self.dtype)
        memory.device.queue.copy(aligned.address, memory.address + start, self.nbytes)
        return aligned

    def store(self, tensor: torch.Tensor, value: DeviceTensor, *, is_spare: bool = True) -> None:
        """If nothing else needs the value, the tensor may take over its memory."""
        storage = privateuse1.storage_of(tensor)
        if not self.is_dense:
            if any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True)):
                raise RuntimeError("several elements of the tensor that is written share their memory. Clone it first.")
            storage.memory = _strided_copy(tensor, self, value)
        elif is_spare and self.nbytes == storage.nbytes():
            storage.memory = value
        else:
            # OpenCL refuses a copy between ranges that overlap.
            value = tensors.copy_of(value) if tensors.owner(value) is tensors.owner(storage.memory) else value
            start = storage.memory.address + int(tensor.storage_offset()) * self.dtype.itemsize
            value.device.queue.copy(start, value.address, self.nbytes)


@cache
def ocl_options() -> BackendOptions:
    return BackendOptions.checked({"device": "opencl"})


@cache
def ocl_device() -> Device:
    return open_device(ocl_options().config.device)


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
        return Layout.of(tensor, order).load(tensor)
    return np.asarray(as_array(tensor).transpose(order), order="C")


def store(tensor: torch.Tensor, order: Order, value: DeviceTensor) -> None:
    """The opposite of `load`. The value is used up."""
    if tensor.is_cpu:
        tensor.detach().permute(order).copy_(as_tensor(value.numpy()))
    else:
        Layout.of(tensor, order).store(tensor, value)


def wrap(value: DeviceTensor, order: Order, stored: Shape | None = None) -> torch.Tensor:
    """A new tensor that owns the value, whose axes are in that order. A vector needs the shape that it stands for."""
    shape, strides, dtype, nbytes = _wrapping(stored or value.shape, order, value.dtype)
    return privateuse1.new_tensor(privateuse1.new_storage(value, nbytes), dtype, shape, strides)


def new_storage(nbytes: int) -> privateuse1.OclStorage:
    return privateuse1.new_storage(tensors.empty(ocl_device(), (nbytes,), _BYTE), nbytes)


def scalar(number: Any, dtype: np.dtype[Any]) -> DeviceTensor:
    """By a fill, which unlike a transfer never waits for the queue."""
    tensor = tensors.empty(ocl_device(), (), dtype)
    tensor.device.queue.fill(tensor.address, np.array(number, dtype).tobytes(), dtype.itemsize)
    return tensor


def sizes_as_tensor(*sizes: int) -> DeviceTensor:
    """Integers are passed as the shape of a tensor with no elements, so that they cost no transfer."""
    return tensors.empty(ocl_device(), (*sizes, 0), _BYTE)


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


@lru_cache(_MAX_LAYOUTS)
def _wrapping(stored: Shape, order: Order, dtype: np.dtype[Any]) -> tuple[Shape, Shape, torch.dtype, int]:
    dense: Any = strides_of([max(size, 1) for size in stored])
    shape, strides = (tuple(numbers[order.index(axis)] for axis in sorted(order)) for numbers in (stored, dense))
    return shape, strides, torch_dtype_of(dtype), math.prod(stored) * dtype.itemsize


def _strided_copy(tensor: torch.Tensor, layout: Layout, value: DeviceTensor | None = None) -> DeviceTensor:
    """Gathers the tensor's elements. Given a value, it scatters that into a copy of the whole storage instead."""
    storage, bits = privateuse1.storage_of(tensor), np.dtype(f"i{tensor.element_size()}")
    inputs = [
        tensors.view(storage.memory, (storage.nbytes() // bits.itemsize,), bits),
        sizes_as_tensor(*layout.shape),
        sizes_as_tensor(*layout.strides, int(tensor.storage_offset())),
        *([] if value is None else [tensors.view(value, (math.prod(layout.shape),), bits)]),
    ]
    model = _strided_copy_model(len(layout.shape), DType.of(bits), value is not None)
    moved: DeviceTensor = execute(model, inputs, keep=True, operator="aten.copy_")[0]
    return moved


@cache
def _strided_copy_model(rank: int, dtype: DType, writes: bool) -> Model:
    def symbols(name: str, guesses: Sequence[Size]) -> tuple[Any, ...]:
        return tuple(Symbol(f"{name}[{axis}]", guess=guess(size)).size for axis, size in enumerate(guesses))

    def network() -> Network:
        shape, (*strides, offset) = symbols("shape", [32] * rank), symbols("strides", [*strides_of([64] * rank), 0])
        types = {
            "storage": TensorType(dtype, symbols("storage", [1 << 16])),
            "shape": TensorType(DType.UINT8, (*shape, 0)),
            "strides": TensorType(DType.UINT8, (*strides, offset, 0)),
        } | ({"value": TensorType(dtype, symbols("value", [1 << 16]))} if writes else {})
        builder = NetworkBuilder()
        whole, *_, last = [builder.add_input(name, type) for name, type in types.items()]
        with building(builder.graph, ("copy",)):
            result = strided(ops.iota(whole.count) if writes else whole, shape, strides, offset)
            if writes:
                positions = ops.reshape(result, [result.count])
                result = scatter(whole, [None], [positions], ops.with_shape(last, positions.shape))
        return builder.finish({"result": result})

    return ocl_options().compile(network(), network)
