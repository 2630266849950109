"""A compiled region as a function of PyTorch tensors: zero-copy inputs and outputs, and frozen weights.

Tensors cross into compiled code by address. PyTorch owns all of the memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.call import part_type
from tensorkiln.frontends.torch.partition import Region, is_guarded, is_strided
from tensorkiln.frontends.torch.regions import network_of, scalar_type
from tensorkiln.frontends.torch.strides import dense_order, memory_order
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.graph import Network
from tensorkiln.runtime.addresses import view_at
from tensorkiln.runtime.process.openmp import PauseOpenMP
from tensorkiln.runtime.torch_tensors import dtype_of, resolved
from tensorkiln.torch.eager import memory
from tensorkiln.torch.hooks import execute
from tensorkiln.torch.options import BackendOptions


class CompiledRegion:
    """Takes the region's tensors and then its numbers, and gives its results. `frozen` tensors are constants."""

    def __init__(
        self, region: Region, network: Network, options: BackendOptions, frozen: Mapping[Node, torch.Tensor]
    ) -> None:
        weights = weakref.WeakValueDictionary(frozen)
        self.model = options.compile(network, lambda: network_of(region, dict(weights)))
        self._pause_openmp = PauseOpenMP((options.config.threads or 1) if options.config.device == "cpu" else 1)
        self._input_views = [(x, _input_view_for(node)) for x, node in enumerate(region.tensors) if node not in frozen]
        self._numbers = [
            (index, None if number.is_size else scalar_type(number).numpy)
            for index, number in enumerate(region.numbers, len(region.tensors))
        ]
        results = list(map(example_of, region.results))
        self._allocators = [OutputAllocator(x) if isinstance(x, torch.Tensor) and x.is_cpu else None for x in results]
        #: The memory order of each result that stays on "ocl".
        self._device_orders = {
            number: tuple(memory_order(x)) for number, x in enumerate(results) if memory.is_on_device(x)
        }

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        copies: list[torch.Tensor] = []
        inputs = [view(arguments[index], copies) for index, view in self._input_views]
        for index, dtype in self._numbers:
            number = arguments[index]
            inputs.append(np.empty((number, 0), np.uint8) if dtype is None else np.array(number, dtype))
        tensors: dict[int, torch.Tensor] = {}

        def provide(number: int, shape: tuple[int, ...]) -> Array | None:
            if (allocate := self._allocators[number]) is None:
                return None
            tensors[number], array = allocate(shape)
            return array

        with self._pause_openmp:
            outputs = execute(
                self.model, inputs, provide if any(self._allocators) else None, keep=bool(self._device_orders)
            )
        tensors |= {number: memory.wrap(outputs[number], order) for number, order in self._device_orders.items()}
        return [tensors[number] if number in tensors else np.asarray(x).item() for number, x in enumerate(outputs)]


class FreezingError(Exception):
    """A region could not be compiled with its weights."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass
class _Snapshot:
    compiled: CompiledRegion
    #: The tensors that it holds copies of, by their indices among the arguments.
    sources: dict[int, weakref.ref[torch.Tensor]]

    def replaced(self, arguments: Sequence[Any]) -> list[int]:
        return [index for index, source in self.sources.items() if source() is not arguments[index]]


class FrozenRegion:
    """Weight freezing. It compiles for each module's weights, since Dynamo shares one graph among similar modules."""

    def __init__(
        self, region: Region, options: BackendOptions, parameters: Collection[Node], buffers: Collection[Node]
    ) -> None:
        self._region, self._options = region, options
        self._parameter_indices = [index for index, node in enumerate(region.tensors) if node in parameters]
        self._buffer_indices = {index for index, node in enumerate(region.tensors) if node in buffers}
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        key = tuple([id(arguments[index]) for index in self._parameter_indices])
        snapshot = self._snapshots.get(key)
        if snapshot is None or snapshot.replaced(arguments):
            # A buffer that a module replaces is its state, and would be compiled anew at every call.
            self._buffer_indices.difference_update(snapshot.replaced(arguments) if snapshot else ())
            snapshot = self._snapshots[key] = self._take_snapshot(arguments, key)
        return snapshot.compiled(arguments)

    def _take_snapshot(self, arguments: Sequence[Any], key: tuple[int, ...]) -> _Snapshot:
        indices = [*self._parameter_indices, *sorted(self._buffer_indices)]
        frozen = {self._region.tensors[index]: arguments[index] for index in indices}
        try:
            compiled = CompiledRegion(self._region, network_of(self._region, frozen), self._options, frozen)
        except Exception as error:
            raise FreezingError(error) from error

        def forget(_: object) -> None:
            self._snapshots.pop(key, None)

        sources = {
            index: weakref.ref(arguments[index], None if index in self._buffer_indices else forget) for index in indices
        }
        return _Snapshot(compiled, sources)


class InputView:
    """Views a tensor as the array that `regions.network_of` expects, which does not keep the tensor alive."""

    def __init__(self, node: Node) -> None:
        example = example_of(node)
        self._dtype, self._is_strided = dtype_of(part_type(example.dtype)).numpy, is_strided(node)
        self._traced, self._parts = example.dtype, (2,) * example.is_complex()
        order = memory_order(example)
        self._order = None if order == sorted(order) else order
        # With static, guarded sizes and strides, a tensor at the same address is the same array.
        self._is_cacheable = is_guarded(node) and is_fixed([*example.shape, *example.stride()])
        self._latest: tuple[int, Array] | None = None

    def __call__(self, tensor: torch.Tensor, copies: list[torch.Tensor]) -> Array:
        """A tensor whose strides differ from the traced ones, or is not `resolved`, is copied into `copies`."""
        address, latest = tensor.data_ptr(), self._latest
        if latest is not None and latest[0] == address:
            return latest[1]
        # PyTorch traces a few of its own operators with the wrong type of result.
        if tensor.is_neg() or tensor.is_conj() or tensor.dtype is not self._traced or (not address and tensor.numel()):
            copies.append(
                tensor := _spanned(tensor).to(self._traced, copy=True).as_strided(tensor.shape, tensor.stride())
            )
            address = tensor.data_ptr()
        if self._is_strided:
            array = view_at(address, (memory.span(tensor.shape, tensor.stride()), *self._parts), self._dtype)
        else:
            stored = tensor if self._order is None else tensor.permute(self._order)
            if not stored.is_contiguous():
                copies.append(stored.clone(memory_format=torch.contiguous_format))
                return view_at(copies[-1].data_ptr(), stored.shape + self._parts, self._dtype)
            array = view_at(address, stored.shape + self._parts, self._dtype)
        if self._is_cacheable and not (copies and copies[-1] is tensor):
            self._latest = address, array
        return array


def _spanned(tensor: torch.Tensor) -> torch.Tensor:
    """All of its memory from the first element to the last."""
    return tensor.as_strided([memory.span(tensor.shape, tensor.stride())], [1])


def _input_view_for(node: Node) -> Callable[[torch.Tensor, list[torch.Tensor]], Any]:
    example = example_of(node)
    if example.is_cpu:
        return InputView(node)
    if is_strided(node):
        return lambda x, _: memory.load(resolved(_spanned(x)), (0,))
    order = tuple(memory_order(example))
    return lambda x, _: memory.load(resolved(x), order)


class OutputAllocator:
    """Makes the tensor for a result, with the strides that eager PyTorch would give it."""

    def __init__(self, example: torch.Tensor) -> None:
        self._dtype, self._array_dtype = example.dtype, dtype_of(part_type(example.dtype)).numpy
        self._order = memory_order(example)
        self._indices = [self._order.index(axis) for axis in range(example.dim())]
        # An axis of size 1 may have any stride, and PyTorch tells memory formats apart by it.
        is_known = is_fixed(example.stride()) and dense_order(example) is not None
        self._strides = tuple(map(int, example.stride())) if is_known else None

    def __call__(self, stored_shape: tuple[int, ...]) -> tuple[torch.Tensor, Array]:
        shape = [stored_shape[index] for index in self._indices]
        if self._strides is None:
            tensor = torch.empty_permuted(shape, self._order, dtype=self._dtype, device="cpu")
        else:
            tensor = torch.empty_strided(shape, self._strides, dtype=self._dtype, device="cpu")
        return tensor, view_at(tensor.data_ptr(), stored_shape, self._array_dtype)
