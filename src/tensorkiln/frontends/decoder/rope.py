"""The frequencies of rotary position embedding (RoPE; Su et al., 2021), and their scaling to long contexts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.dtypes import Array


@dataclass(frozen=True)
class Rope:
    """A head's first `2 * len(frequencies)` elements are rotated: each in the first half with one in the second."""

    #: Radians for each position.
    frequencies: tuple[float, ...]
    #: Multiplies the sines and the cosines.
    magnitude: float = 1.0
    #: LongRoPE: a sequence of more than `short_context` tokens uses `long` at all its positions.
    long: Rope | None = None
    short_context: int = 0

    @staticmethod
    def of(base: float, pairs: int) -> Rope:
        return Rope(tuple(base ** (-pair / pairs) for pair in range(pairs)))

    def divided(self, factors: float | Sequence[float] | Array) -> Rope:
        """By one factor, this is linear position interpolation (Chen et al., 2023)."""
        return replace(self, frequencies=tuple((np.array(self.frequencies) / factors).tolist()))

    def interpolated(self, factor: float, shares: Array) -> Rope:
        """Each frequency goes that share of the way to being divided by the factor."""
        shares = np.clip(shares, 0, 1)
        return self.divided(1 / (1 - shares + shares / factor))


def llama3(rope: Rope, factor: float, original_context: int, low: float, high: float) -> Rope:
    """Pairs that turn under `low` times in the original context are slowed, and those over `high` times are kept."""
    turns = np.array(rope.frequencies) * original_context / math.tau
    return rope.interpolated(factor, (high - turns) / (high - low) if high > low else turns < low)


def yarn(
    base: float, pairs: int, factor: float, original_context: int, turns: tuple[float, float], *, is_rounded: bool
) -> Rope:
    """YaRN (Peng et al., 2023): a ramp from the pair that turns `turns[0]` times to that of `turns[1]`."""
    first, last = (pairs * math.log(original_context / (count * math.tau)) / math.log(base) for count in turns)
    if is_rounded:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    rope = Rope.of(base, pairs).interpolated(factor, (np.arange(pairs) - first) / (last - first or 0.001))
    return replace(rope, magnitude=yarn_magnitude(factor))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope(rope: Rope, short: Sequence[float], long: Sequence[float], original_context: int) -> Rope:
    """LongRoPE (Ding et al., 2024): a factor for each pair, from one of two lists."""
    return replace(rope.divided(short), long=rope.divided(long), short_context=original_context)


def longrope_magnitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_context, 2)))


def of_tables(cosines: Array, sines: Array) -> Rope | None:
    """The frequencies that made these `[positions, pairs]`, or None if there are none.

    Phase unwrapping: each doubling of the position corrects the estimate, and halves what the tables' rounding costs.
    """
    if cosines.shape != sines.shape:
        return None
    last = len(cosines) - 1
    positions = np.unique(np.r_[np.minimum(1 << np.arange(32), last), np.linspace(0, last, 64).astype(int)])
    with np.errstate(all="ignore"):
        points = cosines[positions].astype(float) + 1j * sines[positions].astype(float)
        frequencies, magnitude = np.zeros(cosines.shape[1]), float(np.abs(points).mean())
        for position, row in zip(positions[1:], points[1:], strict=True):
            frequencies += np.angle(row * np.exp(-1j * position * frequencies)) / position
        errors = np.abs(points / magnitude - np.exp(1j * np.outer(positions, frequencies)))
    # Tables may be in bf16, and their angles were rounded to fp32.
    return Rope(tuple(frequencies.tolist()), magnitude) if np.all(errors < 0.02 + 3e-7 * last) else None
