"""One operator, compiled for every call that differs from a given one only in sizes and in changing numbers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils import _pytree as pytree

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.torch.builder import SEED, NetworkBuilder
from tensorkiln.frontends.torch.errors import OperatorError
from tensorkiln.frontends.torch.registry import converters
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, operator_name
from tensorkiln.graph import Network, building
from tensorkiln.torch.eager import decompositions
from tensorkiln.torch.eager.memory import Order, Shape, the_options
from tensorkiln.torch.tracing import NEEDS_VALUES, Tracing, ends_of, keep_only

_UNTRACEABLE = (NotImplementedError, UnsupportedOperatorException, *NEEDS_VALUES)


class Input(NamedTuple):
    """What stands for an argument that compiled code is given."""

    dtype: torch.dtype
    #: A tensor's axes as they lie in memory. None is for a number, and for a size, whose shape is `(size, 0)`.
    order: Order | None
    rank: int
    is_fixed: bool = False


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Input)


class Program:
    """Its outputs are the new values of the inputs in `changed`, and then the fresh results."""

    def __init__(self, overload: OpOverload, arguments: Any, shapes: Sequence[Shape]) -> None:
        self._overload = overload
        self._leaves, self._structure = pytree.tree_flatten(arguments, _is_input)
        self._inputs: list[Input] = list(filter(_is_input, self._leaves))
        self.changed: list[int] = []
        #: The order of each fresh result's axes.
        self.orders: list[Order] = []
        #: What the operator returns, in which a tensor is its place among the inputs and then the fresh results.
        self.returned: Any = None
        # We are inside a kernel, where the thread has most of the dispatcher turned off.
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(self._compile, shapes).result()
        self.is_random = self.model.inputs[-1].name == SEED

    def _compile(self, shapes: Sequence[Shape]) -> None:
        tracing, overload = Tracing(), self._overload
        examples = [
            tracing.varying(shape, () if each.is_fixed else range(len(shape)), each.dtype)
            for each, shape in zip(self._inputs, shapes, strict=True)
        ]
        extras = {} if overload in converters() else get_decompositions([overload])
        try:
            self._module = tracing.graph_of(self._run, examples, extras)
        except _UNTRACEABLE:
            raise self._refusal("it is not supported") from None
        graph = self._module.graph
        placeholders, outputs = ends_of(graph)
        self.changed = [place for place, node in enumerate(placeholders) if outputs[place] is not node]
        self._outputs = [*(outputs[place] for place in self.changed), *outputs[len(placeholders) :]]
        try:
            keep_only(graph, self._outputs)
            self.model = the_options().compile(self._network(), self._network)
        except UnsupportedNodesError as refusal:
            node, reason = next(iter(refusal.reasons.items()))
            subject = "it" if node.target is overload else f"it needs {operator_name(node)}, which"
            raise self._refusal(f"{subject} {reason}") from None
        except ModelError as error:
            raise OperatorError(*error.args) from None
        self.serves = tracing.guard(examples)

    def _run(self, *given: torch.Tensor) -> list[torch.Tensor]:
        values = list(map(_as_argument, self._inputs, given))
        rest = iter(values)
        leaves = [next(rest) if _is_input(leaf) else leaf for leaf in self._leaves]
        positional, named = pytree.tree_unflatten(leaves, self._structure)
        results = decompositions.traced().get(self._overload, self._overload)(*positional, **named)
        aliases = {id(value): place for place, value in enumerate(values)} if self._overload._schema.is_mutable else {}
        fresh: list[torch.Tensor] = []

        def numbered(result: torch.Tensor) -> int:
            if id(result) in aliases:
                return aliases[id(result)]
            self.orders.append(tuple(memory_order(result)))
            fresh.append(result.permute(self.orders[-1]))
            return len(given) + len(fresh) - 1

        if not all(leaf is None or torch.is_tensor(leaf) for leaf in pytree.tree_leaves(results)):
            raise self._refusal("it gives more than tensors")
        self.returned = pytree.tree_map_only(torch.Tensor, numbered, results)
        return [*given, *fresh]

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._overload} cannot run on 'ocl': {reason}. Move its tensors to the CPU for this call."
        )

    def _network(self) -> Network:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        builder = NetworkBuilder(is_seeded=True)
        builder.add_placeholders({f"argument {place}": node for place, node in enumerate(placeholders)})
        with building(builder.graph):
            builder.run(self._module.graph.nodes)
            outputs = {f"result {place}": builder.value(node) for place, node in enumerate(self._outputs)}
        return builder.finish(outputs)


def _as_argument(kind: Input, stored: torch.Tensor) -> Any:
    if kind.order is None:
        return stored.shape[0] if kind.rank else stored.item()
    is_in_order = list(kind.order) == sorted(kind.order)
    return stored if is_in_order else stored.permute([kind.order.index(axis) for axis in range(kind.rank)])
