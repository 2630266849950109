"""Matrix products, Einsum and the determinant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.linalg import Determinant
from tensorkiln.sizes import Size


@converter("MatMul")
def matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.is_float or factor.is_integer():
        return ops.multiply(x, factor)
    return ops.cast(ops.multiply(ops.cast(x, FLOAT64), factor), x.dtype)


@converter("Gemm", harmless=["broadcast", "c"])
def gemm(node: SourceNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    require_rank(b, "a second input", 2)
    a, b = (
        ops.move_axis(x, -1, -2) if node.flag(name) and x.rank > 1 else x for x, name in ((a, "transA"), (b, "transB"))
    )
    product, beta = scaled(ops.matmul(a, b), node.number("alpha", 1)), node.number("beta", 1)
    return product if c is None or beta == 0 else ops.add(product, ops.broadcast_to(scaled(c, beta), product.shape))


class Term(NamedTuple):
    """A tensor with a label for each axis. The axes under an ellipsis have digits, counted from its end."""

    tensor: Tensor
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.tensor.shape[self.labels.index(label)]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return ops.transpose(self.tensor, [self.labels.index(label) for label in labels])

    def summed(self, kept: Sequence[str]) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = ops.squeeze(ops.reduce("add", self.tensor, axes), *axes)
        return Term(total, [label for label in self.labels if label in kept])


@converter("Einsum")
def einsum(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    equation, tensors = node.text("equation").replace(" ", ""), (first, *rest)
    left, arrow, right = equation.partition("->")
    if len(spellings := left.split(",")) != len(tensors):
        raise ModelError(f"has {len(tensors)} inputs for the equation '{equation}'")
    labelled = [_labels(spelling, x.rank) for spelling, x in zip(spellings, tensors, strict=True)]
    uses = Counter(label for labels in labelled for label in labels)
    hidden = sum(label.isdigit() for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in uses.items() if count == 1 and label.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + hidden * ("..." in right))
    if len(set(wanted)) != len(wanted) or not uses.keys() >= set(wanted):
        raise ModelError(f"has a result in '{equation}' whose labels repeat or belong to no input")

    result, *others = (_diagonal(Term(x, labels)) for x, labels in zip(tensors, labelled, strict=True))
    while others:
        other = others.pop(0)
        result = _contract(result, other, [*wanted, *(label for term in others for label in term.labels)])
    return result.summed(wanted).arranged(wanted)


def _labels(spelling: str, rank: int) -> list[str]:
    front, ellipsis, back = spelling.partition("...")
    hidden = rank - len(front + back)
    if not re.fullmatch("[a-zA-Z]*", front + back) or hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"cannot label a tensor of rank {rank} with '{spelling}'")
    return [*front, *map(str, reversed(range(hidden))), *back]


def _diagonal(term: Term) -> Term:
    """Where a label repeats, the elements at which its axes have equal positions."""
    for label in [label for label, count in Counter(term.labels).items() if count > 1]:
        own = [axis for axis, other in enumerate(term.labels) if other == label]
        others = [axis for axis, other in enumerate(term.labels) if other != label]
        length, front = term.size(label), [term.tensor.shape[axis] for axis in others]
        moved = ops.with_shape(ops.transpose(term.tensor, others + own), front + [length] * len(own))
        strides = sizes.strides_of((length,) * len(own))
        flat = ops.reshape(moved, [*front, strides[0] * length])
        diagonal = ops.narrow(flat, -1, 0, length, sizes.maximum(sizes.total(strides), 1))
        term = Term(diagonal, [*(term.labels[axis] for axis in others), label])
    return term


def _contract(a: Term, b: Term, kept: Sequence[str]) -> Term:
    a, b = a.summed([*kept, *b.labels]), b.summed([*kept, *a.labels])
    shared = {label: sizes.broadcast(a.size(label), b.size(label)) for label in a.labels if label in b.labels}
    batch, inner = ([label for label in shared if (label in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    lengths = {label: term.size(label) for term in (a, b) for label in term.labels} | shared

    def matrices(term: Term, *groups: list[str]) -> Tensor:
        order = [*batch, *groups[0], *groups[1]]
        full = ops.broadcast_to(term.arranged(order), [lengths[label] for label in order])
        merged = (sizes.product(lengths[label] for label in group) for group in groups)
        return ops.reshape(full, [*full.shape[: len(batch)], *merged])

    multiply = ops.matmul if inner else ops.multiply
    labels = batch + rows + columns
    product = multiply(matrices(a, rows, inner), matrices(b, inner, columns))
    return Term(ops.reshape(product, [lengths[label] for label in labels]), labels)


@converter("Det")
def determinant(node: SourceNode, x: Tensor) -> Tensor:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"needs matrices of floats, but got {x.type}")
    ops.require_equal(x.shape[-2], x.shape[-1], "needs square matrices, but got {0} rows of {1}")
    return ops.apply(Determinant(), ops.with_shape(x, ops.with_axis(x.shape, -2, x.shape[-1])))
