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
from tensorkiln.runtime.opencl.runner import AnyProvider
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.system import copy_on_write_ranges
from tensorkiln.runtime.torch_tensors import as_array
from tensorkiln.torch.eager import memory
from tensorkiln.torch.hooks import execute
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.state_tensors import StateTensor, grad_settings_of, placement_of

_type_and_side = attrgetter("shape", "dtype", "is_cpu")
_is_valid, _value = attrgetter("is_valid"), attrgetter("value")


class TrainingState(Protocol):
    """Feeds a step's parameters, buffers and optimiser state to its program, and commits their new values."""

    def is_current(self) -> bool:
        """Whether the caller's tensors are still as they were when this was made."""

    def values(self) -> list[Any]:
        """The program's first inputs, in a new list: the tensors that it writes, and then those that it only reads."""

    def advance(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        """Runs the program, and commits the new state from its first outputs if it succeeds.

        The next outputs are written `into` these buffers, and the rest are returned.
        """


def state_for(
    model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor], *, is_in_place: bool = False
) -> TrainingState:
    """A program that `is_in_place` cannot fail, and may overwrite its inputs. Its results stay on the device."""
    device = model.specializer.device
    if on_ocl := next((each for each in (*written, *read) if memory.is_on_device(each.tensor)), None):
        if device is not memory.ocl_device():
            raise DeviceError(f"'{on_ocl.name}' is on 'ocl', but this step is for another device. Make a new step.")
        return OclState(model, written, read, is_in_place)
    if device:
        return DeviceState(model, device, written, read, is_in_place)
    return HostState(model, written, read, is_in_place)


def _provider(destinations: Sequence[Any]) -> AnyProvider:
    """For the first outputs."""
    return lambda number, _: destinations[number] if number < len(destinations) else None


class HostState:
    """On the CPU. The program reads PyTorch's own memory, and its results are written or copied there."""

    def __init__(
        self, model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor], is_in_place: bool
    ) -> None:
        self._model = model
        self._written, self._tensors = [x.tensor for x in written], [x.tensor for x in (*written, *read)]
        self._arrays = [as_array(x.tensor).transpose(x.order) for x in (*written, *read)]
        self._has_gaps = not all(array.flags.c_contiguous for array in self._arrays)
        self._results = [
            x if is_in_place and x.flags.c_contiguous else aligned_empty(x.shape, x.dtype)
            for x in self._arrays[: len(written)]
        ]
        self._expected = list(map(placement_of, self._tensors))

    def is_current(self) -> bool:
        return list(map(placement_of, self._tensors)) == self._expected

    def values(self) -> list[Any]:
        return [*(map(_dense, self._arrays) if self._has_gaps else self._arrays)]

    def advance(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        outputs = execute(self._model, inputs, _provider([*self._results, *into]))
        for array, result in zip(self._arrays, self._results, strict=False):
            if array is not result:
                array[...] = result
        torch.autograd.graph.increment_version(self._written)
        return outputs[len(self._results) + len(into) :]


def _dense(array: Array) -> Array:
    return np.asarray(array, order="C")


class OclState:
    """For a model on "ocl". Each tensor takes over the memory of its new value."""

    def __init__(
        self, model: Model, written: Sequence[StateTensor], read: Sequence[StateTensor], is_in_place: bool
    ) -> None:
        self._model, self._written, self._may_fail = model, [x.tensor for x in written], not is_in_place
        self._tensors, self._orders = [x.tensor for x in (*written, *read)], [x.order for x in (*written, *read)]
        self._expected = self._observe()

    def is_current(self) -> bool:
        return self._observe() == self._expected

    def values(self) -> list[Any]:
        return [*map(memory.load, self._tensors, self._orders)]

    def advance(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        provider = _provider([*[None] * len(self._written), *into]) if into else None
        results = execute(self._model, inputs, provider, keep=True)
        if self._may_fail:
            results[-1] = results[-1].numpy()
        for tensor, order, result in zip(self._written, self._orders, results, strict=False):
            memory.store(tensor, order, result)
        torch.autograd.graph.increment_version(self._written)
        return results[len(self._written) + len(into) :]

    def _observe(self) -> object:
        return list(map(_type_and_side, self._tensors)), list(map(grad_settings_of, self._tensors))


@dataclass(slots=True)
class _Slot:
    """The device's copy of a proxy, which all programs share. It refers to none of PyTorch's tensors."""

    value: DeviceTensor
    order: tuple[int, ...]
    #: The tensor's own memory, with its axes in that order, and whether the device may have newer elements.
    host_array: Array
    is_dirty: bool = False
    #: False once the tensor has been materialised.
    is_valid: bool = True

    def download(self) -> None:
        if self.is_dirty:
            self.host_array[...] = self.value.numpy()
        # Programs keep the slot until they are next bound, and by then the array must not count as an alias.
        self.is_valid, self.host_array = False, np.empty(0)


class DeviceState:
    """On a device, and double-buffered unless it is in place, while the model's own tensors are on the CPU.

    A tensor that nothing else can reach stays on the device, behind a proxy, and costs a step nothing. One whose memory
    has an alias is written through: it is uploaded before each step, and downloaded after it.
    """

    def __init__(
        self,
        model: Model,
        device: Device,
        written: Sequence[StateTensor],
        read: Sequence[StateTensor],
        is_in_place: bool,
    ) -> None:
        self._model, self._written, self._is_in_place = model, written, is_in_place
        entries, copy_on_write = [*written, *read], copy_on_write_ranges()
        torch.autograd.graph.increment_version([proxies.original_of(x.tensor) for x in written])
        with proxies.lock:
            slots = [_offloaded(entry, device, copy_on_write) for entry in entries]
        self._slots, self._copy_on_write = [slot for slot in slots if slot], copy_on_write
        #: The tensors that are written through, by their indices.
        self._shared = {index: entry for index, entry in enumerate(entries) if not slots[index]}
        self._written_slots = slots[: len(written)]
        for slot in filter(None, self._written_slots):
            slot.is_dirty = True
        self._back_buffers = [
            tensors.empty(device, slot.value.shape, slot.value.dtype) if slot and not is_in_place else None
            for slot in self._written_slots
        ]
        self._expected = self._observe()

    def is_current(self) -> bool:
        return all(map(_is_valid, self._slots)) and (not self._shared or self._observe() == self._expected)

    def values(self) -> list[Any]:
        values = list(map(_value, self._slots))
        for index, entry in self._shared.items():
            values.insert(index, memory.load(entry.tensor, entry.order))
        return values

    def advance(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        slots, spares = self._written_slots, self._back_buffers
        destinations = [slot and slot.value for slot in slots] if self._is_in_place else spares
        outputs = execute(self._model, inputs, _provider([*destinations, *into]), keep=self._is_in_place)
        with proxies.lock:
            for index, slot in enumerate(slots):
                # A proxy may have been materialised since `is_current`: by another thread, or since it is in the batch.
                if not (slot and slot.is_valid):
                    entry = self._written[index]
                    as_array(entry.tensor).transpose(entry.order)[...] = outputs[index]
                    torch.autograd.graph.increment_version(entry.tensor)
                elif not self._is_in_place:
                    spares[index], slot.value = slot.value, outputs[index]
        return outputs[len(slots) + len(into) :]

    def _observe(self) -> object:
        """A tensor whose last alias has gone can stay on the device from then on."""
        shared = [entry.tensor for entry in self._shared.values()]
        return [(placement_of(x), proxies.is_unshared(x, self._copy_on_write)) for x in shared]


def _offloaded(entry: StateTensor, device: Device, copy_on_write: Sequence[range]) -> _Slot | None:
    """None if the tensor cannot become a proxy."""
    offload = proxies.offload_of(tensor := entry.tensor)
    slot = offload and offload.device_copy
    if isinstance(slot, _Slot) and slot.order == entry.order and slot.value.device is device:
        return slot
    offload = slot = None  # They would count as aliases.
    if not proxies.is_unshared(proxies.materialize(tensor), copy_on_write):
        return None
    host_array = as_array(tensor).transpose(entry.order)
    slot = _Slot(tensors.upload(device, np.asarray(host_array, order="C")), entry.order, host_array)
    proxies.make_proxy(tensor, slot)
    return slot
