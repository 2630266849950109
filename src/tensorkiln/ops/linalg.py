"""Matmul and einsum."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.arithmetic import multiply
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.reduction import reduce
from tensorkiln.ops.views import (
    broadcast_shape,
    broadcast_to,
    narrow,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    with_axis,
    with_shape,
)
from tensorkiln.sizes import Index, Size

#: OpenBLAS does up to so many multiply-adds on the calling thread.
_SERIAL_PRODUCTS = 1 << 18
_SMALL_MATRIX = 1 << 12


@dataclass(frozen=True)
class MatMul(Map):
    """`[..., rows, depth]` times either one `[depth, columns]` matrix, or a batch of them of the same shape."""

    is_heavy = True

    #: The type that a kernel may round the operands to, if it then multiplies faster. Only the last passes set it.
    arithmetic: DType | None = None
    #: A hint, from the same passes: it is likely to have so few rows that fetching its weights takes all its time.
    is_memory_bound: bool = field(default=False, repr=False)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        is_batch_right = a.rank >= 2 and b.rank >= 2 and b.shape[:-2] in ((), a.shape[:-2])
        self.expect(a.dtype is b.dtype and is_batch_right and a.shape[-1] == b.shape[-2], "matching matrices", a, b)
        return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        if 0 < (size := a.shape[-2] * a.shape[-1]) <= _SMALL_MATRIX and b.shape[-1]:
            # A small transform of many weights. BLAS would wake its threads for the whole, and they go on spinning.
            width = _SERIAL_PRODUCTS // size
            return np.concatenate([a @ b[..., at : at + width] for at in range(0, b.shape[-1], width)], -1)
        return np.asarray(a @ b)

    def element(self, k: KernelBuilder, index: Index, a: Operand, b: Operand) -> Value:
        batch = index[:-2] if len(b.shape) > 2 else ()
        result = k.variable(0, a.dtype.computed)
        for step in k.loop(a.shape[-1]):
            result.set(multiply_add(a[*index[:-1], step], b[*batch, step, index[-1]], result.get()))
        return result.get()

    def cost(self, a: TensorType, b: TensorType) -> Size:
        return 2 * a.shape[-1]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`."""
    if a.dtype is not b.dtype or a.dtype.kind == "bool" or not a.rank or not b.rank:
        raise ModelError(f"cannot multiply {a.type} by {b.type}")
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -1 if b.rank == 1 else -2)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)

    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a, b = with_shape(a, with_axis(a.shape, -1, depth)), with_shape(b, with_axis(b.shape, -2, depth))
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    is_shared = all(size == 1 for size in b.shape[:-2])
    b = reshape(b, b.shape[-2:]) if is_shared else broadcast_to(b, batch + b.shape[-2:])
    return apply(MatMul(), broadcast_to(a, batch + a.shape[-2:]), b)


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes under an ellipsis have digits, counted from its end."""

    tensor: Tensor
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.tensor.shape[self.labels.index(label)]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return transpose(self.tensor, [self.labels.index(label) for label in labels])

    def summed(self, kept: Sequence[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = squeeze(reduce("add", self.tensor, axes), *axes)
        return _Term(total, [label for label in self.labels if label in kept])


def einsum(equation: str, tensors: Sequence[Tensor]) -> Tensor:
    """As `numpy.einsum`, with one batched matmul for each pair, in a greedy contraction order."""
    left, arrow, right = equation.partition("->")
    if len(operands := left.split(",")) != len(tensors):
        raise ModelError(f"has {len(tensors)} inputs for the equation '{equation}'")
    labelled = [_labels(subscripts, x.rank) for subscripts, x in zip(operands, tensors, strict=True)]
    uses = Counter(label for labels in labelled for label in labels)
    hidden = sum(label.isdigit() for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in uses.items() if count == 1 and label.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + hidden * ("..." in right))
    if len(set(wanted)) != len(wanted) or not uses.keys() >= set(wanted):
        raise ModelError(f"has a result in '{equation}' whose labels repeat or belong to no input")

    terms = [_diagonal(_Term(x, labels)) for x, labels in zip(tensors, labelled, strict=True)]

    def kept(pair: tuple[int, int]) -> list[str]:
        return [*wanted, *(label for place, term in enumerate(terms) if place not in pair for label in term.labels)]

    def expense(pair: tuple[int, int]) -> tuple[bool, int]:
        """An outer product comes last whatever its size is guessed to be, and else the smallest result comes first."""
        a, b = (terms[place] for place in pair)
        lengths = {label: term.size(label) for term in (a, b) for label in term.labels if label in kept(pair)}
        return set(a.labels).isdisjoint(b.labels), sizes.guess(sizes.product(lengths.values()))

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=expense)
        terms[first] = _contract(terms[first], terms[second], kept(pair))
        del terms[second]
    return terms[0].summed(wanted).arranged(wanted)


def _labels(subscripts: str, rank: int) -> list[str]:
    front, ellipsis, back = subscripts.partition("...")
    hidden = rank - len(front + back)
    if not re.fullmatch("[a-zA-Z]*", front + back) or hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"cannot label a tensor of rank {rank} with '{subscripts}'")
    return [*front, *map(str, reversed(range(hidden))), *back]


def _diagonal(term: _Term) -> _Term:
    """Where a label repeats, the elements at which its axes have equal positions."""
    for label in [label for label, count in Counter(term.labels).items() if count > 1]:
        own = [axis for axis, other in enumerate(term.labels) if other == label]
        others = [axis for axis, other in enumerate(term.labels) if other != label]
        length, front = term.size(label), [term.tensor.shape[axis] for axis in others]
        moved = with_shape(transpose(term.tensor, others + own), front + [length] * len(own))
        strides = sizes.strides_of((length,) * len(own))
        flat = reshape(moved, [*front, strides[0] * length])
        diagonal = narrow(flat, -1, 0, length, sizes.maximum(sizes.total(strides), 1))
        term = _Term(diagonal, [*(term.labels[axis] for axis in others), label])
    return term


def _contract(a: _Term, b: _Term, kept: Sequence[str]) -> _Term:
    a, b = a.summed([*kept, *b.labels]), b.summed([*kept, *a.labels])
    shared = {label: sizes.broadcast(a.size(label), b.size(label)) for label in a.labels if label in b.labels}
    batch, inner = ([label for label in shared if (label in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    lengths = {label: term.size(label) for term in (a, b) for label in term.labels} | shared

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        order = [*batch, *groups[0], *groups[1]]
        whole = broadcast_to(term.arranged(order), [lengths[label] for label in order])
        merged = (sizes.product(lengths[label] for label in group) for group in groups)
        return reshape(whole, [*whole.shape[: len(batch)], *merged])

    contract = matmul if inner else multiply
    labels = batch + rows + columns
    product = contract(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(reshape(product, [lengths[label] for label in labels]), labels)
