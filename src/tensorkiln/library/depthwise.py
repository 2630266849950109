"""The inner loop of a depthwise convolution, on any target."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.kernel import Value, Variable, multiply_add
from tensorkiln.ops.nn.conv_pool import Window

#: The last axis of the window is unrolled.
_WIDEST_WINDOW = 32


def is_unrollable(window: Window) -> bool:
    return isinstance(window.size, int) and window.size <= _WIDEST_WINDOW


def add_line(
    window: Window, sums: list[Variable], load: Callable[[int], Value], weight: Callable[[int], Value]
) -> None:
    """Add one line of the window to the sums of a run of pixels, loading each input and each weight once."""
    assert isinstance(window.size, int)
    weights = [weight(tap) for tap in range(window.size)]
    users: dict[int, list[tuple[Variable, Value]]] = {}
    for pixel, total in enumerate(sums):
        for tap, factor in enumerate(weights):
            users.setdefault(pixel * window.stride + tap * window.dilation, []).append((total, factor))
    for offset in sorted(users):
        seen = load(offset)
        for total, factor in users[offset]:
            total.set(multiply_add(seen, factor, total.get()))
