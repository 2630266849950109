"""The geometry of Winograd convolution: tiles of outputs, and the patch of inputs that each of them needs.

A window that is longer than its algorithm's is cut into segments, whose patches are transformed alike and then count as
more channels. An axis that is convolved directly is F(1, 1), with a segment for each tap. The outputs of a tile of a
dilated convolution are a dilation apart, since those share their inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, Array
from tensorkiln.kernel import KernelBuilder, Pointer, where
from tensorkiln.library.cpu.conv.toom_cook import Algorithm
from tensorkiln.library.cpu.partition import delinearize
from tensorkiln.library.plan import Accessor
from tensorkiln.ops import Window
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, minimum


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution, which has `length` outputs."""

    window: Window
    length: Size
    algorithm: Algorithm

    @property
    def segments(self) -> int:
        return numbers([self.window.size])[0] // self.algorithm.taps

    @property
    def spacing(self) -> int:
        return self.window.dilation if self.algorithm.tile > 1 else 1

    @property
    def tiles(self) -> Size:
        period = self.algorithm.tile * self.spacing
        if self.spacing == 1:
            return ceil_divide(self.length, period)
        return self.length // period * self.spacing + minimum(self.length % period, self.spacing)

    def first_output(self, tile: Size) -> Size:
        return tile // self.spacing * self.spacing * self.algorithm.tile + tile % self.spacing

    def source(self, first: Size, segment: Size, step: Size) -> Size:
        """Where an element of a segment's patch lies in the input, for the tile that starts here."""
        return self.window.source(first, segment * self.algorithm.taps + step)

    def extent(self, first: Size) -> Size:
        """How many of the outputs of the tile that starts here exist."""
        return minimum(self.algorithm.tile, ceil_divide(self.length - first, self.spacing))


@dataclass(frozen=True)
class Tiling:
    """A convolution of `batch` images by one algorithm for each axis, nested."""

    batch: Size
    axes: tuple[Axis, ...]

    @cached_property
    def algorithms(self) -> tuple[Algorithm, ...]:
        """Those that transform anything. The others add only axes of size 1 to a tile, a patch and the points."""
        return tuple(axis.algorithm for axis in self.axes if axis.algorithm.points > 1)

    @property
    def grid(self) -> Shape:
        return self.batch, *(axis.tiles for axis in self.axes)

    @property
    def tiles(self) -> Size:
        return sizes.product(self.grid)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(axis.algorithm.tile for axis in self.axes)

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return tuple(axis.algorithm.patch for axis in self.axes)

    @property
    def outputs(self) -> int:
        return math.prod(self.tile_shape)

    @property
    def pixels(self) -> int:
        """Of one segment's patch."""
        return math.prod(self.patch_shape)

    @property
    def segments(self) -> int:
        return math.prod(axis.segments for axis in self.axes)

    @property
    def taps(self) -> int:
        """Of one segment."""
        return math.prod(each.taps for each in self.algorithms)

    @property
    def points(self) -> int:
        return math.prod(each.points for each in self.algorithms)

    @property
    def filter_points(self) -> int:
        return math.prod(each.filter_points for each in self.algorithms)

    @property
    def lines(self) -> tuple[int, int]:
        """How many lines of points run along the last axis, and how many of those have filters of their own."""
        last = self.algorithms[-1]
        return self.points // last.points, self.filter_points // last.filter_points

    def window_pixels(self) -> Array:
        """For each output of a tile and each tap, the pixel of the patch that it reads."""
        strides = [axis.algorithm.stride for axis in self.axes]
        corners = np.array(list(np.ndindex(self.tile_shape))) * strides
        taps = np.array(list(np.ndindex(*(axis.algorithm.taps for axis in self.axes))))
        pixels: Array = (corners[:, None] + taps) @ np.array(sizes.strides_of(self.patch_shape), np.int64)
        return pixels

    def locate(self, k: KernelBuilder, tile: Size) -> tuple[Size, Index]:
        """A tile's image, and the position of its first output."""
        image, *position = delinearize(k, tile, self.grid)
        return image, tuple(map(Axis.first_output, self.axes, position))

    def visit_outputs(self, k: KernelBuilder, first: Index) -> Iterator[tuple[Size, Index]]:
        """Each output of a tile that exists: its number in the tile, and its position."""
        for steps in k.loops(tuple(map(Axis.extent, self.axes, first))):
            axes = zip(self.axes, first, steps, strict=True)
            position = tuple(k.let(start + step * axis.spacing, below=axis.length) for axis, start, step in axes)
            yield sizes.flatten(steps, self.tile_shape), position

    def fill_patches(self, k: KernelBuilder, patches: Pointer, x: Accessor, corner: Index, zeros: Accessor) -> None:
        """Fill the indirection buffer `[segments, pixels]` of the tile at this image, channel and first output."""
        image, channel, *first = corner
        shape = (*(axis.segments for axis in self.axes), *self.patch_shape)
        for index in k.loops(shape):
            axes = zip(self.axes, first, index, index[len(self.axes) :], strict=False)
            at = [axis.source(start, segment, step) for axis, start, segment, step in axes]
            point_at(k, patches + sizes.flatten(index, shape), x, (image, channel, *at), zeros)


def point_at(k: KernelBuilder, entry: Pointer, x: Accessor, index: Sequence[Size], zeros: Accessor) -> None:
    """Set an entry of an indirection buffer to a pixel's address, or to the zeros if it is outside the tensor."""
    is_inside = k.value(sizes.product(map(sizes.within, index[2:], x.shape[2:])), BOOL)
    entry[0] = where(is_inside, x.pointer(tuple(index)).integer, zeros.pointer((0,)).integer)
