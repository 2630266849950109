"""The code of an `If` and of a `Loop`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from tensorkiln.dtypes import BOOL
from tensorkiln.host.dispatching import count_work
from tensorkiln.host.frame import Frame
from tensorkiln.host.memory import APPEND, HOLD, Held, add_holders, pass_failure
from tensorkiln.host.program import Check, If, Loop, Stacked
from tensorkiln.host.segments import Scope
from tensorkiln.host.words import until_cleared
from tensorkiln.kernel import INDEX, Buffer, Value
from tensorkiln.sizes import Size, Symbol, any_of, equals


class Steps(Protocol):
    """What builds the steps inside."""

    frame: Frame

    def scope(self, scope: Scope, hand_on: Callable[[], None]) -> None: ...

    def check(self, check: Check) -> None: ...


def build_if(steps: Steps, step: If, scopes: list[Scope]) -> None:
    frame, k = steps.frame, steps.frame.k
    results = _Handover(frame, [merged.result for merged in step.results])
    with k.when(step.condition), frame.branch():
        steps.scope(scopes[0], lambda: results.take([merged.then for merged in step.results]))
    with k.otherwise(), frame.branch():
        steps.scope(scopes[1], lambda: results.take([merged.otherwise for merged in step.results]))
    results.name([merged.result for merged in step.results])


def build_loop(steps: Steps, step: Loop, scopes: list[Scope]) -> None:
    frame, k = steps.frame, steps.frame.k
    currents = [carried.current for carried in step.carried]
    state = _Handover(frame, currents)
    state.take([carried.initial for carried in step.carried])
    stacks = [_Stack(steps, step, stacked) for stacked in step.stacked]
    turns = k.variable(0)

    def end_turn() -> None:
        for stack in stacks:
            stack.push()
        with state.replacing():
            state.take([carried.following for carried in step.carried])

    with until_cleared(k) as going, frame.branch():
        frame.bind(step.iteration, turns.get())
        state.name(currents)
        proceeds = k.value(step.condition, BOOL)
        if step.limit is not None:
            proceeds &= turns.get() < frame.value(step.limit)
        going.set(proceeds)
        with k.when(proceeds), frame.branch():
            steps.scope(scopes[0], end_turn)
            turns.set(turns.get() + 1)
            count_work(frame.context, 1)

    frame.bind(step.turns, turns.get())
    state.name([carried.final for carried in step.carried])
    for stack in stacks:
        stack.finish()


class _Handover:
    """Slots through which buffers and sizes pass from one piece of code to another."""

    def __init__(self, frame: Frame, kinds: Sequence[Buffer | Symbol]) -> None:
        self._frame = frame
        self._slots = [frame.add_held(kind) if isinstance(kind, Buffer) else frame.add(0) for kind in kinds]
        self._held = [slot for slot, kind in zip(self._slots, kinds, strict=True) if isinstance(kind, Buffer)]

    def take(self, sources: Sequence[Buffer | Size]) -> None:
        """Every source is read before any slot is written, for a source may be another's target."""
        frame = self._frame
        words: list[tuple[Value, ...]] = [
            frame.memory_of(source) if isinstance(source, Buffer) else (frame.value(source),) for source in sources
        ]
        for slot, values in zip(self._slots, words, strict=True):
            for offset, value in enumerate(values):
                frame.context[slot + offset] = value
            if len(values) == Held.END:
                add_holders(frame.context, values[Held.BLOCK], 1)

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Let go of the buffers that the slots hold now, once they hold others."""
        context = self._frame.context
        blocks = [context[slot + Held.BLOCK] for slot in self._held]
        yield
        for block in blocks:
            add_holders(context, block, -1)

    def name(self, targets: Sequence[Buffer | Symbol]) -> None:
        frame = self._frame
        for slot, target in zip(self._slots, targets, strict=True):
            if isinstance(target, Buffer):
                frame.addresses[target] = slot
                frame.held.add(target)
            else:
                frame.bind(target, frame.context[slot])


class _Stack:
    def __init__(self, steps: Steps, loop: Loop, stacked: Stacked) -> None:
        self._steps, self._loop, self._stacked = steps, loop, stacked
        frame, k = steps.frame, steps.frame.k
        self._slot = frame.add_held(stacked.result)
        self._used = k.variable(0)
        self._sizes = [k.variable(0) for _ in stacked.sizes]
        pass_failure(k.call(HOLD, frame.context.pointer, self._slot, 0, result=INDEX))

    def push(self) -> None:
        frame, element = self._steps.frame, self._stacked.element
        for (size, _), last in zip(self._stacked.sizes, self._sizes, strict=True):
            before, turn = Symbol("before", below=2**62), self._loop.iteration.size
            frame.bind(before, last.get())
            is_steady = any_of([equals(turn, 0), equals(size, before.size)])
            message = "stacks what each turn gives, but a size changed from {0} to {1} in turn {2}"
            self._steps.check(Check(is_steady, message, (before.size, size, turn), self._loop.origins))
            last.set(frame.value(size))
        address, nbytes, used = frame.memory_of(element)[0], frame.value(element.nbytes), self._used.get()
        pass_failure(frame.k.call(APPEND, frame.context.pointer, self._slot, used, address, nbytes, result=INDEX))
        self._used.set(used + nbytes)

    def finish(self) -> None:
        for (_, symbol), last in zip(self._stacked.sizes, self._sizes, strict=True):
            self._steps.frame.bind(symbol, last.get())
