"""Cutting steps into segments, and finding how long each buffer lives.

A segment is a run of steps whose sizes are all known when it starts. A `ReadSize`, an `If` or a `Loop` ends one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tensorkiln.host.program import Check, If, Launch, Loop, Program, ReadSize, Step
from tensorkiln.kernel import ENTROPY, STATUS, Buffer


@dataclass(eq=False)
class Stage:
    """A part of a list of steps, and the buffers that it shares with other parts of that list."""

    #: Those that get their memory before it, and those that nothing needs after it.
    born: list[Buffer] = field(default_factory=list)
    dead: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Segment(Stage):
    """The checks come first, since sizes that fail one may mean nothing. The reads come last."""

    checks: list[Check] = field(default_factory=list)
    dispatches: list[Launch] = field(default_factory=list)
    reads: list[ReadSize] = field(default_factory=list)
    #: The buffers that no other stage uses, with the first and the last position among `dispatches` that does.
    lifetimes: dict[Buffer, tuple[int, int]] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Control(Stage):
    step: If | Loop
    #: The branches, or the body.
    scopes: list[Scope]


@dataclass(eq=False)
class Scope:
    """A list of steps."""

    stages: list[Segment | Control]
    #: The buffers of its own that it hands on when it ends.
    kept: list[Buffer]


def divide(program: Program) -> Scope:
    """The program's steps in stages. Outputs are among the buffers that are born and kept."""
    outputs = [port.tensor.buffer for port in program.outputs]
    outside = {STATUS, ENTROPY, *program.weights, *(port.tensor.buffer for port in program.inputs)}
    return _divide(program.steps, outputs, outside)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps at every depth, each before those inside it."""
    for step in steps:
        yield step
        for inner, _ in inner_steps(step):
            yield from walk(inner)


def inner_steps(step: Step) -> list[tuple[list[Step], list[Buffer]]]:
    """Each list of steps inside a step, with the buffers that it hands on."""
    if isinstance(step, If):
        return [
            (step.then, _buffers(merged.then for merged in step.results)),
            (step.otherwise, _buffers(merged.otherwise for merged in step.results)),
        ]
    if isinstance(step, Loop):
        following = _buffers(carried.following for carried in step.carried)
        return [(step.body, following + [stacked.element for stacked in step.stacked])]
    return []


def own_buffers(step: Step) -> list[Buffer]:
    """The buffers that a step uses, without those that only the steps inside it use or hand on."""
    match step:
        case Launch():
            arguments = _buffers(step.kernel.arguments)
            return list(dict.fromkeys([*(tensor.buffer for tensor in (*step.reads, *step.writes)), *arguments]))
        case ReadSize():
            return [step.source]
        case Loop():
            return _buffers(carried.initial for carried in step.carried) + results_of(step)
    return results_of(step)


def results_of(step: Step) -> list[Buffer]:
    """The buffers to which a step hands memory."""
    if isinstance(step, If):
        return _buffers(merged.result for merged in step.results)
    if isinstance(step, Loop):
        return _buffers(carried.final for carried in step.carried) + [stacked.result for stacked in step.stacked]
    return []


def currents_of(step: Step) -> list[Buffer]:
    return _buffers(carried.current for carried in step.carried) if isinstance(step, Loop) else []


def _buffers(values: Iterable[object]) -> list[Buffer]:
    return [value for value in values if isinstance(value, Buffer)]


def _all_buffers(steps: Iterable[Step], handed_on: Iterable[Buffer] = ()) -> dict[Buffer, None]:
    found = dict.fromkeys(handed_on)
    for step in walk(steps):
        found |= dict.fromkeys(own_buffers(step))
        for _, inner_handed_on in inner_steps(step):
            found |= dict.fromkeys(inner_handed_on)
    return found


def _divide(steps: list[Step], handed_on: list[Buffer], outside: set[Buffer]) -> Scope:
    stages = _stages(steps)
    uses = [[buffer for buffer in _all_buffers(_steps_of(stage)) if buffer not in outside] for stage in stages]
    kept = dict.fromkeys(buffer for buffer in handed_on if buffer not in outside)
    last = {buffer: stage for stage, used in zip(stages, uses, strict=True) for buffer in used}
    shared: set[Buffer] = set()
    for stage, used in zip(stages, uses, strict=True):
        fresh = [buffer for buffer in used if buffer not in shared]
        stage.born = [buffer for buffer in fresh if last[buffer] is not stage or buffer in kept]
        if isinstance(stage, Control):
            # What a step uses itself, or both of its branches do, cannot belong to a list inside it.
            inner = inner_steps(stage.step)
            users = Counter(buffer for branch in inner for buffer in _all_buffers(*branch))
            own = {*own_buffers(stage.step), *stage.born}
            stage.born = [buffer for buffer in fresh if buffer in own or users[buffer] > 1]
            visible = {*outside, *shared, *stage.born, *currents_of(stage.step)}
            stage.scopes = [_divide(*branch, visible) for branch in inner]
        shared.update(stage.born)
        stage.dead = [buffer for buffer in used if buffer in shared and last[buffer] is stage and buffer not in kept]
        if isinstance(stage, Segment):
            stage.lifetimes = _lifetimes(stage, set(used) - shared)
    if unwritten := [buffer for buffer in kept if buffer not in shared]:
        stages.append(Segment(born=unwritten))
    return Scope(stages, list(kept))


def _stages(steps: list[Step]) -> list[Segment | Control]:
    stages: list[Segment | Control] = []
    for step in steps:
        if isinstance(step, If | Loop):
            stages.append(Control(step=step, scopes=[]))
            continue
        segment = stages[-1] if stages else None
        if not isinstance(segment, Segment) or (segment.reads and not isinstance(step, ReadSize)):
            stages.append(segment := Segment())
        if isinstance(step, Check):
            segment.checks.append(step)
        elif isinstance(step, ReadSize):
            segment.reads.append(step)
        else:
            segment.dispatches.append(step)
    return stages


def _steps_of(stage: Segment | Control) -> list[Step]:
    return [stage.step] if isinstance(stage, Control) else [*stage.dispatches, *stage.reads]


def _lifetimes(segment: Segment, local: set[Buffer]) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(_steps_of(segment)):
        for buffer in own_buffers(step):
            if buffer in local:
                lifetimes[buffer] = lifetimes.get(buffer, (position,))[0], position
    return lifetimes
