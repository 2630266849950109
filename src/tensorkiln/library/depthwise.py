"""The microkernel of depthwise convolution, shared by CPUs and GPUs."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.kernel import Value, Variable, multiply_add
from tensorkiln.ops.nn.conv_pool import Window

#: The last axis of the window is unrolled.
_MAX_WINDOW_WIDTH = 32


def is_unrollable(window: Window) -> bool:
    return isinstance(window.size, int) and window.size <= _MAX_WINDOW_WIDTH


def accumulate_row(
    window: Window, sums: list[Variable], load: Callable[[int], Value], weight: Callable[[int], Value]
) -> None:
    """Accumulate one row of the window for a run of pixels, loading each input and each weight once."""
    assert isinstance(window.size, int)
    weights = [weight(tap) for tap in range(window.size)]
    users: dict[int, list[tuple[Variable, Value]]] = {}
    for pixel, total in enumerate(sums):
        for tap, tap_weight in enumerate(weights):
            users.setdefault(pixel * window.stride + tap * window.dilation, []).append((total, tap_weight))
    for offset in sorted(users):
        element = load(offset)
        for total, tap_weight in users[offset]:
            total.set(multiply_add(element, tap_weight, total.get()))
