"""Pattern matching through views.

Elementwise work commutes with reshapes, transposes and broadcasts, and every framework puts those in other places. So
a pattern is matched on the elements that reach its root, and two chains of views are compared by the index that each
gives, not by how it is spelled.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.graph import Tensor
from tensorkiln.ops.matching import operands, source_of
from tensorkiln.ops.reduction import Combiner
from tensorkiln.sizes import Index, Shape, Symbol, product


class Rows(NamedTuple):
    """How a reduction groups the root's elements: by the axes of a reshape."""

    shape: Shape
    axes: tuple[int, ...]

    def like(self, shape: Shape) -> Rows:
        """In that shape, if the two differ only by axes of size 1, as each `vmap` leaves them in another place."""
        own, other = ([axis for axis, size in enumerate(each) if size != 1] for each in (self.shape, shape))
        if [self.shape[axis] for axis in own] != [shape[axis] for axis in other]:
            return self
        return Rows(shape, tuple(new for old, new in zip(own, other, strict=True) if old in self.axes))


@dataclass(frozen=True)
class Viewed:
    """A tensor that is no view, as the root of a pattern sees it."""

    tensor: Tensor
    #: The root's.
    shape: Shape
    #: From the root inwards, each with the shape of its source.
    views: tuple[tuple[ops.View, Shape], ...] = ()

    @staticmethod
    def root(tensor: Tensor) -> Viewed:
        return Viewed(tensor, tensor.shape).operand(tensor)

    def operand(self, tensor: Tensor) -> Viewed:
        """Another tensor of this one's shape."""
        views = self.views
        while isinstance(view := tensor.operator, ops.Reshape | ops.Transpose | ops.Broadcast):
            tensor = source_of(tensor)
            views += ((view, tensor.shape),)
        return Viewed(tensor, self.shape, views)

    def operands(self, operation: str) -> list[Viewed]:
        """The operands if this scalar operation makes the tensor, and otherwise none."""
        return [self.operand(x) for x in operands(self.tensor, operation)]

    @property
    def number(self) -> float | None:
        return ops.number_in(self.tensor)

    def build(self) -> Tensor:
        """At the root's shape."""
        result = self.tensor
        for view, _ in reversed(self.views):
            result = ops.apply(view, result)
        return result

    def is_same(self, other: Viewed) -> bool:
        """Whether the two bring the same element to every position of the root."""
        if self.tensor is not other.tensor or self.views == other.views:
            return self.tensor is other.tensor
        index = tuple(0 if size == 1 else Symbol("position", below=size).size for size in self.shape)
        return self._source_index(index) == other._source_index(index)

    def reduced(self, combiner: Combiner) -> tuple[Viewed, Rows] | None:
        """The operand, if this is a reduction whose results reach just the elements that they were taken over.

        Other views, as after `keepdims=0`, pair a result with other elements.
        """
        reduce = self.tensor.operator
        if not isinstance(reduce, ops.Reduce) or reduce.combiner != combiner:
            return None
        source = source_of(self.tensor)
        if source.count != product(self.shape):
            return None
        regrouped = () if source.shape == self.shape else ((ops.Reshape(self.shape), source.shape),)
        repeated = ops.Broadcast(source.shape), self.tensor.shape
        if not self.is_same(Viewed(self.tensor, self.shape, (*regrouped, repeated))):
            return None
        return Viewed(source, self.shape, regrouped).operand(source), Rows(source.shape, reduce.axes).like(self.shape)

    def _source_index(self, index: Index) -> Index:
        for view, source in self.views:
            index = view.source_index(index, source)
        return index


class Part(NamedTuple):
    """A factor of a product or a term of a sum."""

    value: Viewed
    #: Whether it divides, or is subtracted.
    is_inverse: bool = False


#: The inverse and the identity of an operation that has parts.
_GROUPS = {"multiply": ("divide", 1), "add": ("subtract", 0)}


def splits(whole: Part, operation: str, depth: int) -> Iterator[tuple[Part, list[Part]]]:
    """The ways to see a product or a sum as one part and the others, nearest first along each branch."""
    yield whole, []
    (value, is_inverse), (inverse, identity) = whole, _GROUPS[operation]
    if not depth:
        return
    if operation == "add" and (negated := value.operands("negate")):
        yield from splits(Part(negated[0], not is_inverse), operation, depth - 1)
    elif pair := value.operands(operation) or value.operands(inverse):
        first, second = Part(pair[0], is_inverse), Part(pair[1], is_inverse != bool(operands(value.tensor, inverse)))
        for own, other in (first, second), (second, first):
            others = [] if other.value.number == identity else [other]
            yield from ((part, [*rest, *others]) for part, rest in splits(own, operation, depth - 1))


def combine(first: Tensor, parts: list[Part], operation: str) -> Tensor:
    for value, is_inverse in parts:
        first = ops.elementwise(_GROUPS[operation][0] if is_inverse else operation, first, value.build())
    return first
