"""What the region of a reduction, a scatter or a sort does, so that a tuned kernel can take its place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.module import Block, Operation, type_of
from tensorkiln.frontends.stablehlo.translation import Call
from tensorkiln.graph import Graph, Tensor, building
from tensorkiln.ops.reduction import Combiner

_COMBINERS: dict[str, Combiner] = {"add": "add", "multiply": "multiply", "maximum": "maximum", "minimum": "minimum"}
_ON_BOOLS: dict[str, Combiner] = {"add": "maximum", "or": "maximum", "multiply": "minimum", "and": "minimum"}
#: Operations that see nothing of their operands but their order.
_ORDER_ONLY = ("compare", "select", "and", "or", "not", "maximum", "minimum")
_MAX_KEY_DEPTH = 32


def region_of(call: Call) -> Block:
    """A custom call names a function where an operation would have a region."""
    return call.operation.regions[0] if call.operation.regions else call.function(call["called_computations"][0])


def dtypes_of(region: Block) -> list[DType]:
    """Those of its arguments, which may be wider than the operands'."""
    return [type.dtype for type in map(type_of, region.types) if type]


def only_operation(region: Block) -> Operation | None:
    """If the region is one operation of both of its arguments."""
    if len(region.operations) != 1:
        return None
    (operation,) = region.operations
    is_whole = sorted(operation.operands) == sorted(region.arguments) and operation.results == region.returned
    return operation if is_whole else None


def combiner_of(region: Block) -> Combiner | None:
    if (operation := only_operation(region)) is None:
        return None
    return (_ON_BOOLS.get(operation.name) if dtypes_of(region)[0] is BOOL else None) or _COMBINERS.get(operation.name)


def finds_largest(call: Call, region: Block) -> bool | None:
    """Whether a region of values and positions is that of argmax, or of argmin. None if it is neither.

    One that only compares and selects is known by what it does for each order of two values and of two positions.
    """
    own = {*region.arguments, *(result for operation in region.operations for result in operation.results)}
    if len(region.arguments) != 4 or not all(x.name in _ORDER_ONLY and own >= {*x.operands} for x in region.operations):
        return None
    dtype, index_dtype = dtypes_of(region)[:2]
    numbers = [0, 1, math.nan] if dtype.is_float else [0, 1]
    # Which of two NaNs wins depends on the order of the reduction, which is free.
    cases = [(a, i, b, 1 - i) for a, b, i in itertools.product(numbers, numbers, range(2)) if a == a or b == b]
    a, i, b, j = np.array(cases, float).T
    with building(Graph()):
        arguments = [ops.constant(x, y) for x, y in zip((a, i, b, j), [dtype, index_dtype] * 2, strict=True)]
        found = [ops.value_of(x).astype(float) for x in call.mapped(region, arguments)]
    for is_largest in (True, False):
        first_wins = (a > b if is_largest else a < b) | np.isnan(a) | ((a == b) & (i < j))
        if np.array_equal(found, np.where(first_wins, (a, i), (b, j)), equal_nan=True):
            return is_largest
    return None


class SortKey(NamedTuple):
    keys: Tensor
    is_descending: bool
    is_total_order: bool


class Comparator:
    """A sort's region as lexicographic keys: `key(a) < key(b)`, or that `or (key(a) == key(b) and ...)`."""

    def __init__(self, call: Call, region: Block) -> None:
        self._call, self._region = call, region
        self._definitions = {result: operation for operation in region.operations for result in operation.results}
        self._mirrors: dict[tuple[int, int], bool] = {}

    def keys(self, operands: Sequence[Tensor]) -> list[SortKey]:
        """The most significant first."""
        found, rest = [], self._region.returned[0]
        while (step := self._tie_break(rest)) is not None:
            found.append(step[0])
            rest = step[1]
        comparisons = [*found, self._strict_comparison(rest)]
        if None in comparisons:
            raise UnsupportedError("has a comparator that does not compare keys in turn, which is not supported")
        arguments = [x for x in operands for _ in range(2)]
        return [self._key(comparison, arguments) for comparison in comparisons if comparison]

    def _key(self, comparison: Operation, arguments: Sequence[Tensor]) -> SortKey:
        (keys,) = self._call.mapped(self._region._replace(returned=comparison.operands[:1]), arguments)
        is_swapped = not self._mirror(*comparison.operands)
        is_descending = comparison.attributes["comparison_direction"].startswith("G") != is_swapped
        return SortKey(keys, is_descending, comparison.attributes.get("compare_type") == "TOTALORDER")

    def _operands(self, value: int, name: str) -> list[Any]:
        """In both orders."""
        operation = self._definitions.get(value)
        return list(itertools.permutations(operation.operands)) if operation and operation.name == name else []

    def _comparison(self, value: int, *directions: str) -> Operation | None:
        operation = self._definitions.get(value)
        if (
            not operation
            or operation.name != "compare"
            or operation.attributes["comparison_direction"] not in directions
        ):
            return None
        return operation if any(self._mirror(*pair) for pair in self._operands(value, "compare")) else None

    def _strict_comparison(self, value: int) -> Operation | None:
        return self._comparison(value, "LT", "GT")

    def _tie_break(self, value: int) -> tuple[Operation, int] | None:
        """The first comparison, and the value that decides if its keys are equal."""
        for first, otherwise in self._operands(value, "or"):
            for equal, rest in self._operands(otherwise, "and"):
                order, tie = self._strict_comparison(first), self._comparison(equal, "EQ")
                if order and tie and sorted(order.operands) == sorted(tie.operands):
                    return order, rest
        return None

    def _mirror(self, left: int, right: int, depth: int = _MAX_KEY_DEPTH) -> bool:
        """Whether one value is of the left arguments what the other is of the right ones."""
        arguments, a, b = self._region.arguments, self._definitions.get(left), self._definitions.get(right)
        if left in arguments or right in arguments:
            return (left, right) in zip(arguments[::2], arguments[1::2], strict=True)
        if not a or not b or not depth:
            return left == right and not a
        if (left, right) not in self._mirrors:
            is_alike = (a.name, a.types, a.attributes, len(a.operands)) == (
                b.name,
                b.types,
                b.attributes,
                len(b.operands),
            )
            pairs = zip(a.operands, b.operands, strict=False)
            self._mirrors[left, right] = is_alike and all(self._mirror(*pair, depth - 1) for pair in pairs)
        return self._mirrors[left, right]
