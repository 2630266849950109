"""Static memory planning: liveness analysis, and offsets in the arena for buffers whose live ranges allow sharing.

A segment is a run of steps whose sizes are all known when it starts. A `ReadSize`, an `If` or a `Loop` ends one.

Offsets are assigned greedily by size (Pisarchyk and Lee, "Efficient Memory Management for Deep Neural Net Inference",
2020) for guessed sizes, and only their order is kept: each buffer lies above certain others. At run time each drops as
low as that order lets it, so the plan is safe for every size and tight near the guess.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from tensorkiln.host.program import Check, If, Launch, Loop, Program, ReadSize, Step
from tensorkiln.kernel import ENTROPY, STATUS, Buffer
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.sizes import guess


@dataclass(eq=False)
class Stage:
    """A part of a list of steps, and the buffers that it shares with other parts of that list."""

    #: Those that get their memory before it, and those that nothing needs after it.
    allocated: list[Buffer] = field(default_factory=list)
    freed: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Segment(Stage):
    """The checks come first, since sizes that fail one may mean nothing. The reads come last."""

    checks: list[Check] = field(default_factory=list)
    dispatches: list[Launch] = field(default_factory=list)
    reads: list[ReadSize] = field(default_factory=list)
    #: The buffers that no other stage uses, with the first and the last position among `dispatches` that does.
    lifetimes: dict[Buffer, tuple[int, int]] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class ControlStage(Stage):
    step: If | Loop
    #: The branches, or the body.
    scopes: list[StepList]


@dataclass(eq=False)
class StepList:
    """A list of steps."""

    stages: list[Segment | ControlStage]
    #: The buffers of its own that it yields when it ends.
    kept: list[Buffer]


def segment_program(program: Program) -> StepList:
    """The program's steps in stages. Outputs are among the buffers that are allocated and kept."""
    outputs = [port.tensor.buffer for port in program.outputs]
    outside = {STATUS, ENTROPY, *program.weights, *(port.tensor.buffer for port in program.inputs)}
    return _segment_steps(program.steps, outputs, outside)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps at every depth, each before those inside it."""
    for step in steps:
        yield step
        for inner, _ in inner_steps(step):
            yield from walk(inner)


def inner_steps(step: Step) -> list[tuple[list[Step], list[Buffer]]]:
    """Each list of steps inside a step, with the buffers that it yields."""
    if isinstance(step, If):
        return [
            (step.then, _only_buffers(merged.then for merged in step.results)),
            (step.otherwise, _only_buffers(merged.otherwise for merged in step.results)),
        ]
    if isinstance(step, Loop):
        following = _only_buffers(carried.following for carried in step.carried)
        return [(step.body, following + [stacked.element for stacked in step.stacked])]
    return []


def own_buffers(step: Step) -> list[Buffer]:
    """The buffers that a step uses, without those that only the steps inside it use or yield."""
    match step:
        case Launch():
            arguments = _only_buffers(step.kernel.arguments)
            return list(dict.fromkeys([*(tensor.buffer for tensor in (*step.reads, *step.writes)), *arguments]))
        case ReadSize():
            return [step.source]
        case Loop():
            return _only_buffers(carried.initial for carried in step.carried) + results_of(step)
    return results_of(step)


def results_of(step: Step) -> list[Buffer]:
    """The buffers to which a step hands memory."""
    if isinstance(step, If):
        return _only_buffers(merged.result for merged in step.results)
    if isinstance(step, Loop):
        return _only_buffers(carried.final for carried in step.carried) + [stacked.result for stacked in step.stacked]
    return []


def currents_of(step: Step) -> list[Buffer]:
    return _only_buffers(carried.current for carried in step.carried) if isinstance(step, Loop) else []


def _only_buffers(values: Iterable[object]) -> list[Buffer]:
    return [value for value in values if isinstance(value, Buffer)]


def _all_buffers(steps: Iterable[Step], yielded: Iterable[Buffer] = ()) -> dict[Buffer, None]:
    found = dict.fromkeys(yielded)
    for step in walk(steps):
        found |= dict.fromkeys(own_buffers(step))
        for _, inner_yielded in inner_steps(step):
            found |= dict.fromkeys(inner_yielded)
    return found


def _segment_steps(steps: list[Step], yielded: list[Buffer], outside: set[Buffer]) -> StepList:
    stages = _stages(steps)
    uses = [[buffer for buffer in _all_buffers(_steps_of(stage)) if buffer not in outside] for stage in stages]
    kept = dict.fromkeys(buffer for buffer in yielded if buffer not in outside)
    last = {buffer: stage for stage, used in zip(stages, uses, strict=True) for buffer in used}
    shared: set[Buffer] = set()
    for stage, used in zip(stages, uses, strict=True):
        fresh = [buffer for buffer in used if buffer not in shared]
        stage.allocated = [buffer for buffer in fresh if last[buffer] is not stage or buffer in kept]
        if isinstance(stage, ControlStage):
            # What a step uses itself, or both of its branches do, cannot belong to a list inside it.
            inner = inner_steps(stage.step)
            users = Counter(buffer for branch in inner for buffer in _all_buffers(*branch))
            own = {*own_buffers(stage.step), *stage.allocated}
            stage.allocated = [buffer for buffer in fresh if buffer in own or users[buffer] > 1]
            visible = {*outside, *shared, *stage.allocated, *currents_of(stage.step)}
            stage.scopes = [_segment_steps(*branch, visible) for branch in inner]
        shared.update(stage.allocated)
        stage.freed = [buffer for buffer in used if buffer in shared and last[buffer] is stage and buffer not in kept]
        if isinstance(stage, Segment):
            stage.lifetimes = _lifetimes(stage, set(used) - shared)
    if unwritten := [buffer for buffer in kept if buffer not in shared]:
        stages.append(Segment(allocated=unwritten))
    return StepList(stages, list(kept))


def _stages(steps: list[Step]) -> list[Segment | ControlStage]:
    stages: list[Segment | ControlStage] = []
    for step in steps:
        if isinstance(step, If | Loop):
            stages.append(ControlStage(step=step, scopes=[]))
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


def _steps_of(stage: Segment | ControlStage) -> list[Step]:
    return [stage.step] if isinstance(stage, ControlStage) else [*stage.dispatches, *stage.reads]


def _lifetimes(segment: Segment, local: set[Buffer]) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(_steps_of(segment)):
        for buffer in own_buffers(step):
            if buffer in local:
                lifetimes[buffer] = lifetimes.get(buffer, (position,))[0], position
    return lifetimes


#: Memory that was last used within this many dispatches counts as warm.
_WARM_FOR = 3
_by_offset = attrgetter("offset")


@dataclass(eq=False)
class LiveRange:
    """A buffer's first and last use, and its offset if the guessed sizes hold."""

    buffer: Buffer
    first: int
    last: int
    nbytes: int
    offset: int = 0
    #: Enough of those beneath it to keep it clear of all that are in use at the same time.
    below: list[LiveRange] = field(default_factory=list)

    @property
    def top(self) -> int:
        return self.offset + self.nbytes


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> list[LiveRange]:
    """From the lowest offset to the highest. The largest buffers are placed first."""
    live_ranges = [
        LiveRange(buffer, first, last, -(-max(guess(buffer.nbytes), 1) // ALIGNMENT) * ALIGNMENT)
        for buffer, (first, last) in lifetimes.items()
    ]
    steps = range(max((live.last + 1 for live in live_ranges), default=0))
    # Of those that are placed: which are in use at each step, which begin there, and which end there.
    in_use: list[list[LiveRange]] = [[] for _ in steps]
    beginning: list[list[LiveRange]] = [[] for _ in steps]
    ending: list[list[LiveRange]] = [[] for _ in steps]
    peak = 0
    for live in sorted(live_ranges, key=lambda live: (-live.nbytes, live.first)):
        conflicts = itertools.chain(in_use[live.first], *beginning[live.first + 1 : live.last + 1])
        warm = list(itertools.chain(*ending[max(live.first - _WARM_FOR, 0) : live.first]))
        live.offset = _choose_offset(live, conflicts, warm, peak)
        peak = max(peak, live.top)
        beginning[live.first].append(live)
        ending[live.last].append(live)
        for step in in_use[live.first : live.last + 1]:
            step.append(live)

    # All that are in use at one step form a column, so the one just beneath stands for the rest.
    for step in in_use:
        step.sort(key=_by_offset)
        for lower, upper in itertools.pairwise(step):
            if lower not in upper.below:
                upper.below.append(lower)
    return sorted(live_ranges, key=_by_offset)


def _choose_offset(live: LiveRange, conflicts: Iterable[LiveRange], warm: list[LiveRange], peak: int) -> int:
    """The warmest offset of those that leave the arena no larger, or else the top of those that are live with it."""
    gaps, floor = [], 0
    for conflict in sorted(conflicts, key=_by_offset):
        if conflict.offset > floor:
            gaps.append(range(floor, conflict.offset - live.nbytes + 1))
        floor = max(floor, conflict.offset + conflict.nbytes)
    gaps.append(range(floor, peak - live.nbytes + 1))
    # Only the ends of a gap are tried, for a buffer in its middle would split it.
    starts = [start for gap in gaps if gap for start in (gap[0], gap[-1])]

    def warmth(start: int) -> float:
        overlaps = ((min(other.top, start + live.nbytes) - max(other.offset, start), other) for other in warm)
        return max((overlap / (live.first - other.last) for overlap, other in overlaps if overlap > 0), default=0)

    return max(starts, key=warmth, default=floor)
