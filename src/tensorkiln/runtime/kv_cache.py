"""The KV cache of a language model: the donated inputs of `ops.nn.kv_cache.cached_attention`, on any device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.runtime.addresses import ALIGNMENT, fresh_pages
from tensorkiln.runtime.context import Shape
from tensorkiln.runtime.failures import OutOfMemoryError, amount
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.overcommit import without_overcommit

if TYPE_CHECKING:
    from tensorkiln.runtime.executable import Executable
    from tensorkiln.runtime.hooks import Instruments


class KVCache:
    """Each of an executable's donated inputs, as `[slots, kv_heads, capacity, depth]`. It is for one thread at a time.

    It starts with no slots, and serves any executable that has the same donated inputs and the same device.

    Attributes:
        tensors: By input name. With the other inputs, they make the feeds for a profile or a trace.
    """

    def __init__(self, executable: Executable) -> None:
        self._ports = [port for port in executable.inputs if port.is_donated]
        self._device = executable.device
        self.slots = self.capacity = 0
        self.tensors = self._allocate(0, 0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def run(
        self, executable: Executable, feeds: Mapping[str, Any], instruments: Instruments | None = None
    ) -> dict[str, Any]:
        """One call, on these inputs and the cache. If it fails, it has written at most the entries of its tokens."""
        return executable.run({**self.tensors, **feeds}, instruments=instruments)

    def reserve(self, slots: int, capacity: int, lengths: Mapping[int, int] | None = None) -> None:
        """Grow to at least these sizes. If that fails, the cache is as it was.

        `lengths` says, by slot, how many entries are or will be in use, and only those are kept. All slots have one
        capacity, but on a CPU the entries that are never written take no memory. None keeps all.
        """
        if slots <= self.slots and capacity <= self.capacity:
            return
        slots, capacity = max(slots, self.slots), max(capacity, self.capacity)
        lengths = dict.fromkeys(range(slots), capacity) if lengths is None else lengths
        grown = self._allocate(slots, capacity, is_sparse=2 * sum(lengths.values()) < slots * capacity)
        for slot, length in lengths.items():
            if slot < self.slots:
                for name, old in self.tensors.items():
                    self._copy(grown[name], slot, old, slot, min(length, self.capacity))
        self.tensors, self.slots, self.capacity = grown, slots, capacity

    def copy(self, source: int, target: int, length: int) -> None:
        """Give one slot the first entries of another."""
        if not (0 <= source < self.slots and 0 <= target < self.slots and 0 <= length <= self.capacity):
            raise InputError(
                f"cannot copy {length} entries from slot {source} to slot {target}: "
                f"the cache has {self.slots} slots of {self.capacity}."
            )
        if source != target:
            for tensor in self.tensors.values():
                self._copy(tensor, target, tensor, source, length)

    def _copy(self, target: Any, to_slot: int, source: Any, from_slot: int, length: int) -> None:
        if not self._device:
            target[to_slot, :, :length] = source[from_slot, :, :length]
            return
        heads, entry = source.shape[1], source.shape[3] * source.dtype.itemsize
        to_pitch, pitch = target.shape[2] * entry, source.shape[2] * entry
        to, of = target.address + to_slot * heads * to_pitch, source.address + from_slot * heads * pitch
        if target is not source:
            self._device.queue.copy_rows(to, to_pitch, of, pitch, heads, length * entry)
            return
        # Within one buffer, a driver may take rectangles to overlap that do not.
        for head in range(heads):
            self._device.queue.copy(to + head * pitch, of + head * pitch, length * entry)

    def _allocate(self, slots: int, capacity: int, *, is_sparse: bool = False) -> dict[str, Any]:
        """Zeros, so that a trace finds nothing amiss in the entries that are not in use."""
        shapes = [(slots, int(port.shape[1]), capacity, int(port.shape[3])) for port in self._ports]
        dtypes = [port.dtype for port in self._ports]
        made: list[Any]
        if device := self._device:
            made = [tensors.empty(device, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
            for tensor in made:
                device.queue.fill(tensor.address, bytes(tensor.dtype.itemsize), tensor.nbytes)
        else:
            made = _in_one_block(shapes, dtypes, is_sparse=is_sparse)
        return {port.name: tensor for port, tensor in zip(self._ports, made, strict=True)}


def _in_one_block(shapes: Sequence[Shape], dtypes: Sequence[np.dtype[Any]], *, is_sparse: bool) -> list[Any]:
    """One layer's cache is too small for huge pages, and each token reads them all."""
    starts = [0]
    for shape, dtype in zip(shapes, dtypes, strict=True):
        starts.append(starts[-1] + -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT)
    try:
        block = without_overcommit(starts[-1], lambda: fresh_pages(starts[-1] + ALIGNMENT, is_sparse=is_sparse))
    except MemoryError:
        raise OutOfMemoryError(
            f"the KV cache needs {amount(starts[-1])}, and the system cannot give that.\n"
            "Use a shorter context, or fewer sequences at once."
        ) from None
    return [np.ndarray(shape, dtype, block, start) for shape, dtype, start in zip(shapes, dtypes, starts, strict=False)]
