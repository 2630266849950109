"""The order in which a generated kernel visits a tensor, with its axes joined into as few loops as addresses allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import sizes
from tensorkiln.library.plan import Order, innermost
from tensorkiln.ops.reduction import with_axes
from tensorkiln.schedule.operands import Source
from tensorkiln.sizes import Index, Shape

#: Axes that one loop runs over, outermost first.
Run = list[int]


class Walk(NamedTuple):
    source: Source
    #: The layout that is stored, and its axes as runs.
    order: Order
    runs: list[Run]
    #: The run that loads follow, if that is not the one that stores follow.
    across: Run | None

    @staticmethod
    def of(source: Source, order: Order, *, joins: bool) -> Walk:
        """If `joins`, the store allows any axes to be joined."""
        footprint = source.footprint
        runs: list[Run] = []
        for axis in order:
            if footprint.shape[axis] == 1:
                continue
            if joins and runs and footprint.can_join(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        read_along = innermost(source.order, source.shape)
        across = next((run for run in runs[:-1] if read_along in run), None)
        return Walk(source, order, runs, across if source.dtype.computed.bits == 32 else None)


def extents_of(shape: Shape, runs: Sequence[Run]) -> Shape:
    return tuple(sizes.product(shape[axis] for axis in run) for run in runs)


def index_at(shape: Shape, runs: Sequence[Run], positions: Index) -> Index:
    index: Index = (0,) * len(shape)
    for run, position in zip(runs, positions, strict=True):
        index = with_axes(index, run, sizes.unflatten(position, [shape[axis] for axis in run]))
    return index
