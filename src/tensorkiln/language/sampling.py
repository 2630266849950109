"""Choosing the next token: penalties, temperature, top-k, nucleus (Holtzman et al., 2020) and min-p sampling.

They apply in that order, as in transformers. A choice is a pure function of the logits, the tokens so far and the
seed, so one that was interrupted can be made again.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError

#: Passes over the whole vocabulary are all that costs, so sums and maxima are first taken by blocks of this size.
_BLOCK = 512
#: Below this, exp gives subnormal numbers, which are slow.
_LEAST_EXPONENT = -80.0
#: Dividing by less could overflow, and gives the likeliest token anyway.
_LEAST_TEMPERATURE = 1e-6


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

    def choose(self, logits: Array, earlier: Sequence[Choice]) -> Choice:
        settings, best = self._settings, int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            raise ModelError(f"the model gave {peak} as a logit. Its weights may be damaged.")
        scores = self._adjusted(logits, [choice.id for choice in earlier]) if self._adjusts else logits
        if settings.temperature < _LEAST_TEMPERATURE:
            token = int(scores.argmax()) if self._adjusts else best
        else:
            uniform = (xxhash.xxh3_64_intdigest(b"%x %x" % (self._seed, len(earlier))) >> 11) / (1 << 53)
            token = _sample(scores, settings, uniform)
        normalizer = peak + math.log(_weights(logits, peak, 1.0).sum())
        likeliest = _top(logits, settings.top_logprobs).tolist() if settings.top_logprobs else []
        likeliest = sorted(likeliest, key=lambda other: -logits[other])[: settings.top_logprobs]
        alternatives = tuple((other, float(logits[other]) - normalizer) for other in likeliest)
        return Choice(token, float(logits[token]) - normalizer, alternatives)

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


def _weights(scores: Array, peak: float, temperature: float) -> Array:
    """Probabilities, scaled so that the peak's is 1."""
    weights = scores - np.float32(peak)
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    if weights.min() < _LEAST_EXPONENT:
        is_likely = weights > _LEAST_EXPONENT
        np.exp(np.maximum(weights, _LEAST_EXPONENT, out=weights), out=weights)
        return np.multiply(weights, is_likely, out=weights)
    return np.exp(weights, out=weights)


def _top(scores: Array, count: int) -> Array:
    """The places of the `count` highest, and of any that tie with the last, in order of place."""
    maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK))
    # That many blocks each hold a score as high as this.
    floor = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    places = np.flatnonzero(scores >= floor)
    count, kept = min(count, len(places)), scores[places]
    top: Array = places[kept >= np.partition(kept, -count)[-count]]
    return top


def _sample(scores: Array, settings: Sampling, uniform: float) -> int:
    places = _top(scores, settings.top_k) if settings.top_k else None
    scores = scores if places is None else scores[places]
    weights = _weights(scores, scores.max(), settings.temperature)
    if floor := max(settings.min_p, _nucleus_floor(weights, settings.top_p) if settings.top_p < 1 else 0):
        weights *= weights >= floor
    place = _draw(weights, uniform)
    return place if places is None else int(places[place])


def _nucleus_floor(weights: Array, share: float) -> float:
    """The least weight among the fewest that make up this share of the total."""
    total = float(weights.sum())
    # Those below this come to less than the rest of the total, so they need no sorting.
    candidates = np.sort(weights[weights >= (1 - share) * total / len(weights) / 2])[::-1]
    return float(candidates[_reaching(candidates, share * total)])


def _draw(weights: Array, uniform: float) -> int:
    return _reaching(weights, uniform * float(weights.sum()))


def _reaching(weights: Array, amount: float) -> int:
    """The first place at which the running sum passes the amount. Rounding never leads to one of no weight."""
    start = 0
    for width in (_BLOCK, 1):
        sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).cumsum(dtype=np.float64)
        place = int(min(sums.searchsorted(amount, "right"), sums.searchsorted(sums[-1])))
        amount -= sums[place - 1] if place else 0
        start, weights = start + place * width, weights[place * width : (place + 1) * width]
    return start
