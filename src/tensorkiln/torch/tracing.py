"""Tracing a Python function of tensors into one pure graph of the operators that we have."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)

from tensorkiln.frontends.torch.decompositions import Table, decompositions
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, unsupported_reason

Shapes = Sequence[Sequence[int]]

#: What tracing raises when Python asks for the values of tensors.
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class Tracing:
    """Whatever the real tensors' device, those that it traces on claim to be on the CPU."""

    def __init__(self, environment: ShapeEnv | None = None) -> None:
        self._environment = environment or ShapeEnv()
        self._mode = fake_tensor.FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)

    def fixed(self, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty_permuted(shape, tuple(order), dtype=dtype, device="cpu")

    def varying(self, shape: Sequence[int], axes: Container[int], dtype: torch.dtype) -> torch.Tensor:
        """A row-major tensor with a symbol for each of these axes. PyTorch fixes a size of 0 or 1 all the same."""
        kinds = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(len(shape))]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return self._mode.from_tensor(torch.empty(shape, dtype=dtype, device="cpu"), symbolic_context=context)

    def graph_of(
        self, function: Callable[..., list[Any]], examples: Sequence[Any], extras: Table | None = None
    ) -> torch.fx.GraphModule:
        """The function must return any input that it changes. One that it leaves alone comes back as itself."""

        def functional(*given: torch.Tensor) -> Any:
            return dispatch_functionalize(function, FunctionalTensorMode())(*given)

        with enable_python_dispatcher(), _without_cpu_libraries(), unlogged():
            module: torch.fx.GraphModule = make_fx(functional, (extras or {}) | decompositions(), "fake")(*examples)
        return module

    def guard(self, examples: Sequence[torch.Tensor]) -> Callable[[Shapes], bool]:
        """Tells whether the graph is right for other shapes of these examples."""
        environment = self._environment
        sizes: list[Any] = [size for x in examples for size in x.shape]
        code = environment.produce_guards_expression(sizes, ignore_static=False)
        return lambda shapes: not code or environment.evaluate_guards_expression(code, [n for x in shapes for n in x])


def ends_of(graph: torch.fx.Graph) -> tuple[list[torch.fx.Node], list[torch.fx.Node]]:
    """Its inputs and its outputs."""
    outputs: Any = graph.output_node().args[0]
    return list(graph.find_nodes(op="placeholder")), list(outputs)


def keep_only(graph: torch.fx.Graph, outputs: Sequence[torch.fx.Node]) -> None:
    """Drops what these do not need, and refuses the rest if we cannot compile it."""
    graph.output_node().args = (list(outputs),)
    graph.eliminate_dead_code()
    if reasons := {node: reason for node in graph.nodes if (reason := unsupported_reason(node))}:
        raise UnsupportedNodesError(reasons)


@contextmanager
def _without_cpu_libraries() -> Iterator[None]:
    """PyTorch's choice among them would tie a convolution to a range of sizes, and put their operators in the graph."""
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(False, None, None, None):
        yield


@contextmanager
def unlogged() -> Iterator[None]:
    """PyTorch prints a traceback for each operator that refuses its arguments, before it raises the error."""
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = was_disabled
