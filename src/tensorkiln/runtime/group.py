"""What the runners of one model share. It has several if it is compiled again for some of its calls."""

from __future__ import annotations

from tensorkiln.runtime.randomness import RandomState


class RunnerGroup:
    def __init__(self, random: RandomState | None = None) -> None:
        self.random = random or RandomState()
