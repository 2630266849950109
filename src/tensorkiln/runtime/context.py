"""A context of `runtime.abi`, and the Python side of the functions that compiled code calls through it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field
from tensorkiln.runtime.addresses import address_of, aligned_empty, fresh_pages, function_address, view_at
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.artifact.program import PortSlots, TensorInfo
from tensorkiln.runtime.overcommit import without_overcommit
from tensorkiln.runtime.pool import clock_address
from tensorkiln.runtime.randomness import system_entropy

Shape = tuple[int, ...]
Service = Callable[[int], int]
#: Gives the memory for an output, from its number and its shape, or None to have it allocated.
Provider = Callable[[int, Shape], Array | None]

_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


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
