"""A compiled region, as a function of PyTorch's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.partition import Region
from tensorkiln.frontends.torch.regions import network_of, scalar_type
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.frontends.torch.symbols import example_of
from tensorkiln.graph import Network
from tensorkiln.torch.eager import memory
from tensorkiln.torch.interop import OutputAllocator, entrance_for
from tensorkiln.torch.observing import execute
from tensorkiln.torch.openmp import PauseOpenMP
from tensorkiln.torch.options import BackendOptions


class CompiledRegion:
    """Takes the region's tensors and then its numbers, and gives its results. It reads nothing that is `frozen`."""

    def __init__(
        self, region: Region, network: Network, options: BackendOptions, frozen: Mapping[Node, torch.Tensor]
    ) -> None:
        weights = weakref.WeakValueDictionary(frozen)
        self.model = options.compile(network, lambda: network_of(region, dict(weights)))
        self._turn = PauseOpenMP((options.config.threads or 1) if options.config.device == "cpu" else 1)
        self._entrances = [(x, entrance_for(node)) for x, node in enumerate(region.tensors) if node not in frozen]
        self._numbers = [
            (place, None if number.is_size else scalar_type(number).numpy)
            for place, number in enumerate(region.numbers, len(region.tensors))
        ]
        results = list(map(example_of, region.results))
        self._exits = [OutputAllocator(x) if isinstance(x, torch.Tensor) and x.is_cpu else None for x in results]
        #: The order of the axes of each result that stays on "ocl".
        self._staying = {number: tuple(memory_order(x)) for number, x in enumerate(results) if memory.is_on_device(x)}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        copies: list[torch.Tensor] = []
        inputs = [enter(arguments[place], copies) for place, enter in self._entrances]
        for place, dtype in self._numbers:
            number = arguments[place]
            inputs.append(np.empty((number, 0), np.uint8) if dtype is None else np.array(number, dtype))
        tensors: dict[int, torch.Tensor] = {}

        def provide(number: int, shape: tuple[int, ...]) -> Array | None:
            if (make := self._exits[number]) is None:
                return None
            tensors[number], array = make(shape)
            return array

        with self._turn:
            outputs = execute(self.model, inputs, provide if any(self._exits) else None, keep=bool(self._staying))
        tensors |= {number: memory.wrap(outputs[number], order) for number, order in self._staying.items()}
        return [tensors[number] if number in tensors else np.asarray(x).item() for number, x in enumerate(outputs)]


@dataclass
class _Snapshot:
    compiled: CompiledRegion
    #: The tensors that it holds copies of, by their places among the arguments.
    sources: dict[int, weakref.ref[torch.Tensor]]

    def strangers(self, arguments: Sequence[Any]) -> list[int]:
        return [place for place, source in self.sources.items() if source() is not arguments[place]]


class FrozenRegion:
    """Compiled when it first meets a module's weights, since Dynamo gives one graph to all modules that look alike."""

    def __init__(
        self, region: Region, options: BackendOptions, parameters: Collection[Node], buffers: Collection[Node]
    ) -> None:
        self._region, self._options = region, options
        self._parameters = [place for place, node in enumerate(region.tensors) if node in parameters]
        self._buffers = {place for place, node in enumerate(region.tensors) if node in buffers}
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        key = tuple([id(arguments[place]) for place in self._parameters])
        snapshot = self._snapshots.get(key)
        if snapshot is None or snapshot.strangers(arguments):
            # A buffer that a module replaces is its state, and would be compiled anew at every call.
            self._buffers.difference_update(snapshot.strangers(arguments) if snapshot else ())
            snapshot = self._snapshots[key] = self._take_snapshot(arguments, key)
        return snapshot.compiled(arguments)

    def _take_snapshot(self, arguments: Sequence[Any], key: tuple[int, ...]) -> _Snapshot:
        places = [*self._parameters, *sorted(self._buffers)]
        frozen = {self._region.tensors[place]: arguments[place] for place in places}
        compiled = CompiledRegion(self._region, network_of(self._region, frozen), self._options, frozen)

        def forget(_: object) -> None:
            self._snapshots.pop(key, None)

        sources = {place: weakref.ref(arguments[place], None if place in self._buffers else forget) for place in places}
        return _Snapshot(compiled, sources)
