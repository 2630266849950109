"""Tracing a Python function of tensors into one pure graph of the operators that we have."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from tensorkiln.frontends.torch.decompositions import Table, decompositions
from tensorkiln.frontends.torch.translation import Refusal, reason_to_refuse

Shapes = Sequence[Sequence[int]]


class Tracing:
    """Whatever the real tensors' device, those that it traces on claim to be on the CPU."""

    def __init__(self) -> None:
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)

    def fixed(self, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty_permuted(shape, order, dtype=dtype, device="cpu")

    def varying(self, shape: Sequence[int], axes: Container[int], dtype: torch.dtype) -> torch.Tensor:
        """A row-major tensor with a symbol for each of these axes. PyTorch fixes a size of 0 or 1 all the same."""
        kinds = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(len(shape))]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return self._mode.from_tensor(torch.empty(shape, dtype=dtype, device="cpu"), symbolic_context=context)

    def graph_of(
        self, function: Callable[..., list[Any]], examples: Sequence[torch.Tensor], extras: Table | None = None
    ) -> torch.fx.GraphModule:
        """The function must return any input that it changes. One that it leaves alone comes back as itself."""

        def functional(*given: torch.Tensor) -> Any:
            return dispatch_functionalize(function, FunctionalTensorMode())(*given)

        with enable_python_dispatcher(), _without_cpu_libraries():
            module: torch.fx.GraphModule = make_fx(functional, (extras or {}) | decompositions(), "fake")(*examples)
        return module

    def guard(self, examples: Sequence[torch.Tensor]) -> Callable[[Shapes], bool]:
        """Tells whether the graph is right for other shapes of these examples."""
        environment = self._environment
        code = environment.produce_guards_expression([n for x in examples for n in x.shape], ignore_static=False)
        return lambda shapes: not code or environment.evaluate_guards_expression(code, [n for x in shapes for n in x])


def keep_only(graph: torch.fx.Graph, outputs: Sequence[torch.fx.Node]) -> None:
    """Drops what these do not need, and refuses the rest if we cannot compile it."""
    graph.output_node().args = (list(outputs),)
    graph.eliminate_dead_code()
    if reasons := {node: reason for node in graph.nodes if (reason := reason_to_refuse(node))}:
        raise Refusal(reasons)


@contextmanager
def _without_cpu_libraries() -> Iterator[None]:
    """PyTorch's choice among them would tie a convolution to a range of sizes, and put their operators in the graph."""
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(False, None, None, None):
        yield
