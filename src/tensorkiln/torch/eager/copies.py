"""Allocation, copies and fills on "ocl": the operators that need no tracing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.torch_tensors import as_array, as_tensor
from tensorkiln.torch.eager import backlog, memory
from tensorkiln.torch.eager.device import ocl_device
from tensorkiln.torch.eager.memory import Layout
from tensorkiln.torch.hooks import transferring
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.tensors import negated_view, storage_use_count


def empty(shape: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any) -> torch.Tensor:
    return empty_strided(shape, _dense_strides(tuple(shape), memory_format), **options)


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> torch.Tensor:
    if device is not None and device.index:
        raise DeviceError(f"there is no device '{device}'. PyTorch has only 'ocl:0', which is the best OpenCL device.")
    dtype = dtype or torch.get_default_dtype()
    storage = memory.new_storage(memory.span(shape, strides) * dtype.itemsize)
    return privateuse1.new_tensor(storage, dtype, shape, strides)


@lru_cache(1024)
def _dense_strides(shape: tuple[int, ...], memory_format: torch.memory_format | None = None) -> Sequence[int]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def resize(x: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if x.shape == tuple(shape) and memory_format is None:
        return x
    return set_storage(x, x.untyped_storage(), x.storage_offset(), shape, _dense_strides(tuple(shape), memory_format))


def set_storage(
    x: torch.Tensor, storage: Any, offset: Any, shape: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    strides = strides or _dense_strides(tuple(shape))
    if (span := memory.span(shape, strides)) and (needed := (offset + span) * x.element_size()) > storage.nbytes():
        larger = memory.new_storage(needed)
        # A waiting operator counts as an alias, beside this tensor and the storage's Python object.
        if storage.nbytes() or storage_use_count(storage) > 2:
            backlog.drain()
            ocl_device().queue.copy(larger.memory.address, storage.memory.address, storage.nbytes())
        storage = privateuse1.grown(storage, larger, x)
    return privateuse1.set_storage(x, storage, offset, shape, strides)


def download(x: torch.Tensor) -> torch.Tensor:
    """With no negation or conjugation pending."""
    if x.is_neg() or x.is_conj():
        stored = download(privateuse1.alias_of(x))
        stored = stored.conj_physical() if x.is_conj() else stored
        return -stored if x.is_neg() else stored
    if x.is_complex():
        return torch.view_as_complex(download(_as_pairs(x)).clone(memory_format=torch.contiguous_format))
    order = memory.order_of(x)
    value = memory.load(x, order)
    with transferring(ocl_device(), False, value.nbytes):
        stored = as_tensor(np.asarray(value))
    return stored.permute([order.index(axis) for axis in range(x.dim())])


def copy(source: torch.Tensor, destination: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if source.is_complex() or destination.is_complex():
        return _copy_complex(source, destination)
    if source.is_neg():
        source = -negated_view(source)
    if not memory.is_on_device(destination):
        return destination.copy_(download(source))
    if destination.is_neg():
        copy(-source.to(destination.dtype), negated_view(destination))
        return destination
    order, is_here = memory.order_of(destination), memory.is_on_device(source)
    source = (source if is_here else source.cpu()).to(destination.dtype)
    source = source if source.shape == destination.shape else source.expand_as(destination)
    (layout := Layout.of(destination, order)).check_writable()
    if is_here:
        memory.submit(partial(_move, own := Layout.of(source, order), layout), (own, layout), source, destination)
    else:
        array = np.asarray(as_array(source).transpose(order), order="C")
        with transferring(ocl_device(), True, array.nbytes):
            value = tensors.upload(ocl_device(), array)
        memory.submit(layout.store, (layout,), destination, value)
    return destination


def fill(x: torch.Tensor, number: Any) -> torch.Tensor:
    element = torch.full((), number, dtype=x.dtype, device="cpu")
    if x.is_complex():
        return copy(element, x)
    target = x
    if 0 in (strides := x.stride()):  # Filling a broadcast axis once is enough.
        target = x.as_strided([n if step else min(n, 1) for n, step in zip(x.shape, strides, strict=True)], strides)
    layout = Layout.of(target, memory.order_of(target))
    memory.submit(partial(_fill, layout, as_array(element).tobytes()), (layout,), target)
    return x


def _fill(layout: Layout, element: bytes, x: torch.Tensor) -> None:
    value = tensors.empty(device := ocl_device(), layout.shape, layout.dtype)
    device.queue.fill(value.address, element, math.prod(layout.shape) * len(element))
    layout.store(x, value)


def _move(source_layout: Layout, layout: Layout, source: torch.Tensor, destination: torch.Tensor) -> None:
    layout.store(destination, source_layout.load(source), is_spare=not source_layout.is_dense)


def _copy_complex(source: torch.Tensor, destination: torch.Tensor) -> torch.Tensor:
    """The device only holds complex numbers. Conversions and pending conjugations are left to the CPU."""
    source = download(source) if memory.is_on_device(source) else source
    if not memory.is_on_device(destination):
        return destination.copy_(source)
    values = torch.empty(destination.shape, dtype=destination.dtype, device="cpu").copy_(source)
    values = values.conj_physical() if destination.is_conj() else values
    values = -values if destination.is_neg() else values
    if destination.is_complex():
        copy(torch.view_as_real(values), _as_pairs(destination))
    else:
        copy(values, privateuse1.alias_of(destination))
    return destination


def _as_pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(privateuse1.alias_of(x))
