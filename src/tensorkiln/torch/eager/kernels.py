"""The dispatcher's kernels for "ocl": which operators are compiled, which are views, and which run on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from tensorkiln.frontends.torch.checks import FILLS, fill_in_range
from tensorkiln.frontends.torch.registry import converters, overload_named
from tensorkiln.torch.eager import autocast, composites, copies, decompositions, fallback, memory, optimizers
from tensorkiln.torch.eager.device import ocl_device
from tensorkiln.torch.eager.operators import EagerOperator
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.dispatcher import OpOverload, call_explicit, pytree, schema_of, structured_operators

aten = torch.ops.aten
Kernel = Callable[..., Any]

_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
#: PyTorch would decompose these, though we have converters for them, or would call code that is only the CPU's.
_NOT_DECOMPOSED = """
    convolution convolution_backward native_layer_norm native_group_norm embedding sum mean repeat constant_pad_nd
    logcumsumexp index_put masked_scatter cummax cummin cholesky_solve
"""


def start() -> None:
    ocl_device()
    kernels: dict[OpOverload, Kernel] = {overload: _made_on_first_call(overload) for overload in _compiled_directly()}
    kernels |= {overload: privateuse1.as_on_cpu(overload) for overload in map(overload_named, _VIEWS.split())}
    kernels |= optimizers.kernels() | {
        aten.empty.memory_format: copies.empty,
        aten.empty_strided.default: copies.empty_strided,
        aten.resize_.default: copies.resize,
        aten.set_.default: lambda x: copies.set_storage(x, memory.new_storage(0), 0, [0]),
        aten.set_.source_Storage: lambda x, y: copies.set_storage(x, y, 0, [y.nbytes() // x.element_size()]),
        aten.set_.source_Storage_storage_offset: copies.set_storage,
        aten.set_.source_Tensor: _set_tensor,
        aten._copy_from.default: copies.copy,
        aten._to_copy.default: _copy_as,
        aten._local_scalar_dense.default: lambda x: copies.download(x).item(),
        aten.equal.default: lambda x, y: x.shape == y.shape and bool((x == y).all()),
        aten.fill_.Scalar: partial(fill_in_range, aten.fill_.Scalar, copies.fill),
        aten.zero_.default: lambda x: copies.fill(x, 0),
        # `nn.TransformerEncoder` asks this before it looks at the device, to see whether it could nest its input.
        aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
        aten.record_stream.default: lambda x, stream: None,
    }
    privateuse1.start(kernels, decompositions.differentiated(), _call)
    privateuse1.register_composites(composites.kernels())
    privateuse1.register_autocast(autocast.kernel_for)


def _compiled_directly() -> Iterator[OpOverload]:
    """The operators that have composite kernels in PyTorch, and so would never reach the backend fallback."""
    names = (name for name in structured_operators() if name.startswith("aten::"))
    structured = (overload_named(name) for name in names if not _is_view_in_disguise(name.partition(".")[0]))
    yield from (x for x in structured if torch.Tag.inplace_view not in x.tags)
    yield from (overload_named(name) for name in _NOT_DECOMPOSED.split())
    ours = (each.overload for each in converters().values())
    pointwise = (x for x in ours if x.namespace == "aten" and torch.Tag.pointwise in x.tags)
    composite = torch.DispatchKey.CompositeImplicitAutograd
    yield from (x for x in pointwise if x is not aten.clone.default and not x.has_kernel_for_dispatch_key(composite))


def _is_view_in_disguise(name: str) -> bool:
    return name.endswith(("_copy", "_scatter")) and name != "aten::index_copy"


def _call(overload: OpOverload, /, *positional: Any, **named: Any) -> Any:
    return _kernel_for(overload)(*positional, **named)


def _made_on_first_call(overload: OpOverload) -> Kernel:
    """Like `_call`, but spares each call the hash of an overload, which is written in Python."""
    kernel = None

    def call(*positional: Any, **named: Any) -> Any:
        nonlocal kernel
        kernel = kernel or _kernel_for(overload)
        return kernel(*positional, **named)

    return call


@cache
def _kernel_for(overload: OpOverload) -> Kernel:
    arguments = schema_of(overload).arguments
    outs = [each.name for each in arguments if each.is_out]
    reads_tensors = any("Tensor" in str(each.type) for each in arguments if not each.is_out)
    draws_here = overload is aten.native_dropout.default or "attention" in overload.name()
    is_random = torch.Tag.nondeterministic_seeded in overload.tags and not draws_here
    if is_random or not reads_tensors:
        # Factories and random operators run on the CPU by design, so that a seed gives the CPU's numbers.
        return lambda *positional, **named: fallback.run_on_host(overload, positional, named)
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
    for destination, result in zip(pytree.tree_leaves(destinations), pytree.tree_leaves(results), strict=True):
        if not torch.can_cast(result.dtype, destination.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the output's type {destination.dtype}")
        copies.copy(result, copies.resize(destination, result.shape))
    return destinations[0] if len(outs) == 1 else tuple(destinations)


def _set_tensor(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return copies.set_storage(x, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


_convert = EagerOperator(aten._to_copy.default, _converted)


def _copy_as(x: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> Any:
    """PyTorch's own kernel would ask for pinned memory if it were not to block."""
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    is_real = not (x.is_complex() or dtype.is_complex or x.is_neg())
    if dtype is not x.dtype and keeps_strides and is_real and memory.is_on_device(x) and _is_ours(device):
        return _convert(x, dtype)
    return call_explicit(aten._to_copy.default, x, **options)


def _is_ours(device: torch.device) -> bool:
    return device.type == privateuse1.NAME and not device.index
