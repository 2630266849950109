"""Graph partitioning for `torch.compile`: regions that we compile, and operators that fall back to PyTorch.

A view belongs to no region. It is rematerialised wherever it is needed: as an address inside a region, and by PyTorch
outside. So whatever leaves a region has the strides, and shares the memory, that it would in eager PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.frontends.torch.strides import dense_order
from tensorkiln.frontends.torch.symbols import SYMBOLIC, example_of, expression_of
from tensorkiln.frontends.torch.translation import is_size_arithmetic
from tensorkiln.torch_internals.dispatcher import pytree


class Number(NamedTuple):
    """A symbolic number that is an input of a region: a node's value, or the size of an axis of it."""

    node: Node
    axis: int | None
    #: Whether it is known to be some tensor's size or stride.
    is_size: bool

    @property
    def example(self) -> Any:
        return example_of(self.node) if self.axis is None else example_of(self.node).shape[self.axis]


@dataclass
class Region:
    #: In order, and with the views that they read.
    nodes: list[Node]
    tensors: list[Node]
    numbers: list[Number]
    results: list[Node]


class Partition:
    def __init__(self, graph: torch.fx.Graph, fallbacks: Collection[Node]) -> None:
        """`fallbacks` holds the nodes that PyTorch is to run."""
        self._graph, self._fallbacks = graph, fallbacks
        self._rematerialized: set[Node] = set()
        self._definers: dict[Any, tuple[Node, int | None]] = {}
        self._size_symbols: set[Any] = set()
        for node in graph.nodes:
            if self._is_rematerialized(node):
                self._rematerialized.add(node)
            example = example_of(node)
            if isinstance(example, torch.Tensor):
                self._size_symbols |= _symbols_in([*example.shape, *_strides(example)])
            for axis, number in enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]:
                if isinstance(number, SYMBOLIC) and len(symbols := _symbols_in([number])) == 1:
                    self._definers.setdefault(symbols.pop(), (node, axis))

    def steps(self) -> list[Region | Node]:
        """All that has to run, in order. An operator of PyTorch's goes before a region that it does not need."""
        steps: list[Node | set[Node]] = []
        open_region: set[Node] = set()
        for node in self._graph.nodes:
            if node.op != "call_function" or node in self._rematerialized:
                continue
            if self._falls_back(node):
                if not open_region.isdisjoint(self._dependencies([node])):
                    steps, open_region = [*steps, open_region], set()
                steps.append(node)
            else:
                open_region.add(node)
        ordered = [step if isinstance(step, Node) else self._region(step) for step in (*steps, open_region) if step]
        self._find_results(ordered)
        return ordered

    def _falls_back(self, node: Node) -> bool:
        """The results of a higher-order operator may be nested."""
        return node in self._fallbacks or (
            node.target is operator.getitem and self._falls_back(node.all_input_nodes[0])
        )

    def _is_rematerialized(self, node: Node) -> bool:
        if node in self._fallbacks or node.op != "call_function":
            return False
        if node.target is operator.getitem:
            return node.args[0] in self._rematerialized
        return is_size_arithmetic(node) or getattr(node.target, "is_view", False)

    def _dependencies(self, nodes: Iterable[Node], *, through_sizes: bool = True) -> set[Node]:
        """What these read, and what is behind the views among that."""
        found: set[Node] = set()
        pending = [source for node in nodes for source in node.all_input_nodes]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                if node in self._rematerialized and (through_sizes or not is_size_arithmetic(node)):
                    pending += node.all_input_nodes
        return found

    def _region(self, own: set[Node]) -> Region:
        reached = self._dependencies(own, through_sizes=False)
        nodes = [
            node for node in self._graph.nodes if node in own or (node in reached and node in self._rematerialized)
        ]
        beyond = reached - own - self._rematerialized
        outside = [node for node in self._graph.nodes if node in beyond]
        tensors = [node for node in outside if isinstance(example_of(node), torch.Tensor) and node.op != "get_attr"]
        needed = _symbols_in(pytree.tree_leaves([example_of(node) for node in (*nodes, *outside)]))
        known: set[Any] = set()
        for node in tensors:
            if is_strided(node):
                needed |= _symbols_in(example_of(node).stride())
            else:
                known.update(map(expression_of, example_of(node).shape))
        definers = [(*self._definers[symbol], symbol) for symbol in sorted(needed - known, key=str)]
        numbers = [
            Number(node, axis, symbol in self._size_symbols and (axis is not None or _is_never_negative(node)))
            for node, axis, symbol in definers
            if node not in own and own.isdisjoint(self._dependencies([node]) if node in self._rematerialized else ())
        ]
        return Region(nodes, tensors, numbers, [])

    def _find_results(self, steps: list[Region | Node]) -> None:
        regions = [step for step in steps if isinstance(step, Region)]
        sources = [node for region in regions for node in (*region.tensors, *(each.node for each in region.numbers))]
        readers = [*(step for step in steps if isinstance(step, Node)), *self._rematerialized.intersection(sources)]
        wanted = self._dependencies([*readers, self._graph.output_node()]).union(sources) - self._rematerialized
        for region in regions:
            region.results = [node for node in region.nodes if node in wanted]


def mark_guarded(graph: torch.fx.Graph) -> None:
    """Dynamo checks the sizes and strides of a forward graph's inputs at each call. A backward one's go unchecked."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta["is_guarded"] = True


def is_guarded(node: Node) -> bool:
    return node.op == "placeholder" and "is_guarded" in node.meta


def is_strided(node: Node) -> bool:
    """Whether it has gaps or repeats, at strides that can be relied on."""
    return is_guarded(node) and dense_order(example_of(node)) is None


def _is_never_negative(number: Node) -> bool:
    """An amount of padding is part of a size, but need not be one."""
    return statically_known_true(example_of(number) >= 0)


def _strides(example: torch.Tensor) -> Iterator[Any]:
    return iter(example.stride() if example.layout is torch.strided else ())


def _symbols_in(examples: Iterable[Any]) -> set[Any]:
    """Of numbers, and of tensors' shapes."""
    numbers = (each for x in examples for each in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return set().union(*(expression_of(number).free_symbols for number in numbers if isinstance(number, SYMBOLIC)))
