"""A context of `runtime.abi`, with the Python side of the calls out of compiled code and into it."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Binding, BoundPort, Field, PythonApi
from tensorkiln.runtime.addresses import (
    address_of,
    aligned_empty,
    fresh_pages,
    function_address,
    python_function,
    view_at,
)
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.artifact.program import PortSlots, ProgramInfo, TensorInfo
from tensorkiln.runtime.linking.linker import LinkedCode
from tensorkiln.runtime.overcommit import CHECKED_FROM, RECYCLED_BELOW, allocator, without_overcommit
from tensorkiln.runtime.pool import clock_address
from tensorkiln.runtime.randomness import system_entropy

Shape = tuple[int, ...]
Service = Callable[[int], int]
#: Gives the memory for an output, from its number and its shape, or None to have it allocated.
Provider = Callable[[int, Shape], Array | None]

_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)

#: Places in the table of NumPy's C API, which never change.
_IN_NUMPY = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}
_METH_O = 0x0008
_METHOD_NAME = ctypes.create_string_buffer(b"run")


class Slots:
    """A context's words, and what they say about tensors."""

    def __init__(self, variant: MappedVariant, weights: Sequence[int]) -> None:
        image = variant.weight(-1).view(np.int64)
        self.array = aligned_empty(image.shape, image.dtype)
        self.array[:] = image
        self.words = self.array.data
        self.array[variant.program["weights"] :][: len(weights)] = weights
        self._weights = frozenset(weights)

    def values(self, slots: list[int]) -> tuple[int, ...]:
        return tuple(self.words[slot] for slot in slots)

    def port_shape(self, port: PortSlots) -> tuple[int, ...]:
        return tuple(self.words[port["sizes"] : port["sizes"] + len(port["shape"])])

    def is_weight(self, tensor: TensorInfo) -> bool:
        return self.words[tensor["address"]] in self._weights

    def tensor(self, tensor: TensorInfo) -> Array:
        """A view of a tensor of the dispatch that is running. It means nothing once the run goes on."""
        shape, order = self.values(tensor["sizes"]), tensor["order"]
        extents, dtype = self.values(tensor.get("extents") or tensor["sizes"]), DType.of(tensor["dtype"]).numpy
        stored = self.read(self.words[tensor["address"]], tuple(extents[axis] for axis in order), dtype)
        return stored.transpose(np.argsort(order))[tuple(map(slice, shape))] if order else stored

    def read(self, address: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return view_at(address, shape, dtype)

    def write(self, address: int, array: Array) -> None:
        ctypes.memmove(address, address_of(array), array.nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)


class CallState:
    """What the services know of the call in progress."""

    __slots__ = ("cancel", "error", "provide")

    def __init__(self) -> None:
        #: What a service raised, which ends the run.
        self.error: BaseException | None = None
        self.provide: Service | None = None
        self.cancel: Callable[[], None] | None = None


class Context:
    """No service refers back to this object, so its memory goes as soon as it does."""

    def __init__(self, variant: MappedVariant, threads: int, slots: Slots | None = None) -> None:
        self.slots = slots = slots or Slots(variant, variant.weight_addresses()[:-1])
        self.words = slots.words
        self.address = ctypes.c_void_p(address_of(slots.array))
        self.call = call = CallState()
        #: The memory that the compiled code holds, by its address.
        self.blocks: dict[int, Any] = {}
        self.python_entry: PythonEntry | None = None
        self._callbacks: dict[Field, Any] = {}
        blocks = self.blocks

        def allocate(nbytes: int) -> int:
            try:
                pages = without_overcommit(nbytes, lambda: fresh_pages(nbytes))
            except MemoryError:
                return 0
            blocks[address_of(pages)] = pages
            return address_of(pages)

        def poll(_: int) -> int:
            # Merely entering Python runs the handlers of signals.
            if call.cancel:
                call.cancel()
            return 1

        self.words[Field.THREADS], self.words[Field.CLOCK] = threads, clock_address()
        self.words[Field.ENTROPY] = system_entropy()
        self.serve(Field.ALLOCATE, allocate)
        self.serve(Field.RELEASE, lambda address: blocks.pop(address).nbytes)
        self.serve(Field.PROVIDE, lambda output: call.provide(output) if call.provide else 0)
        self.serve(Field.POLL, poll)

    def serve(self, field: Field, service: Service | None) -> None:
        """Have compiled code call a function. If that raises, the run ends and `call.error` has the exception."""
        if service is None:
            self.words[field] = 0
            self._callbacks.pop(field, None)
            return
        server = _serve(service, self.call)
        next(server)
        self._callbacks[field] = callback = _Callback(server.send)
        self.words[field] = function_address(callback)

    def seed(self, call: int, entropy: int) -> None:
        """Decide what the next call's random operators draw."""
        self.words[Field.CALL], self.words[Field.ENTROPY] = call, entropy

    def settle(self, entries: Array) -> None:
        """Complete the entries that compiled code has written in a timing log. On a CPU they lack nothing."""

    @property
    def nbytes(self) -> int:
        return sum(int(block.nbytes) for block in self.blocks.values()) + self.slots.array.size * abi.WORD


class PythonEntry:
    """A context's `abi.Binding`, and the built-in function of `host.python_entry` that runs on it."""

    def __init__(self, program: ProgramInfo, code: LinkedCode, slots: Slots) -> None:
        inputs, self._outputs, self._slots = program["inputs"], program["outputs"], slots
        self._results: list[Array | None] = [None] * len(self._outputs)
        #: The memory of recent outputs, which is recycled.
        self.blocks: list[Array | None] = [None] * (len(self._outputs) * abi.BLOCKS_FOR_AN_OUTPUT)
        self._referents: list[object] = []

        words = np.zeros(Binding.PORTS + (len(inputs) + len(self._outputs)) * BoundPort.END, np.int64)
        words[: len(PythonApi)] = _python_api()
        words[Binding.RUN], words[Binding.PREPARE] = code.address(abi.RUN), code.address(abi.PYTHON_PREPARE)
        words[Binding.CONTEXT : Binding.NONE] = address_of(slots.array), len(inputs), len(self._outputs)
        objects = None, dict, np.ndarray, np.dtype(np.uint8), self._results, self.blocks
        words[Binding.NONE : Binding.THREAD_STATE] = self._addresses(*objects)
        ports = words[Binding.PORTS :].reshape(-1, BoundPort.END)
        for number, port in enumerate(inputs):
            ports[number, : BoundPort.ROOM] = self._describe(number, port)
            ports[number, BoundPort.IS_DONATED] = port.get("is_donated", False)
            if alias := port.get("room"):
                both = [number, len(inputs) + alias["output"]]
                ports[both, BoundPort.ROOM : BoundPort.HELD] = alias["capacity"], alias["axis"], number
        for number, output in enumerate(self._outputs):
            described = self._describe(number, output, output["follows_input_shapes"], output["capacity"])
            ports[len(inputs) + number, : BoundPort.ROOM] = described

        # The function reads its `PyMethodDef` even as it is freed, so that lies in the array that it keeps alive.
        method = ctypes.addressof(_METHOD_NAME), code.address(abi.PYTHON_CALL), _METH_O, 0
        words = np.append(words, method)
        self.call: Callable[[object], Any] = _new_builtin(address_of(words[-len(method) :]), words, None)

    def provide(self, number: int) -> int:
        """For an output that is very large, or whose shape depends on data."""
        port = self._outputs[number]
        shape, dtype = self._slots.port_shape(port), DType.of(port["dtype"]).numpy
        try:
            self._results[number] = array = allocator(math.prod(shape) * dtype.itemsize)(shape, dtype)
        except MemoryError:
            return 0
        if port["follows_input_shapes"] and CHECKED_FROM <= array.nbytes < RECYCLED_BELOW:
            own = slice(number * abi.BLOCKS_FOR_AN_OUTPUT, (number + 1) * abi.BLOCKS_FOR_AN_OUTPUT)
            latest = sorted(self.blocks[own], key=lambda block: block is None)[:-1]
            self.blocks[own] = array.base, *latest
        return address_of(array)

    def forget_blocks(self) -> None:
        self.blocks[:] = [None] * len(self.blocks)

    def _describe(self, number: int, port: PortSlots, is_shape_known: bool = True, capacity: int = 0) -> list[int]:
        dtype = DType.of(port["dtype"]).numpy
        objects = self._addresses(sys.intern(port["name"]), number, dtype)
        return [*objects, len(port["shape"]), dtype.itemsize, is_shape_known, port["address"], port["sizes"], capacity]

    def _addresses(self, *objects: object) -> list[int]:
        self._referents += objects
        return list(map(id, objects))


def has_known_layouts() -> bool:
    """Whether objects and arrays lie as `host.python_entry` expects. Those of a free-threaded Python do not."""
    is_usual_python = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * abi.WORD
    return is_usual_python and np.__version__.startswith("2.")


_new_builtin = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


@cache
def _python_api() -> list[int]:
    open_capsule = python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p
    )
    numpy = open_capsule(vars(sys.modules["numpy._core._multiarray_umath"])["_ARRAY_API"], None)
    return [
        numpy[_IN_NUMPY[name]] if name in _IN_NUMPY else function_address(python_function(name, None))
        for name in PythonApi.__members__
    ]


def _serve(service: Service, call: CallState) -> Generator[int, int, None]:
    """A pending Ctrl-C is raised as soon as Python is entered: before a function's `try`, but inside a generator's."""
    answer = 0
    while True:
        try:
            while True:
                request = yield answer
                answer = 0 if call.error else service(request)
        except GeneratorExit:
            return
        except BaseException as error:
            call.error, answer = error, 0
