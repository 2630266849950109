"""The accuracy budget, and the error of a quantised model's outputs against the float model's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from tensorkiln.diagnostics.comparison import distance
from tensorkiln.diagnostics.statistics import is_float
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.quantization.samples import Arrays

DEFAULT_MAX_ERROR = 0.1


class OutputErrors:
    """Each output's error on its worst sample: in relative norm, or for whole numbers the share of them that differ."""

    def __init__(self) -> None:
        #: For each output and each sample, the size of the difference and that of what was expected.
        self._measures: dict[str, list[tuple[float, float]]] = defaultdict(list)
        #: The outputs whose shape was not the expected one.
        self.resized: set[str] = set()

    def add(self, actual: Arrays, expected: Arrays) -> None:
        for name, wanted in expected.items():
            if actual[name].shape != wanted.shape:
                self._measures[name].append((math.inf, 0))
                self.resized.add(name)
            elif is_float(wanted):
                self._measures[name].append(_root_mean_squares(actual[name], wanted))
            else:
                self._measures[name].append((int(np.count_nonzero(actual[name] != wanted)), wanted.size))

    @property
    def errors(self) -> dict[str, float]:
        return {name: max(self._by_sample(name)) for name in self._measures}

    @property
    def worst_samples(self) -> dict[str, int]:
        """By their indices in the order of adding."""
        return {name: int(np.argmax(self._by_sample(name))) for name in self._measures}

    @property
    def worst(self) -> float:
        return max(self.errors.values())

    def _by_sample(self, name: str) -> list[float]:
        """An output of zeros has no relative error, so it is measured against the smallest that is not all zeros."""
        smallest = min((size for _, size in self._measures[name] if size), default=0)
        pairs = ((off, size or smallest) for off, size in self._measures[name])
        return [float(off / size if size else off and math.inf) for off, size in pairs]


def _root_mean_squares(actual: Array, expected: Array) -> tuple[float, float]:
    """Of the difference and of what was expected. Masks, which are hugely negative or infinite, are in neither."""
    values = expected.astype(np.float64)
    is_value = np.abs(values) < max(DType.of(expected.dtype).limits.largest / 4, 1e4)
    if size := _root_mean_square(values[is_value]):
        return distance(actual, expected) * size, size
    off = _root_mean_square(actual[is_value].astype(np.float64))
    keeps_masks = distance(actual[~is_value], expected[~is_value]) < 1
    return off if keeps_masks and math.isfinite(off) else math.inf, 0


def _root_mean_square(values: Array) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


@dataclass(frozen=True)
class Evaluation:
    """How one trial model did on the validation samples."""

    errors: dict[str, float]
    #: How far the user's metric fell, if there is one.
    drop: float | None
    resized: frozenset[str] = frozenset()
    #: For each output, the number of the sample on which it has that error.
    worst_samples: dict[str, int] = field(default_factory=dict)

    @property
    def worst_output(self) -> str:
        return max(self.errors, key=self.errors.__getitem__)


@dataclass(frozen=True)
class Budget:
    max_error: float | None
    metric: Callable[[Any], Any] | None
    max_drop: float | None

    @staticmethod
    def checked(max_error: Any, metric: Any, max_drop: Any) -> Budget:
        for name, limit in (("max_error", max_error), ("max_drop", max_drop)):
            if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) >= 0):
                raise InputError(f"{name} must be a number, 0 or more, but it is {limit!r}.")
        if metric is not None and not callable(metric):
            raise InputError(f"metric must be a function from a compiled model to its score, but it is {metric!r}.")
        if (metric is None) != (max_drop is None):
            raise InputError("metric and max_drop go together: the one scores a model, and the other is its budget.")
        return Budget(DEFAULT_MAX_ERROR if max_error is None and metric is None else max_error, metric, max_drop)

    def score(self, model: object) -> float | None:
        if self.metric is None:
            return None
        score = self.metric(model)
        try:
            return float(score)
        except (TypeError, ValueError):
            raise InputError(f"metric must give one number, higher for better, but it gave {score!r}.") from None

    def excess(self, evaluation: Evaluation) -> str | None:
        """What is over the budget, if anything is."""
        if self.max_error is not None and evaluation.resized:
            return f"output '{min(evaluation.resized)}' changes its shape, which only a metric can judge"
        name = evaluation.worst_output
        if self.max_error is not None and not (error := evaluation.errors[name]) <= self.max_error:
            return (
                f"output '{name}' is off by {error:.3g} on sample {evaluation.worst_samples[name]} (counting from 0), "
                f"and max_error is {self.max_error:g}"
            )
        if evaluation.drop is not None and self.max_drop is not None and not evaluation.drop <= self.max_drop:
            return f"the metric drops by {evaluation.drop:.3g}, and max_drop is {self.max_drop:g}"
        return None
