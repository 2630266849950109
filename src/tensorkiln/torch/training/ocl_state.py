"""A step's state when the model is on "ocl", and so on the device already."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from tensorkiln.api.model import Model
from tensorkiln.torch.eager import memory
from tensorkiln.torch.observing import execute
from tensorkiln.torch.training.survey import Kept, training_of

_form_of = attrgetter("shape", "dtype", "is_cpu")


class OclState:
    """Once the program has succeeded, each tensor takes over the memory of its new value."""

    def __init__(self, model: Model, written: Sequence[Kept], read: Sequence[Kept]) -> None:
        self._model, self._written = model, [x.tensor for x in written]
        self._tensors, self._orders = [x.tensor for x in (*written, *read)], [x.order for x in (*written, *read)]
        self._seen = self._look()

    def is_current(self) -> bool:
        return self._look() == self._seen

    def values(self) -> list[Any]:
        return [*map(memory.load, self._tensors, self._orders)]

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        *results, loss = execute(self._model, inputs, keep=True)
        fetched = loss.numpy()
        for tensor, order, result in zip(self._written, self._orders, results, strict=False):
            memory.store(tensor, order, result)
        torch.autograd.graph.increment_version(self._written)
        return [*results[len(self._written) :], fetched]

    def _look(self) -> object:
        return list(map(_form_of, self._tensors)), list(map(training_of, self._tensors))
