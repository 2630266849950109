"""Autocast on "ocl". It covers the operators that PyTorch's own covers on "xpu", and gives them the same types."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch

from tensorkiln.torch.eager.memory import is_on_device
from tensorkiln.torch_internals.dispatcher import OpOverload, schema_of
from tensorkiln.torch_internals.privateuse1 import NAME

_PRODUCTS = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv prelu
"""
#: Beside those, an operator with one of these in its name runs in 16 bits.
_LAYERS = ("conv", "_cell", "attention")
#: These take the widest type among their arguments. All the rest run in fp32.
_PROMOTED = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def kernel_for(overload: OpOverload) -> Callable[..., Any]:
    """It is called with autocast turned off."""
    name = overload.overloadpacket.__name__
    if name == "binary_cross_entropy":
        return _refuse_cross_entropy
    if name in _PRODUCTS.split() or any(part in name for part in _LAYERS):
        return partial(_call_in, lambda *_: torch.get_autocast_dtype(NAME), overload)
    if name in _PROMOTED.split():
        return partial(_call_in, _widest, overload)
    names = [each.name for each in schema_of(overload).arguments]
    return partial(_call_in, partial(_fp32_unless_given, names), overload)


def _call_in(choose: Callable[..., torch.dtype | None], overload: OpOverload, /, *positional: Any, **named: Any) -> Any:
    if dtype := choose(positional, named):
        positional, named = _cast(positional, dtype), {name: _cast(value, dtype) for name, value in named.items()}
    return overload(*positional, **named)


def _fp32_unless_given(names: list[str], positional: Any, named: dict[str, Any]) -> torch.dtype | None:
    return None if (dict(zip(names, positional, strict=False)) | named).get("dtype") else torch.float32


def _widest(positional: Any, named: dict[str, Any]) -> torch.dtype:
    dtypes = (x.dtype for x in _eligible([*positional, *named.values()]))
    return reduce(torch.promote_types, dtypes, torch.get_autocast_dtype(NAME))


def _eligible(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        yield from (x for each in value for x in _eligible(each))
    elif _is_eligible(value):
        yield value


def _is_eligible(value: Any) -> bool:
    return is_on_device(value) and value.is_floating_point() and value.dtype is not torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _refuse_cross_entropy(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe under autocast, since their gradients overflow in 16 bits. "
        "Leave out the sigmoid before them, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )
