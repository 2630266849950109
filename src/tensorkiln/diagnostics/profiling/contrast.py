"""Two profiles side by side, matched by source node, though they may fuse those nodes differently."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.runtime.artifact.format import Json


@dataclass
class Pairing:
    """The dispatches on each side that do the same part of the model. Either side may have none."""

    name: str
    kinds: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])

    @property
    def change(self) -> float:
        return self.seconds[1] - self.seconds[0]


def contrast(first: Sequence[Json], second: Sequence[Json]) -> list[Pairing]:
    """Takes the "dispatches" of two profiles' JSON. The greatest change comes first."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in leaders:
            name = leaders[name]
        return name

    # Only a dispatch's principal node joins it to another: a mask's nodes are among the origins of every layer.
    for own, other in ((second, first), (first, second)):
        homes = {origin: each["name"] for each in reversed(other) for origin in each["origins"]}
        homes |= {each["name"]: each["name"] for each in other}
        for each in own:
            name, home = leader(each["name"]), leader(homes.get(each["name"]) or each["name"])
            if name != home:
                leaders[name] = home

    pairings: dict[str, Pairing] = {}
    for side, dispatches in enumerate((first, second)):
        for each in dispatches:
            if each["calls"]:
                pairing = pairings.setdefault(leader(each["name"]), Pairing(each["name"]))
                pairing.kinds[side].append(each["kind"])
                pairing.seconds[side] += each["seconds"]
    return sorted(pairings.values(), key=lambda pairing: -abs(pairing.change))
