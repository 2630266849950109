"""Between tensors on "ocl", which may have any strides, and the row-major tensors that compiled code works on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln import ops
from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array, DType
from tensorkiln.frontends.torch.exported import signature_of
from tensorkiln.frontends.torch.layouts import memory_order
from tensorkiln.frontends.torch.tensors import as_array, as_tensor, dtype_of, torch_dtype_of
from tensorkiln.graph import Graph, Network, Tensor, TensorType, building
from tensorkiln.ops.ranges import strided
from tensorkiln.ops.scattering import scatter
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.sizes import Symbol, strides_of
from tensorkiln.torch.eager import private
from tensorkiln.torch.observing import execute
from tensorkiln.torch.options import Options

Order = tuple[int, ...]
Shape = tuple[int, ...]

_MOST_LAYOUTS = 4096
_BYTE = np.dtype(np.uint8)


class Layout(NamedTuple):
    """A tensor's sizes and strides, with its axes in some order."""

    shape: Shape
    strides: Shape
    is_dense: bool


@cache
def the_options() -> Options:
    return Options.checked({"device": "opencl"})


@cache
def the_device() -> Device:
    return open_device(the_options().request.device)


def is_on_device(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and not tensor.is_cpu and tensor.device.type == private.NAME


def order_of(tensor: torch.Tensor) -> Order:
    return _order(tensor.shape, tensor.stride())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements there are from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def load(tensor: torch.Tensor, order: Order) -> Array | DeviceTensor:
    """The elements with the axes in that order, wherever the tensor is. It is the tensor's own memory if it can be."""
    if not is_on_device(tensor):
        return np.asarray(as_array(tensor).transpose(order), order="C")
    layout, dtype = _layout(tensor.shape, tensor.stride(), order), _numpy_dtype(tensor.dtype)
    memory, start = private.storage_of(tensor).memory, tensor.storage_offset() * dtype.itemsize
    if not layout.is_dense:
        return tensors.view(_move(tensor, layout), layout.shape, dtype)
    if not start and memory.shape == layout.shape and memory.dtype is dtype:
        return memory
    if not start % ALIGNMENT and 0 not in layout.shape:
        return tensors.view(memory, layout.shape, dtype, start)
    aligned = tensors.empty(memory._device, layout.shape, dtype)
    memory._device.queue.copy(aligned._address, memory._address + start, aligned.nbytes)
    return aligned


def store(tensor: torch.Tensor, order: Order, value: DeviceTensor, *, is_spare: bool = True) -> None:
    """The opposite of `load`. If nothing else needs the value, the tensor may take over its memory."""
    if tensor.is_cpu:
        tensor.detach().permute(order).copy_(as_tensor(value.numpy()))
        return
    layout, storage, nbytes = _layout(tensor.shape, tensor.stride(), order), private.storage_of(tensor), value.nbytes
    if not layout.is_dense:
        if any(size > 1 and not stride for size, stride in zip(layout.shape, layout.strides, strict=True)):
            raise RuntimeError("several elements of the tensor that is written share their memory. Clone it first.")
        storage.memory = _move(tensor, layout, value)
    elif is_spare and nbytes == storage.nbytes():
        storage.memory = value
    else:
        start = storage.memory._address + tensor.storage_offset() * value.dtype.itemsize
        value._device.queue.copy(start, (value if is_spare else _apart(value, storage.memory))._address, nbytes)


def wrap(value: DeviceTensor, order: Order) -> torch.Tensor:
    """A new tensor that owns the value, whose axes are in that order."""
    shape, strides, dtype, nbytes = _wrapping(value.shape, order, value.dtype)
    return private.new_tensor(private.new_storage(value, nbytes), dtype, shape, strides)


def new_storage(nbytes: int) -> private.Storage:
    return private.new_storage(tensors.empty(the_device(), (nbytes,), _BYTE), nbytes)


def scalar(number: Any, dtype: np.dtype[Any]) -> DeviceTensor:
    """By a fill, which unlike a transfer never waits for the queue."""
    tensor = tensors.empty(the_device(), (), dtype)
    tensor._device.queue.fill(tensor._address, np.array(number, dtype).tobytes(), dtype.itemsize)
    return tensor


def sizes_as_tensor(*sizes: int) -> DeviceTensor:
    """Numbers cross as the shape of a tensor with no elements, so that they cost no transfer."""
    return tensors.empty(the_device(), (*sizes, 0), _BYTE)


def _apart(value: DeviceTensor, memory: DeviceTensor) -> DeviceTensor:
    """OpenCL refuses a copy between ranges that overlap."""
    return tensors.copy_of(value) if tensors.owner(value) is tensors.owner(memory) else value


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return dtype_of(dtype).numpy


@lru_cache(_MOST_LAYOUTS)
def _order(shape: Shape, strides: Shape) -> Order:
    return tuple(memory_order(torch.empty_strided(shape, strides, device="meta")))


@lru_cache(_MOST_LAYOUTS)
def _layout(shape: Shape, strides: Shape, order: Order) -> Layout:
    shape, strides = (tuple(numbers[axis] for axis in order) for numbers in (shape, strides))
    steps = zip(shape, strides, strides_of(shape), strict=True)
    return Layout(shape, strides, 0 in shape or all(size == 1 or stride == dense for size, stride, dense in steps))


@lru_cache(_MOST_LAYOUTS)
def _wrapping(stored: Shape, order: Order, dtype: np.dtype[Any]) -> tuple[Shape, Shape, torch.dtype, int]:
    dense: Any = strides_of([max(size, 1) for size in stored])
    shape, strides = (tuple(numbers[order.index(axis)] for axis in sorted(order)) for numbers in (stored, dense))
    return shape, strides, torch_dtype_of(dtype), math.prod(stored) * dtype.itemsize


def _move(tensor: torch.Tensor, layout: Layout, value: DeviceTensor | None = None) -> DeviceTensor:
    """The tensor's elements. With a value, its whole storage instead, with the value in the tensor's place."""
    storage, bits = private.storage_of(tensor), np.dtype(f"i{tensor.element_size()}")
    inputs = [
        tensors.view(storage.memory, (storage.nbytes() // bits.itemsize,), bits),
        sizes_as_tensor(*layout.shape),
        sizes_as_tensor(*layout.strides, tensor.storage_offset()),  # type: ignore[arg-type]
        *([] if value is None else [tensors.view(value, (math.prod(layout.shape),), bits)]),
    ]
    mover = _mover(len(layout.shape), DType.of(bits), value is not None)
    return execute(mover, inputs, keep=True, operator="aten.copy_")[0]  # type: ignore[no-any-return]


@cache
def _mover(rank: int, dtype: DType, writes: bool) -> Model:
    def symbols(name: str, guesses: Sequence[int]) -> tuple[Any, ...]:
        return tuple(Symbol(f"{name}[{axis}]", guess=guess).size for axis, guess in enumerate(guesses))

    def network() -> Network:
        shape, (*strides, offset) = symbols("shape", [32] * rank), symbols("strides", [*strides_of([64] * rank), 0])  # type: ignore[list-item]
        types = {
            "storage": TensorType(dtype, symbols("storage", [1 << 16])),
            "shape": TensorType(DType.UINT8, (*shape, 0)),
            "strides": TensorType(DType.UINT8, (*strides, offset, 0)),
        } | ({"value": TensorType(dtype, symbols("value", [1 << 16]))} if writes else {})
        graph = Graph(Tensor(type, name=name) for name, type in types.items())
        with building(graph, ("copy",)):
            whole = graph.inputs[0]
            result = strided(ops.iota(whole.count) if writes else whole, shape, strides, offset)
            if writes:
                positions = ops.reshape(result, [result.count])
                result = scatter(whole, [None], [positions], ops.with_shape(graph.inputs[-1], positions.shape))
        graph.outputs = [result]
        return Network(graph, [signature_of(*each) for each in types.items()], [signature_of("result", result.type)])

    return the_options().compile(network(), network)
