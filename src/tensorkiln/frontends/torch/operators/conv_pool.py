"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.grad.pool import max_pool_indices
from tensorkiln.ops.nn.conv_pool import average_pool, with_ceil_mode
from tensorkiln.ops.nn.conv_transpose import conv_transpose
from tensorkiln.ops.special.sort import equal_or_both_nan
from tensorkiln.ops.views import per_channel
from tensorkiln.sizes import Size

Numbers = Sequence[int] | int


def windows_of(
    rank: int, kernel: Sequence[Size], strides: Numbers, pads: Numbers, dilations: Numbers = 1
) -> list[Window]:
    """One number stands for every axis, and no strides mean the kernel's sizes."""
    columns = [[each] if isinstance(each, int) else list(each) for each in (kernel, strides or kernel, dilations, pads)]
    if not all(isinstance(number, int) for number in (*columns[1], *columns[2])):
        raise UnsupportedError("with a stride or a dilation that varies is not supported")
    rows = zip(*(column * (rank // len(column)) for column in columns), strict=True)
    return [Window(size, stride, dilation, pad, pad) for size, stride, dilation, pad in rows]


def batched(x: Tensor, rank: int) -> Tensor:
    """Pooling takes `[channels, *space]` too."""
    return ops.unsqueeze(x, 0) if x.rank == rank + 1 else x


def unbatched(y: Tensor, x: Tensor) -> Tensor:
    return ops.squeeze(y, 0) if y.rank > x.rank else y


def fixed_groups(groups: Size) -> int:
    if not isinstance(groups, int):
        raise UnsupportedError("with a number of groups that varies is not supported")
    return groups


def rank_of(call: Call) -> int:
    """The 2 of "avg_pool2d"."""
    return int(next(filter(str.isdigit, call.name)))


@converter("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: Numbers,
    pads: Numbers,
    dilations: Numbers,
    is_transposed: bool,
    extras: Sequence[int],
    groups: Size,
) -> Tensor:
    groups = fixed_groups(groups)
    windows = windows_of(x.rank - 2, weights.shape[2:], strides, pads, dilations)
    if is_transposed:
        extras = list(extras) * (len(windows) // len(extras))
        windows = [window._replace(after=window.after - extra) for window, extra in zip(windows, extras, strict=True)]
        return conv_transpose(x, weights, windows, groups, bias)
    y = ops.conv(x, weights, windows, groups)
    return y if bias is None else ops.add(y, per_channel(bias, y))


@converter("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: Call, x: Tensor, kernel: Sequence[int], strides: Numbers, pads: Numbers, dilations: Numbers, ceil_mode: bool
) -> list[Tensor]:
    images, windows = batched(x, rank_of(call)), windows_of(rank_of(call), kernel, strides, pads, dilations)
    windows = with_ceil_mode(windows) if ceil_mode else windows
    results = [ops.pool("maximum", images, windows)]
    if call.wants(1):
        results.append(max_pool_indices(images, windows))
    return [unbatched(y, x) for y in results]


@converter("avg_pool2d", "avg_pool3d")
def avg_pool(
    call: Call,
    x: Tensor,
    kernel: Sequence[int],
    strides: Numbers,
    pads: Numbers,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    images, padded = batched(x, rank_of(call)), windows_of(rank_of(call), kernel, strides, pads)
    windows = with_ceil_mode(padded) if ceil_mode else padded
    if divisor is not None:
        return unbatched(ops.divide(ops.pool("add", ops.upcast(images), windows), divisor), x)
    return unbatched(average_pool(images, windows, padded if counts_padding else None), x)


def adaptive_bins(length: Size, count: Size, trailing: int) -> tuple[Tensor, Tensor]:
    """Whether each element of an axis is in each of that many bins, as `[count, length]`; and the bins' sizes.

    Both have `trailing` more axes of size 1.
    """
    numbers = ops.along(ops.iota(count), 0, 2 + trailing)
    starts = ops.divide(ops.multiply(numbers, length), count)
    ends = ops.divide(ops.add(ops.multiply(numbers, length), length + count - 1), count)
    positions = ops.along(ops.iota(length), 1, 2 + trailing)
    is_inside = ops.elementwise("and", ops.less_equal(starts, positions), ops.less(positions, ends))
    return is_inside, ops.subtract(ends, starts)


@converter("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Tensor, counts: Sequence[Size]) -> Tensor:
    y = ops.upcast(x)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        front, length, back = y.shape[:axis], y.shape[axis], y.shape[axis + 1 :]
        if count != 0 and (width := sizes.divide_exactly(length, count)) is not None:
            y = ops.mean(ops.reshape(y, [*front, count, width, *back]), [axis + 1])
        else:
            is_inside, widths = adaptive_bins(length, count, len(back))
            totals = ops.reduce("add", ops.select(is_inside, ops.unsqueeze(y, axis), 0), [axis + 1])
            y = ops.divide(totals, ops.cast(widths, y.dtype))
        y = ops.squeeze(y, axis + 1)
    return y


@converter("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    space = x.shape[x.rank - len(counts) :]
    y, positions = x, ops.broadcast_to(ops.reshape(ops.iota(sizes.product(space)), space), x.shape)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        is_inside, _ = adaptive_bins(x.shape[axis], count, x.rank - axis - 1)
        seen = ops.select(is_inside, ops.unsqueeze(y, axis), x.dtype.lowest)
        maxima = ops.reduce("maximum", seen, [axis + 1])
        is_found = ops.elementwise("and", is_inside, equal_or_both_nan(seen, maxima))
        found = ops.select(is_found, ops.unsqueeze(positions, axis), sizes.product(space))
        y, positions = (ops.squeeze(each, axis + 1) for each in (maxima, ops.reduce("minimum", found, [axis + 1])))
    return [y, positions]
