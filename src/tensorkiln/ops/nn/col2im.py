"""col2im, or overlap-add, in gather form: each pixel sums the taps that fall on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.nn.conv_pool import Window, output_shape
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size

_MAX_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class OverlapAdd(Map):
    """From `[batch, channels, *taps, *outputs]` to the padded image, as `[batch, channels, *phases, *periods]`.

    The pixel `period * stride + phase` of an axis reads the same taps as the next of its phase, of the next output.
    """

    is_heavy = True

    windows: tuple[Window, ...]
    periods: Shape

    def infer(self, patches: TensorType) -> TensorType:
        self.expect(patches.rank == 2 + 2 * len(self.windows), "taps and outputs for each window", patches)
        return TensorType(patches.dtype, (*patches.shape[:2], *(w.stride for w in self.windows), *self.periods))

    def reference(self, patches: Array) -> Array:
        rank = len(self.windows)
        result = np.zeros(
            (*patches.shape[:2], *(w.stride for w in self.windows), *numbers(self.periods)), patches.dtype
        )
        for taps in np.ndindex(patches.shape[2 : 2 + rank]) if patches.size else ():
            starts, phases = zip(
                *(divmod(t * w.dilation, w.stride) for t, w in zip(taps, self.windows, strict=True)), strict=True
            )
            ranges = (
                slice(start, start + count) for start, count in zip(starts, patches.shape[2 + rank :], strict=True)
            )
            result[:, :, *phases, *ranges] += patches[:, :, *taps]
        return result

    def element(self, k: KernelBuilder, index: Index, patches: Operand) -> Value:
        rank, dtype = len(self.windows), patches.dtype.computed
        steps = self.cost(TensorType(patches.dtype, patches.shape))
        is_unrolled = isinstance(steps, int) and steps <= _MAX_UNROLLED_TAPS

        def sources(axis: int, taps: Index, outputs: Index) -> Iterator[Index]:
            if axis == rank:
                yield *index[:2], *taps, *outputs
                return
            window, phase, count = self.windows[axis], index[2 + axis], patches.shape[2 + rank + axis]
            for step in range(*numbers([_steps(window)])) if is_unrolled else k.loop(_steps(window)):
                if window.dilation == 1:
                    tap, back = step * window.stride + phase, step
                    is_own = 1 if window.size % window.stride == 0 else sizes.less(tap, window.size)
                else:
                    tap, back = step, step * window.dilation // window.stride
                    is_own = sizes.equals(step * window.dilation % window.stride, phase)
                output = index[2 + rank + axis] - back
                with k.when(is_own * sizes.within(output, count)):
                    checked = k.let(tap, below=window.size), k.let(output, below=count)
                    yield from sources(axis + 1, (*taps, checked[0]), (*outputs, checked[1]))

        total = k.variable(0, dtype)
        for source in sources(0, (), ()):
            total.set(ops.SCALARS["maximum" if dtype is BOOL else "add"].lower(total.get(), patches[source]))
        return total.get()

    def cost(self, patches: TensorType) -> Size:
        return sizes.product(map(_steps, self.windows))


def _steps(window: Window) -> Size:
    """How many taps a pixel has to try."""
    return sizes.ceil_divide(window.size, window.stride) if window.dilation == 1 else window.size


def col2im(patches: Tensor, windows: Sequence[Window], space: Sequence[Size]) -> Tensor:
    """From `[batch, channels * taps, outputs]` to `[batch, channels, *space]`, summing where windows overlap."""
    outputs, extents = output_shape(windows, tuple(space)), [window.size for window in windows]
    for window, length, count in zip(windows, space, outputs, strict=True):
        is_usable = sizes.all_of([sizes.less(0, window.size), sizes.at_most(0, length), sizes.at_most(0, count)])
        ops.require(is_usable, "cannot slide a window of {0} along an axis of size {1}", window.size, length)
    batch, channels = patches.shape[0], patches.shape[1] // sizes.product(extents)
    patches = ops.with_shape(patches, [batch, channels * sizes.product(extents), sizes.product(outputs)])
    image = ops.reshape(patches, [batch, channels, *extents, *outputs])
    padded = [window.before + length + window.after for window, length in zip(windows, space, strict=True)]
    periods = tuple(sizes.ceil_divide(length, window.stride) for window, length in zip(windows, padded, strict=True))
    if periods != outputs or any((window.size, window.dilation) != (window.stride, 1) for window in windows):
        image = ops.apply(OverlapAdd(tuple(windows), periods), image)
    rank = len(windows)
    image = ops.transpose(image, [0, 1, *(axis for i in range(2, 2 + rank) for axis in (rank + i, i))])
    image = ops.reshape(image, [batch, channels, *(n * w.stride for n, w in zip(periods, windows, strict=True))])
    starts = [0, 0, *(window.before for window in windows)]
    return ops.strided_slice(image, starts, [1] * image.rank, [batch, channels, *space])
