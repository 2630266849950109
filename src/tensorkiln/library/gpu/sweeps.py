"""Sweeping some axes of a tensor with teams of work-items."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from tensorkiln import sizes
from tensorkiln.dtypes import DType
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes
from tensorkiln.library.gpu.work import GROUP_ITEMS, gpu_of, in_vectors, lanes_dividing, power_of_two, with_lane
from tensorkiln.library.plan import Order
from tensorkiln.library.rows import Combine, RowSweep
from tensorkiln.ops.reduction import with_axes
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess

_MOST_ITEMS = 256
#: So many neighbouring work-items should read neighbouring elements: along a row, and across rows.
_ITEMS_ALONG, _ELEMENTS_ACROSS = 32, 32
#: The most terms that are combined one after another: by a work-item alone, and in each round of a team's tree.
_LONGEST_CHAIN, _RADIX = 1024, 8


class Sweep(RowSweep):
    """Each row, or each of its `parts`, has a team, whose members take turns along it and then pool their totals.

    Vectors and neighbouring work-items follow memory. If that runs along a row, they are in one team. If it runs
    across, they are in neighbouring teams.
    """

    def __init__(self, k: KernelBuilder, shape: Shape, order: Order, axes: Sequence[int], parts: int = 1) -> None:
        super().__init__(k, shape, order, axes)
        kept, swept = (tuple(shape[axis] for axis in each) for each in (self._kept, self._swept))
        self._lanes = lanes_dividing((1, *(swept if self._is_along else kept))[-1])
        self._row_lanes, step_lanes = (1, self._lanes) if self._is_along else (self._lanes, 1)
        self._rows, self._steps = in_vectors(kept, self._row_lanes), in_vectors(swept, step_lanes)
        rows, steps = sizes.product(self._rows), sizes.product(self._steps)
        share = ceil_divide(steps, parts)

        self._members, self._teams = self._arrange(guess(rows) * parts, guess(share), sizes.bounds(rows)[1])
        self.part, group = k.parallel(parts, ceil_divide(rows, self._teams))
        self._item = item = k.items(self._members * self._teams)
        #: How far apart the members of a team are among the group's items.
        self._spacing = 1 if self._is_along else self._teams
        self._member = item // self._spacing % self._members
        row = group * self._teams + (item // self._members if self._is_along else item % self._teams)
        # A team with no row of its own repeats the last, since it must come to the barriers.
        self._is_real = sizes.less(row, rows)
        self._row = k.let(row if self._is_real == 1 else sizes.minimum(row, rows - 1), below=rows)
        self._first = self.part * share
        self._count = steps if parts == 1 else sizes.clamp(steps - self._first, 0, share)
        self.length = self._count * step_lanes

    def _arrange(self, rows: int, steps: int, most_rows: int) -> tuple[int, int]:
        """How many members a team has, and how many teams a group."""
        gpu = gpu_of(self._k.target)
        most = min(_MOST_ITEMS, gpu.most_items)
        fewest_teams = 1 if self._is_along else min(_ELEMENTS_ACROSS // self._lanes, power_of_two(most_rows), most)
        to_fill = max(power_of_two(4 * gpu.lanes // max(rows, 1)), _ITEMS_ALONG if self._is_along else 1)
        members = min(to_fill, power_of_two(steps // (2 if self._is_along else 4)), most // fewest_teams)
        return members, min(max(min(GROUP_ITEMS, most) // members, fewest_teams), power_of_two(most_rows))

    def rows(self, cost: int = 0) -> Iterator[Index]:
        kept = tuple(self._shape[axis] for axis in self._kept)
        with self._k.vector(self._row_lanes):
            index = with_lane(self._k, sizes.unflatten(self._row, self._rows), kept)
            yield with_axes((0,) * len(self._shape), self._kept, index)

    def as_leader(self) -> AbstractContextManager[None]:
        """Act once for the row."""
        return self._k.when(self._is_real * sizes.less(self._member, 1))

    def elements(self, row: Index) -> Iterator[Index]:
        with self._k.when(self._is_real):
            yield from self._visit(row, 0, self._turns)

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        k = self._k

        def totals(parts: Iterator[Sequence[Value]], lanes: int) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for values in parts:
                for result, value in zip(results, values, strict=True):
                    result.set(combine(result.get(), value))
            return [result.get() for result in results]

        def chain(first: Size, turns: Size) -> list[Value]:
            return totals(map(terms, self._visit(row, first, turns)), self._lanes)

        if sizes.proves_at_most(ceil_divide(self._count, self._members), _LONGEST_CHAIN):
            own = chain(0, self._turns)
        else:
            firsts = (block * _LONGEST_CHAIN for block in k.loop(ceil_divide(self._turns, _LONGEST_CHAIN)))
            own = totals((chain(at, sizes.minimum(self._turns - at, _LONGEST_CHAIN)) for at in firsts), self._lanes)
        return self._pooled([fold_lanes(each, combine) for each in own] if self._is_along else own, combine)

    @property
    def _turns(self) -> Size:
        """How many steps this member takes."""
        return (self._count + self._members - 1 - self._member) // self._members

    def _visit(self, row: Index, first: Size, turns: Size) -> Iterator[Index]:
        k, swept = self._k, tuple(self._shape[axis] for axis in self._swept)
        for turn in k.loop(turns, unroll=4):
            position = self._first + (first + turn) * self._members + self._member
            step = sizes.unflatten(k.let(position, below=sizes.product(self._steps)), self._steps)
            with k.vector(self._lanes) if self._is_along else nullcontext():
                yield with_axes(row, self._swept, with_lane(k, step, swept) if self._is_along else step)

    def _pooled(self, values: list[Value], combine: Combine) -> list[Value]:
        """Every member gets the totals of all, combined in the same order."""
        k, lanes, left = self._k, self._row_lanes, self._members
        if left == 1:
            return values
        pools = [k.local(value.dtype, self._members * self._teams * lanes) for value in values]

        def share(totals: list[Value]) -> None:
            for pool, total in zip(pools, totals, strict=True):
                pool.store(self._item * lanes, total)

        def gather(first: Size, count: int, apart: int) -> list[Value]:
            places = [(first + number * apart * self._spacing) * lanes for number in range(count)]
            return [functools.reduce(combine, [pool.load(place, lanes) for place in places]) for pool in pools]

        share(values)
        k.barrier()
        while left > _RADIX:
            left //= _RADIX
            with k.when(sizes.less(self._member, left)):
                share(gather(self._item, _RADIX, left))
            k.barrier()
        return gather(self._item - self._member * self._spacing, left, 1)
