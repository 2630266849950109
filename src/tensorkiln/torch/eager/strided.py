"""Strided copies: the gather and the scatter for a view with gaps, with broadcast axes, or in another order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.frontends.torch.builder import NetworkBuilder
from tensorkiln.graph import Network, TensorType, building
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.shapes import strided
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.sizes import Size, Symbol, guess, strides_of
from tensorkiln.torch.eager.device import ocl_device
from tensorkiln.torch.eager.programs import Program, Recalled
from tensorkiln.torch.hooks import execute


class StridedCopy:
    """One kernel serves each rank and width of element. Axes are coalesced first, so there are few ranks."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
        axes: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size != 1:
                axes.append((size, stride))
        self._shape, self._strides = zip(*axes, strict=True)
        self._bits = np.dtype(f"i{itemsize}")
        self._gather = _program(len(axes), DType.of(self._bits), writes=False)

    @property
    def is_built(self) -> bool:
        return self._gather.is_built

    def gather(self, storage: DeviceTensor, offset: int) -> DeviceTensor:
        return self._run(self._gather, storage, offset)

    def scatter(self, storage: DeviceTensor, offset: int, value: DeviceTensor) -> DeviceTensor:
        """Gives the storage's new memory."""
        program = _program(len(self._shape), DType.of(self._bits), writes=True)
        return self._run(program, storage, offset, tensors.view(value, (math.prod(self._shape),), self._bits))

    def _run(self, program: Program, storage: DeviceTensor, offset: int, *value: DeviceTensor) -> DeviceTensor:
        whole = tensors.view(storage, (storage.nbytes // self._bits.itemsize,), self._bits)
        inputs = [whole, sizes_as_tensor(*self._shape), sizes_as_tensor(*self._strides, offset), *value]
        moved: DeviceTensor = execute(program.model, inputs, keep=True, operator="aten.copy_")[0]
        return moved


@lru_cache(4096)
def sizes_as_tensor(*sizes: int) -> DeviceTensor:
    """Integers are passed as the shape of a tensor with no elements, so that they cost no transfer."""
    return tensors.view(_nothing(), (*sizes, 0))


@cache
def _nothing() -> DeviceTensor:
    return tensors.empty(ocl_device(), (0,), np.dtype(np.uint8))


@cache
def _program(rank: int, dtype: DType, *, writes: bool) -> Program:
    def symbols(name: str, guesses: Sequence[Size]) -> tuple[Any, ...]:
        return tuple(Symbol(f"{name}[{axis}]", guess=guess(size)).size for axis, size in enumerate(guesses))

    def network() -> Network:
        shape, (*strides, offset) = symbols("shape", [32] * rank), symbols("strides", [*strides_of([64] * rank), 0])
        types = {
            "storage": TensorType(dtype, symbols("storage", [1 << 16])),
            "shape": TensorType(DType.UINT8, (*shape, 0)),
            "strides": TensorType(DType.UINT8, (*strides, offset, 0)),
        } | ({"value": TensorType(dtype, symbols("value", [1 << 16]))} if writes else {})
        builder = NetworkBuilder()
        whole, *_, last = [builder.add_input(name, type) for name, type in types.items()]
        with building(builder.graph, ("copy",)):
            result = strided(ops.iota(whole.count) if writes else whole, shape, strides, offset)
            if writes:
                positions = ops.reshape(result, [result.count])
                result = scatter(whole, [None], [positions], ops.with_shape(last, positions.shape))
        return builder.finish({"result": result})

    return Program(Recalled(f"a strided copy of rank {rank}, {dtype}, {writes}".encode(), network))
