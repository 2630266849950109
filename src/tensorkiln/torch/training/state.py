"""Where the training state lives between steps: on the host, on "ocl", or on a device behind proxies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch

from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeviceError
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_array
from tensorkiln.torch.eager import memory
from tensorkiln.torch.observing import execute
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.survey import Kept, placement_of, training_of

_type_and_side = attrgetter("shape", "dtype", "is_cpu")


class TrainingState(Protocol):
    """Feeds a step's parameters, buffers and optimiser state to its program, and commits their new values."""

    def is_current(self) -> bool:
        """Whether the caller's tensors are still as they were when this was made."""

    def values(self) -> list[Any]:
        """The program's first inputs, in a new list: the tensors that it writes, and then those that it only reads."""

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the program, commits the new state from its first outputs if it succeeds, and returns the others."""


def state_for(model: Model, written: Sequence[Kept], read: Sequence[Kept]) -> TrainingState:
    device = model.specializer.device
    if on_ocl := next((each for each in (*written, *read) if memory.is_on_device(each.tensor)), None):
        if device is not memory.the_device():
            raise DeviceError(f"'{on_ocl.name}' is on 'ocl', but this step is for another device. Make a new step.")
        return OclState(model, written, read)
    return DeviceState(model, device, written, read) if device else HostState(model, written, read)


class HostState:
    """On the CPU. The program reads PyTorch's own memory, and its results are copied there."""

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
        return [*(map(_dense, self._arrays) if self._has_gaps else self._arrays)]

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        outputs = execute(self._model, inputs, lambda number, _: self._destinations[number])
        for array, result in zip(self._arrays, outputs[: len(self._results)], strict=False):
            array[...] = result
        torch.autograd.graph.increment_version(self._written)
        return outputs[len(self._results) :]


def _dense(array: Array) -> Array:
    return np.asarray(array, order="C")


class OclState:
    """For a model on "ocl". Each tensor takes over the memory of its new value."""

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
        return list(map(_type_and_side, self._tensors)), list(map(training_of, self._tensors))


class _Bank:
    """The tensors on the device. It refers to none of PyTorch's, and lasts while any of those is a proxy."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        #: Whether all that it has borrowed is still its own.
        self.is_whole = True


@dataclass
class _Slot:
    bank: _Bank
    place: int
    order: tuple[int, ...]
    #: The tensor's own memory, with its axes in that order, and whether the device may have newer elements.
    home: Array
    is_ahead: bool

    @property
    def value(self) -> DeviceTensor:
        value: DeviceTensor = self.bank.values[self.place]
        return value

    def give_back(self) -> None:
        if self.is_ahead:
            self.home[...] = self.value.numpy()
        self.bank.is_whole = False


class DeviceState:
    """Double-buffered on a device, while the model's own tensors are on the CPU.

    A tensor that nothing else can reach stays on the device, behind a proxy, and costs a step nothing. One whose memory
    has an alias is written through: it is uploaded before each step, and downloaded after it.
    """

    def __init__(self, model: Model, device: Device, written: Sequence[Kept], read: Sequence[Kept]) -> None:
        self._model, self._bank, self._written = model, _Bank(), written
        #: The tensors that are written through, by their places.
        self._shared: dict[int, Kept] = {}
        with proxies.lock:
            for place, kept in enumerate((*written, *read)):
                self._bank.values.append(self._borrow(kept, place, device))
        self._spares: list[Any] = [
            x and tensors.empty(device, x.shape, x.dtype) for x in self._bank.values[: len(written)]
        ]
        self._spares += [None] * (len(model.outputs) - len(written))
        self._seen = self._look()

    def is_current(self) -> bool:
        return self._bank.is_whole and (not self._shared or self._look() == self._seen)

    def values(self) -> list[Any]:
        values = self._bank.values.copy()
        for place, kept in self._shared.items():
            values[place] = memory.load(kept.tensor, kept.order)
        return values

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        values, spares, count = self._bank.values, self._spares, len(self._written)
        outputs = execute(self._model, inputs, lambda number, _: spares[number])
        with proxies.lock:
            # A proxy may have been recalled since `is_current`: by another thread, or since it is in the batch.
            for place in self._shared if self._bank.is_whole else range(count):
                if place < count and not proxies.is_proxy((kept := self._written[place]).tensor):
                    as_array(kept.tensor).transpose(kept.order)[...], outputs[place] = outputs[place], None
                    torch.autograd.graph.increment_version(kept.tensor)
            spares[:count], values[:count] = values[:count], outputs[:count]
        return outputs[count:]

    def _borrow(self, kept: Kept, place: int, device: Device) -> DeviceTensor | None:
        tensor, is_written, loan = kept.tensor, place < len(self._written), proxies.loan_of(kept.tensor)
        if is_written:
            torch.autograd.graph.increment_version(proxies.original_of(tensor))
        if loan and isinstance(old := loan.holder, _Slot) and old.order == kept.order and old.value._device is device:
            old.bank.is_whole = False
            loan.holder = _Slot(self._bank, place, kept.order, old.home, old.is_ahead or is_written)
            return old.value
        loan = old = None  # type: ignore[assignment]  # They would count as aliases.
        if not proxies.is_unshared(proxies.recall(tensor)):
            self._shared[place] = kept
            return None
        home = as_array(tensor).transpose(kept.order)
        value = tensors.upload(device, np.asarray(home, order="C"))
        proxies.lend(tensor, _Slot(self._bank, place, kept.order, home, is_written))
        return value

    def _look(self) -> object:
        """A tensor whose last alias has gone can stay on the device from then on."""
        shared = [kept.tensor for kept in self._shared.values()]
        return [(placement_of(x), proxies.is_unshared(x)) for x in shared]
