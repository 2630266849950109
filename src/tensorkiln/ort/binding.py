"""IO binding: inputs and outputs in memory that the program keeps from run to run."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.dtypes import Array
from tensorkiln.ort.values import OrtValue, check_device_type, numpy_type, unwrapped

if TYPE_CHECKING:
    from tensorkiln.ort.options import RunOptions
    from tensorkiln.ort.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._feeds: dict[str, Any] = {}
        #: In the order of binding. None leaves the memory to the run.
        self._destinations: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if not self._session._takes(name):
            raise RuntimeError(f"the model has no input {name!r}.")
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device_type(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device_type(device_type)
        if buffer_ptr is None:
            self._destinations[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to an address needs element_type and shape too.")
        else:
            self._destinations[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._destinations[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.numpy().copy() if result.is_tensor() else unwrapped(result) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._destinations.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is never anything to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        if not self._destinations:
            raise RuntimeError("no output is bound. Call bind_output for each one that is wanted.")
        bound = {name: value.numpy() for name, value in self._destinations.items() if value is not None}
        results = self._session._run(list(self._destinations), self._feeds, options, bound)
        self._results = [
            destination or OrtValue(result)
            for destination, result in zip(self._destinations.values(), results, strict=True)
        ]


def _array_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> Array:
    """The program vouches for the memory, and keeps it alive."""
    dtype = numpy_type(element_type)
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    if not address:
        raise RuntimeError(f"a tensor of shape {tuple(shape)} cannot be at the address 0.")
    memory = memoryview((ctypes.c_byte * (count * dtype.itemsize)).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
