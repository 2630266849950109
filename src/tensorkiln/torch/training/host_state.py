"""A step's state on the CPU, where it never leaves PyTorch's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.torch_tensors import as_array
from tensorkiln.torch.observing import execute
from tensorkiln.torch.training.survey import Kept, placement_of


class HostState:
    """The program reads the tensors where they lie. Its results are copied into them once it has succeeded."""

    def __init__(self, model: Model, written: Sequence[Kept], read: Sequence[Kept]) -> None:
        self._model = model
        self._written, self._tensors = [x.tensor for x in written], [x.tensor for x in (*written, *read)]
        self._arrays = [as_array(x.tensor).transpose(x.order) for x in (*written, *read)]
        self._has_gaps = not all(array.flags.c_contiguous for array in self._arrays)
        self._results = [aligned_empty(x.shape, x.dtype) for x in self._arrays[: len(written)]]
        self._destinations = [*self._results, *[None] * (len(model.outputs) - len(written))]
        self._seen = list(map(placement_of, self._tensors))

    def is_current(self) -> bool:
        return list(map(placement_of, self._tensors)) == self._seen

    def values(self) -> list[Any]:
        """The program's first inputs, in a new list."""
        return [*(map(_dense, self._arrays) if self._has_gaps else self._arrays)]

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the program, takes the new state from its first outputs, and gives the others."""
        outputs = execute(self._model, inputs, lambda number, _: self._destinations[number])
        for array, result in zip(self._arrays, outputs[: len(self._results)], strict=False):
            array[...] = result
        torch.autograd.graph.increment_version(self._written)
        return outputs[len(self._results) :]


def _dense(array: Array) -> Array:
    return np.asarray(array, order="C")
