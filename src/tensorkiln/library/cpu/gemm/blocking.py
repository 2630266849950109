"""Cache blocking of a GEMM, and its partition into tasks. Neither changes the order of a sum."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.kernel import THREADS
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile
from tensorkiln.library.cpu.gemm.packing import packed_steps
from tensorkiln.library.cpu.partition import TASK_WORK
from tensorkiln.sizes import Shape, Size, ceil_divide, clamp, equals, guess, less, maximum, minimum, round_up, select

#: Every tile of an M block reads the same K block of a panel, while the next is prefetched. Long K blocks save calls
#: of the microkernel; but nothing prefetches the first, so with few rows to hide that, they are short.
_K_BLOCK_BYTES = 128 * 1024
_SHORT_K_BLOCK_BYTES = 32 * 1024
#: Packed rows stay in L2 beside those, while all of a task's panels pass.
_PACKED_ROW_BYTES = 640 * 1024
#: In rows, and in columns.
_MAX_M_BLOCK, _MAX_N_BLOCK = 144, 256
#: A panel that is fetched for fewer rows than this keeps the core waiting.
_MIN_M_BLOCK = 48
#: What balances the threads well, and the least that is worth smaller blocks than suit the caches.
_TASKS_PER_THREAD, _MIN_TASKS_PER_THREAD = 4, 2
#: How many multiply-adds of a tile take as long as one operation of ordinary code.
_TILE_SPEEDUP = 4
_MIN_SHARED_WORK = 8 * TASK_WORK


@dataclass(frozen=True)
class Gemm:
    """For each index of `batches`, `rows` by `taps * depth` times `taps * depth` by `columns`."""

    tile: RegisterTile
    batches: Shape
    rows: Size
    columns: Size
    depth: Size
    taps: int = 1
    #: Whether each task packs its own panel, which is a cost to spread over more rows.
    packs: bool = False
    #: Whether the panels are read where they lie, one after another in memory.
    is_streamed: bool = True
    #: Whether each task packs its own rows, which is a cost to spread over more panels.
    packs_rows: bool = False
    #: K blocks start at multiples of so many steps.
    k_multiple: int = 4

    @property
    def panels(self) -> Size:
        return ceil_divide(self.columns, self.tile.columns)

    @property
    def steps(self) -> Size:
        """Of each tap."""
        return packed_steps(self.tile, ceil_divide(self.depth, self.tile.microkernel.word))

    @property
    def word_bytes(self) -> int:
        return self.tile.word_of(self.tile.left).itemsize

    @property
    def has_short_vectors(self) -> bool:
        """Whether a vector is shorter than a cache line, as on all but AVX-512."""
        return self.tile.lanes * self.tile.dtype.itemsize < CACHE_LINE

    def reads_streams(self) -> Size:
        """Whether one row reads long panels in several streams. More rows, or shorter panels, do better to prefetch."""
        is_long = guess(self.steps) > self._k_block_within(_SHORT_K_BLOCK_BYTES)[1]
        is_possible = self.is_streamed and self.taps == 1 and self.tile.microkernel.row_multiple == 1
        return equals(self.rows, 1) if is_possible and self.has_short_vectors and is_long else 0

    def k_block(self) -> tuple[Size, Size]:
        """How many taps, and how many steps of each, one call of the microkernel takes."""
        has_few_rows = less(self.rows, _MIN_M_BLOCK) - self.reads_streams()
        short, long = self._k_block_within(_SHORT_K_BLOCK_BYTES), self._k_block_within(_K_BLOCK_BYTES)
        return select(has_few_rows, short[0], long[0]), select(has_few_rows, short[1], long[1])

    def _k_block_within(self, nbytes: int) -> tuple[int, int]:
        limit, steps = nbytes // (self.tile.columns * self.word_bytes), self.steps
        multiple = math.lcm(self.k_multiple, self.tile.microkernel.span)
        if not isinstance(steps, int):
            return 1, limit - limit % multiple
        if steps > limit:
            return 1, guess(round_up(ceil_divide(steps, ceil_divide(steps, limit)), multiple))
        fitting = (taps for taps in range(self.taps, 0, -1) if self.taps % taps == 0 and taps * steps <= limit)
        return next(fitting), max(steps, 1)

    def n_block(self) -> Size:
        """How many panels pass each tile of rows. Slim ones that fit one K block share a row, and store it in a run."""
        if not (self.is_streamed and self.has_short_vectors and isinstance(self.steps, int)):
            return 1
        column_bytes = max(self.taps * self.steps, 1) * self.word_bytes
        limit = min(_K_BLOCK_BYTES // column_bytes, _MAX_N_BLOCK) // self.tile.columns
        if limit < 2 or guess(self.panels) < 2:
            return 1
        count = maximum(self._blocks_wanted(self.rows // _MIN_M_BLOCK), ceil_divide(self.panels, limit), 1)
        return select(less(self.rows, _MIN_M_BLOCK), 1, clamp(ceil_divide(self.panels, count), 1, limit))

    def task_shape(self, n_block: Size) -> tuple[Size, Size]:
        """How many rows a task takes at most, and in how many shares the N blocks are: a few tasks for every thread."""
        n_blocks, height = ceil_divide(self.panels, n_block), self.tile.rows
        limit = 2 * _MAX_M_BLOCK if self.packs else _MAX_M_BLOCK
        if self.packs_rows:
            limit = guess(clamp(_PACKED_ROW_BYTES // max(guess(self.steps) * self.word_bytes, 1), _MIN_M_BLOCK, limit))
        wanted = self._blocks_wanted(1, 1) if self.packs_rows else self._blocks_wanted(n_blocks)
        count = maximum(clamp(wanted, 1, self.rows // _MIN_M_BLOCK), ceil_divide(self.rows, limit), 1)
        if self.packs_rows:
            count = select(less(THREADS.size, count), round_up(count, THREADS.size), count)
        m_block = round_up(ceil_divide(self.rows, count), height)

        # With many threads and few panels, idle cores cost more than fetching a panel for a tile, or for half of one.
        needed = self._blocks_wanted(n_blocks, _MIN_TASKS_PER_THREAD)
        few = select(less(1, needed), self.rows // maximum(needed, 1) // height * height, m_block)
        m_block = maximum(minimum(m_block, few), max(height // 2, self.tile.microkernel.row_multiple))
        if not self.packs_rows:
            return m_block, n_blocks
        return m_block, minimum(self._blocks_wanted(ceil_divide(self.rows, m_block), _MIN_TASKS_PER_THREAD), n_blocks)

    def unit_work(self, units: Size) -> Size:
        """For `parallel_for`, which joins small units into tasks. A GEMM that is worth sharing keeps enough of them."""
        each = self.taps * self.depth // _TILE_SPEEDUP + 1
        work = sizes.product(self.batches) * self.rows * self.panels * self.tile.columns * each
        shared = select(less(work, _MIN_SHARED_WORK), 0, _MIN_TASKS_PER_THREAD * THREADS.size * TASK_WORK)
        return ceil_divide(maximum(work, shared), maximum(units, 1))

    def _blocks_wanted(self, others: Size, tasks_per_thread: int = _TASKS_PER_THREAD) -> Size:
        """How many blocks one axis needs, if the other has so many."""
        return ceil_divide(tasks_per_thread * THREADS.size, maximum(others * sizes.product(self.batches), 1))
