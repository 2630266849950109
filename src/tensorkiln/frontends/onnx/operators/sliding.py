"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.layers import average_pool, overhanging, per_channel, widened
from tensorkiln.ops.spreading import locate_maxima
from tensorkiln.sizes import Size


def windows_of(node: SourceNode, x: Tensor, kernel: Sequence[Size]) -> list[Window]:
    """From the attributes `strides`, `dilations`, `pads` and `auto_pad`."""
    rank = len(kernel)
    strides, dilations = (node.integers(name, []) or [1] * rank for name in ("strides", "dilations"))
    pads = node.integers("pads", []) or [0] * (2 * rank)
    if not rank or not x.rank - 2 == rank == len(strides) == len(dilations) == len(pads) / 2:
        raise ModelError(f"has a kernel {list(kernel)}, strides {strides} or pads {pads} that do not fit {x.type}")
    if min(*strides, *dilations) < 1:
        raise ModelError(f"needs positive strides and dilations, but got {strides} and {dilations}")
    mode = node.choice("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""], "NOTSET")
    windows = [Window(*fields) for fields in zip(kernel, strides, dilations, pads, pads[rank:], strict=False)]
    if mode == "VALID":
        return [window._replace(before=0, after=0) for window in windows]
    if mode.startswith("SAME"):
        return [
            _same(window, length, mode == "SAME_UPPER") for window, length in zip(windows, x.shape[2:], strict=True)
        ]
    return windows


def _same(window: Window, length: Size, is_upper: bool) -> Window:
    """Padded so that the window has a place for every stride."""
    total = sizes.maximum(window.span - 1 - (length - 1) % window.stride, 0)
    before = total // 2 if is_upper else (total + 1) // 2
    # The window reaches no further into this than into the padding that the standard gives, and it is simpler.
    return window._replace(before=before, after=total - before if isinstance(total, int) else window.span - 1 - before)


def pool_windows(node: SourceNode, x: Tensor) -> list[Window]:
    windows = windows_of(node, x, node.integers("kernel_shape"))
    if not node.flag("ceil_mode") or node.text("auto_pad", "NOTSET") not in ("NOTSET", ""):
        return windows
    return overhanging(windows)


@converter("Conv")
def conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    if kernel := node.integers("kernel_shape", []):
        weights = ops.with_shape(weights, [*weights.shape[:2], *kernel])
    windows, groups = windows_of(node, x, weights.shape[2:]), node.integer("group", 1)
    ops.require_equal(x.shape[1], weights.shape[1] * groups, "got {0} channels, but its weights are for {1}")
    y = ops.conv(x, weights, windows, groups)
    return y if bias is None else ops.add(y, per_channel(bias, y))


@converter("MaxPool", harmless=["storage_order"])
def max_pool(node: SourceNode, x: Tensor) -> tuple[Tensor, Tensor | None]:
    windows = pool_windows(node, x)
    maxima = ops.pool("maximum", x, windows)
    return maxima, locate_maxima(x, maxima, windows, node.flag("storage_order")) if node.wants(1) else None


@converter("AveragePool")
def mean_pool(node: SourceNode, x: Tensor) -> Tensor:
    counted = windows_of(node, x, node.integers("kernel_shape")) if node.flag("count_include_pad") else None
    return average_pool(x, pool_windows(node, x), counted)


@converter("LpPool", "GlobalLpPool")
def lp_pool(node: SourceNode, x: Tensor) -> Tensor:
    order = node.number("p", 2) if node.opset < 2 else node.integer("p", 2)
    if order <= 0:
        raise ModelError(f"needs a positive p, but got {order}")
    powers = ops.elementwise("power", ops.elementwise("absolute", widened(x)), order)
    if node.op_type == "LpPool":
        total = ops.pool("add", powers, pool_windows(node, x))
    else:
        total = ops.reduce("add", powers, range(2, x.rank))
    return ops.cast(ops.elementwise("power", total, 1 / order), x.dtype)


@converter("GlobalAveragePool")
def global_average_pool(node: SourceNode, x: Tensor) -> Tensor:
    return ops.cast(ops.mean(widened(x), range(2, x.rank)), x.dtype)


@converter("GlobalMaxPool")
def global_max_pool(node: SourceNode, x: Tensor) -> Tensor:
    return ops.reduce("maximum", x, range(2, x.rank))
