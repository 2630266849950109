"""The optimisation barrier, as in XLA: a copy that no rewrite sees through and that nothing is moved across."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index


@dataclass(frozen=True)
class Barrier(Map):
    """Its first input, once the others exist.

    CSE cannot merge what is computed from it with what is computed from that input. It anchors a dispatch, so
    elementwise work on it with several results is one pass over memory.
    """

    is_heavy = True

    def infer(self, x: TensorType, *after: TensorType) -> TensorType:
        return x

    def reference(self, x: Array, *after: Array) -> Array:
        return x

    def element(self, k: KernelBuilder, index: Index, x: Operand, *after: Operand) -> Value:
        return x[index]


def barrier(x: Tensor, *after: Tensor) -> Tensor:
    return ops.apply(Barrier(), x, *after)
