"""Instrumentation of the code that ships: hooks around each dispatch, and a timing log of their times."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.runtime.abi import Field, TimingRecord
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.artifact.program import DispatchInfo, ProgramInfo, TensorInfo
from tensorkiln.runtime.context import Context, Shape, Slots

Access = Literal["reads", "writes"]


@dataclass(frozen=True)
class Dispatch:
    """A dispatch that is about to run or has just run. Its tensors last only until the hook returns."""

    #: Its place in `program["dispatches"]`, and its entry there.
    number: int
    description: DispatchInfo
    slots: Slots

    def reads(self) -> list[tuple[str, Array]]:
        return self._tensors("reads")

    def writes(self) -> list[tuple[str, Array]]:
        """Nothing, for a version of a kernel that these sizes do not choose: its buffers may hold anything."""
        is_idle = "tasks" in self.description and self.slots.values([self.description["tasks"]]) == (0,)
        return [] if is_idle and any(map(self.nbytes, self.description["writes"])) else self._tensors("writes")

    def activations(self) -> list[tuple[str, Array]]:
        """What it reads, but for weights."""
        return self._tensors("reads", lambda tensor: not self.slots.is_weight(tensor))

    def weights(self) -> list[tuple[str, Array]]:
        return self._tensors("reads", self.slots.is_weight)

    def shapes(self, kind: Access) -> tuple[Shape, ...]:
        """Of its "reads" or its "writes". This and `nbytes` fetch nothing from a device."""
        return tuple(self.slots.values(tensor["sizes"]) for tensor in self.description[kind])

    def nbytes(self, tensor: TensorInfo) -> int:
        return math.prod(self.slots.values(tensor["sizes"])) * DType.of(tensor["dtype"]).itemsize

    def _tensors(self, kind: Access, is_wanted: Callable[[TensorInfo], bool] = bool) -> list[tuple[str, Array]]:
        return [(tensor["name"], self.slots.tensor(tensor)) for tensor in filter(is_wanted, self.description[kind])]


class Hook:
    """Called on the caller's thread. What a method raises ends the run, and comes out of it."""

    def before(self, dispatch: Dispatch) -> None:
        pass

    def after(self, dispatch: Dispatch) -> None:
        pass


class TimingLog:
    """A record of every dispatch of some calls, which come one at a time. Compiled code writes it."""

    def __init__(self, page_entries: int = 4096) -> None:
        self._page_entries = page_entries
        self._pages: list[Array] = []
        self._undrained: Callable[[], int] = lambda: 0

    @property
    def count(self) -> int:
        """How many entries there are so far."""
        return sum(map(len, self._pages)) + self._undrained()

    def entries(self) -> Array:
        """One row for each dispatch that ran, in order, with the columns of `abi.TimingRecord`."""
        return np.concatenate(self._pages) if self._pages else np.zeros((0, TimingRecord.BUSY + 1), np.int64)

    @contextmanager
    def recording(self, context: Context) -> Iterator[None]:
        words = context.words
        page = np.empty((self._page_entries, TimingRecord.BUSY + words[Field.THREADS]), np.int64)
        start = address_of(page)

        self._undrained = lambda: (words[Field.TIMING_LOG] - start) // page.strides[0]

        def drain(_: int) -> int:
            self._pages.append(page[: self._undrained()].copy())
            words[Field.TIMING_LOG] = start
            context.settle(self._pages[-1])
            return 1

        words[Field.TIMING_LOG], words[Field.TIMING_LOG_END] = start, start + page.nbytes
        context.serve(Field.DRAIN, drain)
        try:
            yield
        finally:
            drain(0)
            words[Field.TIMING_LOG], self._undrained = 0, lambda: 0
            context.serve(Field.DRAIN, None)


@dataclass(frozen=True)
class Instruments:
    """What observes a call, or may cancel it."""

    hooks: Sequence[Hook] = ()
    timing_log: TimingLog | None = None
    #: Called a few times a second during a long run, which it ends by raising.
    cancel: Callable[[], None] | None = None


@contextmanager
def instrumented(context: Context, program: ProgramInfo, instruments: Instruments) -> Iterator[None]:
    def tell(event: int) -> int:
        number, has_run = divmod(event, 2)
        dispatch = Dispatch(number, program["dispatches"][number], context.slots)
        for hook in instruments.hooks:
            (hook.after if has_run else hook.before)(dispatch)
        return 1

    try:
        context.serve(Field.HOOK, tell if instruments.hooks else None)
        context.call.cancel = instruments.cancel
        with instruments.timing_log.recording(context) if instruments.timing_log else nullcontext():
            yield
    finally:
        context.serve(Field.HOOK, None)
        context.call.cancel = None
