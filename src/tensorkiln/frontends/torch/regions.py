"""Importing one region of a partitioned FX graph. The network's ports are PyTorch's tensors in memory order."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT64, INT64, DType
from tensorkiln.frontends.torch.exported import input_type, signature_of
from tensorkiln.frontends.torch.partition import Number, Region, is_strided
from tensorkiln.frontends.torch.strides import memory_order, restored
from tensorkiln.frontends.torch.symbols import Symbols, as_scalar, example_of, expression_of, guess_of
from tensorkiln.frontends.torch.translation import Translation
from tensorkiln.graph import Graph, Network, Tensor, TensorType, building
from tensorkiln.ops.shapes import strided
from tensorkiln.runtime.torch_tensors import as_array


def network_of(region: Region, frozen: Mapping[Node, torch.Tensor]) -> Network:
    """The inputs are the region's tensors that are not frozen, and then its numbers.

    A tensor has its axes in `memory_order`, or is the vector that it spans if it `is_strided`. A number that is a size
    is the length of an empty matrix, so that the outputs' shapes follow from the inputs' shapes alone.
    """
    live = {node: Tensor(_stored_type(node), name=node.name) for node in region.tensors if node not in frozen}
    numbers = {number: Tensor(_number_type(number), name=_name_of(number)) for number in region.numbers}
    graph, translation = Graph([*live.values(), *numbers.values()]), Translation()
    with building(graph, ("inputs",)):
        _bind_symbols(live, numbers, translation.symbols)
        for node, stored in live.items():
            translation.values[node] = _logical_view(node, stored, translation.symbols)
        for node, tensor in frozen.items():
            translation.values[node] = ops.constant(as_array(tensor))
        translation.run(region.nodes)
        graph.outputs = [_in_memory_order(node, translation.value(node)) for node in region.results]
    graph.tidy()
    inputs = [signature_of(tensor.name, tensor.type) for tensor in graph.inputs]
    outputs = [signature_of(node.name, x.type) for node, x in zip(region.results, graph.outputs, strict=True)]
    return Network(graph, inputs, outputs)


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
    if is_strided(node):
        span = 1 + sum((size - 1) * stride for size, stride in zip(example.shape, example.stride(), strict=True))
        return input_type(node.name, example.dtype, [span])
    return input_type(node.name, example.dtype, [example.shape[axis] for axis in memory_order(example)])


def _bind_symbols(live: Mapping[Node, Tensor], numbers: Mapping[Number, Tensor], symbols: Symbols) -> None:
    for node, stored in live.items():
        example = example_of(node)
        for axis, size in () if is_strided(node) else zip(memory_order(example), stored.shape, strict=True):
            if expression_of(example.shape[axis]).is_Symbol:
                symbols.bind(example.shape[axis], size)
    for number, tensor in numbers.items():
        if number.is_size or tensor.dtype.is_float:
            symbols.bind(number.example, tensor.shape[0] if number.is_size else tensor)
        else:
            guess = 1 if tensor.dtype is BOOL else guess_of(number.example)
            symbols.bind(number.example, ops.read_size(tensor, ops.any_integer(tensor.name, guess)))


def _logical_view(node: Node, stored: Tensor, symbols: Symbols) -> Tensor:
    example = example_of(node)
    shape = symbols.shape(example.shape)
    if is_strided(node):
        return strided(stored, shape, symbols.shape(example.stride()), 0)
    order = memory_order(example)
    return restored(ops.with_shape(stored, [shape[axis] for axis in order]), order)


def _in_memory_order(node: Node, value: Tensor | sizes.Size) -> Tensor:
    example = example_of(node)
    if isinstance(example, torch.Tensor):
        assert isinstance(value, Tensor)
        return ops.transpose(value, memory_order(example))
    return as_scalar(example, value)
