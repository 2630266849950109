"""Parity with eager PyTorch: its exception types, and the argument checks that decompositions and fake tensors omit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import DispatchKey
from torch.fx.experimental.symbolic_shapes import sym_eq

from tensorkiln.errors import Code, InputError
from tensorkiln.frontends.torch.registry import overload_named
from tensorkiln.frontends.torch.symbols import SYMBOLIC, guess_of
from tensorkiln.torch_internals.dispatcher import OpOverload, call_composite, torch_check, without_dispatch_modes

aten = torch.ops.aten
Decomposition = Callable[..., Any]

_FILLS = """
    clamp clamp_ clamp_max clamp_max_ clamp_min clamp_min_ constant_pad_nd fill.Scalar fill_.Scalar full full_like
    index_fill.int_Scalar index_fill_.int_Scalar masked_fill.Scalar masked_fill_.Scalar new_full scatter.value
    scatter_.value
"""
#: Each puts a Python number into a tensor.
FILLS = frozenset(map(overload_named, _FILLS.split()))

# Tracing keeps the overload that has a message, and would drop this one as dead code.
torch.fx.node.has_side_effect(aten._assert_async.default)
# Before PyTorch 2.13 it would drop this one too.
torch.fx.node.has_side_effect(aten._linalg_check_errors.default)


def checked(table: Mapping[Any, Decomposition]) -> Iterator[tuple[OpOverload, Decomposition]]:
    """Entries that replace the table's. One for an operator that the table does not decompose only checks."""
    for overload in (aten.index_add.default, aten.index_copy.default):
        yield overload, partial(_along_index, table[overload])
    for overload in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        yield overload, partial(_unpool, table[overload])
    for overload in FILLS:
        yield overload, partial(fill_in_range, overload, table.get(overload, lambda *_, **__: NotImplemented))


def _along_index(decompose: Decomposition, x: Any, axis: int, index: Any, source: Any, **named: Any) -> Any:
    """`index_put` would broadcast the source, and count a negative index from the end. This moves one out of range."""
    if x.dim() and source.dim():
        own, given = ([*each.shape[: axis % x.dim()], *each.shape[axis % x.dim() + 1 :]] for each in (x, source))
        torch_check(
            sym_eq(own, given), lambda: f"source {source.shape} must match self {x.shape} but for dimension {axis}"
        )
    length = x.shape[axis] if x.dim() else 1
    return decompose(x, axis, torch.where(index < 0, index - length, index), source, **named)


def _unpool(decompose: Decomposition, x: Any, indices: Any, lengths: Any, *rest: Any) -> Any:
    """An index outside its own plane would land in a neighbour."""
    is_inside = (indices >= 0) & (indices < math.prod(lengths))
    aten._assert_async.msg(is_inside.all(), "Found an invalid max index")
    return decompose(x, indices, lengths, *rest)


def _one_hot(labels: Any, num_classes: int = -1) -> Any:
    is_inside = (labels >= 0) & (labels < num_classes) if num_classes != -1 else labels >= 0
    aten._assert_async.msg(is_inside.all(), "one_hot: Class values must be from 0 to num_classes - 1")
    return call_composite(aten.one_hot.default, labels, num_classes)


# It is decomposed before any table is consulted, and PyTorch 2.11 then checks nothing.
if not aten.one_hot.default.py_kernels:
    aten.one_hot.default.py_impl(DispatchKey.CompositeImplicitAutograd)(_one_hot)


def fill_in_range(overload: OpOverload, fill: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    """Some of PyTorch's kernels refuse a number that the type cannot hold and some wrap it, so the kernel is asked."""
    dtype = named.get("dtype") or getattr(positional[0], "dtype", None)
    if dtype and any(_overflows(number, dtype) for number in positional) and not any(map(_is_symbolic, positional)):
        with without_dispatch_modes():
            overload(*map(_tiny_example, positional), **{name: x for name, x in named.items() if name == "dtype"})
    return fill(*positional, **named)


def _is_symbolic(argument: Any) -> bool:
    return isinstance(argument, SYMBOLIC)


def _overflows(number: Any, dtype: torch.dtype) -> bool:
    if type(number) not in (int, float) or dtype is torch.bool or dtype.is_complex:
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return not limits.min <= number <= limits.max and (math.isfinite(number) or not dtype.is_floating_point)


def _tiny_example(argument: Any) -> Any:
    """Tensors of zeros and lists of sizes, with no size over 2."""
    if isinstance(argument, torch.Tensor):
        return torch.zeros(_tiny_example(argument.shape), dtype=argument.dtype, device="cpu")
    if isinstance(argument, list | tuple):
        return [max(0, min(guess_of(size), 2)) for size in argument]
    return argument


class OperatorError(InputError, RuntimeError):
    """An operator of PyTorch's refuses its arguments."""


class OutOfBoundsError(OperatorError, IndexError):
    """PyTorch raises `IndexError` for a bad index in some operators, and `RuntimeError` in others."""


class BadMatrixError(OperatorError, torch.linalg.LinAlgError):  # type: ignore[name-defined,misc]
    """A matrix is singular, or not positive-definite."""


def as_in_eager(error: InputError) -> InputError:
    if type(error) is not InputError:
        return error
    kinds: dict[str | None, type[OperatorError]] = {Code.BAD_INDEX: OutOfBoundsError, Code.BAD_MATRIX: BadMatrixError}
    return kinds.get(error.code, OperatorError)(*error.args)
