"""The decomposition table: PyTorch's decompositions and our `formulas`, for the operators that have no converter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import DispatchKey

from tensorkiln.frontends.torch.checks import checked
from tensorkiln.frontends.torch.formulas import FORMULAS
from tensorkiln.frontends.torch.registry import complex_converters, converters
from tensorkiln.torch_internals.dispatcher import OpOverload, forget_kernels
from tensorkiln.torch_internals.tracing import (
    core_aten_decompositions,
    get_decompositions,
    upsample_compute_output_size,
)

#: Beyond core ATen's own table. Each decomposes into operators that we have.
_EXTRAS = """
    _batch_norm_no_update _euclidean_dist addmv as_strided_copy batch_norm_backward diag dist glu ldexp
    max_unpool2d max_unpool3d narrow_copy permute_copy rrelu_with_noise_backward unbind_copy view_copy
"""

Table = dict[Any, Callable[..., Any]]


@cache
def decompositions() -> Table:
    extras = get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRAS.split()])
    table: Table = {**core_aten_decompositions(), **extras, **FORMULAS}
    converted = converters().keys() | complex_converters().keys()
    table = {overload: function for overload, function in table.items() if overload not in converted}
    return table | dict(checked(table))


@contextmanager
def without_upsample_decomposition() -> Iterator[None]:
    """PyTorch decomposes upsampling into gathers before it consults a table, by kernels that it registers in Python."""
    overloads = [each.overload for each in converters().values() if "upsample" in each.overload.name()]
    kernels = {overload: dict(overload.py_kernels) for overload in overloads}
    for overload in overloads:
        for key in {DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd} & overload.py_kernels.keys():
            del overload.py_kernels[key]
            if overload.name().endswith(".vec"):
                overload.py_kernels[key] = partial(_with_output_size, overload.overloadpacket.default)
        forget_kernels(overload)
    try:
        yield
    finally:
        for overload in overloads:
            overload.py_kernels.update(kernels[overload])
            forget_kernels(overload)


def _with_output_size(overload: OpOverload, x: torch.Tensor, output_size: Any, *rest: Any) -> Any:
    *flags, scales = rest
    return overload(x, upsample_compute_output_size(x.shape, output_size, scales), *flags, *(scales or ()))
