"""CTC prefix beam search (Hannun et al., 2014), and the sentence scores of attention rescoring."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BLANK = 0

Tokens = tuple[int, ...]


class Hypothesis(NamedTuple):
    tokens: Tokens
    score: float
    """A log-probability."""


class PrefixSearch:
    """Keeps the `beam` likeliest prefixes, each with the probabilities of ending in a blank and in a token.

    The probabilities are divided by the best one after every frame, so they need no logarithms to avoid underflow.
    """

    def __init__(self, beam: int, blank: int = BLANK) -> None:
        self._beam, self._blank = beam, blank
        self._prefixes: list[tuple[Tokens, float, float]] = [((), 1.0, 0.0)]
        self._log_scale = 0.0

    def advance(self, log_probabilities: np.ndarray) -> None:
        """By these frames, each a row."""
        kept = min(self._beam, log_probabilities.shape[1])
        tokens = np.argpartition(log_probabilities, -kept, axis=1)[:, -kept:]
        probabilities = np.exp(np.take_along_axis(log_probabilities, tokens, axis=1).astype(np.float64))
        for frame in zip(tokens.tolist(), probabilities.tolist(), strict=True):
            self._step(list(zip(*frame, strict=True)))

    def hypotheses(self) -> list[Hypothesis]:
        """The best first."""
        return [Hypothesis(prefix, self._log_scale + math.log(sum(ends))) for prefix, *ends in self._prefixes]

    def _step(self, candidates: Sequence[tuple[int, float]]) -> None:
        grown: dict[Tokens, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, after_blank, after_token in self._prefixes:
            either, last = after_blank + after_token, prefix[-1] if prefix else None
            for token, probability in candidates:
                if token == self._blank:
                    grown[prefix][0] += either * probability
                elif token == last:
                    grown[prefix][1] += after_token * probability
                    grown[*prefix, token][1] += after_blank * probability
                else:
                    grown[*prefix, token][1] += either * probability
        best = heapq.nlargest(self._beam, grown.items(), key=lambda item: item[1][0] + item[1][1])
        scale = sum(best[0][1])
        self._prefixes = [(prefix, ends[0] / scale, ends[1] / scale) for prefix, ends in best if any(ends)]
        self._log_scale += math.log(scale)


def sentence_score(log_probabilities: np.ndarray, tokens: Tokens, end: int) -> float:
    """A decoder's log-probability of these tokens, and of ending after them."""
    return float(log_probabilities[np.arange(len(tokens) + 1), [*tokens, end]].sum())
