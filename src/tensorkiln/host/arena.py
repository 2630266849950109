"""Planning the arena: which buffers of a segment share memory.

The plan is made for guessed sizes, and only its order is kept: each buffer lies above certain others. At run time each
drops as low as that order lets it, so the plan is safe for every size and tight near the guess.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.kernel import Buffer
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.sizes import guess

#: Memory that was last used within this many dispatches counts as warm.
_WARM_FOR = 3


@dataclass(eq=False)
class Place:
    """Where a buffer lies if the guesses come true."""

    buffer: Buffer
    first: int
    last: int
    nbytes: int
    offset: int = 0
    #: Enough of the places beneath it to keep it clear of all that are in use at the same time.
    below: list[Place] = field(default_factory=list)

    @property
    def top(self) -> int:
        return self.offset + self.nbytes


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> list[Place]:
    """The buffers' places, from the lowest to the highest. The largest choose first."""
    guessed = functools.cache(guess)
    places = [
        Place(buffer, first, last, -(-max(guessed(buffer.nbytes), 1) // ALIGNMENT) * ALIGNMENT)
        for buffer, (first, last) in lifetimes.items()
    ]
    in_use: list[list[Place]] = [[] for _ in range(max((place.last + 1 for place in places), default=0))]
    peak = 0
    for place in sorted(places, key=lambda place: (-place.nbytes, place.first)):
        steps = in_use[place.first : place.last + 1]
        recent = in_use[max(place.first - _WARM_FOR, 0) : place.first]
        warm = {other for step in recent for other in step if other.last < place.first}
        place.offset = _choose_offset(place, {other for step in steps for other in step}, warm, peak)
        peak = max(peak, place.top)
        for step in steps:
            step.append(place)

    # All that are in use at one step form a column, so the one just beneath stands for the rest.
    for step in in_use:
        step.sort(key=lambda place: place.offset)
        for lower, upper in itertools.pairwise(step):
            if lower not in upper.below:
                upper.below.append(lower)
    return sorted(places, key=lambda place: place.offset)


def _choose_offset(place: Place, rivals: set[Place], warm: set[Place], peak: int) -> int:
    """The warmest offset of those that leave the arena no larger, or else the top of the rivals."""
    gaps, floor = [], 0
    for rival in sorted(rivals, key=lambda rival: rival.offset):
        gaps.append(range(floor, rival.offset - place.nbytes + 1))
        floor = max(floor, rival.top)
    gaps.append(range(floor, peak - place.nbytes + 1))
    # Only the ends of a gap are tried, for a buffer in its middle would split it.
    starts = [start for gap in gaps if gap for start in (gap[0], gap[-1])]

    def warmth(start: int) -> float:
        overlaps = ((min(other.top, start + place.nbytes) - max(other.offset, start), other) for other in warm)
        return max((overlap / (place.first - other.last) for overlap, other in overlaps if overlap > 0), default=0)

    return max(starts, key=warmth, default=floor)
