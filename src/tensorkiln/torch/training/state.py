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
from tensorkiln.torch.hooks import execute
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.state_tensors import StateTensor, grad_settings_of, placement_of

_type_and_side = attrgetter("shape", "dtype", "is_cpu")


class TrainingState(Protocol):
    """Feeds a step's parameters, buffers and optimiser state to its program, and commits their new values."""

    def is_current(self) -> bool:
        """Whether the caller's tensors are still as they were when this was made."""

    def values(self) -> list[Any]:
        """The program's first inputs, in a new list: the tensors that it writes, and then those that it only reads."""

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the program, commits the new state from its first outputs if it succeeds, and returns the others."""


def state_for(model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor]) -> TrainingState:
    device = model.specializer.device
    if on_ocl := next((each for each in (*written, *read) if memory.is_on_device(each.tensor)), None):
        if device is not memory.ocl_device():
            raise DeviceError(f"'{on_ocl.name}' is on 'ocl', but this step is for another device. Make a new step.")
        return OclState(model, written, read)
    return DeviceState(model, device, written, read) if device else HostState(model, written, read)


class HostState:
    """On the CPU. The program reads PyTorch's own memory, and its results are copied there."""

    def __init__(self, model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor]) -> None:
        self._model = model
        self._written, self._tensors = [x.tensor for x in written], [x.tensor for x in (*written, *read)]
        self._arrays = [as_array(x.tensor).transpose(x.order) for x in (*written, *read)]
        self._has_gaps = not all(array.flags.c_contiguous for array in self._arrays)
        self._results = [aligned_empty(x.shape, x.dtype) for x in self._arrays[: len(written)]]
        self._destinations = [*self._results, *[None] * (len(model.outputs) - len(written))]
        self._expected = list(map(placement_of, self._tensors))

    def is_current(self) -> bool:
        return list(map(placement_of, self._tensors)) == self._expected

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

    def __init__(self, model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor]) -> None:
        self._model, self._written = model, [x.tensor for x in written]
        self._tensors, self._orders = [x.tensor for x in (*written, *read)], [x.order for x in (*written, *read)]
        self._expected = self._observe()

    def is_current(self) -> bool:
        return self._observe() == self._expected

    def values(self) -> list[Any]:
        return [*map(memory.load, self._tensors, self._orders)]

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        *results, loss = execute(self._model, inputs, keep=True)
        fetched = loss.numpy()
        for tensor, order, result in zip(self._written, self._orders, results, strict=False):
            memory.store(tensor, order, result)
        torch.autograd.graph.increment_version(self._written)
        return [*results[len(self._written) :], fetched]

    def _observe(self) -> object:
        return list(map(_type_and_side, self._tensors)), list(map(grad_settings_of, self._tensors))


class _DeviceTensors:
    """The tensors on the device. It refers to none of PyTorch's, and lasts while any of those is a proxy."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        #: False once one of its tensors has been materialised, or taken over by another state.
        self.is_valid = True


@dataclass
class _Slot:
    resident: _DeviceTensors
    index: int
    order: tuple[int, ...]
    #: The tensor's own memory, with its axes in that order, and whether the device may have newer elements.
    host_array: Array
    is_dirty: bool

    @property
    def value(self) -> DeviceTensor:
        value: DeviceTensor = self.resident.values[self.index]
        return value

    def download(self) -> None:
        if self.is_dirty:
            self.host_array[...] = self.value.numpy()
        self.resident.is_valid = False


class DeviceState:
    """Double-buffered on a device, while the model's own tensors are on the CPU.

    A tensor that nothing else can reach stays on the device, behind a proxy, and costs a step nothing. One whose memory
    has an alias is written through: it is uploaded before each step, and downloaded after it.
    """

    def __init__(
        self, model: Model, device: Device, written: Sequence[StateTensor], read: Sequence[StateTensor]
    ) -> None:
        self._model, self._resident, self._written = model, _DeviceTensors(), written
        #: The tensors that are written through, by their indices.
        self._shared: dict[int, StateTensor] = {}
        with proxies.lock:
            for index, entry in enumerate((*written, *read)):
                self._resident.values.append(self._offload(entry, index, device))
        self._back_buffers: list[Any] = [
            x and tensors.empty(device, x.shape, x.dtype) for x in self._resident.values[: len(written)]
        ]
        self._back_buffers += [None] * (len(model.outputs) - len(written))
        self._expected = self._observe()

    def is_current(self) -> bool:
        return self._resident.is_valid and (not self._shared or self._observe() == self._expected)

    def values(self) -> list[Any]:
        values = self._resident.values.copy()
        for index, entry in self._shared.items():
            values[index] = memory.load(entry.tensor, entry.order)
        return values

    def advance(self, inputs: Sequence[Any]) -> list[Any]:
        values, back_buffers, count = self._resident.values, self._back_buffers, len(self._written)
        outputs = execute(self._model, inputs, lambda number, _: back_buffers[number])
        with proxies.lock:
            # A proxy may have been materialised since `is_current`: by another thread, or since it is in the batch.
            for index in self._shared if self._resident.is_valid else range(count):
                if index < count and not proxies.is_proxy((entry := self._written[index]).tensor):
                    as_array(entry.tensor).transpose(entry.order)[...], outputs[index] = outputs[index], None
                    torch.autograd.graph.increment_version(entry.tensor)
            back_buffers[:count], values[:count] = values[:count], outputs[:count]
        return outputs[count:]

    def _offload(self, entry: StateTensor, index: int, device: Device) -> DeviceTensor | None:
        tensor, is_written, offload = entry.tensor, index < len(self._written), proxies.offload_of(entry.tensor)
        if is_written:
            torch.autograd.graph.increment_version(proxies.original_of(tensor))
        if (
            offload
            and isinstance(old := offload.device_copy, _Slot)
            and old.order == entry.order
            and old.value.device is device
        ):
            old.resident.is_valid = False
            offload.device_copy = _Slot(self._resident, index, entry.order, old.host_array, old.is_dirty or is_written)
            return old.value
        offload = old = None  # type: ignore[assignment]  # They would count as aliases.
        if not proxies.is_unshared(proxies.materialize(tensor)):
            self._shared[index] = entry
            return None
        host_array = as_array(tensor).transpose(entry.order)
        value = tensors.upload(device, np.asarray(host_array, order="C"))
        proxies.make_proxy(tensor, _Slot(self._resident, index, entry.order, host_array, is_written))
        return value

    def _observe(self) -> object:
        """A tensor whose last alias has gone can stay on the device from then on."""
        shared = [entry.tensor for entry in self._shared.values()]
        return [(placement_of(x), proxies.is_unshared(x)) for x in shared]
