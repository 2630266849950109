"""A converter's context: its FX node, the result's type and shape, and type promotion."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64, INT64, DType
from tensorkiln.frontends.torch.symbols import Symbols, example_of
from tensorkiln.graph import Tensor
from tensorkiln.ops.special.fft import Complex
from tensorkiln.runtime.torch_tensors import as_array, dtype_of
from tensorkiln.sizes import Expression, Shape

#: ATen takes a number wherever it takes a tensor. A symbolic float arrives as a tensor of rank 0.
Operand: TypeAlias = ops.TensorLike
#: A tensor of these is a `Complex`.
COMPLEX_TYPES = (torch.complex64, torch.complex128)


@dataclass(frozen=True)
class Call:
    node: torch.fx.Node
    symbols: Symbols
    #: Gives the key for one more draw of random numbers.
    new_key: Callable[[], Tensor]

    @property
    def name(self) -> str:
        """The operator's, without its overload."""
        return str(self.node.target).split(".")[1]

    @property
    def example(self) -> Any:
        """Of the first result."""
        example = example_of(self.node)
        return example[0] if isinstance(example, tuple | list) else example

    @property
    def dtype(self) -> DType:
        """Of the first result, or of its parts if it is complex."""
        return dtype_of(part_type(self.example.dtype))

    @property
    def shape(self) -> Shape:
        """Of the first result. PyTorch may have assumed things about sizes, so it proves nothing about bounds."""
        return self.symbols.shape(self.example.shape)

    def argument_example(self, index: int) -> Any:
        argument = self.node.args[index]
        return example_of(argument) if isinstance(argument, torch.fx.Node) else argument

    def wants(self, number: int) -> bool:
        return any(user.target is not operator.getitem or user.args[1] == number for user in self.node.users)

    def computed(self, operand: Operand) -> Tensor:
        """In the type that the result is computed in."""
        return typed(operand, self.dtype.computed)


def typed(operand: Operand, dtype: DType) -> Tensor:
    if isinstance(operand, Tensor):
        return ops.cast(operand, dtype)
    if isinstance(operand, Expression) or dtype.is_float:
        return ops.scalar(operand, dtype)
    # A number that the type cannot hold wraps, or is truncated, as a tensor's element would be.
    return ops.cast(ops.scalar(operand, FLOAT64 if isinstance(operand, float) else INT64), dtype)


def part_type(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype in COMPLEX_TYPES else dtype


def as_complex(z: Any) -> tuple[Any, Any]:
    """The two parts of a `Complex`, a real tensor, a number, or a list of such."""
    if isinstance(z, Complex):
        return z
    if isinstance(z, list):
        pairs = list(map(as_complex, z))
        return [real for real, _ in pairs], [imaginary for _, imaginary in pairs]
    if isinstance(z, complex):
        return z.real, z.imag
    return z, ops.full(z.shape, 0, z.dtype) if isinstance(z, Tensor) else 0


def from_pairs(pairs: Tensor) -> Complex:
    """From PyTorch's layout, in which the two parts are the last axis."""
    return Complex(ops.index_axis(pairs, -1, 0), ops.index_axis(pairs, -1, 1))


def constant_of(tensor: torch.Tensor) -> Tensor | Complex:
    if tensor.is_complex():
        return from_pairs(ops.constant(as_array(torch.view_as_real(tensor.detach().resolve_conj()))))
    return ops.constant(as_array(tensor))


def axes_of(x: Tensor, axes: int | Sequence[int] | None) -> list[int]:
    """None and an empty list mean all. PyTorch lets a tensor of rank 0 be asked for its axis 0."""
    axes = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in axes] if x.rank else []


def ranked(x: Tensor) -> Tensor:
    """With that axis 0, if it has none."""
    return x if x.rank else ops.unsqueeze(x, 0)


def origin_of(node: torch.fx.Node) -> str:
    """The path of the innermost module that the node ran in. Outside any submodule, the node's own name."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    path = next(reversed(stack.values()))[0]
    # Dynamo spells a path as the Python that reaches it: L['self']._modules['layers'][0].norm
    path = re.sub(r"^[LG]\['(self|fn)'\]|^[LG](?=\[)|\._modules(?=\[)", "", path)
    return re.sub(r"\['?([^]']*)'?\]", r".\1", path).strip(".") or node.name
