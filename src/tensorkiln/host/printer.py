"""The printer of host programs, with their memory plans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorkiln.host.memory_plan import Segment, StepList, plan_arena, segment_program, walk
from tensorkiln.host.program import If, Launch, Loop, Program, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.sizes import Size, Symbol, symbols_of

_INDENT = "    "


def format_program(program: Program) -> str:
    return "\n".join(_Printer(program).lines())


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._outputs = {port.tensor.buffer for port in program.outputs}
        self._names: dict[Buffer, str] = {}
        dispatches = (step for step in walk(program.steps) if isinstance(step, Launch))
        self._numbers = {step: number for number, step in enumerate(dispatches)}

    def lines(self) -> Iterator[str]:
        program = self._program
        for port in program.inputs:
            yield f"input {self._tensor(port.tensor)} {port.tensor.name!r}"
        weights = sum(weight.nbytes for weight in program.weights if isinstance(weight.nbytes, int))
        yield f"weights: {len(program.weights)}, of {weights:,} bytes"
        yield from self._scope(segment_program(program))
        for port in program.outputs:
            yield f"output {self._tensor(port.tensor)} {port.tensor.name!r}"

    def _scope(self, scope: StepList) -> Iterator[str]:
        for stage in scope.stages:
            if held := [buffer for buffer in stage.allocated if buffer not in self._outputs]:
                yield f"hold {self._listed(held)}"
            if isinstance(stage, Segment):
                yield from self._segment(stage)
            elif isinstance(stage.step, If):
                yield from self._if(stage.step, stage.scopes)
            else:
                yield from self._loop(stage.step, stage.scopes[0])
            if stage.freed:
                yield f"free {self._listed(stage.freed)}"

    def _segment(self, segment: Segment) -> Iterator[str]:
        for check in segment.checks:
            yield f"check {check.condition}{_from(check.origins)}"
        for step in segment.dispatches:
            yield from self._dispatch(step)
        for read in segment.reads:
            yield f"{read.symbol} = {self._name(read.source)}[{read.position}]"
        if live_ranges := plan_arena(segment.lifetimes):
            symbols = symbols_of(*(live.buffer.count for live in live_ranges))
            guesses = ", ".join(sorted(f"{symbol} = {symbol.guess}" for symbol in symbols))
            peak, unshared = max(live.top for live in live_ranges), sum(live.nbytes for live in live_ranges)
            yield f"arena: {peak:,} bytes, for buffers of {unshared:,}" + (f", if {guesses}" if guesses else "")
            numbers = [str(self._numbers[step]) for step in segment.dispatches] + ["the end"] * len(segment.reads)
            for live in sorted(live_ranges, key=lambda live: live.first):
                life = f"from {numbers[live.first]} to {numbers[live.last]}"
                yield f"{_INDENT}{self._name(live.buffer)} at {live.offset:,}: {live.buffer.nbytes} bytes, {life}"

    def _dispatch(self, step: Launch) -> Iterator[str]:
        name = step.kernel.function.name
        reads = self._listed(dict.fromkeys(tensor.buffer for tensor in step.reads))
        writes = ", ".join(map(self._tensor, step.writes))
        yield f"{self._numbers[step]}: {writes} = {name}({reads}){_from(step.origins)}"
        facts = [" ".join(step.operators), *step.remarks, f"tasks: {step.kernel.tasks}"]
        facts += [f"scratch: {step.kernel.scratch_bytes} bytes"] if step.kernel.scratch_bytes != 0 else []
        yield from (_INDENT + fact for fact in facts if fact)

    def _if(self, step: If, scopes: list[StepList]) -> Iterator[str]:
        yield f"if {step.condition}:{_from(step.origins)}"
        yield from self._inner(scopes[0], [(merged.result, merged.then) for merged in step.results])
        yield "else:"
        yield from self._inner(scopes[1], [(merged.result, merged.otherwise) for merged in step.results])

    def _loop(self, step: Loop, body: StepList) -> Iterator[str]:
        yield from self._assign([(carried.current, carried.initial) for carried in step.carried])
        limit = "" if step.limit is None else f" below {step.limit}"
        condition = "" if step.condition == 1 else f" while {step.condition}"
        yield f"{step.trip_count} = loop {step.iteration}{limit}{condition}:{_from(step.origins)}"
        yield from self._inner(body, [(carried.current, carried.following) for carried in step.carried])
        for stacked in step.stacked:
            yield f"{_INDENT}append {self._name(stacked.element)} to {self._name(stacked.result)}"
        yield from self._assign([(carried.final, carried.current) for carried in step.carried])

    def _inner(self, scope: StepList, handed: list[tuple[Buffer | Symbol, Buffer | Size]]) -> Iterator[str]:
        return (_INDENT + line for line in (*self._scope(scope), *self._assign(handed)))

    def _assign(self, pairs: Iterable[tuple[Buffer | Symbol, Buffer | Size | Symbol]]) -> list[str]:
        sides = [self._listed(side) for side in zip(*pairs, strict=True)]
        return [" = ".join(sides)] if sides else []

    def _tensor(self, tensor: Stored) -> str:
        text = f"{self._name(tensor.buffer)} {tensor.buffer.dtype}[{', '.join(map(str, tensor.shape))}]"
        if list(tensor.order) != sorted(tensor.order):
            text += f" in order {tensor.order}"
        if alias := tensor.alias:
            text += f" with spare capacity along {alias.axis}" if alias.grows else " that may be donated"
        return text

    def _listed(self, values: Iterable[Buffer | Size | Symbol]) -> str:
        return ", ".join(self._name(value) if isinstance(value, Buffer) else str(value) for value in values)

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"{'$' if buffer in self._program.weights else '%'}{len(self._names)}")


def _from(origins: tuple[str, ...]) -> str:
    return f"  # {', '.join(origins)}" if origins else ""
