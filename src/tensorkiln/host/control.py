"""Control flow in the host program: lowering `If` and `Loop`, with their loop-carried values and scan outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from tensorkiln.dtypes import BOOL
from tensorkiln.host.context_layout import ContextLayout
from tensorkiln.host.cpu_dispatch import count_work
from tensorkiln.host.memory import APPEND, HOLD, BufferRef, add_references, return_if_failed
from tensorkiln.host.memory_plan import StepList
from tensorkiln.host.primitives import do_while
from tensorkiln.host.program import Check, If, Loop, Stacked
from tensorkiln.kernel import INDEX, Buffer, Value
from tensorkiln.sizes import Size, Symbol, any_of, equals


class Steps(Protocol):
    """What builds the steps inside."""

    layout: ContextLayout

    def scope(self, scope: StepList, yield_results: Callable[[], None]) -> None: ...

    def check(self, check: Check) -> None: ...


def build_if(steps: Steps, step: If, scopes: list[StepList]) -> None:
    layout, k = steps.layout, steps.layout.k
    results = _BlockArguments(layout, [merged.result for merged in step.results])
    with k.when(step.condition), layout.branch():
        steps.scope(scopes[0], lambda: results.take([merged.then for merged in step.results]))
    with k.otherwise(), layout.branch():
        steps.scope(scopes[1], lambda: results.take([merged.otherwise for merged in step.results]))
    results.name([merged.result for merged in step.results])


def build_loop(steps: Steps, step: Loop, scopes: list[StepList]) -> None:
    layout, k = steps.layout, steps.layout.k
    currents = [carried.current for carried in step.carried]
    state = _BlockArguments(layout, currents)
    state.take([carried.initial for carried in step.carried])
    stacks = [_ScanOutput(steps, step, stacked) for stacked in step.stacked]
    trips = k.variable(0)

    def end_iteration() -> None:
        for stack in stacks:
            stack.push()
        with state.replacing():
            state.take([carried.following for carried in step.carried])

    with do_while(k) as again, layout.branch():
        layout.bind(step.iteration, trips.get())
        state.name(currents)
        proceeds = k.value(step.condition, BOOL)
        if step.limit is not None:
            proceeds &= trips.get() < layout.value(step.limit)
        again.set(proceeds)
        with k.when(proceeds), layout.branch():
            steps.scope(scopes[0], end_iteration)
            trips.set(trips.get() + 1)
            count_work(layout.context, 1)

    layout.bind(step.trip_count, trips.get())
    state.name([carried.final for carried in step.carried])
    for stack in stacks:
        stack.finish()


class _BlockArguments:
    """Slots through which buffers and sizes pass from one piece of code to another."""

    def __init__(self, layout: ContextLayout, kinds: Sequence[Buffer | Symbol]) -> None:
        self._layout = layout
        self._slots = [layout.add_held(kind) if isinstance(kind, Buffer) else layout.add(0) for kind in kinds]
        self._held = [slot for slot, kind in zip(self._slots, kinds, strict=True) if isinstance(kind, Buffer)]

    def take(self, sources: Sequence[Buffer | Size]) -> None:
        """Every source is read before any slot is written, for a source may be another's target."""
        layout = self._layout
        words: list[tuple[Value, ...]] = [
            layout.memory_of(source) if isinstance(source, Buffer) else (layout.value(source),) for source in sources
        ]
        for slot, values in zip(self._slots, words, strict=True):
            for offset, value in enumerate(values):
                layout.context[slot + offset] = value
            if len(values) == BufferRef.END:
                add_references(layout.context, values[BufferRef.BLOCK], 1)

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Release the buffers that the slots hold now, once they hold others."""
        context = self._layout.context
        blocks = [context[slot + BufferRef.BLOCK] for slot in self._held]
        yield
        for block in blocks:
            add_references(context, block, -1)

    def name(self, targets: Sequence[Buffer | Symbol]) -> None:
        layout = self._layout
        for slot, target in zip(self._slots, targets, strict=True):
            if isinstance(target, Buffer):
                layout.addresses[target] = slot
                layout.held.add(target)
            else:
                layout.bind(target, layout.context[slot])


class _ScanOutput:
    def __init__(self, steps: Steps, loop: Loop, stacked: Stacked) -> None:
        self._steps, self._loop, self._stacked = steps, loop, stacked
        layout, k = steps.layout, steps.layout.k
        self._slot = layout.add_held(stacked.result)
        self._used = k.variable(0)
        self._sizes = [k.variable(0) for _ in stacked.sizes]
        return_if_failed(k.call(HOLD, layout.context.pointer, self._slot, 0, result=INDEX))

    def push(self) -> None:
        layout, element = self._steps.layout, self._stacked.element
        for (size, _), last in zip(self._stacked.sizes, self._sizes, strict=True):
            before, iteration = Symbol("before", below=2**62), self._loop.iteration.size
            layout.bind(before, last.get())
            is_steady = any_of([equals(iteration, 0), equals(size, before.size)])
            message = "stacks what each iteration gives, but a size changed from {0} to {1} in iteration {2}"
            self._steps.check(Check(is_steady, message, (before.size, size, iteration), self._loop.origins))
            last.set(layout.value(size))
        address, nbytes, used = layout.memory_of(element)[0], layout.value(element.nbytes), self._used.get()
        return_if_failed(layout.k.call(APPEND, layout.context.pointer, self._slot, used, address, nbytes, result=INDEX))
        self._used.set(used + nbytes)

    def finish(self) -> None:
        for (_, symbol), last in zip(self._stacked.sizes, self._sizes, strict=True):
            self._steps.layout.bind(symbol, last.get())
