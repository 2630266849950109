"""Choosing the next token: penalties, temperature, top-k, nucleus (Holtzman et al., 2020) and min-p sampling.

They apply in that order, as in transformers. A choice is a pure function of the logits, the tokens so far and the
seed, so one that was interrupted can be made again.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError

#: Passes over the whole vocabulary are all that costs. Sums and maxima first reduce it to this many.
_COLUMNS = 2048
#: A weight that few tokens reach.
_LIKELY = 1e-3
_MOST_TRIES = 16
#: Below this, exp gives subnormal numbers, which are slow. A weight of e^-80 is as good as none.
_LEAST_EXPONENT = -80.0
#: Dividing by less could overflow, and gives the likeliest token anyway.
_LEAST_TEMPERATURE = 1e-6

_scratch = threading.local()


class Choice(NamedTuple):
    id: int
    logprob: float
    #: The likeliest ids and their log-probabilities, if they were asked for.
    alternatives: tuple[tuple[int, float], ...] = ()


def require_number(name: str, value: Any, kind: type, least: float = -math.inf, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most or abs(value) == math.inf:  # type: ignore[operator, arg-type]
        bounds = f" from {least:,} to {most:,}" if most < math.inf else f" of {least:g} or more" * (least > -math.inf)
        noun = "an integer" if kind is Integral else "a number"
        raise InputError(f"{name} must be {noun}{bounds}, but it is {value!r:.80}.")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, Real, 0, 10**6)
        require_number("top_k", self.top_k, Integral, 0)
        require_number("top_p", self.top_p, Real, 0, 1)
        require_number("min_p", self.min_p, Real, 0, 1)
        require_number("repetition_penalty", self.repetition_penalty, Real, 1e-6, 10**6)
        require_number("presence_penalty", self.presence_penalty, Real, -100, 100)
        require_number("frequency_penalty", self.frequency_penalty, Real, -100, 100)
        require_number("top_logprobs", self.top_logprobs, Integral, 0)
        require_number("seed", 0 if self.seed is None else self.seed, Integral)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must be a dictionary from token ids to numbers.")
        for bias in self.logit_bias.values():
            require_number("a value of logit_bias", bias, Real, -100, 100)


class Sampler:
    def __init__(
        self, settings: Sampling, prompt: Sequence[int], allowed: Callable[[list[int]], Array] | None = None
    ) -> None:
        """`allowed` takes the reply so far, and gives a mask of the tokens that may follow."""
        self._settings, self._allowed = settings, allowed
        self.is_repeatable = (
            settings.seed is not None or settings.temperature < _LEAST_TEMPERATURE or settings.top_k == 1
        )
        self._seed = int.from_bytes(os.urandom(8)) if settings.seed is None else settings.seed
        self._prompt = np.array(prompt, np.intp)
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        penalties = (settings.repetition_penalty - 1, settings.presence_penalty, settings.frequency_penalty)
        self._adjusts = bool(any(penalties) or settings.logit_bias or allowed)
        truncates = settings.top_k or settings.top_p < 1 or settings.min_p
        self._is_plain = settings.temperature <= 1 and not (truncates or self._adjusts)

    def choose(self, logits: Array, earlier: Sequence[Choice]) -> Choice:
        settings, best = self._settings, int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            raise ModelError(f"the model gave {peak} as a logit. Its weights may be damaged.")
        weights = _Weights(logits, peak, 1)
        normalizer = peak + math.log(weights.total)
        scores = self._adjusted(logits, [choice.id for choice in earlier]) if self._adjusts else logits
        token = int(scores.argmax()) if self._adjusts else best
        if settings.temperature >= _LEAST_TEMPERATURE:
            hashes = (xxhash.xxh3_64_intdigest(b"%x %x %x" % (self._seed, len(earlier), n)) for n in itertools.count())
            uniforms = ((bits >> 11) / (1 << 53) for bits in hashes)
            drawn = weights.draw_colder(settings.temperature, uniforms) if self._is_plain else None
            token = self._draw(scores, float(scores[token]), next(uniforms)) if drawn is None else drawn
        likeliest = _top(logits, settings.top_logprobs).tolist() if settings.top_logprobs else []
        likeliest = sorted(likeliest, key=lambda other: -logits[other])[: settings.top_logprobs]
        alternatives = tuple((other, float(logits[other]) - normalizer) for other in likeliest)
        return Choice(token, float(logits[token]) - normalizer, alternatives)

    def _draw(self, scores: Array, peak: float, uniform: float) -> int:
        settings = self._settings
        places = _top(scores, settings.top_k) if settings.top_k else None
        weights = _Weights(scores if places is None else scores[places], peak, settings.temperature)
        weights.drop_below(max(settings.min_p, weights.nucleus_floor(settings.top_p)))
        place = weights.draw(uniform)
        return place if places is None else int(places[place])

    def _adjusted(self, logits: Array, reply: list[int]) -> Array:
        settings, scores, said = self._settings, logits.copy(), np.array(reply, np.intp)
        scores[self._biased] += self._biases
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.concatenate([self._prompt, said])
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        scores[said] -= settings.presence_penalty
        np.subtract.at(scores, said, np.float32(settings.frequency_penalty))
        if self._allowed:
            np.copyto(scores, -np.inf, where=~self._allowed(reply))
            if scores.max() == -np.inf:
                raise InputError("the model has no token with which the reply could go on to match json_schema.")
        return scores


class _Weights:
    """Probabilities, scaled so that the peak's is 1. They last until this thread makes others.

    They stand in rows, since NumPy adds rows to each other several times as fast as it adds along one. A draw picks a
    column by its sum, and then a place in that.
    """

    def __init__(self, scores: Array, peak: float, temperature: float) -> None:
        size = len(scores) + -len(scores) % _COLUMNS
        # A new array of this size would cost more in page faults than all the arithmetic does.
        if len(getattr(_scratch, "array", ())) < size:
            _scratch.array = np.empty(size, np.float32)
        self._rows = _scratch.array[:size].reshape(-1, _COLUMNS)
        self._values = values = np.subtract(scores, np.float32(peak), out=_scratch.array[: len(scores)])
        _scratch.array[len(scores) : size] = 0
        if temperature < 1:
            np.clip(values, np.float32(_LEAST_EXPONENT * temperature), np.float32(0), out=values)
        if temperature != 1:
            values *= np.float32(1 / temperature)
        np.exp(values, out=values)
        self._add_up()

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    def nucleus_floor(self, share: float) -> float:
        """The least weight among the fewest that make up this share of the total."""
        if share >= 1:
            return 0
        amount, candidates = share * self.total, self._values[self._values >= _LIKELY]
        if candidates.sum() <= amount:
            # Those below this come to less than the rest of the total.
            candidates = self._values[self._values >= (self.total - amount) / len(self._values) / 2]
        candidates = np.sort(candidates)[::-1]
        blocks = np.add.reduceat(candidates, np.arange(0, len(candidates), _COLUMNS)).cumsum(dtype=np.float64)
        block, amount = _reaching(blocks, amount)
        candidates = candidates[block * _COLUMNS :][:_COLUMNS]
        return float(candidates[_reaching(candidates.cumsum(dtype=np.float64), amount)[0]])

    def drop_below(self, floor: float) -> None:
        if floor:
            self._values *= self._values >= floor
            self._add_up()

    def draw(self, uniform: float) -> int:
        column, amount = _reaching(self._sums, uniform * self.total)
        return _reaching(self._rows[:, column].cumsum(dtype=np.float64), amount)[0] * _COLUMNS + column

    def draw_colder(self, temperature: float, uniforms: Iterator[float]) -> int | None:
        """Rejection sampling, at a temperature of at most 1. It saves a second pass of exp, unless it gives up."""
        for _ in range(_MOST_TRIES):
            place = self.draw(next(uniforms))
            if next(uniforms) < float(self._values[place]) ** (1 / temperature - 1):
                return place
        return None

    def _add_up(self) -> None:
        self._sums = self._rows.sum(axis=0).cumsum(dtype=np.float64)


def _reaching(sums: Array, amount: float) -> tuple[int, float]:
    """The first running sum to pass the amount, and what it had left to cover. Rounding never picks a weight of 0."""
    place = int(min(sums.searchsorted(amount, "right"), sums.searchsorted(sums[-1])))
    return place, amount - (sums[place - 1] if place else 0)


def _top(scores: Array, count: int) -> Array:
    """The places of the `count` highest, and of any that tie with the last, in order of place."""
    floor = -np.inf
    if count <= _COLUMNS <= len(scores):
        maxima = scores[: len(scores) - len(scores) % _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        floor = np.partition(maxima, -count)[-count]  # That many columns each hold a score as high as this.
    places = np.flatnonzero(scores >= floor)
    count, kept = min(count, len(places)), scores[places]
    top: Array = places[kept >= np.partition(kept, -count)[-count]]
    return top
