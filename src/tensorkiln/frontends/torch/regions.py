"""Importing one region of a partitioned FX graph. The network's ports are PyTorch's tensors in memory order."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT64, INT64, DType
from tensorkiln.frontends.torch.builder import INPUT_ORIGINS, NetworkBuilder, input_type
from tensorkiln.frontends.torch.call import from_pairs, part_type
from tensorkiln.frontends.torch.partition import Number, Region, is_strided
from tensorkiln.frontends.torch.strides import memory_order, restored
from tensorkiln.frontends.torch.symbols import Symbols, as_scalar, example_of, expression_of
from tensorkiln.graph import Network, Tensor, TensorType, building
from tensorkiln.ops.shapes import strided
from tensorkiln.ops.special.fft import Complex


def network_of(region: Region, frozen: Mapping[Node, torch.Tensor]) -> Network:
    """The inputs are the region's tensors that are not frozen, and then its numbers.

    A tensor has its axes in `memory_order`, or is the vector that it spans if it `is_strided`. A number that is a size
    is the length of an empty matrix, so that the outputs' shapes follow from the inputs' shapes alone. The parts of a
    complex tensor are one more axis.
    """
    builder = NetworkBuilder()
    live = {node: builder.add_input(node.name, _stored_type(node)) for node in region.tensors if node not in frozen}
    numbers = {number: builder.add_input(_name_of(number), _number_type(number)) for number in region.numbers}
    with building(builder.graph, INPUT_ORIGINS):
        _bind_symbols(builder, live, numbers)
        builder.values |= {node: _logical_view(node, stored, builder.symbols) for node, stored in live.items()}
        for node, tensor in frozen.items():
            builder.bind_constant(node, tensor)
        builder.run(region.nodes)
        outputs = {node.name: _in_memory_order(node, builder.value(node)) for node in region.results}
    return builder.finish(outputs)


def scalar_type(number: Number) -> DType:
    return {float: FLOAT64, bool: BOOL, int: INT64}[number.example.node.pytype]


def _name_of(number: Number) -> str:
    return number.node.name + ("" if number.axis is None else f".size({number.axis})")


def _number_type(number: Number) -> TensorType:
    if not number.is_size:
        return TensorType(scalar_type(number), ())
    return input_type(_name_of(number), torch.uint8, [number.example, 0])


def _stored_type(node: Node) -> TensorType:
    example = example_of(node)
    shape = [example.shape[axis] for axis in memory_order(example)]
    if is_strided(node):
        shape = [1 + sum((size - 1) * stride for size, stride in zip(example.shape, example.stride(), strict=True))]
    return input_type(node.name, part_type(example.dtype), shape + [2] * example.is_complex())


def _bind_symbols(builder: NetworkBuilder, live: Mapping[Node, Tensor], numbers: Mapping[Number, Tensor]) -> None:
    for node, stored in live.items():
        example = example_of(node)
        for axis, size in () if is_strided(node) else zip(memory_order(example), stored.shape, strict=False):
            if expression_of(example.shape[axis]).is_Symbol:
                builder.symbols.bind(example.shape[axis], size)
    for number, tensor in numbers.items():
        if number.is_size or tensor.dtype.is_float:
            builder.symbols.bind(number.example, tensor.shape[0] if number.is_size else tensor)
        else:
            builder.bind_integer(number.example, tensor)


def _logical_view(node: Node, stored: Tensor, symbols: Symbols) -> Tensor | Complex:
    if example_of(node).is_complex():
        return Complex(*(_real_view(node, part, symbols) for part in from_pairs(stored)))
    return _real_view(node, stored, symbols)


def _real_view(node: Node, stored: Tensor, symbols: Symbols) -> Tensor:
    example = example_of(node)
    shape = symbols.shape(example.shape)
    if is_strided(node):
        return strided(stored, shape, symbols.shape(example.stride()), 0)
    order = memory_order(example)
    return restored(ops.with_shape(stored, [shape[axis] for axis in order]), order)


def _in_memory_order(node: Node, value: Tensor | Complex | sizes.Size) -> Tensor:
    example = example_of(node)
    if isinstance(value, Complex):
        return ops.stack([_in_memory_order(node, part) for part in value], -1)
    if isinstance(example, torch.Tensor):
        assert isinstance(value, Tensor)
        return ops.transpose(value, memory_order(example))
    return as_scalar(example, value)
