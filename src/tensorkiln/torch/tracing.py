"""Tracing with `make_fx` on fake tensors: from a Python function to a functionalised, decomposed ATen graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)

from tensorkiln.frontends.torch.decompositions import Table, decompositions
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, unsupported_reason
from tensorkiln.torch_internals.tracing import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    FunctionalTensorMode,
    dispatch_functionalize,
    enable_python_dispatcher,
    quiet_fake_tensor_log,
)

Shapes = Sequence[Sequence[int]]

#: What tracing raises when Python asks for the values of tensors.
NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class FakeTracer:
    """Its fake tensors are on the CPU, whatever the device of the real ones."""

    def __init__(self, environment: ShapeEnv | None = None) -> None:
        self._environment = environment or ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)

    def static_tensor(self, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty_permuted(shape, tuple(order), dtype=dtype, device="cpu")

    def dynamic_tensor(self, shape: Sequence[int], axes: Container[int], dtype: torch.dtype) -> torch.Tensor:
        """A row-major tensor with a symbol for each of these axes. PyTorch fixes a size of 0 or 1 all the same."""
        kinds = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(len(shape))]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return self._mode.from_tensor(torch.empty(shape, dtype=dtype, device="cpu"), symbolic_context=context)

    def graph_of(
        self, function: Callable[..., list[Any]], examples: Sequence[Any], extras: Table | None = None
    ) -> torch.fx.GraphModule:
        """The function must return any input that it mutates. One that it leaves alone comes back as itself."""

        def functional(*given: torch.Tensor) -> Any:
            return dispatch_functionalize(function, FunctionalTensorMode())(*given)

        with enable_python_dispatcher(), _without_cpu_libraries(), quiet_fake_tensor_log():
            module: torch.fx.GraphModule = make_fx(functional, (extras or {}) | decompositions(), "fake")(*examples)
        return module

    def guard(self, examples: Sequence[torch.Tensor]) -> Callable[[Shapes], bool]:
        """The shape guards: whether the graph is valid for other shapes of these examples."""
        environment = self._environment
        sizes: list[Any] = [size for x in examples for size in x.shape]
        code = environment.produce_guards_expression(sizes, ignore_static=False)
        return lambda shapes: not code or environment.evaluate_guards_expression(code, [n for x in shapes for n in x])


def inputs_and_outputs(graph: torch.fx.Graph) -> tuple[list[torch.fx.Node], list[torch.fx.Node]]:
    outputs: Any = graph.output_node().args[0]
    return list(graph.find_nodes(op="placeholder")), list(outputs)


def prune_to(graph: torch.fx.Graph, outputs: Sequence[torch.fx.Node]) -> None:
    """DCE down to these outputs. It raises if an unsupported node remains."""
    graph.output_node().args = (list(outputs),)
    graph.eliminate_dead_code()
    if reasons := {node: reason for node in graph.nodes if (reason := unsupported_reason(node))}:
        raise UnsupportedNodesError(reasons)


@contextmanager
def _without_cpu_libraries() -> Iterator[None]:
    """Choosing NNPACK or oneDNN would add shape guards to a convolution, and put their operators in the graph."""
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(False, None, None, None):
        yield
