"""The loop nest of direct convolution: a run of neighbouring outputs is summed in registers, and shares its loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.kernel import KernelBuilder, Value, Variable, where
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.library.cpu.partition import TASK_WORK, Chunk, parallel_for
from tensorkiln.library.depthwise import accumulate_row
from tensorkiln.library.plan import Accessor
from tensorkiln.ops.nn.conv_pool import Window, visit_taps, window_sources
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, maximum, minimum
from tensorkiln.targets import Target

#: If the windows of neighbouring rows share so many rows of inputs, a task goes down some rows before it moves on, and
#: finds those in L1. Otherwise it does better to read memory in order.
_MIN_SHARED_ROWS, _MAX_ROWS = 3, 8


def run_length(target: Target, width: Size) -> int:
    """Enough independent sums to hide the latency of two multiply-add units, in equal runs if the width is known."""
    usual, longest = (10, 14) if target.vector_registers >= 32 else (8, 8)
    return width if isinstance(width, int) and 0 < width <= longest else run_within(width, usual)


def run_within(width: Size, longest: int) -> int:
    """The length of runs that are no longer than that, and about equal if the width is known."""
    return guess(ceil_divide(width, ceil_divide(width, longest))) if isinstance(width, int) and width else longest


@dataclass(frozen=True)
class Run:
    """Up to `length` outputs along the last axis, at this position on the others."""

    k: KernelBuilder
    windows: Sequence[Window]
    x: Accessor
    #: A row of what the padding holds, and whether that is zeros.
    padding: Accessor
    pads_zeros: bool
    batch: Size
    position: Index
    pixels: Chunk
    length: int

    def cases(self) -> Iterator[bool]:
        """Branch on whether the run is at an edge, where each load must be checked."""
        k, (*outer, window), space = self.k, self.windows, self.x.shape[2:]
        is_interior = sizes.at_most(0, window.source(self.pixels.start, 0))
        is_interior *= sizes.less(window.source(self.pixels.start + self.length - 1, window.size - 1), space[-1])
        for corner in () if self.pads_zeros else ([0] * len(outer), [each.size - 1 for each in outer]):
            is_interior *= sizes.product(map(Window.is_inside, outer, self.position, corner, space))
        if isinstance(is_interior, int):
            yield not is_interior
            return
        with k.when(is_interior), k.confined():
            yield False
        with k.otherwise(), k.confined():
            yield True

    def accumulate(
        self, sums: list[Variable], is_at_edge: bool, channel: Size, weight: Callable[[Index], Value]
    ) -> None:
        """Add one channel's products for every tap. The channel may be the same for all lanes, or their own."""
        k, x, (*outer, window) = self.k, self.x, self.windows
        for tap, is_inside in self._lines():
            line = window_sources(outer, self.position, tap)
            if outer and not is_at_edge and not k.indices.varies(channel):
                self._prefetch_next_row(channel, line)

            def load(offset: int) -> Value:
                at = window.source(self.pixels.start, 0) + offset
                is_own = is_inside * sizes.within(at, x.shape[-1]) if is_at_edge else 1
                if is_own == 1:
                    return x[self.batch, channel, *line, at].to(FLOAT32)
                # An address is chosen for all lanes at once, and so must be that of the first channel if they differ.
                first = 0 if k.indices.varies(channel) else channel
                own, outside = x.pointer((self.batch, first, *line, at)), self.padding.pointer((0,))
                source = k.pointer(where(k.value(is_own, BOOL), own.integer, outside.integer), x.storage)
                return source[channel - first].to(FLOAT32)

            accumulate_row(window, sums, load, lambda last: weight((*tap, last)))

    def _prefetch_next_row(self, channel: Size, line: Index) -> None:
        """Scalar loads from so many short streams keep too few cache lines in flight."""
        x, window = self.x, self.windows[-1]
        pixel_bytes = x.storage.itemsize * (guess(x.shape[1]) if x.order[-1] == 1 else 1)
        below = *line[:-1], line[-1] + self.windows[-2].stride
        for offset in range(0, self.length * window.stride, max(CACHE_LINE // pixel_bytes, 1)):
            x.pointer((self.batch, channel, *below, window.source(self.pixels.start, 0) + offset)).prefetch(0, level=2)

    def _lines(self) -> Iterator[tuple[Index, Size]]:
        """The lines of the window that matter, and whether each is inside. Padding of zeros does not."""
        outer, space = self.windows[:-1], self.x.shape[2:-1]
        if self.pads_zeros:
            yield from ((tap, 1) for tap in visit_taps(self.k, outer, self.position, space))
            return
        for tap in self.k.loops([each.size for each in outer]):
            yield tap, sizes.product(map(Window.is_inside, outer, self.position, tap, space))


def each_run(
    k: KernelBuilder, result: Shape, windows: Sequence[Window], length: int, blocks: int, pixel_work: Size
) -> Iterator[tuple[Size, Index, Chunk, Size]]:
    """A parallel loop over each run's image, position and pixels, for each of some blocks of channels."""
    batches, _, *outer, width = result
    *planes, height = outer or [1]
    is_tall = len(windows) > 1 and guess(windows[-2].size) - windows[-2].stride >= _MIN_SHARED_ROWS
    rows = maximum(ceil_divide(height, maximum(ceil_divide(height, _MAX_ROWS), 1)), 1) if is_tall else 1
    # A unit takes several runs if they are short work, since finding it takes divisions.
    runs, run_work = ceil_divide(width, length), rows * length * pixel_work
    span = max(TASK_WORK // max(guess(run_work), 1), 1)
    units = (batches, *planes, ceil_divide(height, rows), ceil_divide(runs, span), blocks)
    for batch, *plane, strip, part, block in parallel_for(k, units, minimum(span, runs) * run_work):
        down, along = Chunk.of(strip, rows, height), Chunk.of(part, span, runs)
        for run, row in k.loops((along.count if span > 1 else 1, down.count if is_tall else 1)):
            position = (*plane, k.let(down.start + row, below=height)) if outer else ()
            yield batch, position, Chunk.of(k.let(along.start + run, below=runs), length, width), block
