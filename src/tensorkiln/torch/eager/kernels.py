"""The dispatcher's kernels for "ocl". Only allocation and copies are written here; all else is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from tensorkiln.errors import DeviceError
from tensorkiln.frontends.torch.checks import FILLS, fill_in_range
from tensorkiln.frontends.torch.registry import converters, overload_named
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.torch_tensors import as_array, as_tensor
from tensorkiln.torch.eager import decompositions, memory
from tensorkiln.torch.eager.operators import EagerOperator
from tensorkiln.torch.hooks import transferring
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.dispatcher import OpOverload, pytree, schema_of, structured_operators
from tensorkiln.torch_internals.tensors import negated_view

aten = torch.ops.aten
Kernel = Callable[..., Any]

_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
#: PyTorch would decompose these, though we have converters for them.
_NOT_DECOMPOSED = "convolution convolution_backward native_layer_norm native_group_norm embedding sum mean repeat"


def start() -> None:
    memory.ocl_device()
    kernels: dict[OpOverload, Kernel] = {overload: partial(_call, overload) for overload in _compiled_directly()}
    kernels |= {overload: privateuse1.as_on_cpu(overload) for overload in map(overload_named, _VIEWS.split())}
    kernels |= {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten.resize_.default: _resize,
        aten.set_.source_Storage: _set_whole,
        aten.set_.source_Storage_storage_offset: _set,
        aten.set_.source_Tensor: lambda x, y: _set(x, y.untyped_storage(), y.storage_offset(), y.shape, y.stride()),
        aten._copy_from.default: _copy,
        aten._local_scalar_dense.default: lambda x: _download(x).item(),
        aten.equal.default: lambda x, y: x.shape == y.shape and bool((x == y).all()),
        aten.fill_.Scalar: partial(fill_in_range, aten.fill_.Scalar, _fill),
        aten.zero_.default: lambda x: _fill(x, 0),
    }
    privateuse1.start(kernels, decompositions.differentiated(), _call)


def _compiled_directly() -> Iterator[OpOverload]:
    """The operators that have composite kernels in PyTorch, and so would never reach the backend fallback."""
    names = (name for name in structured_operators() if name.startswith("aten::"))
    structured = (overload_named(name) for name in names if not name.partition(".")[0].endswith(("_copy", "_scatter")))
    yield from (x for x in structured if torch.Tag.inplace_view not in x.tags)
    yield from (overload_named(name) for name in _NOT_DECOMPOSED.split())
    ours = (each.overload for each in converters().values())
    pointwise = (x for x in ours if x.namespace == "aten" and torch.Tag.pointwise in x.tags)
    composite = torch.DispatchKey.CompositeImplicitAutograd
    yield from (x for x in pointwise if x is not aten.clone.default and not x.has_kernel_for_dispatch_key(composite))


def _call(overload: OpOverload, /, *positional: Any, **named: Any) -> Any:
    return _kernel_for(overload)(*positional, **named)


@cache
def _kernel_for(overload: OpOverload) -> Kernel:
    arguments = schema_of(overload).arguments
    outs = [each.name for each in arguments if each.is_out]
    reads_tensors = any("Tensor" in str(each.type) for each in arguments if not each.is_out)
    is_random = torch.Tag.nondeterministic_seeded in overload.tags and overload is not aten.native_dropout.default
    if is_random or not reads_tensors:
        return partial(_run_on_host, overload)
    if outs and (functional := _without_outs(overload)):
        return partial(_into_outs, functional, outs)
    return partial(fill_in_range, overload, EagerOperator(overload)) if overload in FILLS else EagerOperator(overload)


def _without_outs(overload: OpOverload) -> OpOverload | None:
    def inputs(each: OpOverload) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in schema_of(each).arguments if not x.is_out]

    siblings = (getattr(overload.overloadpacket, name) for name in overload.overloadpacket.overloads())
    return next((x for x in siblings if not schema_of(x).is_mutable and inputs(x) == inputs(overload)), None)


def _into_outs(functional: OpOverload, outs: Sequence[str], /, *positional: Any, **named: Any) -> Any:
    destinations = [named.pop(name) for name in outs]
    results = _call(functional, *positional, **named)
    _copy_to_outs(destinations, results)
    return destinations[0] if len(outs) == 1 else tuple(destinations)


def _copy_to_outs(destinations: Any, results: Any) -> None:
    for destination, result in zip(pytree.tree_leaves(destinations), pytree.tree_leaves(results), strict=True):
        if not torch.can_cast(result.dtype, destination.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the output's type {destination.dtype}")
        _copy(result, _resize(destination, result.shape))


def _run_on_host(overload: OpOverload, /, *positional: Any, **named: Any) -> Any:
    """Factories and random operators run on the CPU and are uploaded, so a seed gives the CPU's numbers."""
    originals: dict[int, torch.Tensor] = {}

    def fetch(value: Any) -> Any:
        if not memory.is_on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        originals[id(copy := _download(value).clone())] = value
        return copy

    def send(result: torch.Tensor) -> torch.Tensor:
        if id(result) not in originals:
            return result.to(privateuse1.device())
        _copy_to_outs(originals[id(result)], result)
        return originals[id(result)]

    positional, named = pytree.tree_map(fetch, (positional, named))
    return pytree.tree_map_only(torch.Tensor, send, overload(*positional, **named))


def _empty(shape: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any) -> torch.Tensor:
    return _empty_strided(shape, _dense_strides(tuple(shape), memory_format), **options)


def _empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> torch.Tensor:
    if device is not None and device.index:
        raise DeviceError(f"there is no device '{device}'. PyTorch has only 'ocl:0', which is the best OpenCL device.")
    dtype = dtype or torch.get_default_dtype()
    return privateuse1.new_tensor(
        memory.new_storage(memory.span(shape, strides) * dtype.itemsize), dtype, shape, strides
    )


@lru_cache(1024)
def _dense_strides(shape: tuple[int, ...], memory_format: torch.memory_format | None = None) -> Sequence[int]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def _resize(x: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if x.shape == tuple(shape) and memory_format is None:
        return x
    return _set(x, x.untyped_storage(), x.storage_offset(), shape, _dense_strides(tuple(shape), memory_format))


def _set(x: torch.Tensor, storage: Any, offset: Any, shape: Sequence[int], strides: Sequence[int] = ()) -> torch.Tensor:
    strides = strides or _dense_strides(tuple(shape))
    if (span := memory.span(shape, strides)) and (needed := (offset + span) * x.element_size()) > storage.nbytes():
        larger = memory.new_storage(needed)
        memory.ocl_device().queue.copy(larger.memory.address, storage.memory.address, storage.nbytes())
        storage = privateuse1.grown(storage, larger, x)
    return privateuse1.set_storage(x, storage, offset, shape, strides)


def _set_whole(x: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return _set(x, storage, 0, [storage.nbytes() // x.element_size()])


def _download(x: torch.Tensor) -> torch.Tensor:
    order = memory.order_of(x)
    value = memory.load(x, order)
    with transferring(memory.ocl_device(), False, value.nbytes):
        stored = as_tensor(np.asarray(value))
    return stored.permute([order.index(axis) for axis in range(x.dim())])


def _copy(source: torch.Tensor, destination: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if source.is_neg():
        source = -negated_view(source)
    if not memory.is_on_device(destination):
        return destination.copy_(_download(source))
    if destination.is_neg():
        _copy(-source.to(destination.dtype), negated_view(destination))
        return destination
    order, is_here = memory.order_of(destination), memory.is_on_device(source)
    if source.dtype is not destination.dtype or not (is_here or source.is_cpu):
        convert = partial(_call, aten._to_copy.default, source) if is_here else source.cpu().to
        source = convert(dtype=destination.dtype)
    value = memory.load(source if source.shape == destination.shape else source.expand_as(destination), order)
    if isinstance(value, np.ndarray):
        with transferring(memory.ocl_device(), True, value.nbytes):
            value = tensors.upload(memory.ocl_device(), value)
    memory.Layout.of(destination, order).store(destination, value, is_spare=not is_here)
    return destination


def _fill(x: torch.Tensor, number: Any) -> torch.Tensor:
    order, element = memory.order_of(x), as_array(torch.full((), number, dtype=x.dtype, device="cpu"))
    value = tensors.empty(device := memory.ocl_device(), tuple(x.shape[axis] for axis in order), element.dtype)
    device.queue.fill(value.address, element.tobytes(), math.prod(value.shape) * element.itemsize)
    memory.store(x, order, value)
    return x
