"""A step's state on the CPU, where it never leaves PyTorch's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.tensors import as_array, as_tensor
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.torch.observing import execute
from tensorkiln.torch.training.survey import Kept, training_of


class HostState:
    """The program reads the tensors where they lie. Its results are copied into them once it has succeeded."""

    def __init__(self, model: Model, written: Sequence[Kept], read: Sequence[Kept]) -> None:
        self._model = model
        self._written, self._tensors = [x.tensor for x in written], [x.tensor for x in (*written, *read)]
        self._arrays = [as_array(x.tensor).transpose(x.order) for x in (*written, *read)]
        self._has_gaps = not all(array.flags.c_contiguous for array in self._arrays)
        self._results = [*(aligned_empty(x.shape, x.dtype) for x in self._arrays[: len(written)]), None]
        self._seen = self._look()

    def is_current(self) -> bool:
        return self._look() == self._seen

    def inputs(self, rest: Sequence[Any]) -> list[Any]:
        return [*(map(_dense, self._arrays) if self._has_gaps else self._arrays), *rest]

    def advance(self, rest: Sequence[Any]) -> torch.Tensor:
        """Runs the program on the state and these other inputs, and gives its last output."""
        *results, loss = execute(self._model, self.inputs(rest), lambda number, _: self._results[number])
        for array, result in zip(self._arrays, results, strict=False):
            array[...] = result
        torch.autograd.graph.increment_version(self._written)
        return as_tensor(loss)

    def _look(self) -> object:
        """Assigning to `data` moves a tensor or makes it another view, and freezing or hooking changes the program."""
        return [(x.data_ptr(), x.shape, x.stride(), training_of(x)) for x in self._tensors]


def _dense(array: Array) -> Array:
    return np.asarray(array, order="C")
