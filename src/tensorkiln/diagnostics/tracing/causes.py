"""Why one operation made a bad result from operands that were good."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.diagnostics.statistics import Summary, is_float, widened
from tensorkiln.diagnostics.tracing.trace import FEWEST_COLLAPSED, FEWEST_DEAD, Cause, Kind
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Tensor

#: What each operation does wrong if it gives NaN, and if it gives infinity though nothing overflows.
_DOMAINS = {
    "log": ("takes the logarithm of a negative number", "takes the logarithm of zero"),
    "log1p": ("takes the logarithm of a negative number", "takes the logarithm of zero"),
    "sqrt": ("takes the square root of a negative number", ""),
    "divide": ("divides zero by zero", "divides by zero"),
    "fmod": ("divides by zero", ""),
    "remainder": ("divides by zero", ""),
    "power": ("raises a negative number to a fractional power", "raises zero to a negative power"),
    "asin": ("takes the arcsine of a number beyond 1", ""),
    "acos": ("takes the arccosine of a number beyond 1", ""),
    "acosh": ("takes the inverse hyperbolic cosine of a number below 1", ""),
    "atanh": ("takes the inverse hyperbolic tangent of a number beyond 1", "takes the inverse hyperbolic tangent of 1"),
}
#: Which operand must hold a zero for an infinity to be no overflow.
_POLES = {"divide": 1, "power": 0}


@dataclass(frozen=True)
class Blame:
    """Where something bad began. It travels with the values that it spoils."""

    kind: Kind
    cause: Cause
    #: Continues "Node 'name' ".
    deed: str
    #: A weight's or an input's blame gets its node from the first that computes with it.
    node: str | None = None
    #: The innermost loop around that node, and its turn.
    loop: tuple[str, int] | None = None
    #: An infinity that may be a mask is excused until it does harm. A certain mask is never at fault.
    is_excused: bool = False
    is_mask: bool = False


def of_given(tensor: Tensor, array: Array, cause: Cause) -> Blame | None:
    """For a weight or an input."""
    summary = Summary.of(array)
    if summary.is_finite:
        return None
    what = _described(tensor, "weight" if cause is Cause.WEIGHT else "input")
    kind, count, word = (
        (Kind.NAN, summary.nans, "NaN") if summary.nans else (Kind.INFINITY, summary.infinities, "infinity")
    )
    first = tuple(map(int, np.unravel_index(np.argmin(np.isfinite(widened(array))), array.shape)))
    places = f" in {count:,} of {summary.count:,} places, first at {list(first)}" if first else ""
    is_mask = not summary.nans and not summary.is_varied
    is_excused = is_mask or not (summary.nans or summary.plus_infinities)
    return Blame(kind, cause, f"reads {what}, which holds {word}{places}", is_excused=is_excused, is_mask=is_mask)


def of_non_finite(node: Node, operands: Sequence[Array], dtype: DType, result: Summary) -> Blame:
    name, summaries = node.operator.name, [Summary.of(array) for array in operands]
    kind = Kind.NAN if result.nans else Kind.INFINITY
    deed = _DOMAINS.get(name, ("", ""))[kind is Kind.INFINITY]
    if kind is Kind.INFINITY and name in _POLES and not summaries[_POLES[name]].zeros:
        deed = ""
    cause = Cause.DOMAIN if deed else Cause.OVERFLOW
    deed = f"{deed or f'overflows {dtype} in {name}'}: {_spans(summaries)}"
    if result.nans or result.plus_infinities:
        return Blame(kind, cause, deed)
    # Masks are made by scaling ones and zeros or by taking their logarithm, and two very negative ones may be added.
    is_mask = all(map(_has_two_values, operands))
    adds_masks = name == "add" and all(each.minimum < -dtype.limits.largest / 4 for each in summaries)
    return Blame(kind, cause, deed, is_excused=is_mask or adds_masks, is_mask=is_mask)


def of_misused_mask(node: Node, mask: Blame) -> Blame:
    made = f"The infinities come from node '{mask.node}'" if mask.node else f"It {mask.deed}"
    if isinstance(node.operator, ops.Softmax):
        return Blame(Kind.NAN, Cause.MASK, f"takes the softmax of a row that is masked in every place. {made}")
    return Blame(Kind.NAN, Cause.MASK, f"computes {node.operator.name} on infinities, which gives NaN. {made}")


def of_zeros(node: Node, operands: Sequence[Array], result: Array) -> Blame | None:
    """None unless the node itself has lost what its operands held."""
    name, summaries = node.operator.name, [Summary.of(array) for array in operands]
    computed = [each for each, tensor in zip(summaries, node.inputs, strict=True) if not _is_weight(tensor)]
    only_moves = name == "select" or (isinstance(node.operator, ops.Map) and node.operator.moves_only)
    if only_moves or result.size < FEWEST_COLLAPSED or not is_float(result):
        return None
    if any(each.is_all_zeros for each in computed) or not any(each.is_varied for each in computed):
        return None
    if name in ("maximum", "minimum"):
        deed = f"cuts every one of {result.size:,} values off at zero: {_spans(computed)}"
        return Blame(Kind.ZEROS, Cause.DEAD, deed) if result.size >= FEWEST_DEAD else None
    for tensor, summary in zip(node.inputs, summaries, strict=True):
        if summary.is_all_zeros:
            return Blame(Kind.ZEROS, Cause.WEIGHT, f"multiplies by {_described(tensor, 'weight')}, which is all zeros")
    if name in ("add", "subtract", "normalize"):
        return Blame(Kind.ZEROS, Cause.CANCELLATION, f"cancels every value to zero in {name}: {_spans(summaries)}")
    return Blame(Kind.ZEROS, Cause.UNDERFLOW, f"rounds every value to zero in {name}: {_spans(summaries)}")


def _is_weight(tensor: Tensor) -> bool:
    """A constant that is broadcast to a dynamic shape is no longer marked as one."""
    while tensor.node and isinstance(tensor.node.operator, ops.View):
        tensor = tensor.node.inputs[0]
    return tensor.is_constant


def _described(tensor: Tensor, role: str) -> str:
    while not tensor.name and tensor.node and tensor.node.inputs:
        tensor = tensor.node.inputs[0]
    return f"the {role} '{tensor.name}'" if tensor.name else f"a {role}"


def _spans(operands: Sequence[Summary]) -> str:
    spans = [operand.span() for operand in operands]
    return f"its operand holds {spans[0]}" if len(spans) == 1 else f"its operands hold {', and '.join(spans)}"


def _has_two_values(array: Array) -> bool:
    values = widened(array)
    return bool(np.all((values == values.min()) | (values == values.max())))
