"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT64, UINT8
from tensorkiln.frontends.torch.call import Call, Operand, axes_of, ranked, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.reduction import Combiner, require_elements, sum_of_squares, vector_norm
from tensorkiln.ops.special.scan import Accumulator, accumulate
from tensorkiln.ops.special.sort import arg_extreme, sort
from tensorkiln.sizes import Size

Axes = int | Sequence[int] | None

_COMBINERS: dict[str, Combiner] = {
    "sum": "add",
    "prod": "multiply",
    **dict.fromkeys(["amax", "max"], "maximum"),
    **dict.fromkeys(["amin", "min"], "minimum"),
}
_ACCUMULATORS: dict[str, Accumulator] = {"cumsum": "add", "cumprod": "multiply", "logcumsumexp": "logaddexp"}


def _kept(y: Tensor, axes: Sequence[int], keeps: bool) -> Tensor:
    return y if keeps else ops.squeeze(y, *axes)


def _as_number(x: Tensor) -> Tensor:
    return ops.cast(x, UINT8) if x.dtype is BOOL else x


@converter("sum", "sum.dim_IntList", "prod", "prod.dim_int", "amax", "amin", "max", "min")
def combine(call: Call, x: Tensor, axes: Axes = None, keeps: bool = False) -> Tensor:
    combiner = _COMBINERS[call.name]
    if call.dtype is BOOL:
        combiner = "maximum" if combiner in ("add", "maximum") else "minimum"
    axes = axes_of(x, axes)
    if call.name not in ("sum", "prod"):
        require_elements(x, axes)
    return _kept(ops.reduce(combiner, call.computed(ops.cast(x, call.dtype)), axes), axes, keeps)


@converter("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def any_or_all(call: Call, x: Tensor, axes: Axes = None, keeps: bool = False) -> Tensor:
    axes = [] if axes == [] else axes_of(x, axes)
    return _kept(ops.reduce("maximum" if call.name == "any" else "minimum", ops.cast(x, BOOL), axes), axes, keeps)


@converter("mean", "mean.dim")
def mean(call: Call, x: Tensor, axes: Axes = None, keeps: bool = False) -> Tensor:
    axes = axes_of(x, axes)
    return _kept(ops.mean(call.computed(x), axes), axes, keeps)


@converter("var.correction", "var_mean.correction")
def variance(call: Call, x: Tensor, axes: Axes, *, correction: Operand | None, keepdim: bool) -> Tensor | list[Tensor]:
    x, axes = ops.upcast(x), axes_of(x, axes)
    center = ops.mean(x, axes)
    deviations = ops.subtract(x, center)
    count = ops.scalar(sizes.product(x.shape[axis] for axis in axes), x.dtype)
    degrees_of_freedom = ops.maximum(ops.subtract(count, typed(1 if correction is None else correction, x.dtype)), 0)
    result = _kept(ops.divide(sum_of_squares(deviations, axes), degrees_of_freedom), axes, keepdim)
    return result if call.name == "var" else [result, _kept(center, axes, keepdim)]


@converter("linalg_vector_norm")
def linalg_vector_norm(call: Call, x: Tensor, order: float, axes: Axes, keeps: bool) -> Tensor:
    axes = axes_of(x, axes)
    return _kept(vector_norm(call.computed(x), order, axes), axes, keeps)


def _distances(a: Tensor, b: Tensor, order: float) -> Tensor:
    differences = ops.subtract(ops.unsqueeze(ops.upcast(a), -2), ops.unsqueeze(ops.upcast(b), -3))
    return ops.maximum(ops.squeeze(vector_norm(differences, order, [-1]), -1), 0)


@converter("_cdist_forward")
def cdist(call: Call, a: Tensor, b: Tensor, order: float) -> Tensor:
    return _distances(a, b, order)


@converter("_pdist_forward")
def pdist(call: Call, x: Tensor, order: float) -> Tensor:
    """The pairs above the diagonal, row by row. A pair's number gives its row as the root of a quadratic."""
    count, numbers = x.shape[0], ops.iota(call.shape[0])
    root = ops.sqrt(ops.cast(ops.subtract(4 * count * (count - 1) - 7, ops.multiply(numbers, 8)), FLOAT64))
    rows = ops.subtract(count - 2, ops.cast(ops.multiply(ops.subtract(root, 1), 0.5), numbers.dtype))
    before = ops.divide(ops.multiply(rows, ops.subtract(2 * count - 3, rows)), 2)
    columns = ops.add(ops.subtract(numbers, before), 1)
    return ops.gather(_distances(x, x, order), [None, None], [rows, columns], numbers.shape)


@converter("argmax", "argmin")
def arg_max_or_min(call: Call, x: Tensor, axis: int | None, keeps: bool) -> Tensor:
    if axis is None or not x.rank:
        return ops.reshape(arg_extreme(ops.reshape(x, [x.count]), 0, is_largest=call.name == "argmax"), call.shape)
    return _kept(arg_extreme(x, axis % x.rank, is_largest=call.name == "argmax"), [axis], keeps)


@converter("max.dim", "min.dim")
def max_or_min_with_indices(call: Call, x: Tensor, axis: int, keeps: bool) -> list[Tensor]:
    x = _as_number(ranked(x))
    require_elements(x, [axis])
    positions = arg_extreme(x, axis % x.rank, is_largest=call.name == "max")
    return [_kept(y, [axis], keeps) for y in (ops.reduce(_COMBINERS[call.name], x, [axis]), positions)]


@converter(*_ACCUMULATORS)
def scan(call: Call, x: Tensor, axis: int) -> Tensor:
    x = _as_number(call.computed(ranked(x)))
    return accumulate(_ACCUMULATORS[call.name], x, axis % x.rank)


@converter("sort", "sort.stable")
def sort_axis(call: Call, x: Tensor, *, dim: int, descending: bool) -> Sequence[Tensor]:
    x = _as_number(ranked(x))
    return sort(x, dim % x.rank, is_descending=descending)


@converter("topk")
def top_k(call: Call, x: Tensor, count: Size, axis: int, is_largest: bool) -> Sequence[Tensor]:
    x = ranked(x)
    ops.require(sizes.within(count, x.shape[axis] + 1), "cannot take {0} of {1} elements", count, x.shape[axis])
    return sort(x, axis % x.rank, count, is_descending=is_largest)
