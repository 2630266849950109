"""Operators, their schemas and their kernels, and the trees of values that they take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import _check as torch_check
from torch._C import FunctionSchema
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["OpOverload", "pytree", "torch_check", "without_dispatch_modes"]

#: The library that PyTorch's other libraries are linked into.
EXTENSION_PATH: str = torch._C.__file__


def schema_of(overload: OpOverload) -> FunctionSchema:
    return overload._schema


def is_dispatched(name: str) -> bool:
    """Whether it is an operator of the dispatcher's, and not only of TorchScript's."""
    return torch._C._dispatch_has_kernel(name)


def call_composite(overload: OpOverload, /, *arguments: Any, **named: Any) -> Any:
    """Calls the CompositeImplicitAutograd kernel of C++, even if Python has registered another."""
    return overload._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments, **named)


def call_explicit(overload: OpOverload, /, *arguments: Any, **named: Any) -> Any:
    """Calls the CompositeExplicitAutograd kernel, which a backend's own has replaced."""
    return overload._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments, **named)


def forget_kernels(overload: OpOverload) -> None:
    """For after a change to its `py_kernels`."""
    overload._dispatch_cache.clear()


def structured_operators() -> Iterable[str]:
    """Those that PyTorch would carry out as an allocation and then a call of their `out` overloads."""
    return torch._C._dispatch_get_registrations_for_dispatch_key("CompositeExplicitAutogradNonFunctional")
