"""Symbolic rounding of float shape arithmetic: `ceil(length / 2)` stays a size wherever floats would agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Tensor
from tensorkiln.sizes import Size

_MAX_ELEMENTS = 16
_MAX_STEPS = 8
#: Constants with longer numerators or denominators, such as 0.1, round when they are multiplied.
_MAX_TERM = 4096


class Ratio(NamedTuple):
    numerator: Size
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it unrounded."""
        return self.denominator.bit_count() == 1


def floor(ratio: Ratio) -> Size:
    return ratio.numerator // ratio.denominator


def ceil(ratio: Ratio) -> Size:
    return sizes.ceil_divide(*ratio)


def truncate(ratio: Ratio) -> Size:
    return sizes.select(sizes.less(ratio.numerator, 0), ceil(ratio), floor(ratio))


def rounded_sizes(x: Tensor, rounding: Callable[[Ratio], Size], dtype: DType) -> Tensor | None:
    """The tensor rounded to whole numbers, if it is plain arithmetic on sizes."""
    ratios = None if x.is_constant else _ratios_in(x, _MAX_STEPS)
    return None if ratios is None else ops.from_sizes(map(rounding, ratios), x.shape, dtype)


def _ratios_in(x: Tensor, steps: int) -> Sequence[Ratio] | None:
    if not x.node or not steps or not x.dtype.is_float or x.dtype.is_narrow:
        return None
    if not isinstance(x.count, int) or x.count > _MAX_ELEMENTS:
        return None
    if (whole := ops.sizes_in(x)) is not None:
        return [Ratio(size) for size in whole.flat]
    if x.is_constant:
        array = ops.value_of(x)
        numbers = [Fraction(float(number)) for number in array.flat] if np.isfinite(array).all() else []
        is_short = numbers and all(max(abs(n.numerator), n.denominator) <= _MAX_TERM for n in numbers)
        return [Ratio(n.numerator, n.denominator) for n in numbers] if is_short else None

    operator = x.node.operator
    if not isinstance(operator, ops.Elementwise | ops.Reshape | ops.Cast):
        return None
    operands = [ratios for source in x.node.inputs if (ratios := _ratios_in(source, steps - 1)) is not None]
    if len(operands) != len(x.node.inputs):
        return None
    if not isinstance(operator, ops.Elementwise):
        return operands[0]
    results = [_combine(operator.operation, *pair) for pair in zip(*operands, strict=True) if len(pair) == 2]
    known = [result for result in results if result is not None]
    return known if len(known) == x.count else None


def _combine(operation: str, a: Ratio, b: Ratio) -> Ratio | None:
    """One rounded division cannot cross a whole number, but what is computed from it may."""
    if operation in ("add", "subtract") and ((a.is_exact and b.is_exact) or 1 in (a.denominator, b.denominator)):
        return Ratio(
            a.numerator * b.denominator + b.numerator * a.denominator * (1 if operation == "add" else -1),
            a.denominator * b.denominator,
        )
    if operation == "multiply" and a.is_exact and b.is_exact:
        return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if operation == "divide" and a.is_exact and b.is_exact and isinstance(b.numerator, int) and b.numerator:
        return Ratio(a.numerator * b.denominator * (1 if b.numerator > 0 else -1), a.denominator * abs(b.numerator))
    return None
