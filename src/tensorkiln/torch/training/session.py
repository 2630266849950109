"""A program, bound to the tensors and the optimiser that the caller has now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

from tensorkiln.api.model import Model
from tensorkiln.frontends.torch.builder import SEED, new_seed
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_tensor
from tensorkiln.torch.eager import memory
from tensorkiln.torch.training.batches import Batch
from tensorkiln.torch.training.network import Plan
from tensorkiln.torch.training.program import Program
from tensorkiln.torch.training.state import state_for
from tensorkiln.torch.training.survey import form_of


class Session:
    """A program that is bound to the caller's tensors and optimiser, for as long as those stay as they are."""

    def __init__(self, program: Program, plan: Plan, model: Model) -> None:
        self.program, self.model, self._updater = program, model, plan.updater
        self._is_random, self._float_type = model.inputs[-1].name == SEED, plan.float_type.numpy
        kept, written, read = plan.survey.kept, plan.written, plan.read
        self._read = {place: each for place, each in read.items() if place not in program.transient}
        #: Each with its position among the program's inputs.
        self._transient = [
            (at, place, read[place].order) for at, place in enumerate(read, len(written)) if place not in self._read
        ]
        self._places = [place for place in kept if place not in program.transient]
        self._tensors = [kept[place].tensor for place in self._places]
        #: Those that the state does not watch: the transient ones, and those of which only the form was asked.
        self._unwatched = [place for place in kept if place in program.transient or place not in plan.traced.kept]
        self.writes_to_batch = not program.leaves.keys().isdisjoint(plan.traced.changed)
        self._state = state_for(model, written, list(self._read.values()))

    def serves(self, given: Sequence[Any]) -> bool:
        forms = self.program.forms
        return (
            all(map(is_, map(given.__getitem__, self._places), self._tensors))
            and self._updater.is_current()
            and self._state.is_current()
            and (not self._unwatched or all(form_of(given[place]) == forms[place] for place in self._unwatched))
        )

    def replaced(self, given: Sequence[Any]) -> set[int]:
        """The places of the tensors that it only reads, that are no parameters, and that are now others."""
        others = (place for place, kept in self._read.items() if given[place] is not kept.tensor)
        return {place for place in others if not isinstance(given[place], torch.nn.Parameter)}

    def inputs(self, given: Sequence[Any], batch: Batch) -> list[Any]:
        traced, leaves, device = self.program.traced, self.program.leaves, self.model.specializer.device
        values = self._state.values()
        for at, place, order in self._transient:
            values.insert(at, _loaded(given[place], device, order))
        for place in traced.fed:
            values.append(_loaded(batch.leaves[leaves[place]] if place in leaves else given[place], device))
        floats = self._updater.coefficients()
        if numbers := traced.numbers(given):
            floats += numbers[: len(traced.floats)]
            values += (np.array(number, np.int64) for number in numbers[len(traced.floats) :])
        values.append(np.array(floats, self._float_type))
        if self._is_random:
            values.append(np.array(new_seed()))
        return values

    def advance(self, given: Sequence[Any], batch: Batch) -> tuple[torch.Tensor, list[Any]]:
        """Trains, and gives the loss and the outputs of the capture."""
        traced, leaves = self.program.traced, self.program.leaves
        numbers = traced.stored_numbers(given)
        *results, loss = self._state.advance(self.inputs(given, batch))
        self._updater.count_step()
        if not results and not numbers:
            return as_tensor(loss), []
        for place in traced.changed:
            if place in traced.fed:
                _write_back(batch.leaves[leaves[place]] if place in leaves else given[place], results.pop(0))
        return as_tensor(loss), _outputs(dict(zip(traced.stored, results, strict=True)), numbers, traced.devices)


def _loaded(x: Any, device: Device | None, order: tuple[int, ...] | None = None) -> Any:
    """As compiled code takes it: dense, and on the host unless it is on this device."""
    if type(x) is not DeviceTensor and isinstance(x, torch.Tensor):
        x = memory.load(x, order or tuple(range(x.dim())))
    return x if type(x) is DeviceTensor and x._device is device else np.asarray(x, order="C")


def _write_back(x: Any, value: Any) -> None:
    """What the model wrote to its batch shows in the caller's tensor or array, as in eager PyTorch."""
    if isinstance(x, torch.Tensor):
        x.detach().copy_(_tensor(value, x.device.type))
    elif isinstance(x, np.ndarray) and x.flags.writeable:
        x[...] = value


def _outputs(results: Mapping[int, Any], numbers: list[Any], devices: Sequence[str | None]) -> list[Any]:
    outputs, rest = list[Any](), iter(numbers)
    for at, device in enumerate(devices):
        if at in results:
            outputs.append(_tensor(results[at], device) if device else np.asarray(results[at]).item())
        else:
            outputs.append(torch.scalar_tensor(next(rest), dtype=torch.float64) if device else next(rest))
    return outputs


def _tensor(value: Any, device: str) -> torch.Tensor:
    if type(value) is DeviceTensor and device != "cpu":
        return memory.wrap(value, tuple(range(value.ndim)))
    return as_tensor(np.asarray(value)).to(device)
